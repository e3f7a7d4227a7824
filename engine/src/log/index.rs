//! A segment's sparse index, by offset and by time. It is only ever a hint, and can be rebuilt from the segment.
//!
//! When it fills up it drops every other entry, so it is small enough to ride in the log's image whatever the
//! segment's size. That is what spares a restart from scanning the active segments.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::Summary;
use crate::sealed;

const MAGIC: &[u8] = b"MRINDEX1";
const ENTRIES_MAX: usize = 2048;
const SPACING_BYTES_MIN: u64 = 32 << 10;

/// A boundary between batches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark {
    pub offset: u64,
    pub position: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Entry {
    mark: Mark,
    /// The greatest timestamp before the mark.
    timestamp_before: i64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Index {
    entries: Vec<Entry>,
    halvings: u8,
}

impl Index {
    pub(super) fn add(&mut self, mark: Mark, timestamp_before: i64) {
        let last = self.entries.last().map_or(0, |entry| entry.mark.position);
        if mark.position.saturating_sub(last) >> self.halvings.min(32) < SPACING_BYTES_MIN {
            return;
        }
        if self.entries.len() >= ENTRIES_MAX {
            self.entries = self.entries.iter().copied().step_by(2).collect();
            self.halvings = self.halvings.saturating_add(1);
        }
        self.entries.push(Entry { mark, timestamp_before });
    }

    /// The marks between which the batch that holds `offset` starts.
    pub fn around(&self, segment: &Summary, offset: u64) -> (Mark, Mark) {
        let after = self.entries.partition_point(|entry| entry.mark.offset <= offset);
        (self.before(segment, after), self.entries.get(after).map_or(segment.end_mark(), |entry| entry.mark))
    }

    /// A mark before which every record is older than `timestamp`.
    pub fn before_time(&self, segment: &Summary, timestamp: i64) -> Mark {
        self.before(segment, self.entries.partition_point(|entry| entry.timestamp_before < timestamp))
    }

    fn before(&self, segment: &Summary, entry: usize) -> Mark {
        self.entries[..entry].last().map_or(segment.start_mark(), |entry| entry.mark)
    }

    pub fn encode(&self, segment: &Summary) -> Bytes {
        sealed::encode(MAGIC, &(segment.start_mark(), segment.end_mark(), self))
    }

    /// Each mark, with the greatest timestamp before it.
    pub fn entries(&self) -> impl Iterator<Item = (Mark, i64)> {
        self.entries.iter().map(|entry| (entry.mark, entry.timestamp_before))
    }

    /// A file's index, after the two ends of the segment that it says it describes.
    pub fn unseal(bytes: &[u8]) -> Option<(Mark, Mark, Self)> {
        sealed::decode(MAGIC, bytes)
    }

    /// `None` if the file is damaged, or describes other contents.
    pub fn decode(bytes: &[u8], segment: &Summary) -> Option<Self> {
        let (start, end, index) = Self::unseal(bytes)?;
        let marks = [start].into_iter().chain(index.entries.iter().map(|entry| entry.mark)).chain([end]);
        let in_order = marks.is_sorted_by(|a, b| a.offset <= b.offset && a.position <= b.position);
        (in_order && (start, end) == (segment.start_mark(), segment.end_mark())).then_some(index)
    }
}
