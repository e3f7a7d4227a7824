//! A log's image, which the journal carries, and how an image and the appends after it become a log again.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{Cleaned, Index, Ledger, LogId, Mark, Producers, Source, Summary, Transactions, Walk};
use crate::Error;
use crate::directory::Directory;
use crate::disk::{self, BLOCK, Volume, block_floor};
use crate::journal::{Piece, Remains};

/// Everything about a log at one moment. It is journalled only once the files hold, durably, all that it describes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Image {
    pub start: u64,
    pub closed: Vec<Summary>,
    pub active: Summary,
    pub index: Index,
    /// The active segment's last, partial block, which its file does not have.
    pub remainder: Bytes,
    pub producers: Producers,
    pub transactions: Transactions,
    pub cleaned: Cleaned,
    pub ledger: Ledger,
}

impl Image {
    pub fn encode(&self) -> Bytes {
        postcard::to_stdvec(self).expect("encoding into memory cannot fail").into()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes)
            .ok()
            .filter(|image: &Self| image.remainder.len() as u64 == image.active.size % BLOCK)
    }
}

/// A segment that was active at the image or after it.
#[derive(Clone, Debug)]
pub struct Unfinished {
    /// As far as it has been checked.
    pub summary: Summary,
    pub index: Index,
    /// Where the journal says that it ends.
    pub end: Mark,
    /// The journal has its bytes from here, a block boundary, on. The file has those before.
    pub journalled_from: u64,
    pub journalled: Bytes,
    /// What the journal has from before a direct write that nothing proves, and where. The file should have it too.
    superseded: Option<(u64, Vec<u8>)>,
}

/// A log as the journal describes it.
#[derive(Clone, Debug)]
pub struct Outline {
    pub id: LogId,
    pub start: u64,
    pub closed: Vec<Summary>,
    /// Never empty.
    pub unfinished: Vec<Unfinished>,
    pub producers: Producers,
    pub transactions: Transactions,
    pub cleaned: Cleaned,
    pub ledger: Ledger,
}

impl Unfinished {
    fn new(summary: Summary, index: Index, remainder: &[u8], pieces: &[&Piece]) -> Option<Self> {
        let (mut from, mut bytes, mut end) = (block_floor(summary.size), remainder.to_vec(), summary.end_mark());
        let mut superseded = None;
        for Piece { append, bytes: new, proven } in pieces {
            if append.size <= end.position {
                continue;
            }
            let start = append.size.checked_sub(new.len() as u64)?;
            if start > end.position {
                // The commit went straight to the file, and synced everything before its remainder there.
                superseded = (!proven).then_some((from, bytes));
                (from, bytes) = (Some(start).filter(|start| start.is_multiple_of(BLOCK))?, new.to_vec());
            } else {
                bytes.extend_from_slice(new.get((end.position - start) as usize..)?);
            }
            end = Mark { offset: append.end_offset, position: append.size };
        }
        Some(Self { summary, index, end, journalled_from: from, journalled: bytes.into(), superseded })
    }

    pub fn source(&self, volume: &Volume, directory: &Directory, log: LogId) -> disk::Result<Source> {
        let whole = Source::open(volume, &directory.segment(self.summary.id(log)))?;
        Ok(Source { journalled_from: self.journalled_from, journalled: self.journalled.clone(), ..whole })
    }
}

impl Outline {
    /// Puts the journal's word together without reading a segment. `None` if its entries contradict each other.
    pub fn new(id: LogId, remains: &Remains, with_unproven: bool) -> Option<Self> {
        let image = remains.image.as_ref().map_or(Some(Image::default()), |bytes| Image::decode(bytes))?;
        let mut by_segment = BTreeMap::<u64, Vec<&Piece>>::new();
        for piece in remains.pieces.iter().filter(|piece| piece.proven || with_unproven) {
            by_segment.entry(piece.append.base).or_default().push(piece);
        }
        let mut later = by_segment.split_off(&image.active.base);
        let pieces = later.remove(&image.active.base).unwrap_or_default();
        let mut unfinished = vec![Unfinished::new(image.active, image.index, &image.remainder, &pieces)?];
        for (base, pieces) in later {
            unfinished.last().filter(|previous| previous.end.offset == base)?;
            unfinished.push(Unfinished::new(Summary::empty(base), Index::default(), &[], &pieces)?);
        }
        if unfinished.iter().any(|segment| segment.end.offset < segment.summary.base) {
            return None;
        }
        let mut outline = Self {
            id,
            start: image.start.max(remains.start),
            closed: image.closed,
            unfinished,
            producers: image.producers,
            transactions: image.transactions,
            cleaned: image.cleaned,
            ledger: image.ledger,
        };
        outline.ledger.merge(&remains.ledger);
        outline.drop_deleted();
        Some(outline)
    }

    /// Leaves out the segments that were trimmed or settled, whose files may be gone.
    fn drop_deleted(&mut self) {
        let end = self.unfinished.last().map_or(0, |last| last.end.offset).max(self.start);
        self.ledger.truncate(end);
        let (start, ledger) = (self.start, &self.ledger);
        let is_deleted = |base: u64, end: u64| end <= start || ledger.covers(base..end);
        self.closed.retain(|summary| !is_deleted(summary.base, summary.end));
        let deleted = self.unfinished.extract_if(.., |segment| is_deleted(segment.summary.base, segment.end.offset));
        if deleted.filter(|segment| segment.summary.end_mark() != segment.end).count() > 0 {
            // Their batches can no longer be read, and a stale sequence would make a producer's next one look wrong.
            self.producers = Producers::default();
        }
        if self.unfinished.last().is_none_or(|last| last.end.offset < end) {
            self.unfinished.extend(Unfinished::new(Summary::empty(end), Index::default(), &[], &[]));
        }
        self.start = start.max(self.closed.first().unwrap_or(&self.unfinished[0].summary).base);
    }

    /// The log after a stop, with everything since its image checked. It changes nothing.
    ///
    /// | The bytes since the image are | Verdict |
    /// |---|---|
    /// | whole | keep them all |
    /// | whole but for the last commit, which nothing proves finished | a torn tail: cut that commit, and say so |
    /// | damaged within a proven commit | [`Error::Damaged`]: clients were promised them |
    pub fn recover(
        volume: &Volume,
        directory: &Directory,
        id: LogId,
        remains: &Remains,
        now_ms: i64,
    ) -> Result<Self, Error> {
        let attempt = |with_unproven| {
            let contradiction =
                || Error::Unreadable { path: directory.log(id), what: "the journal contradicts itself about this log" };
            let mut outline = Self::new(id, remains, with_unproven).ok_or_else(contradiction)?;
            outline.check(volume, directory, now_ms).map(|()| outline)
        };
        match attempt(true) {
            Err(Error::Damaged(torn)) if remains.pieces.iter().any(|piece| !piece.proven) => {
                let outline = attempt(false)?;
                tracing::warn!(
                    "{}: cut a torn tail at byte {}: a commit that never finished",
                    torn.path.display(),
                    torn.position
                );
                Ok(outline)
            }
            outcome => outcome,
        }
    }

    fn check(&mut self, volume: &Volume, directory: &Directory, now_ms: i64) -> Result<(), Error> {
        for segment in self.unfinished.iter_mut().filter(|segment| segment.summary.end_mark() != segment.end) {
            let (path, source) =
                (directory.segment(segment.summary.id(self.id)), segment.source(volume, directory, self.id)?);
            let mut walk = Walk { path: &path, at: segment.summary.end_mark(), end: segment.end };
            // These begin with the image's last block, which the walk starts too late to check.
            if let Some((from, bytes)) = segment.superseded.take()
                && source.read(from..from + bytes.len() as u64)? != bytes
            {
                return Err(walk.damage("the file lacks bytes that the journal has").into());
            }
            walk.scan(&source, |batch| {
                segment.summary.add(&batch.header, &mut segment.index, now_ms);
                self.producers.add(&batch.header, now_ms);
                self.transactions.replay(&batch);
                Ok(())
            })?;
            // A killed process may have written the last commit without syncing it.
            if let Some(file) = source.file.filter(|_| segment.journalled_from > 0) {
                file.sync()?;
            }
        }
        Ok(())
    }
}
