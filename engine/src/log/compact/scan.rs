//! Reads a closed segment a slice at a time, checked, so that no blocking job runs long.

use std::ops::{ControlFlow, Range};
use std::path::PathBuf;

use crate::Error;
use crate::batch::{Batch, Malformed, Records};
use crate::disk::{Access, Volume};
use crate::log::{Mark, Source, Walk};

pub type Visited = Result<ControlFlow<()>, Malformed>;

pub trait Visitor: Send + 'static {
    /// Whether a batch that spans `offsets` is worth decompressing.
    fn looks_into(&self, offsets: &Range<u64>) -> bool;

    /// `records` is there if it was asked for.
    fn visit(&mut self, batch: Batch<'_>, records: Option<Records<'_>>) -> Visited;
}

pub struct Scan {
    path: PathBuf,
    at: Mark,
    end: Mark,
    is_broken_off: bool,
}

impl Scan {
    pub fn new(path: PathBuf, at: Mark, end: Mark) -> Self {
        Self { path, at, end, is_broken_off: false }
    }

    /// `None` while there is more to do, and then whether the visitor broke off.
    pub fn outcome(&self) -> Option<ControlFlow<()>> {
        if self.is_broken_off {
            Some(ControlFlow::Break(()))
        } else {
            (self.at == self.end).then_some(ControlFlow::Continue(()))
        }
    }

    /// Visits batches until they come to `bytes`, counted after decompression.
    pub fn advance(&mut self, volume: &Volume, bytes: u64, visitor: &mut impl Visitor) -> Result<(), Error> {
        let source = Source::whole(Some(volume.open(&self.path, Access::Read)?));
        let mut walk = Walk { path: &self.path, at: self.at, end: self.end };
        let (mut scratch, mut spent, mut last) = (Vec::new(), 0, Ok(ControlFlow::Continue(())));
        let mut visit = |batch: Batch<'_>| {
            let is_opened = visitor.looks_into(&(batch.header.base_offset()..batch.header.end_offset()));
            let records = is_opened.then(|| batch.records(&mut scratch)).transpose()?;
            let size = batch.bytes().len().max(records.as_ref().map_or(0, Records::plain_bytes));
            visitor.visit(batch, records).map(|flow| (flow, size as u64))
        };
        walk.scan_while(&source, |batch| {
            if spent >= bytes.max(1) {
                return Ok(false);
            }
            last = visit(batch).map(|(flow, size)| {
                spent += size;
                flow
            });
            Ok(last == Ok(ControlFlow::Continue(())))
        })?;
        self.is_broken_off = last.map_err(|cause| walk.damage(cause))?.is_break();
        self.at = walk.at;
        Ok(())
    }
}
