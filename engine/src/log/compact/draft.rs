//! A segment being made from others. It spans the same offsets: each run of batches that went becomes one filler.
//!
//! Its file has a greater revision than the first source's, and means nothing until an image names it.

use std::ops::{ControlFlow, Range};

use super::scan::Visited;
use super::{Sifting, Visitor};
use crate::batch::{Batch, Records, batches, fillers};
use crate::directory::Directory;
use crate::disk::{self, Access, Buffer, Durability, File, Volume, block_floor};
use crate::log::{Index, LogId, SegmentId, Summary};

pub struct Draft {
    /// Without one, batches are only copied.
    pub sifting: Option<Sifting>,
    directory: Directory,
    id: SegmentId,
    /// What it will be, but for its size and timestamp.
    goal: Summary,
    summary: Summary,
    index: Index,
    file: Option<File>,
    /// The last bytes, from a block boundary, which the file does not have yet.
    pending: Vec<u8>,
}

impl Draft {
    pub fn new(directory: Directory, log: LogId, sources: &[Summary], sifting: Option<Sifting>) -> Self {
        let (first, last) = (sources[0], sources[sources.len() - 1]);
        let Summary { base, first_append_ms, .. } = first;
        let goal = Summary { base, revision: first.revision + 1, first_append_ms, ..last };
        Self {
            sifting,
            directory,
            id: goal.id(log),
            goal,
            summary: Summary::empty(base),
            index: Index::default(),
            file: None,
            pending: vec![],
        }
    }

    pub fn id(&self) -> SegmentId {
        self.id
    }

    pub fn size(&self) -> u64 {
        self.summary.size
    }

    pub fn pending_bytes(&self) -> u64 {
        self.pending.len() as u64
    }

    /// Writes the whole blocks so far. They go around the page cache, so no commit's sync ever waits behind a heap of them.
    pub fn flush(&mut self, volume: &Volume) -> disk::Result<()> {
        self.write(volume, block_floor(self.pending_bytes()) as usize, Durability::Stable).map(drop)
    }

    /// Completes the file, and makes it and its name durable.
    pub fn finish(&mut self, volume: &Volume) -> disk::Result<Summary> {
        self.fill_to(self.goal.end);
        let summary = Summary { size: self.summary.size, max_timestamp: self.summary.max_timestamp, ..self.goal };
        let file = self.write(volume, self.pending.len(), Durability::Cached)?;
        file.set_length(summary.size)?;
        file.sync()?;
        volume.write(&self.directory.index(self.id), self.index.encode(&summary))?;
        volume.sync_dir(&self.directory.log(self.id.log))?;
        Ok(summary)
    }

    fn write(&mut self, volume: &Volume, length: usize, durability: Durability) -> disk::Result<File> {
        let file = match &self.file {
            Some(file) => file.clone(),
            None => self.file.insert(volume.open(&self.directory.segment(self.id), Access::Direct)?).clone(),
        };
        let mut blocks = Buffer::with_capacity(length);
        blocks.extend_from_slice(&self.pending[..length]);
        blocks.pad();
        if length > 0 {
            file.write(self.summary.size - self.pending_bytes(), &[blocks.freeze()], durability)?;
        }
        self.pending.drain(..length);
        Ok(file)
    }

    fn fill_to(&mut self, offset: u64) {
        let gap = self.summary.end..offset;
        self.push(|out| fillers(gap, out));
    }

    fn push(&mut self, make: impl FnOnce(&mut Vec<u8>)) {
        let start = self.pending.len();
        make(&mut self.pending);
        for batch in batches(&self.pending[start..]) {
            self.summary.add(&batch.expect("it was made or checked just now").header, &mut self.index, 0);
        }
    }
}

impl Visitor for Draft {
    fn looks_into(&self, offsets: &Range<u64>) -> bool {
        self.sifting.as_ref().is_some_and(|sifting| sifting.reaches(offsets))
    }

    fn visit(&mut self, batch: Batch<'_>, records: Option<Records<'_>>) -> Visited {
        let verdicts = self.sifting.as_mut().map_or(Ok(Vec::new()), |sifting| sifting.sift(&batch, records.clone()))?;
        let gone = verdicts.iter().filter(|&&stays: &&bool| !stays).count();
        if gone < batch.header.count() as usize {
            self.fill_to(batch.header.base_offset());
            self.push(|out| match records.filter(|_| gone > 0) {
                Some(records) => batch
                    .thin(records.flatten().zip(verdicts).filter_map(|(record, stays)| stays.then_some(record)), out),
                None => out.extend_from_slice(batch.bytes()),
            });
        }
        Ok(ControlFlow::Continue(()))
    }
}
