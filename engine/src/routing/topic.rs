//! Topic patterns, in a trie of words. Matching costs at most the key's words times the nodes that it reaches, however
//! many `#` a pattern has. Recursion is bounded by a pattern's 256 words.

use std::sync::Arc;

use super::Binding;
use super::binding::Bindings;
use super::small::{SmallMap, Visited};

/// What is left of a key. An empty key has no words, but `a.` ends with an empty one.
#[derive(Clone, Copy)]
struct Words<'a>(Option<&'a [u8]>);

impl<'a> Words<'a> {
    fn of(key: &'a [u8]) -> Self {
        Self(Some(key).filter(|key| !key.is_empty()))
    }

    #[inline]
    fn split(self) -> Option<(&'a [u8], Self)> {
        let key = self.0?;
        Some(match key.iter().position(|&byte| byte == b'.') {
            Some(dot) => (&key[..dot], Self(Some(&key[dot + 1..]))),
            None => (key, Self(None)),
        })
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Trie {
    /// Those whose pattern ends here.
    bindings: Bindings,
    literals: SmallMap<Arc<[u8]>, Option<Arc<Trie>>>,
    star: Option<Arc<Trie>>,
    hash: Option<Arc<Trie>>,
}

impl Trie {
    /// Changes the bindings that have this pattern. No branch is left that leads to none.
    pub fn edit(&mut self, pattern: &[u8], edit: impl FnOnce(&mut Bindings)) {
        self.edit_below(Words::of(pattern), edit);
    }

    fn edit_below(&mut self, pattern: Words<'_>, edit: impl FnOnce(&mut Bindings)) {
        let Some((word, rest)) = pattern.split() else { return edit(&mut self.bindings) };
        let branch = match word {
            b"*" => &mut self.star,
            b"#" => &mut self.hash,
            _ => self.literals.entry(word.into()),
        };
        let child = Arc::make_mut(branch.get_or_insert_default());
        child.edit_below(rest, edit);
        if child.bindings.is_empty() && child.is_leaf() {
            *branch = None;
            self.literals.remove(&word.into());
        }
    }

    fn is_leaf(&self) -> bool {
        self.literals.is_empty() && self.star.is_none() && self.hash.is_none()
    }

    pub fn find<'a>(&'a self, key: &[u8], found: &mut impl FnMut(&'a Binding)) {
        self.walk(Words::of(key), &mut Visited::default(), found);
    }

    fn walk<'a>(&'a self, key: Words<'_>, hashes: &mut Visited, found: &mut impl FnMut(&'a Binding)) {
        // A `#` tries the longest remainder first, so any `#` below it is first reached with the longest remainder that
        // it will ever get. That visit tries all the shorter ones, and a second could find nothing new.
        if let Some(hash) = self.hash.as_deref().filter(|&hash| hashes.insert(hash)) {
            let first = if hash.is_leaf() { Words(None) } else { key };
            for rest in std::iter::successors(Some(first), |rest| Some(rest.split()?.1)) {
                hash.walk(rest, hashes, found);
            }
        }
        let Some((word, rest)) = key.split() else { return self.bindings.for_each(|binding, ()| found(binding)) };
        for child in [self.literals.get(word).and_then(Option::as_ref), self.star.as_ref()].into_iter().flatten() {
            child.walk(rest, hashes, found);
        }
    }
}
