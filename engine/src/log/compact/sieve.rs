//! Which records one pass keeps.

use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use super::scan::Visited;
use super::{Keys, Visitor};
use crate::batch::{Batch, Record, Records};

pub struct Sieve {
    pub keys: Keys,
    /// Tombstones at these offsets go.
    pub expired: Range<u64>,
}

impl Sieve {
    /// The offsets at which a record may go.
    pub fn reach(&self) -> Range<u64> {
        let noted = self.keys.noted();
        if noted.is_empty() { self.expired.clone() } else { 0..noted.end }
    }

    pub fn reaches(&self, offsets: &Range<u64>) -> bool {
        let reach = self.reach();
        offsets.start < reach.end && reach.start < offsets.end
    }

    pub fn keeps(&self, record: &Record<'_>) -> bool {
        if record.offset >= self.keys.noted().end {
            return true;
        }
        // A record with no key dates from before the topic was compacted. Kafka drops it too.
        let is_last = record.key.is_some_and(|key| !self.keys.supersedes(key, record.offset));
        is_last && (record.value.is_some() || !self.expired.contains(&record.offset))
    }
}

/// Breaks off at the first record that would go.
pub struct Survey(pub Arc<Sieve>);

impl Visitor for Survey {
    fn looks_into(&self, offsets: &Range<u64>) -> bool {
        self.0.reaches(offsets)
    }

    fn visit(&mut self, _: Batch<'_>, records: Option<Records<'_>>) -> Visited {
        for record in records.into_iter().flatten() {
            if !self.0.keeps(&record?) {
                return Ok(ControlFlow::Break(()));
            }
        }
        Ok(ControlFlow::Continue(()))
    }
}
