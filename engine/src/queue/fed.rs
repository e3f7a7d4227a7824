//! What a log's ledger remembers of feeds: in a topic, how far each has got; in a queue, which records have come.
//!
//! A position moves only after its records are durable in their queues, so a crash sends some of them again, and the
//! queues' receipts drop those. A receipt lists the very offsets that came, and not just the highest: bindings may have
//! changed meanwhile, and a record that now goes to another queue must not pass there for a repeat.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::log::LogId;
use crate::routing::{Feed, FeedId};

pub(crate) const UNBOUND: &str = "the exchange has no bindings";

/// One partition, as one feed reads it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Source {
    pub feed: FeedId,
    pub log: LogId,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Position {
    /// Every record below it is durable in its queues.
    pub offset: u64,
    /// How many offsets below it were deleted before the feed came to them.
    pub missed: u64,
    /// How many records below it matched no queue.
    pub unrouted: u64,
}

#[derive(Clone, Debug)]
pub struct FeedStatus {
    pub feed: Arc<Feed>,
    pub partitions: Vec<FeedPartition>,
    /// What it waits for, if that is not more records.
    pub paused: Option<String>,
}

#[derive(Clone, Copy, Debug)]
pub struct FeedPartition {
    pub partition: u32,
    pub log: LogId,
    /// While a queue is full, its offset is that of the first record that waits.
    pub position: Position,
}

/// Merging is a union, as for the rest of a ledger.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fed {
    pub positions: BTreeMap<FeedId, Position>,
    taken: BTreeMap<Source, Taken>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Taken {
    /// No offset from here on has come.
    reach: u64,
    /// By the end of the receiving log once it had them, so that a torn commit takes its receipts with it.
    receipts: BTreeMap<u64, Receipt>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Receipt {
    span: Range<u64>,
    /// Pairs of varints: offsets to pass over, and then offsets that came.
    runs: Bytes,
}

impl Receipt {
    fn new(offsets: impl Iterator<Item = u64>) -> Option<Self> {
        let mut offsets = offsets.peekable();
        let start = *offsets.peek()?;
        let (mut end, mut runs) = (start, Vec::new());
        while let Some(first) = offsets.next() {
            let gap = first - end;
            end = first + 1;
            while offsets.next_if_eq(&end).is_some() {
                end += 1;
            }
            runs = postcard::to_extend(&(gap, end - first), runs).expect("encoding into memory cannot fail");
        }
        Some(Self { span: start..end, runs: runs.into() })
    }

    fn offsets(&self) -> impl Iterator<Item = u64> {
        let (mut end, mut rest) = (self.span.start, &self.runs[..]);
        let runs = std::iter::from_fn(move || {
            let (gap, count): (u64, u64);
            ((gap, count), rest) = postcard::take_from_bytes(rest).ok()?;
            let start = end.saturating_add(gap);
            end = start.saturating_add(count);
            Some(start..end)
        });
        runs.flatten()
    }
}

impl Fed {
    pub(crate) fn position(feed: FeedId, position: Position) -> Self {
        Self { positions: [(feed, position)].into(), ..Self::default() }
    }

    /// Says that these `offsets`, which rise, have brought the receiving log to `end`.
    pub(crate) fn receipt(source: Source, offsets: impl Iterator<Item = u64>, end: u64) -> Self {
        let taken = |receipt: Receipt| (source, Taken { reach: receipt.span.end, receipts: [(end, receipt)].into() });
        Self { taken: Receipt::new(offsets).map(taken).into_iter().collect(), ..Self::default() }
    }

    /// The offsets in `span` that have come already.
    pub(crate) fn repeats(&self, source: Source, span: Range<u64>) -> BTreeSet<u64> {
        let taken = self.taken.get(&source).filter(|taken| taken.reach > span.start);
        let receipts = taken.into_iter().flat_map(|taken| taken.receipts.values());
        let near = receipts.filter(|receipt| receipt.span.start < span.end && span.start < receipt.span.end);
        near.flat_map(Receipt::offsets).filter(|offset| span.contains(offset)).collect()
    }

    /// Those from which there are receipts.
    pub fn sources(&self) -> impl Iterator<Item = Source> {
        self.taken.keys().copied()
    }

    /// Drops the receipts for records below `floor`, which will never be sent again.
    pub(crate) fn forget(&mut self, source: Source, floor: u64) {
        let Some(taken) = self.taken.get_mut(&source) else { return };
        taken.receipts.retain(|_, receipt| receipt.span.end > floor);
        if taken.receipts.is_empty() {
            self.taken.remove(&source);
        }
    }

    pub fn merge(&mut self, note: &Self) {
        for (&feed, &position) in &note.positions {
            let known = self.positions.entry(feed).or_default();
            *known = position.max(*known);
        }
        for (&source, more) in &note.taken {
            let taken = self.taken.entry(source).or_default();
            taken.reach = taken.reach.max(more.reach);
            taken.receipts.extend(more.receipts.iter().map(|(&end, receipt)| (end, receipt.clone())));
        }
    }

    /// Forgets whatever lay at or after `end` in this log.
    pub fn truncate(&mut self, end: u64) {
        self.positions.values_mut().for_each(|position| position.offset = position.offset.min(end));
        self.taken.retain(|_, taken| {
            taken.receipts.retain(|&reached, _| reached <= end);
            !taken.receipts.is_empty()
        });
    }
}
