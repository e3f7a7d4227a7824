//! A binding leads from an exchange to a queue or another exchange. All four of its fields make up its identity.

use std::cmp::Ordering;
use std::hash::Hash;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::HashMap;
use super::small::SmallMap;
use crate::message::Table;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Destination {
    Queue(Arc<str>),
    Exchange(Arc<str>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Binding {
    pub source: Arc<str>,
    pub destination: Destination,
    pub key: Bytes,
    pub arguments: Table,
}

pub(super) type Bindings = SmallMap<Arc<Binding>, ()>;

impl Bindings {
    pub fn set(&mut self, binding: &Arc<Binding>, bound: bool) {
        if bound { *self.entry(binding.clone()) } else { self.remove(binding) }
    }
}

/// Adds a binding to an index or takes it out, leaving no key that has none.
pub(super) fn set_under<K: Hash + Eq + Clone>(
    index: &mut HashMap<K, Bindings>,
    key: &K,
    binding: &Arc<Binding>,
    bound: bool,
) {
    let bindings = index.entry(key.clone()).or_default();
    bindings.set(binding, bound);
    if bindings.is_empty() {
        index.remove(key);
    }
}

impl Binding {
    /// The order of its arguments does not matter. The key is copied so that it does not pin the frame it came in.
    pub(super) fn normalized(self) -> Self {
        let mut arguments: Vec<_> = self.arguments.iter().collect();
        arguments.sort_by_key(|argument| argument.0);
        let arguments = arguments.into_iter().map(|(name, value)| (name, value.clone())).collect();
        Self { arguments, key: Bytes::copy_from_slice(&self.key), ..self }
    }
}

impl Ord for Binding {
    fn cmp(&self, other: &Self) -> Ordering {
        let plain = (&self.source, &self.destination, &self.key).cmp(&(&other.source, &other.destination, &other.key));
        // Encoded, because floats have no order.
        plain.then_with(|| self.arguments.to_bytes().cmp(&other.arguments.to_bytes()))
    }
}

impl PartialOrd for Binding {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Binding {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Binding {}
