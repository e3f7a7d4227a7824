//! Compaction's decisions: when a log is due, which records stay, and which segments become one.
//!
//! A pass notes the last offset of each key in the dirty part of a log, and then sifts every segment up to there.
//! A tombstone's time starts only when a whole pass has ended, so it never goes before the values that it deletes.
//! A pass stops short of any open transaction, and aborted records go without superseding anything.

mod draft;
mod keys;
mod scan;
mod sieve;

use std::ops::Range;

use serde::{Deserialize, Serialize};

pub(crate) use draft::Draft;
pub(crate) use keys::Keys;
pub(crate) use scan::{Scan, Visitor};
pub(crate) use sieve::{Sieve, Sifting};

use super::{Log, Summary};

/// Tombstones are grouped by the part of `delete.retention.ms` in which they were cleaned, which bounds the groups.
const RETENTION_PARTS: i64 = 8;

/// How far compaction has come. The default is always safe: it only means doing the work again.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cleaned {
    /// Below this offset, no key has more than one record.
    pub end: u64,
    /// Where tombstones are left below `end`, in order.
    pub tombstones: Vec<Tombstones>,
}

/// Tombstones that go together, `delete.retention.ms` after the last of the values that they delete went.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tombstones {
    pub offsets: Range<u64>,
    pub cleaned_ms: i64,
}

/// The work that a log is due.
pub(crate) struct Plan {
    /// The offsets whose keys are to be noted. Empty if only tombstones are due.
    pub dirty: Range<u64>,
    pub dirty_ratio: f64,
    /// The tombstones at these offsets have had their time.
    pub expired: Range<u64>,
}

impl Log {
    /// Whether the active segment holds a record back from compaction for longer than `max.compaction.lag.ms`.
    pub fn must_roll(&self, now_ms: i64) -> bool {
        self.config.compacts && self.is_overdue(self.active(), now_ms)
    }

    fn is_overdue(&self, segment: &Summary, now_ms: i64) -> bool {
        segment.size > 0 && now_ms.saturating_sub(segment.first_append_ms) > self.config.max_compaction_lag_ms
    }

    /// The closed segments, from the one that holds `offset`.
    pub fn closed_from(&self, offset: u64) -> impl Iterator<Item = &Summary> {
        let first = self.segments.partition_point(|segment| segment.summary.end <= offset);
        self.segments.range(first..).take_while(|segment| segment.open.is_none()).map(|segment| &segment.summary)
    }

    pub fn plan_compaction(&self, now_ms: i64) -> Option<Plan> {
        let config = Some(&self.config).filter(|config| config.compacts)?;
        let from = self.cleaned.end.max(self.bounds.start);
        let lag_ms = config.min_compaction_lag_ms;
        let is_ripe = |segment: &&Summary| {
            segment.end <= self.stable() && (lag_ms == 0 || now_ms.saturating_sub(segment.newest_ms()) >= lag_ms)
        };
        let (mut end, mut dirty_bytes, mut is_overdue) = (from, 0, false);
        for segment in self.closed_from(from).take_while(is_ripe) {
            (end, dirty_bytes) = (segment.end, dirty_bytes + segment.size);
            is_overdue |= self.is_overdue(segment, now_ms);
        }
        let dirty_ratio = if dirty_bytes == 0 {
            0.0
        } else {
            let cleanable = self.closed_from(0).take_while(|segment| segment.end <= end);
            dirty_bytes as f64 / cleanable.map(|segment| segment.size).sum::<u64>() as f64
        };
        let dirty = from..if is_overdue || dirty_ratio > config.min_dirty_ratio { end } else { from };

        let has_expired = |group: &&Tombstones| now_ms.saturating_sub(group.cleaned_ms) >= config.delete_retention_ms;
        let groups = self.cleaned.tombstones.iter().take_while(has_expired).map(|group| group.offsets.clone());
        let expired = groups.reduce(|first, next| first.start..next.end).unwrap_or_default();
        (!dirty.is_empty() || !expired.is_empty()).then_some(Plan { dirty, dirty_ratio, expired })
    }

    /// The next closed segments to rewrite as one: that which holds `offset`, and, if it is small, the small ones
    /// after it that fit in `bytes_max`. All begin below `end`.
    pub fn run_from(&self, offset: u64, end: u64, bytes_max: u64) -> Vec<Summary> {
        let mut segments = self.closed_from(offset).take_while(|segment| segment.base < end).copied();
        let Some(first) = segments.next() else { return Vec::new() };
        let mut bytes = first.size;
        let fits = |next: &Summary| {
            bytes += next.size;
            bytes <= bytes_max && first.size.max(next.size) <= bytes_max / 2
        };
        [first].into_iter().chain(segments.take_while(fits)).collect()
    }

    /// Puts a segment in the place of those that it was made from. False if they are not all here any more.
    pub fn replace(&mut self, sources: &[Summary], summary: Summary, dropped_aborts: &[u64]) -> bool {
        if !sources.iter().all(|source| self.has(source.id(self.id))) {
            return false;
        }
        let first = self.segments.partition_point(|segment| segment.summary.base < summary.base);
        self.segments[first].summary = summary;
        self.segments.drain(first + 1..first + sources.len());
        self.transactions.forget(dropped_aborts);
        true
    }

    /// Notes that every segment has been through `sieve`.
    pub fn finish_pass(&mut self, sieve: &Sieve, now_ms: i64) {
        let Cleaned { end, tombstones } = &mut self.cleaned;
        *end = sieve.keys.noted().end;
        tombstones.retain(|group| group.offsets.end > sieve.expired.end);
        let Some(offsets) = sieve.keys.tombstones() else { return };
        let part = |ms: i64| ms / (self.config.delete_retention_ms / RETENTION_PARTS).max(1);
        let joined = tombstones.pop_if(|last| part(last.cleaned_ms) == part(now_ms));
        let start = joined.map_or(offsets.start, |last| last.offsets.start);
        tombstones.push(Tombstones { offsets: start..offsets.end, cleaned_ms: now_ms });
    }
}
