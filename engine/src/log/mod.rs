//! A log: record batches at consecutive offsets, in segments. This is its state in memory; the shard does its I/O.

pub(crate) mod compact;
mod image;
mod index;
mod ledger;
mod producers;
mod segment;
mod tail;
mod transactions;
mod walk;

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use compact::{Cleaned, Tombstones};
pub use image::{Image, Outline, Unfinished};
pub use index::{Index, Mark};
pub use ledger::Ledger;
pub use producers::{ProducerState, Producers};
pub(crate) use segment::{Open, Segment};
pub use segment::{SegmentId, Summary};
pub(crate) use tail::Tail;
pub use transactions::{Aborted, Aborts, Transactions};
pub use walk::{Source, Walk};

use crate::batch::{Header, Marker, Owner, Producer, Valid};
use crate::catalog::TopicConfig;
use crate::disk::{BLOCK, block_floor};
use crate::routing::QueueId;
use crate::txn::Joining;

/// Never reused, so nothing left of a deleted log can be taken for a new one's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LogId(pub u64);

/// The log of a queue's level `n` is the queue's own id plus `n + 1` times this.
const LEVEL_STEP: u64 = 10u64.pow(15);

impl QueueId {
    pub fn log(self, level: u8) -> LogId {
        LogId(self.0 + (u64::from(level) + 1) * LEVEL_STEP)
    }
}

impl LogId {
    /// The id that the catalog gave out for it, which all the logs of one queue share.
    pub fn family(self) -> u64 {
        self.0 % LEVEL_STEP
    }

    /// The queue and level that it holds, unless it is a topic's or the engine's.
    pub fn queue(self) -> Option<(QueueId, u8)> {
        Some((QueueId(self.family()), (self.0 / LEVEL_STEP).checked_sub(1)?.try_into().ok()?))
    }
}

impl fmt::Display for LogId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The offsets that a reader may ask for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Bounds {
    pub start: u64,
    /// The offset after the last durable record.
    pub end: u64,
}

/// Which records a reader is to see.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isolation {
    Uncommitted,
    /// None at or after the first of an open transaction, and with word of which were aborted.
    Committed,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AppendError {
    #[error("there is no such partition")]
    Unknown,
    #[error("the partition is damaged and needs `millrun repair`")]
    Damaged,
    #[error("the disk is full, or at the --disk limit")]
    Full,
    #[error("the batch is larger than segment.bytes")]
    ExceedsSegment,
    #[error("a later epoch of this producer has written here")]
    StaleEpoch,
    #[error("the batch is out of order: expected sequence {expected}")]
    OutOfOrder { expected: i32 },
    #[error("the batch is not part of its producer's transaction")]
    OutsideTransaction,
}

pub(crate) struct Log {
    pub id: LogId,
    pub config: Arc<TopicConfig>,
    pub bounds: Bounds,
    /// Never empty. The last is the active one; any others that are still open are on their way to being closed.
    pub segments: VecDeque<Segment>,
    pub producers: Producers,
    pub transactions: Transactions,
    pub cleaned: Cleaned,
    /// Empty unless the log is a queue's, or a feed has used it.
    pub ledger: Ledger,
    /// What has changed in it since the last commit.
    pub unjournalled: Option<Box<Ledger>>,
}

impl Log {
    pub fn empty(id: LogId, config: Arc<TopicConfig>) -> Self {
        let segments = VecDeque::from([Segment::empty(0)]);
        let (bounds, producers, transactions, cleaned, ledger, unjournalled) = Default::default();
        Self { id, config, bounds, segments, producers, transactions, cleaned, ledger, unjournalled }
    }

    pub fn restore(outline: Outline, config: Arc<TopicConfig>) -> Self {
        let closed = outline.closed.into_iter().map(|summary| Segment { summary, open: None });
        let open = outline.unfinished.into_iter().map(|segment| {
            let mut tail = Tail::at(segment.journalled_from);
            tail.push(&segment.journalled);
            Segment { summary: segment.summary, open: Some(Open::new(tail, segment.index)) }
        });
        let segments = closed.chain(open).collect();
        let mut log = Self {
            segments,
            producers: outline.producers,
            transactions: outline.transactions,
            cleaned: outline.cleaned,
            ledger: outline.ledger,
            ..Self::empty(outline.id, config)
        };
        log.bounds = Bounds { start: outline.start, end: log.next_offset() };
        log.transactions.trim(outline.start);
        log
    }

    pub fn active(&self) -> &Summary {
        &self.segments.back().expect("a log has an active segment").summary
    }

    pub fn next_offset(&self) -> u64 {
        self.active().end
    }

    /// The last stable offset: every record below it is durable, and no open transaction's.
    pub fn stable(&self) -> u64 {
        self.transactions.first_open().unwrap_or(u64::MAX).clamp(self.bounds.start, self.bounds.end)
    }

    /// Where a reader must stop.
    pub fn limit(&self, isolation: Isolation) -> u64 {
        if isolation == Isolation::Committed { self.stable() } else { self.bounds.end }
    }

    pub fn size(&self) -> u64 {
        self.segments.iter().map(|segment| segment.summary.size).sum()
    }

    /// The segment that holds `offset`. If that has been deleted, the next one; past the end, the active one.
    pub fn holding(&self, offset: u64) -> &Segment {
        let index = self.segments.partition_point(|segment| segment.summary.end <= offset);
        &self.segments[index.min(self.segments.len() - 1)]
    }

    pub fn has(&self, segment: SegmentId) -> bool {
        self.holding(segment.base).summary.id(self.id) == segment
    }

    /// Whether the active segment's file is longer than its data needs.
    pub fn is_preallocated(&self) -> bool {
        let active = self.segments.back().and_then(|segment| segment.open.as_ref());
        active.is_some_and(|open| open.allocated > Some(block_floor(open.tail.end())))
    }

    /// Notes that a segment's file is complete and synced.
    pub fn close(&mut self, base: u64) {
        if let Some(segment) = self.segments.iter_mut().rev().find(|segment| segment.summary.base == base) {
            segment.open = None;
        }
    }

    /// The segment that starts at `base`, if it is still here and open.
    pub fn open_at(&mut self, base: u64) -> Option<(&Summary, &mut Open)> {
        let Segment { summary, open } = self.segments.iter_mut().rev().find(|segment| segment.summary.base <= base)?;
        Some((&*summary, open.as_deref_mut()?)).filter(|_| summary.base == base)
    }

    /// The open segments, oldest first. They close in order, so these are the last ones.
    pub fn open_segments(&mut self) -> impl Iterator<Item = (&Summary, &mut Open)> {
        let first = self.segments.partition_point(|segment| segment.open.is_none());
        self.segments.range_mut(first..).filter_map(|Segment { summary, open }| Some((&*summary, open.as_deref_mut()?)))
    }

    /// Takes a producer's batch, which must be in the owner's transaction or, without one, in none.
    /// Returns its base offset, which for a repeated batch is the one that it already has.
    pub fn append(
        &mut self,
        batch: Valid,
        transaction: Option<(Owner, Joining)>,
        now_ms: i64,
    ) -> Result<u64, AppendError> {
        let (owner, joining) = transaction.unzip();
        if batch.header.owner() != owner {
            return Err(AppendError::OutsideTransaction);
        }
        if joining == Some(Joining::Implied) {
            self.producers.check_start(&batch.header, &self.transactions)?;
        }
        if batch.header.size() as u64 > self.config.segment_bytes {
            return Err(AppendError::ExceedsSegment);
        }
        if let Some(offset) = self.producers.check(&batch.header)? {
            return Ok(offset);
        }
        let is_in_transaction = |producer: Producer| self.transactions.open_since(producer.id).is_some();
        if !batch.header.is_transactional() && batch.header.producer().is_some_and(is_in_transaction) {
            return Err(AppendError::OutsideTransaction);
        }
        let header = self.push(batch, now_ms);
        self.producers.add(&header, now_ms);
        self.transactions.add(&header);
        Ok(header.base_offset())
    }

    /// Ends the producer's transaction, and returns the marker's size. `None` if it has none open here.
    pub fn mark(&mut self, marker: Marker, now_ms: i64) -> Option<u64> {
        self.transactions.open_since(marker.owner.id)?;
        let header = self.push(marker.batch(now_ms), now_ms);
        self.transactions.end(marker, header.base_offset());
        Some(header.size() as u64)
    }

    /// Takes a batch that the engine has made, unchecked. Returns its header, placed.
    pub fn push(&mut self, mut batch: Valid, now_ms: i64) -> Header {
        let active = self.active();
        if active.size + batch.header.size() as u64 > self.config.segment_bytes
            || now_ms - active.first_append_ms > self.config.roll_ms(self.id)
        {
            self.roll();
        }
        let Some(Segment { summary, open: Some(open) }) = self.segments.back_mut() else {
            unreachable!("the active segment is open")
        };
        let offset = summary.end;
        batch.header.place(offset);
        open.tail.push_batch(offset, batch.header.as_bytes(), &batch.body);
        summary.add(&batch.header, &mut open.index, now_ms);
        batch.header
    }

    /// Starts a new segment, unless the active one is empty.
    pub fn roll(&mut self) {
        if self.active().size > 0 {
            self.segments.push_back(Segment::empty(self.next_offset()));
        }
    }

    /// Moves the start up to `offset`, which is durable, and hands over the segments that lie wholly below it.
    pub fn trim(&mut self, offset: u64) -> Vec<Segment> {
        assert!(offset <= self.bounds.end, "only durable records are trimmed");
        self.bounds.start = self.bounds.start.max(offset);
        self.transactions.trim(self.bounds.start);
        if self.bounds.start == self.next_offset() {
            self.roll();
        }
        let kept = self.segments.partition_point(|segment| segment.summary.base <= self.bounds.start);
        self.segments.drain(..kept.saturating_sub(1)).collect()
    }

    /// Changes the ledger, now and in the next commit.
    pub fn note(&mut self, note: &Ledger) {
        self.ledger.merge(note);
        self.unjournalled.get_or_insert_default().merge(note);
        if self.ledger.bytes > 0 && self.ledger.covers(0..self.next_offset()) {
            // A torn commit or a repair can leave the count too high.
            self.note(&self.ledger.next_note(0));
        }
    }

    /// Whether the active segment has enough for a file, but will most likely be settled before it needs one.
    pub fn is_nearly_settled(&self) -> bool {
        let Summary { base, end, size, .. } = *self.active();
        size >= BLOCK && self.ledger.covers(0..end - (end - base) / 4)
    }

    /// Hands over the segments of which every record is settled and durable. This may leave gaps between the others.
    pub fn drop_settled(&mut self, active_too: bool) -> Vec<Segment> {
        let is_done = |log: &Self, summary: &Summary| {
            summary.end <= log.bounds.end && log.ledger.covers(summary.base..summary.end)
        };
        if active_too && is_done(self, self.active()) {
            self.roll();
        }
        let reach = self.segments.partition_point(|segment| segment.summary.end <= self.ledger.reach());
        let mut dropped = Vec::new();
        for at in (0..reach.min(self.segments.len() - 1)).rev() {
            if is_done(self, &self.segments[at].summary) {
                dropped.extend(self.segments.remove(at));
            }
        }
        self.bounds.start = self.bounds.start.max(self.segments[0].summary.base);
        dropped
    }

    /// Where the log would start if retention were applied now. It takes whole segments only, and none that an open
    /// transaction keeps from being read.
    pub fn retained_from(&self, now_ms: i64) -> u64 {
        let (mut start, mut size) = (self.bounds.start, self.size());
        for Segment { summary, .. } in self.segments.iter().take_while(|_| self.config.deletes) {
            size -= summary.size;
            let too_old = self.config.retention_ms.is_some_and(|ms| now_ms.saturating_sub(summary.newest_ms()) > ms);
            let too_much = self.config.retention_bytes.is_some_and(|bytes| size >= bytes);
            if !(too_old || too_much) || summary.end > self.stable() {
                break;
            }
            start = start.max(summary.end);
        }
        start
    }

    pub fn image(&self) -> Image {
        let Some(Segment { summary, open: Some(open) }) = self.segments.back() else {
            unreachable!("the active segment is open")
        };
        Image {
            start: self.bounds.start,
            closed: self.segments.range(..self.segments.len() - 1).map(|segment| segment.summary).collect(),
            active: *summary,
            index: open.index.clone(),
            remainder: open.tail.parts(block_floor(summary.size)..summary.size).collect::<Vec<_>>().concat().into(),
            producers: self.producers.clone(),
            transactions: self.transactions.clone(),
            cleaned: self.cleaned.clone(),
            ledger: self.ledger.clone(),
        }
    }
}
