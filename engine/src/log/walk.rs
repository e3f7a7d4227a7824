//! Steps through a segment's batches, checking what their checksums leave out.

use std::ops::Range;
use std::path::Path;

use bytes::Bytes;

use super::Mark;
use crate::batch::{Batch, HEADER_BYTES, Header, Malformed};
use crate::disk::{self, Access, File, Volume};
use crate::{Damage, Error};

const SCAN_BYTES: u64 = 1 << 20;

/// A position in a segment, from which every batch must follow on from the last.
#[derive(Clone, Copy, Debug)]
pub struct Walk<'a> {
    pub path: &'a Path,
    pub at: Mark,
    pub end: Mark,
}

impl Walk<'_> {
    pub fn is_done(&self) -> bool {
        self.at == self.end
    }

    pub fn damage(&self, cause: impl ToString) -> Damage {
        let offsets = self.at.offset..self.end.offset;
        Damage { path: self.path.to_owned(), position: self.at.position, offsets, cause: cause.to_string() }
    }

    /// The header at the front of `bytes`, if it fits where the walk stands.
    pub fn header(&self, bytes: &[u8]) -> Result<Header, Damage> {
        let header = Header::parse(bytes).map_err(|cause| self.damage(cause))?;
        let after = self.after(&header);
        let follows = header.base_offset() == self.at.offset && header.leader_epoch() == 0;
        let inside = after == self.end || (after.offset < self.end.offset && after.position < self.end.position);
        if follows && inside {
            Ok(header)
        } else {
            Err(self.damage("a batch's offsets or length do not fit its place"))
        }
    }

    /// The whole batch at the front of `bytes`, checked.
    pub fn batch<'b>(&self, bytes: &'b [u8]) -> Result<Batch<'b>, Damage> {
        self.header(bytes)?;
        Batch::parse(bytes).and_then(|batch| batch.verify().map(|()| batch)).map_err(|cause| self.damage(cause))
    }

    pub fn step(&mut self, header: &Header) {
        self.at = self.after(header);
    }

    fn after(&self, header: &Header) -> Mark {
        Mark { offset: header.end_offset(), position: self.at.position.saturating_add(header.size() as u64) }
    }

    /// Checks and visits each batch to the end, reading in bounded pieces. After an error the walk stands at it.
    pub fn scan(
        &mut self,
        source: &Source,
        mut visit: impl FnMut(Batch<'_>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.scan_while(source, |batch| visit(batch).map(|()| true))
    }

    /// Like [`Self::scan`], but stops at the first batch for which `visit` gives false.
    pub fn scan_while(
        &mut self,
        source: &Source,
        mut visit: impl FnMut(Batch<'_>) -> Result<bool, Error>,
    ) -> Result<(), Error> {
        let mut wanted = SCAN_BYTES;
        while !self.is_done() {
            let range = self.at.position..self.end.position.min(self.at.position.saturating_add(wanted));
            let bytes = source.read(range.clone())?;
            let is_last = range.end == self.end.position || (bytes.len() as u64) < range.end - range.start;
            let mut rest = &bytes[..];
            while !self.is_done() {
                let size = if rest.len() < HEADER_BYTES { HEADER_BYTES } else { self.header(rest)?.size() };
                if size > rest.len() {
                    if is_last {
                        return Err(self.damage(Malformed::Truncated).into());
                    }
                    wanted = SCAN_BYTES.max(size as u64);
                    break;
                }
                let batch = self.batch(rest)?;
                if !visit(batch)? {
                    return Ok(());
                }
                self.step(&batch.header);
                rest = &rest[size..];
            }
        }
        Ok(())
    }
}

/// A segment's bytes as they stand after a stop: a file, and an end that only the journal is sure to have.
#[derive(Clone, Debug)]
pub struct Source {
    /// `None` if it does not exist.
    pub file: Option<File>,
    pub journalled_from: u64,
    pub journalled: Bytes,
}

impl Source {
    pub fn whole(file: Option<File>) -> Self {
        Self { file, journalled_from: u64::MAX, journalled: Bytes::new() }
    }

    /// The whole of a file that may be missing.
    pub fn open(volume: &Volume, path: &Path) -> disk::Result<Self> {
        match volume.open(path, Access::Read) {
            Err(error) if error.is_not_found() => Ok(Self::whole(None)),
            file => Ok(Self::whole(Some(file?))),
        }
    }

    /// `range`, or as much of its front as there is.
    pub fn read(&self, range: Range<u64>) -> disk::Result<Bytes> {
        let within =
            |position: u64| position.saturating_sub(self.journalled_from).min(self.journalled.len() as u64) as usize;
        let journalled = self.journalled.slice(within(range.start)..within(range.end));
        let stored = range.start..range.end.min(self.journalled_from);
        if stored.is_empty() {
            return Ok(journalled);
        }
        let Some(file) = &self.file else { return Ok(Bytes::new()) };
        let mut buffer = file.read(stored.clone())?;
        if buffer.len() as u64 == stored.end - stored.start {
            buffer.extend_from_slice(&journalled);
        }
        Ok(buffer.freeze())
    }
}
