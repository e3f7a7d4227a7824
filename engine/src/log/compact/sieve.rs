//! Which records one pass keeps.

use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::scan::Visited;
use super::{Keys, Visitor};
use crate::batch::{Batch, Malformed, Outcome, Record, Records};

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

    fn keeps(&self, record: &Record<'_>) -> bool {
        if record.offset >= self.keys.noted().end {
            return true;
        }
        // A record with no key dates from before the topic was compacted. Kafka drops it too.
        let is_last = record.key.is_some_and(|key| !self.keys.supersedes(key, record.offset));
        is_last && (record.value.is_some() || !self.expired.contains(&record.offset))
    }
}

/// A sieve on its way through a log. A marker stays for as long as any record of its transaction does.
#[derive(Clone)]
pub struct Sifting {
    sieve: Arc<Sieve>,
    /// The producers that have kept a record since their last marker. `None` if some of the log was passed over,
    /// so that any might have.
    survivors: Option<FxHashSet<i64>>,
    /// The offsets of the abort markers that have gone.
    pub dropped_aborts: Vec<u64>,
}

impl Sifting {
    pub fn new(sieve: Arc<Sieve>) -> Self {
        Self { survivors: (sieve.reach().start == 0).then(FxHashSet::default), sieve, dropped_aborts: Vec::new() }
    }

    /// Notes that a segment was left as it was.
    pub fn pass_over(&mut self) {
        self.survivors = None;
    }

    pub fn reaches(&self, offsets: &Range<u64>) -> bool {
        let reach = self.sieve.reach();
        offsets.start < reach.end && reach.start < offsets.end
    }

    /// Whether each record of the next batch stays. Without `records`, all do.
    pub fn sift(&mut self, batch: &Batch<'_>, records: Option<Records<'_>>) -> Result<Vec<bool>, Malformed> {
        if let Some(marker) = batch.marker() {
            let has_records = self.survivors.as_mut().is_none_or(|survivors| survivors.remove(&marker.owner.id));
            let stays = has_records || records.is_none();
            if !stays && marker.outcome == Outcome::Abort {
                self.dropped_aborts.push(batch.header.base_offset());
            }
            return Ok(vec![stays]);
        }
        let is_aborted = self.sieve.keys.aborts.include(&batch.header);
        let stays = |record: Record<'_>| !is_aborted && self.sieve.keeps(&record);
        let verdicts: Vec<_> =
            records.into_iter().flatten().map(|record| record.map(stays)).collect::<Result<_, _>>()?;
        if let (Some(owner), Some(survivors)) = (batch.header.owner(), &mut self.survivors)
            && (verdicts.is_empty() || verdicts.contains(&true))
        {
            survivors.insert(owner.id);
        }
        Ok(verdicts)
    }
}

/// Breaks off at the first batch that would lose a record.
impl Visitor for Sifting {
    fn looks_into(&self, offsets: &Range<u64>) -> bool {
        self.reaches(offsets)
    }

    fn visit(&mut self, batch: Batch<'_>, records: Option<Records<'_>>) -> Visited {
        Ok(if self.sift(&batch, records)?.contains(&false) {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        })
    }
}
