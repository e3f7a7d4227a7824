//! The new files of a repair: segments and a journal. Each gets its name only once it is whole and synced.

use std::path::{Path, PathBuf};

use bytes::Bytes;

use super::{Found, StoredSegment};
use crate::batch::{Marker, Outcome, Owner, Valid, batches, fillers};
use crate::directory::{Directory, Manifest};
use crate::disk::{self, Durability, File, Volume};
use crate::journal::{FrameBuilder, Remains, Seed};
use crate::log::{Index, LogId, SegmentId, Summary, Transactions};

const WRITE_BYTES: usize = 1 << 20;

struct Draft<'a> {
    volume: &'a Volume,
    file: File,
    path: PathBuf,
    written: u64,
    waiting: Vec<u8>,
}

impl<'a> Draft<'a> {
    fn new(volume: &'a Volume, parent: &Path, path: PathBuf) -> disk::Result<Self> {
        volume.make_dir(parent)?;
        let file = volume.write(&parent.join("draft"), Bytes::new())?;
        Ok(Self { volume, file, path, written: 0, waiting: Vec::new() })
    }

    fn push(&mut self, bytes: &[u8]) -> disk::Result<()> {
        self.waiting.extend_from_slice(bytes);
        if self.waiting.len() >= WRITE_BYTES { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> disk::Result<()> {
        let (position, bytes) = (self.written, std::mem::take(&mut self.waiting));
        self.written += bytes.len() as u64;
        self.file.write(position, &[bytes.into()], Durability::Cached)
    }

    fn finish(mut self) -> disk::Result<()> {
        self.flush()?;
        self.file.sync()?;
        self.volume.rename(self.file.path(), &self.path)?;
        self.volume.sync_dir(self.path.parent().expect("it is in a directory"))
    }
}

pub(super) struct SegmentWriter<'a> {
    draft: Draft<'a>,
    index_path: PathBuf,
    summary: Summary,
    index: Index,
    now_ms: i64,
}

impl<'a> SegmentWriter<'a> {
    pub fn new(volume: &'a Volume, directory: &Directory, id: SegmentId, now_ms: i64) -> disk::Result<Self> {
        let draft = Draft::new(volume, &directory.log(id.log), directory.segment(id))?;
        let summary = Summary { revision: id.revision, ..Summary::empty(id.base) };
        Ok(Self { draft, index_path: directory.index(id), summary, index: Index::default(), now_ms })
    }

    /// Gives a new batch the next offsets.
    pub fn append(&mut self, Valid { mut header, body }: Valid) -> disk::Result<()> {
        header.place(self.summary.end);
        self.push(&[&header.as_bytes()[..], &body].concat())
    }

    /// Takes whole batches that follow on from the last.
    fn push(&mut self, bytes: &[u8]) -> disk::Result<()> {
        for batch in batches(bytes) {
            let header = batch.expect("only whole batches are written").header;
            assert_eq!(header.base_offset(), self.summary.end, "a segment has no gaps");
            self.summary.add(&header, &mut self.index, self.now_ms);
        }
        self.draft.push(bytes)
    }

    pub fn fill_to(&mut self, offset: u64) -> disk::Result<()> {
        let mut bytes = Vec::new();
        fillers(self.summary.end..offset, &mut bytes);
        self.push(&bytes)
    }

    /// Puts back the abort markers that the gap is known to have had. Without one, a client would drop all that its
    /// producer wrote afterwards.
    fn mend_to(&mut self, offset: u64, transactions: &Transactions) -> disk::Result<()> {
        let gap = self.summary.end..offset;
        let mut lost = transactions.aborts(gap.clone()).into_sorted();
        lost.sort_unstable_by_key(|aborted| aborted.marker);
        for aborted in lost.into_iter().filter(|aborted| gap.contains(&aborted.marker)) {
            self.fill_to(aborted.marker)?;
            let marker = Marker { owner: Owner { id: aborted.producer, epoch: 0 }, outcome: Outcome::Abort };
            self.append(marker.batch(self.summary.max_timestamp))?;
        }
        self.fill_to(offset)
    }

    /// Copies every intact batch, and covers the rest of the segment's offsets with fillers.
    pub fn salvage(&mut self, segment: &StoredSegment, transactions: &Transactions) -> disk::Result<()> {
        let (mut scan, mut scratch) = (segment.scan(self.draft.volume)?, Vec::new());
        while let Some(found) = scan.step()? {
            if let Found::Batch(_, batch) =
                found.with_records_checked(&segment.path, Some(segment.id.log), &mut scratch)
            {
                self.mend_to(batch.header.base_offset(), transactions)?;
                self.push(batch.bytes())?;
            }
        }
        self.mend_to(segment.end.offset, transactions)
    }

    pub fn finish(self) -> disk::Result<Summary> {
        let volume = self.draft.volume;
        self.draft.finish()?;
        volume.write(&self.index_path, self.index.encode(&self.summary))?.sync()?;
        Ok(self.summary)
    }
}

/// Writes the journal of a run with one shard: a frame for each log, and one that proves the last of them.
pub(super) fn write_journal(
    volume: &Volume,
    directory: &Directory,
    run: &Manifest,
    logs: &[(LogId, Remains)],
) -> disk::Result<()> {
    let [first, second] = directory.journal(run.run, 0);
    Draft::new(volume, &directory.journals(), second)?.finish()?;
    let mut draft = Draft::new(volume, &directory.journals(), first)?;
    let frames = logs.iter().map(|(log, remains)| {
        let mut frame = FrameBuilder::with_capacity(0);
        remains.entries(*log).for_each(|(entry, payload)| frame.push(entry, payload.len(), [&payload[..]]));
        frame
    });
    let mut seed = Seed { salt: run.salt, shard: 0, side: 0, position: 0 };
    for (sequence, frame) in (0..).zip(frames.chain([FrameBuilder::with_capacity(0)])) {
        let bytes = frame.finish(seed, sequence, 0);
        seed.position += bytes.len() as u64;
        draft.push(&bytes)?;
    }
    draft.finish()
}
