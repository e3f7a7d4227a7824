//! Which records of a queue's log are finished with. It grows with the gaps between them, not with the log.
//!
//! A commit journals what has changed as a note of the same shape. Merging is a union, so notes and images can be
//! replayed in any order and any number of times.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::queue::Fed;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ledger {
    /// From start to end. They neither overlap nor touch.
    settled: BTreeMap<u64, u64>,
    /// How often each unsettled record has come back, where the queue counts that.
    pub returns: BTreeMap<u64, u32>,
    /// Of the unsettled records' bodies, as of `version`.
    pub bytes: u64,
    version: u64,
    /// The one part that a topic's log may have too.
    pub fed: Fed,
}

impl Ledger {
    /// A note that says nothing else.
    pub(crate) fn of_feeds(fed: Fed) -> Self {
        Self { fed, ..Self::default() }
    }

    pub fn encode(&self) -> bytes::Bytes {
        postcard::to_stdvec(self).expect("encoding into memory cannot fail").into()
    }

    pub fn settled(&self) -> impl Iterator<Item = Range<u64>> {
        self.settled.iter().map(|(&start, &end)| start..end)
    }

    /// The offset after the last that is settled.
    pub fn reach(&self) -> u64 {
        self.settled.values().next_back().copied().unwrap_or(0)
    }

    /// Forgets the offsets from `end` on, which a torn commit has given back.
    pub fn truncate(&mut self, end: u64) {
        self.fed.truncate(end);
        self.returns.split_off(&end);
        self.settled.split_off(&end);
        self.settled.values_mut().next_back().into_iter().for_each(|last| *last = end.min(*last));
    }

    pub fn covers(&self, offsets: Range<u64>) -> bool {
        self.settled.range(..=offsets.start).next_back().is_some_and(|(_, &end)| end >= offsets.end)
    }

    pub fn settle(&mut self, Range { start, mut end }: Range<u64>) {
        if start >= end {
            return;
        }
        self.returns.extract_if(start..end, |_, _| true).for_each(drop);
        end = self.settled.extract_if(start + 1..=end, |_, _| true).fold(end, |end, (_, other)| end.max(other));
        match self.settled.range_mut(..=start).next_back() {
            Some((_, before)) if *before >= start => *before = end.max(*before),
            _ => drop(self.settled.insert(start, end)),
        }
    }

    pub fn merge(&mut self, note: &Self) {
        note.settled().for_each(|offsets| self.settle(offsets));
        for (&offset, &returns) in &note.returns {
            if !self.covers(offset..offset.saturating_add(1)) {
                let known = self.returns.entry(offset).or_default();
                *known = returns.max(*known);
            }
        }
        self.fed.merge(&note.fed);
        if note.version > self.version {
            (self.bytes, self.version) = (note.bytes, note.version);
        }
    }

    /// A note that, once merged, sets the bytes.
    pub fn next_note(&self, bytes: u64) -> Self {
        Self { bytes, version: self.version + 1, ..Self::default() }
    }
}
