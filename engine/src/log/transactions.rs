//! What a log knows of transactions: which are open in it, and which of its batches were aborted.
//!
//! All of it follows from the batches, so recovery rebuilds whatever came after the image.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::batch::{Batch, Header, Marker, Outcome, Owner};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transactions {
    /// By producer id.
    open: BTreeMap<i64, Open>,
    /// The least of their first offsets.
    first_open: Option<u64>,
    /// In the order of their markers, each with an offset below which no later one begins.
    aborted: VecDeque<(Aborted, u64)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Open {
    epoch: i16,
    first: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Aborted {
    pub producer: i64,
    /// The offsets of its first record and of its marker.
    pub first: u64,
    pub marker: u64,
}

/// The aborted transactions that overlap some stretch of a log.
#[derive(Clone, Debug, Default)]
pub struct Aborts(Vec<Aborted>);

impl Aborts {
    /// Whether a batch of that stretch holds the records of an aborted transaction.
    pub fn include(&self, header: &Header) -> bool {
        let Some(owner) = header.owner().filter(|_| !header.is_control()) else { return false };
        let place = (owner.id, header.base_offset());
        let before = &self.0[..self.0.partition_point(|aborted| (aborted.producer, aborted.first) <= place)];
        before.last().is_some_and(|aborted| aborted.producer == owner.id && header.base_offset() < aborted.marker)
    }

    /// Whether a reader of committed records must pass over a batch: it is aborted, or a marker.
    pub fn hide(&self, header: &Header) -> bool {
        header.is_control() || self.include(header)
    }

    /// In order of first offset.
    pub fn into_sorted(mut self) -> Vec<Aborted> {
        self.0.sort_unstable_by_key(|aborted| aborted.first);
        self.0
    }
}

impl Transactions {
    pub fn first_open(&self) -> Option<u64> {
        self.first_open
    }

    /// Where a producer's open transaction began.
    pub fn open_since(&self, producer: i64) -> Option<u64> {
        self.open.get(&producer).map(|open| open.first)
    }

    pub fn owners(&self) -> impl Iterator<Item = Owner> {
        self.open.iter().map(|(&id, open)| Owner { id, epoch: open.epoch })
    }

    /// Takes in a producer's batch that has its place in the log.
    pub fn add(&mut self, header: &Header) {
        if let Some(Owner { id, epoch }) = header.owner() {
            self.open.entry(id).or_insert(Open { epoch, first: header.base_offset() }).epoch = epoch;
            self.first_open.get_or_insert(header.base_offset());
        }
    }

    /// Takes in the marker at `offset`.
    pub fn end(&mut self, marker: Marker, offset: u64) {
        let Some(Open { first, .. }) = self.open.remove(&marker.owner.id) else { return };
        if self.first_open == Some(first) {
            self.first_open = self.open.values().map(|open| open.first).min();
        }
        if marker.outcome == Outcome::Abort {
            let aborted = Aborted { producer: marker.owner.id, first, marker: offset };
            self.aborted.push_back((aborted, self.first_open.unwrap_or(offset + 1)));
        }
    }

    /// Takes in a stored batch of either kind.
    pub fn replay(&mut self, batch: &Batch<'_>) {
        match batch.marker() {
            Some(marker) => self.end(marker, batch.header.base_offset()),
            None => self.add(&batch.header),
        }
    }

    pub fn aborts(&self, offsets: Range<u64>) -> Aborts {
        let mut found = Vec::new();
        let from = self.aborted.partition_point(|(aborted, _)| aborted.marker < offsets.start);
        for &(aborted, later_from) in self.aborted.range(from..).take_while(|_| !offsets.is_empty()) {
            if aborted.first < offsets.end {
                found.push(aborted);
            }
            if later_from >= offsets.end {
                break;
            }
        }
        found.sort_unstable();
        Aborts(found)
    }

    /// Forgets the aborted transactions that lie wholly below `offset`.
    pub fn trim(&mut self, offset: u64) {
        self.aborted.drain(..self.aborted.partition_point(|(aborted, _)| aborted.marker < offset));
        self.aborted.shrink_to(2 * self.aborted.len());
    }

    /// Forgets those whose markers, at these sorted offsets, are gone. A client that is told of an aborted
    /// transaction drops its producer's records until it sees the marker, so the two must go together.
    pub fn forget(&mut self, markers: &[u64]) {
        if !markers.is_empty() {
            self.aborted.retain(|(aborted, _)| markers.binary_search(&aborted.marker).is_err());
        }
    }
}
