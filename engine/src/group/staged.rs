//! Offsets that were committed inside transactions that have not ended.

use std::collections::BTreeMap;

use super::record::Change;
use super::{Committed, Partition};
use crate::batch::Owner;

#[derive(Default)]
pub(super) struct Staged(BTreeMap<Owner, BTreeMap<Partition, Committed>>);

impl Staged {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn owners(&self) -> impl Iterator<Item = Owner> {
        self.0.keys().copied()
    }

    pub fn of(&self, owner: Owner) -> Option<&BTreeMap<Partition, Committed>> {
        self.0.get(&owner)
    }

    pub fn partitions(&self) -> impl Iterator<Item = Partition> {
        self.0.values().flat_map(|offsets| offsets.keys().copied())
    }

    pub fn apply_stage(&mut self, owner: Owner, offsets: Vec<(Partition, Committed)>) {
        self.0.entry(owner).or_default().extend(offsets);
    }

    pub fn apply_unstage(&mut self, owner: Owner) {
        self.0.remove(&owner);
    }

    pub fn snapshot(&self) -> impl Iterator<Item = Change> {
        self.0.iter().map(|(&owner, offsets)| Change::Stage(owner, offsets.clone().into_iter().collect()))
    }
}
