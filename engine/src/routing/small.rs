//! Collections that are nearly always tiny, and must still cope with being huge.

use std::borrow::Borrow;

use rustc_hash::FxHashSet;

const FEW: usize = 8;

/// An ordered map that is cheap to clone. A tree's smallest node is hundreds of bytes, so a few entries go in a list.
#[derive(Clone, Debug)]
pub(super) enum SmallMap<K: Ord, V> {
    Few(Vec<(K, V)>),
    Many(imbl::OrdMap<K, V>),
}

impl<K: Ord, V> Default for SmallMap<K, V> {
    fn default() -> Self {
        Self::Few(Vec::new())
    }
}

impl<K: Ord + Clone, V: Clone> SmallMap<K, V> {
    pub fn is_empty(&self) -> bool {
        match self {
            Self::Few(list) => list.is_empty(),
            Self::Many(tree) => tree.is_empty(),
        }
    }

    #[inline]
    pub fn get<Q: Ord + ?Sized>(&self, key: &Q) -> Option<&V>
    where
        K: Borrow<Q>,
    {
        match self {
            Self::Few(list) => list.iter().find(|entry| entry.0.borrow() == key).map(|entry| &entry.1),
            Self::Many(tree) => tree.get(key),
        }
    }

    /// The value for a key, which is added if it is not there.
    pub fn entry(&mut self, key: K) -> &mut V
    where
        V: Default,
    {
        if let Self::Few(list) = self
            && list.len() > FEW
        {
            *self = Self::Many(list.drain(..).collect());
        }
        match self {
            Self::Few(list) => {
                let index = list.binary_search_by(|entry| entry.0.cmp(&key)).unwrap_or_else(|index| {
                    list.reserve_exact(1);
                    list.insert(index, (key, V::default()));
                    index
                });
                &mut list[index].1
            }
            Self::Many(tree) => tree.entry(key).or_default(),
        }
    }

    pub fn remove(&mut self, key: &K) {
        match self {
            Self::Few(list) => list.retain(|entry| entry.0 != *key),
            Self::Many(tree) => drop(tree.remove(key)),
        }
    }

    pub fn keys(&self) -> impl Iterator<Item = &K> {
        let (list, tree) = match self {
            Self::Few(list) => (&list[..], None),
            Self::Many(tree) => (&[][..], Some(tree.keys())),
        };
        list.iter().map(|entry| &entry.0).chain(tree.into_iter().flatten())
    }

    /// In order. Cheaper than an iterator, which would carry a tree's cursor.
    #[inline]
    pub fn for_each<'a>(&'a self, mut visit: impl FnMut(&'a K, &'a V)) {
        match self {
            Self::Few(list) => list.iter().for_each(|(key, value)| visit(key, value)),
            Self::Many(tree) => tree.iter().for_each(|(key, value)| visit(key, value)),
        }
    }
}

/// The things that a search has been to, by address. It allocates only beyond a few.
#[derive(Default)]
pub(super) struct Visited {
    first: [usize; FEW],
    rest: FxHashSet<usize>,
}

impl Visited {
    /// Whether this is the first visit.
    pub fn insert<T>(&mut self, place: &T) -> bool {
        let address = std::ptr::from_ref(place).addr();
        match self.first.iter_mut().find(|slot| [0, address].contains(slot)) {
            Some(slot) => std::mem::replace(slot, address) == 0,
            None => self.rest.insert(address),
        }
    }
}
