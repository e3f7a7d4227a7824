//! The ready messages of one priority: a cursor into their log, and those that have come back.
//!
//! Only a few messages near the front are in memory, and those can be dropped and read again at any time.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use crate::log::Ledger;
use crate::message::Message;

/// What a message in memory costs beyond its own bytes.
const OVERHEAD_BYTES: usize = 128;

#[derive(Clone, Debug)]
pub struct Stored {
    pub offset: u64,
    pub entered_ms: i64,
    pub message: Message,
}

impl Stored {
    pub(super) fn body_bytes(&self) -> u64 {
        self.message.parts().body.len() as u64
    }

    fn memory(&self) -> usize {
        self.message.size() + OVERHEAD_BYTES
    }
}

#[derive(Default)]
pub(super) struct Level {
    /// The first message that has never been taken, or the log's end.
    cursor: u64,
    end: u64,
    /// Those ahead of the cursor that were settled before a restart.
    skips: VecDeque<Range<u64>>,
    /// Messages below this were there at the restart, so someone may have seen them.
    recovered_end: u64,
    /// From a feed, and not to be delivered until they are durable.
    withheld: Range<u64>,
    returned: std::collections::BTreeSet<u64>,
    pub returns: BTreeMap<u64, u32>,
    pub ready: u64,
    pub ready_bytes: u64,
    /// When the first ready message expires, if it has been looked at.
    pub head_expires_ms: Option<i64>,
    /// Every ready message from the cursor to `ahead_end`.
    ahead: VecDeque<Stored>,
    ahead_end: u64,
    /// The last read that was made for a message behind the cursor.
    behind: Vec<Stored>,
    pub memory: usize,
}

impl Level {
    pub fn restore(ledger: &Ledger, end: u64) -> Self {
        let skips: VecDeque<_> = ledger.settled().collect();
        let ready = end.saturating_sub(skips.iter().map(|skip| skip.end - skip.start).sum());
        let (returns, ready_bytes) = (ledger.returns.clone(), ledger.bytes);
        let mut level = Self { end, recovered_end: end, skips, returns, ready, ready_bytes, ..Self::default() };
        level.move_cursor(0);
        level
    }

    /// The offset of the first ready message.
    pub fn head(&self) -> Option<u64> {
        let fresh = Some(self.cursor).filter(|cursor| *cursor < self.end && !self.withheld.contains(cursor));
        self.returned.first().copied().or(fresh)
    }

    pub fn withhold(&mut self, offsets: Range<u64>) {
        self.withheld = if self.withheld.is_empty() { offsets } else { self.withheld.start..offsets.end };
    }

    pub fn let_through(&mut self, until: u64) {
        self.withheld.start = self.withheld.start.max(until);
    }

    /// The offsets of the ready messages from `from` on, in order.
    pub fn ready_from(&self, from: u64) -> impl Iterator<Item = u64> {
        let starts = [self.cursor].into_iter().chain(self.skips.iter().map(|skip| skip.end));
        let ends = self.skips.iter().map(|skip| skip.start).chain([self.end]);
        self.returned.range(from..).copied().chain(starts.zip(ends).flat_map(move |(start, end)| start.max(from)..end))
    }

    /// Whether a ready message may have been delivered before.
    pub fn is_seen(&self, offset: u64) -> bool {
        offset < self.cursor.max(self.recovered_end)
    }

    /// Whether a message has never been taken.
    pub fn is_fresh(&self, offset: u64) -> bool {
        offset >= self.cursor
    }

    pub fn find(&self, offset: u64) -> Option<&Stored> {
        match self.ahead.front() {
            Some(front) if front.offset == offset => Some(front),
            _ => self.behind.binary_search_by_key(&offset, |stored| stored.offset).ok().map(|at| &self.behind[at]),
        }
    }

    /// Takes the first ready message, which must be in memory.
    pub fn take_head(&mut self) -> Stored {
        let stored = match self.returned.pop_first() {
            // Copied, or scattered messages on their way to a slow consumer would each keep a batch in memory.
            Some(offset) => {
                self.find(offset).map(|found| Stored { message: Message::copy_of(found.message.parts()), ..*found })
            }
            None => self.ahead.pop_front().inspect(|stored| {
                self.memory -= stored.memory();
                self.move_cursor(stored.offset + 1);
            }),
        };
        let stored = stored.expect("the head was found");
        self.ready -= 1;
        self.ready_bytes = if self.ready == 0 { 0 } else { self.ready_bytes.saturating_sub(stored.body_bytes()) };
        self.head_expires_ms = None;
        stored
    }

    pub fn give_back(&mut self, offset: u64, body_bytes: u64) {
        self.returned.insert(offset);
        (self.ready, self.ready_bytes, self.head_expires_ms) = (self.ready + 1, self.ready_bytes + body_bytes, None);
    }

    pub fn grow(&mut self, count: u64, body_bytes: u64) {
        (self.end, self.ready, self.ready_bytes) =
            (self.end + count, self.ready + count, self.ready_bytes + body_bytes);
    }

    /// Whether messages appended now could be kept without leaving a gap.
    pub fn is_caught_up(&self) -> bool {
        self.ahead_end == self.end
    }

    /// Takes in all that the log has in `offsets`. Returns the offsets that turn out to have no message, as after a
    /// repair, if that is where a reader stands.
    pub fn load(&mut self, offsets: Range<u64>, mut messages: Vec<Stored>) -> Option<Range<u64>> {
        if offsets.start < self.cursor {
            self.memory -= self.behind.iter().map(Stored::memory).sum::<usize>();
            messages.retain(|stored| stored.offset < self.cursor);
            self.memory += messages.iter().map(Stored::memory).sum::<usize>();
            self.behind = messages;
            return None;
        }
        for stored in messages.into_iter().filter(|stored| stored.offset >= offsets.start) {
            if stored.offset > self.ahead_end {
                return self.pass_over(stored.offset);
            } else if stored.offset == self.ahead_end {
                self.memory += stored.memory();
                self.ahead_end = self.past_skips(stored.offset + 1);
                self.ahead.push_back(stored);
            }
        }
        self.pass_over(offsets.end)
    }

    fn pass_over(&mut self, until: u64) -> Option<Range<u64>> {
        let until = self.skips.front().map_or(until, |skip| skip.start.min(until));
        let missing = Some(self.cursor..until).filter(|missing| self.ahead.is_empty() && !missing.is_empty())?;
        self.ready -= missing.end - missing.start;
        self.move_cursor(until);
        Some(missing)
    }

    /// Takes every ready message, and returns their offsets.
    pub fn purge(&mut self) -> impl Iterator<Item = Range<u64>> + use<> {
        let (fresh, returned) = (self.cursor..self.end, std::mem::take(&mut self.returned));
        self.returns.retain(|offset, _| !fresh.contains(offset) && !returned.contains(offset));
        self.skips.clear();
        self.move_cursor(self.end);
        self.unload();
        (self.ready, self.ready_bytes, self.head_expires_ms) = (0, 0, None);
        returned.into_iter().map(|offset| offset..offset + 1).chain([fresh])
    }

    pub fn unload(&mut self) {
        (self.ahead, self.behind, self.memory) = Default::default();
        self.ahead_end = self.cursor;
    }

    fn past_skips(&self, offset: u64) -> u64 {
        self.skips.binary_search_by_key(&offset, |skip| skip.start).map_or(offset, |at| self.skips[at].end)
    }

    fn move_cursor(&mut self, offset: u64) {
        self.cursor = self.skips.pop_front_if(|skip| skip.start <= offset).map_or(offset, |skip| skip.end);
        self.ahead_end = self.ahead_end.max(self.cursor);
    }
}
