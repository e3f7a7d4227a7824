//! The last offset of each key in a stretch of a log, in a table of fixed size.
//!
//! Keys are known by a 128-bit hash under a secret, so no producer can make one key pass for another.

use std::ops::{ControlFlow, Range};

use siphasher::sip128::SipHasher13;

use super::Visitor;
use crate::batch::{Batch, Records};
use crate::log::Aborts;

/// The hash's two halves, and the offset after the key's last record. All zeros is vacant.
type Entry = [u64; 3];

pub struct Keys {
    hasher: SipHasher13,
    entries: Vec<Entry>,
    /// A fifth of the entries stay vacant, which keeps searches short.
    room: usize,
    noted: Range<u64>,
    tombstones: Option<Range<u64>>,
    /// Of the whole log, up to the end of the stretch.
    pub aborts: Aborts,
}

impl Keys {
    /// A table for the records at `offsets`, or for as many of the first as fit in `bytes_max`.
    pub fn new(offsets: Range<u64>, bytes_max: u64, secret: [u64; 2], aborts: Aborts) -> Self {
        let room = (bytes_max / size_of::<Entry>() as u64 * 4 / 5).min(offsets.end - offsets.start).max(1) as usize;
        let (hasher, entries) = (SipHasher13::new_with_keys(secret[0], secret[1]), vec![[0; 3]; room + room / 4 + 1]);
        Self { hasher, entries, room, noted: offsets.start..offsets.start, tombstones: None, aborts }
    }

    /// The offsets whose keys are all here.
    pub fn noted(&self) -> Range<u64> {
        self.noted.clone()
    }

    /// From the first tombstone among them to the last.
    pub fn tombstones(&self) -> Option<Range<u64>> {
        self.tombstones.clone()
    }

    /// Whether the key has a record after `offset`.
    pub fn supersedes(&self, key: &[u8], offset: u64) -> bool {
        self.entries[self.find(key).0][2] > offset + 1
    }

    /// Where the key's entry is or would go, and its hash.
    fn find(&self, key: &[u8]) -> (usize, [u64; 2]) {
        let hash: [u64; 2] = self.hasher.hash(key).as_u64().into();
        let mut index = (hash[0] % self.entries.len() as u64) as usize;
        while self.entries[index][2] != 0 && self.entries[index][..2] != hash {
            index = if index + 1 == self.entries.len() { 0 } else { index + 1 };
        }
        (index, hash)
    }
}

/// Breaks off at the first key that there is no room for.
impl Visitor for Keys {
    fn visit(&mut self, batch: Batch<'_>, records: Option<Records<'_>>) -> super::scan::Visited {
        for record in records.filter(|_| !self.aborts.hide(&batch.header)).into_iter().flatten() {
            let record = record?;
            let Some(key) = record.key.filter(|_| record.offset >= self.noted.end) else { continue };
            let ((index, [low, high]), after) = (self.find(key), record.offset + 1);
            if self.entries[index][2] == 0 {
                let Some(room) = self.room.checked_sub(1) else { return Ok(ControlFlow::Break(())) };
                self.room = room;
            }
            (self.entries[index], self.noted.end) = ([low, high, after], after);
            if record.value.is_none() {
                self.tombstones.get_or_insert(record.offset..after).end = after;
            }
        }
        self.noted.end = self.noted.end.max(batch.header.end_offset());
        Ok(ControlFlow::Continue(()))
    }

    fn looks_into(&self, offsets: &Range<u64>) -> bool {
        offsets.end > self.noted.end
    }
}
