//! The newest bytes of a segment, in memory. The same pages are written to the file and sent to readers.

use std::collections::VecDeque;
use std::ops::Range;

use bytes::Bytes;

use super::Mark;
use crate::disk::{BLOCK, Buffer, block_floor};

const PAGE_BYTES_MAX: usize = 64 << 10;

pub(crate) struct Tail {
    /// Whole blocks that no longer change, each with its position.
    pages: VecDeque<(u64, Bytes)>,
    tip_position: u64,
    tip: Tip,
    /// Where each batch starts, for those wholly in memory that were appended in this run.
    batches: VecDeque<Mark>,
    /// Bytes appended since the last cut. Pages grow with it, so a quiet log never holds a large one.
    run_bytes: usize,
}

enum Tip {
    /// Less than a block, which is all that an idle log keeps.
    Remainder(Vec<u8>),
    Page(Buffer),
}

impl Tail {
    pub fn at(position: u64) -> Self {
        assert!(position.is_multiple_of(BLOCK), "a tail starts on a block");
        let tip = Tip::Remainder(Vec::new());
        Self { pages: VecDeque::new(), tip_position: position, tip, batches: VecDeque::new(), run_bytes: 0 }
    }

    pub fn start(&self) -> u64 {
        self.pages.front().map_or(self.tip_position, |(position, _)| *position)
    }

    pub fn end(&self) -> u64 {
        self.tip_position + self.tip().len() as u64
    }

    pub fn push_batch(&mut self, offset: u64, header: &[u8], body: &[u8]) {
        self.batches.push_back(Mark { offset, position: self.end() });
        self.push(header);
        self.push(body);
    }

    pub fn push(&mut self, mut bytes: &[u8]) {
        self.run_bytes += bytes.len();
        while !bytes.is_empty() {
            match &mut self.tip {
                Tip::Remainder(remainder) if remainder.len() + bytes.len() < BLOCK as usize => {
                    return remainder.extend_from_slice(bytes);
                }
                Tip::Remainder(remainder) => {
                    let mut page = Buffer::with_capacity(self.run_bytes.min(PAGE_BYTES_MAX).next_power_of_two());
                    page.extend_from_slice(remainder);
                    self.tip = Tip::Page(page);
                }
                Tip::Page(page) => {
                    let (now, later) = bytes.split_at(bytes.len().min(page.capacity() - page.len()));
                    page.extend_from_slice(now);
                    bytes = later;
                    if page.len() == page.capacity() {
                        self.freeze();
                    }
                }
            }
        }
    }

    /// A range of whole blocks, as direct I/O wants them.
    pub fn cut(&mut self, blocks: Range<u64>) -> Vec<Bytes> {
        if blocks.end > self.tip_position {
            self.freeze();
        }
        self.run_bytes = 0;
        self.share(blocks)
    }

    fn freeze(&mut self) {
        let whole = block_floor(self.tip().len() as u64) as usize;
        let remainder = Tip::Remainder(self.tip()[whole..].to_vec());
        if let Tip::Page(mut page) = std::mem::replace(&mut self.tip, remainder)
            && whole > 0
        {
            page.truncate(whole);
            self.pages.push_back((self.tip_position, page.freeze()));
            self.tip_position += whole as u64;
        }
    }

    /// Drops the pages that lie wholly below `position`.
    pub fn release(&mut self, position: u64) {
        while self.pages.pop_front_if(|(start, page)| *start + page.len() as u64 <= position).is_some() {}
        let start = self.start();
        self.batches.drain(..self.batches.partition_point(|mark| mark.position < start));
        if self.pages.is_empty() {
            self.pages.shrink_to(4);
            self.batches.shrink_to(2 * self.batches.len());
        }
    }

    pub fn parts(&self, range: Range<u64>) -> impl Iterator<Item = &[u8]> {
        let pages = self.pages_in(range.clone()).map(|(page, part)| &page[part]);
        pages.chain([&self.tip()[overlap(self.tip_position, self.tip(), &range)]])
    }

    /// `range` as references to the pages. Only what lies in the tip is copied.
    pub fn share(&self, range: Range<u64>) -> Vec<Bytes> {
        let tip = &self.tip()[overlap(self.tip_position, self.tip(), &range)];
        let pages = self.pages_in(range).map(|(page, part)| page.slice(part));
        pages.chain((!tip.is_empty()).then(|| Bytes::copy_from_slice(tip))).collect()
    }

    /// The bytes of the batch that holds `offset` and of those after it that fit in `max_bytes`, none from `limit`
    /// on; and the offset after them, unless they reach the end. `None` if that batch is not in memory.
    pub fn span(&self, offset: u64, max_bytes: u64, limit: u64) -> Option<(Range<u64>, Option<u64>)> {
        let first = self.batches.partition_point(|mark| mark.offset <= offset).checked_sub(1)?;
        let boundary = |index: usize| self.batches.get(index).map_or(self.end(), |mark| mark.position);
        let (start, reach) = (boundary(first), boundary(first).saturating_add(max_bytes));
        let mut last = self.batches.partition_point(|mark| mark.offset < limit);
        if reach < boundary(last) {
            last = (self.batches.partition_point(|mark| mark.position <= reach) - 1).max(first + 1);
        }
        Some((start..boundary(last), self.batches.get(last).map(|mark| mark.offset)))
    }

    fn pages_in(&self, range: Range<u64>) -> impl Iterator<Item = (&Bytes, Range<usize>)> {
        assert!(range.is_empty() || self.start() <= range.start && range.end <= self.end(), "the range is in memory");
        let first = self.pages.partition_point(|(position, page)| position + page.len() as u64 <= range.start);
        let parts = self.pages.range(first..).map(move |(position, page)| (page, overlap(*position, page, &range)));
        parts.take_while(|(_, part)| !part.is_empty())
    }

    fn tip(&self) -> &[u8] {
        match &self.tip {
            Tip::Remainder(bytes) => bytes,
            Tip::Page(page) => page,
        }
    }
}

/// The part of `bytes`, which start at `position`, that lies in `range`.
fn overlap(position: u64, bytes: &[u8], range: &Range<u64>) -> Range<usize> {
    let within = |point: u64| point.saturating_sub(position).min(bytes.len() as u64) as usize;
    within(range.start).min(within(range.end))..within(range.end)
}
