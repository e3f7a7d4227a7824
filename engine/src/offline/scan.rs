//! Reads a segment's batches in bounded pieces, and finds its footing again after damage.

use std::ops::Range;
use std::path::Path;

use bytes::Bytes;

use super::Fault;
use crate::batch::{Batch, HEADER_BYTES, Header, Malformed};
use crate::disk::{self, File, Volume};
use crate::log::{Mark, Source, Walk};

const WINDOW_BYTES: u64 = 1 << 20;

/// A file with the journal's bytes laid over it. What neither has reads as zeros.
#[derive(Debug)]
pub struct Patched {
    file: Option<File>,
    file_length: u64,
    patches: Vec<(u64, Bytes)>,
    length: u64,
}

impl Patched {
    /// The file may be missing. Each patch comes with its position.
    pub fn open(volume: &Volume, path: &Path, patches: &[(u64, Bytes)]) -> disk::Result<Self> {
        let file = Source::open(volume, path)?.file;
        let file_length = file.as_ref().map_or(Ok(0), File::length)?;
        let length =
            patches.iter().map(|(at, bytes)| at.saturating_add(bytes.len() as u64)).fold(file_length, u64::max);
        Ok(Self { file, file_length, patches: patches.to_vec(), length })
    }

    /// `None` if there is no file.
    pub fn file_length(&self) -> Option<u64> {
        self.file.as_ref().map(|_| self.file_length)
    }

    fn read(&self, range: Range<u64>) -> disk::Result<Vec<u8>> {
        let mut bytes = match &self.file {
            Some(file) if range.start < self.file_length => file.read(range.clone())?.to_vec(),
            _ => Vec::new(),
        };
        bytes.resize((range.end - range.start) as usize, 0);
        for (at, patch) in &self.patches {
            let (from, to) = (range.start.max(*at), range.end.min(at.saturating_add(patch.len() as u64)));
            if from < to {
                bytes[(from - range.start) as usize..(to - range.start) as usize]
                    .copy_from_slice(&patch[(from - at) as usize..(to - at) as usize]);
            }
        }
        Ok(bytes)
    }

    /// The first position from this one on that the file or a patch has.
    fn skip_hole(&self, position: u64) -> u64 {
        let ahead = self.patches.iter().filter(|(at, patch)| at.saturating_add(patch.len() as u64) > position);
        let next = ahead.map(|(at, _)| position.max(*at)).min();
        if position < self.file_length { position } else { next.unwrap_or(self.length) }
    }
}

/// How the batches of a segment follow each other.
#[derive(Clone, Copy, Debug)]
pub enum Layout {
    /// Millrun's: they cover the offsets from `base` to `end` exactly. An unknown end is `u64::MAX`.
    Gapless { base: u64, end: Mark },
    /// Kafka's: offsets rise, with gaps; leader epochs vary; and zeros may follow the last batch.
    Loose,
}

#[derive(Debug)]
pub enum Found<'a> {
    /// A batch whose checksum and place are right, and its position.
    Batch(u64, Batch<'a>),
    /// Everything up to the next batch that can be trusted.
    Fault(Fault),
}

pub struct Scan<'a> {
    path: &'a Path,
    bytes: Patched,
    is_gapless: bool,
    at: Mark,
    end: Mark,
    window: Vec<u8>,
    window_start: u64,
}

impl<'a> Scan<'a> {
    pub fn new(path: &'a Path, mut bytes: Patched, layout: Layout) -> Self {
        let (is_gapless, offset, end) = match layout {
            Layout::Gapless { base, end } => (true, base, end),
            Layout::Loose => (false, 0, Mark { offset: u64::MAX, position: u64::MAX }),
        };
        bytes.length = bytes.length.min(end.position);
        Self { path, bytes, is_gapless, at: Mark { offset, position: 0 }, end, window: Vec::new(), window_start: 0 }
    }

    /// In a gapless segment, the batches and the faults' offsets together cover each offset once.
    pub fn step(&mut self) -> disk::Result<Option<Found<'_>>> {
        let at = self.at;
        if at.offset >= self.end.offset {
            return Ok(None);
        }
        let cause = match self.check(at)? {
            Ok(header) => {
                self.at = Mark { offset: header.end_offset(), position: at.position + header.size() as u64 };
                let batch = Batch::parse(self.peek(at.position, header.size())?);
                return Ok(Some(Found::Batch(at.position, batch.expect("it is still in the window"))));
            }
            Err(cause) => cause,
        };
        let resumed = self.resume()?;
        self.at = resumed.unwrap_or(self.end);
        if resumed.is_none() && self.end.offset == u64::MAX && self.find(at.position, |byte| byte != 0)?.is_none() {
            return Ok(None);
        }
        let offsets = Some(at.offset..self.at.offset).filter(|lost| !lost.is_empty() && lost.end != u64::MAX);
        Ok(Some(Found::Fault(Fault { offsets, ..Fault::at(self.path, at.position, cause) })))
    }

    /// The header of the batch at `at`, which is left in the window, or what is wrong with it.
    fn check(&mut self, at: Mark) -> disk::Result<Result<Header, String>> {
        let (walk, is_gapless, length) =
            (Walk { path: self.path, at, end: self.end }, self.is_gapless, self.bytes.length);
        let front = self.peek(at.position, HEADER_BYTES)?;
        let header = match Header::parse(front) {
            _ if front.iter().all(|&byte| byte == 0) => Err("the bytes are missing".into()),
            Err(cause) => Err(cause.to_string()),
            Ok(header) if at.position + header.size() as u64 > length => Err(Malformed::Truncated.to_string()),
            Ok(header) if !is_gapless && header.base_offset() < at.offset => Err("the offsets go backwards".into()),
            Ok(header) if !is_gapless => Ok(header),
            Ok(header) => {
                // Where the segment's size is unknown, it ends wherever its offsets do.
                let is_last = walk.end.position == u64::MAX && header.end_offset() == walk.end.offset;
                let end = Mark { position: at.position + header.size() as u64, ..walk.end };
                (if is_last { Walk { end, ..walk } } else { walk }).header(front).map_err(|damage| damage.cause)
            }
        };
        let Ok(header) = header else { return Ok(header) };
        let verified = Batch::parse(self.peek(at.position, header.size())?).and_then(|batch| batch.verify());
        Ok(verified.map(|()| header).map_err(|cause| cause.to_string()))
    }

    /// The first batch after the damaged one that can be trusted.
    fn resume(&mut self) -> disk::Result<Option<Mark>> {
        // Lengths come first, for as long as they lead to the offsets expected: a search also looks inside records,
        // whose values may themselves be batches.
        let mut at = self.at;
        while let Ok(header) = Header::parse(self.peek(at.position, HEADER_BYTES)?) {
            let base = if self.is_gapless { at.offset } else { header.base_offset() };
            let offset = base.saturating_add(header.end_offset() - header.base_offset());
            let next = Mark { offset, position: at.position + header.size() as u64 };
            if !self.is_gapless && header.base_offset() < at.offset && self.check(Mark { offset: 0, ..at })?.is_ok() {
                // The base offset before may be the wrong one, and then all that follow would seem to go backwards.
                return Ok(Some(Mark { offset: 0, ..at }));
            }
            if next.position == self.end.position && next.offset == self.end.offset {
                return Ok(None);
            }
            if self.base_offset_at(next.position)? != Some(next.offset) || next.offset <= self.at.offset {
                match self.confirmed(next.position)? {
                    // A wrong length may land on a later batch, past the one that the offsets lead to.
                    Some(found) => {
                        let expected = self.search(at.position..found.position, |mark| mark.offset == next.offset)?;
                        return Ok(expected.or(Some(found)));
                    }
                    None => break,
                }
            }
            if self.check(next)?.is_ok() {
                return Ok(Some(next));
            }
            at = next;
        }

        self.search(at.position..u64::MAX, |_| true)
    }

    /// The first wanted batch that starts after the start of `positions`, and before their end.
    fn search(
        &mut self,
        positions: std::ops::Range<u64>,
        is_wanted: impl Fn(&Mark) -> bool,
    ) -> disk::Result<Option<Mark>> {
        const MAGIC_AT: u64 = 16;
        let mut from = positions.start.saturating_add(MAGIC_AT);
        while let Some(magic) =
            self.find(from.saturating_add(1), |byte| byte == 2)?.filter(|magic| magic - MAGIC_AT < positions.end)
        {
            if let Some(found) = self.confirmed(magic - MAGIC_AT)?.filter(&is_wanted) {
                return Ok(Some(found));
            }
            from = magic;
        }
        Ok(None)
    }

    /// An intact batch here, if what follows it bears out its base offset, which has no checksum.
    fn confirmed(&mut self, position: u64) -> disk::Result<Option<Mark>> {
        let Ok(header) = Header::parse(self.peek(position, HEADER_BYTES)?) else { return Ok(None) };
        let (at, after) = (Mark { offset: header.base_offset(), position }, position + header.size() as u64);
        let lowest = self.at.offset + u64::from(self.is_gapless);
        if at.offset < lowest || at.offset > i64::MAX as u64 || after > self.bytes.length || header.codec().is_err() {
            return Ok(None);
        }
        // This is read around the window, which a search through noise would otherwise move at every turn.
        let following = self.bytes.read(after..self.bytes.length.min(after.saturating_add(HEADER_BYTES as u64)))?;
        let is_borne_out = following.iter().all(|&byte| byte == 0)
            || following.starts_with(&header.end_offset().to_be_bytes())
            || !self.is_gapless && Header::parse(&following).is_ok_and(|next| next.base_offset() > at.offset);
        Ok((is_borne_out && self.check(at)?.is_ok()).then_some(at))
    }

    fn base_offset_at(&mut self, position: u64) -> disk::Result<Option<u64>> {
        Ok(self.peek(position, size_of::<u64>())?.first_chunk().copied().map(u64::from_be_bytes))
    }

    fn find(&mut self, mut position: u64, wanted: impl Fn(u8) -> bool) -> disk::Result<Option<u64>> {
        const STRIDE: usize = 4096;
        loop {
            position = self.bytes.skip_hole(position);
            let bytes = self.peek(position, STRIDE)?;
            match bytes.iter().position(|&byte| wanted(byte)) {
                None if !bytes.is_empty() => position += bytes.len() as u64,
                found => return Ok(found.map(|index| position + index as u64)),
            }
        }
    }

    /// So many bytes, or as many as there are.
    fn peek(&mut self, position: u64, count: usize) -> disk::Result<&[u8]> {
        let end = position.saturating_add(count as u64).min(self.bytes.length);
        if position >= end {
            return Ok(&[]);
        }
        if position < self.window_start || end > self.window_start + self.window.len() as u64 {
            self.window =
                self.bytes.read(position..position.saturating_add(WINDOW_BYTES).clamp(end, self.bytes.length))?;
            self.window_start = position;
        }
        Ok(&self.window[(position - self.window_start) as usize..(end - self.window_start) as usize])
    }
}
