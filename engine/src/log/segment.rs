//! One file of a log: what is known of it, and, until it is closed, what is on its way there.

use serde::{Deserialize, Serialize};

use super::{Index, LogId, Mark, Tail};
use crate::batch::Header;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SegmentId {
    pub log: LogId,
    pub base: u64,
    pub revision: u32,
}

impl SegmentId {
    /// Kafka's tools take the base offset from what precedes the first dot.
    pub fn file_name(&self, extension: &str) -> String {
        match self.revision {
            0 => format!("{:020}.{extension}", self.base),
            revision => format!("{:020}.{revision}.{extension}", self.base),
        }
    }

    /// The segment that a segment's or an index's file belongs to.
    pub fn from_file_name(log: LogId, name: &str) -> Option<Self> {
        let stem = name.strip_suffix(".log").or(name.strip_suffix(".index"))?;
        let (base, revision) = stem.split_once('.').unwrap_or((stem, "0"));
        Some(Self { log, base: base.parse().ok()?, revision: revision.parse().ok()? })
    }
}

/// A segment's batches cover the offsets `base..end` exactly, with no gap: where compaction or repair took
/// batches away, an empty one spans them. So a base offset, which has no checksum, can always be checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    pub base: u64,
    /// Rewriting a segment makes a new file, with a greater revision.
    pub revision: u32,
    pub end: u64,
    pub size: u64,
    /// -1 if no record has a timestamp.
    pub max_timestamp: i64,
    /// The broker's time at the first and the last append.
    pub first_append_ms: i64,
    pub last_append_ms: i64,
}

impl Default for Summary {
    fn default() -> Self {
        Self::empty(0)
    }
}

impl Summary {
    pub fn empty(base: u64) -> Self {
        Self { base, revision: 0, end: base, size: 0, max_timestamp: -1, first_append_ms: 0, last_append_ms: 0 }
    }

    pub fn id(&self, log: LogId) -> SegmentId {
        SegmentId { log, base: self.base, revision: self.revision }
    }

    pub fn start_mark(&self) -> Mark {
        Mark { offset: self.base, position: 0 }
    }

    pub fn end_mark(&self) -> Mark {
        Mark { offset: self.end, position: self.size }
    }

    /// The time that retention counts from.
    pub fn newest_ms(&self) -> i64 {
        if self.max_timestamp < 0 { self.last_append_ms } else { self.max_timestamp }
    }

    /// Takes in the batch that follows, and indexes it.
    pub fn add(&mut self, header: &Header, index: &mut Index, now_ms: i64) {
        index.add(self.end_mark(), self.max_timestamp);
        if self.size == 0 {
            self.first_append_ms = now_ms;
        }
        self.last_append_ms = now_ms;
        self.end = header.end_offset();
        self.size += header.size() as u64;
        self.max_timestamp = self.max_timestamp.max(header.max_timestamp());
    }
}

pub(crate) struct Segment {
    pub summary: Summary,
    /// `None` once the file is complete and synced.
    pub open: Option<Box<Open>>,
}

/// All of these are positions in the segment.
pub(crate) struct Open {
    pub tail: Tail,
    pub index: Index,
    /// A frame, perhaps still in flight, covers the bytes below this.
    pub framed: u64,
    /// A durable frame covers the bytes below this.
    pub committed: u64,
    /// The file has the bytes below this, which is a block boundary. It never gets a block twice.
    pub written: u64,
    pub synced: u64,
    /// `None` until this run has made sure that the file exists and holds nothing past `written`.
    pub allocated: Option<u64>,
}

impl Open {
    /// A segment that is durable up to the end of `tail`, and whose file has what comes before it.
    pub fn new(tail: Tail, index: Index) -> Box<Self> {
        let (written, end) = (tail.start(), tail.end());
        Box::new(Self { tail, index, framed: end, committed: end, written, synced: written, allocated: None })
    }

    /// Frees the memory below `position` that neither the file nor a frame still needs.
    pub fn release(&mut self, position: u64) {
        self.tail.release(position.min(self.written).min(self.framed));
    }
}

impl Segment {
    pub fn empty(base: u64) -> Self {
        Self { summary: Summary::empty(base), open: Some(Open::new(Tail::at(0), Index::default())) }
    }
}
