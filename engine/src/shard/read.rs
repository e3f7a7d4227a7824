//! Reads: from memory where the tail has them, and otherwise from a file, checked on every read.

use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Arc, Weak};

use bytes::Bytes;
use tokio::sync::Notify;

use super::{Shard, Slot};
use crate::batch::{HEADER_BYTES, Malformed};
use crate::disk::{Access, Buffer, File, block_ceil, block_floor};
use crate::log::{Aborts, Bounds, Index, Isolation, Log, LogId, Mark, SegmentId, Source, Summary, Walk};
use crate::{Error, error::REMEDY};

/// How long after a read a log's written pages are still kept for readers.
const READERS_GONE_MS: i64 = 10_000;
const CURSORS_MAX: usize = 8;
const LENT_BYTES_MIN: usize = 32 << 10;

#[derive(Clone, Copy, Debug)]
pub struct Want {
    pub log: LogId,
    pub offset: u64,
    /// The first batch comes whole even if it is larger.
    pub max_bytes: u64,
    pub isolation: Isolation,
}

/// Some of a log's bytes. Together, the chunks of a read are whole batches.
#[derive(Clone, Debug)]
pub struct Chunk {
    pub bytes: Bytes,
    /// Where the same bytes lie in the page cache, for sending without a copy.
    pub file: Option<(File, u64)>,
}

impl From<Bytes> for Chunk {
    fn from(bytes: Bytes) -> Self {
        Self { bytes, file: None }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Fetched {
    pub bounds: Bounds,
    /// The last stable offset.
    pub stable: u64,
    /// The first batch may begin before the offset that was asked for.
    pub chunks: Vec<Chunk>,
    /// Whether the reader may have records after these.
    pub has_more: bool,
    /// For a reader of committed records: which of the batches to pass over.
    pub aborts: Aborts,
}

impl Log {
    pub(super) fn fetched(&self, chunks: Vec<Chunk>, offsets: Range<u64>, isolation: Isolation) -> Fetched {
        let has_more = offsets.end < self.limit(isolation);
        let aborts =
            if isolation == Isolation::Committed { self.transactions.aborts(offsets) } else { Aborts::default() };
        Fetched { bounds: self.bounds, stable: self.stable(), chunks, has_more, aborts }
    }
}

impl Fetched {
    /// Leaves the records for a later read.
    pub fn withhold(&mut self) {
        self.has_more |= !self.chunks.is_empty();
        self.chunks.clear();
        self.aborts = Aborts::default();
    }

    pub fn size(&self) -> u64 {
        self.chunks.iter().map(|chunk| chunk.bytes.len() as u64).sum()
    }

    pub fn into_bytes(self) -> Bytes {
        match <[Chunk; 1]>::try_from(self.chunks) {
            Ok([only]) => only.bytes,
            Err(chunks) => chunks.iter().map(|chunk| &chunk.bytes[..]).collect::<Vec<_>>().concat().into(),
        }
    }
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum ReadError {
    #[error("there is no such partition")]
    Unknown,
    #[error("the offset is outside {}..{}", .0.start, .0.end)]
    OutOfRange(Bounds),
    #[error("the partition is damaged and needs `millrun repair`")]
    Offline,
    #[error(transparent)]
    Failed(#[from] Error),
}

/// Wakes a reader once enough bytes have been committed to the logs that it found short.
#[derive(Debug)]
pub struct Watch {
    missing_bytes: AtomicI64,
    enough: Notify,
}

impl Watch {
    pub fn new(bytes: u32) -> Arc<Self> {
        Arc::new(Self { missing_bytes: AtomicI64::new(bytes.into()), enough: Notify::new() })
    }

    /// Counts bytes that have arrived. True while more are needed.
    pub fn add(&self, bytes: u64) -> bool {
        let bytes = bytes.min(u32::MAX.into()) as i64;
        let missing = self.missing_bytes.fetch_sub(bytes, Ordering::AcqRel);
        if missing > 0 && missing <= bytes {
            self.enough.notify_one();
        }
        missing > bytes
    }

    pub async fn wait(&self) {
        if self.missing_bytes.load(Ordering::Acquire) > 0 {
            self.enough.notified().await;
        }
    }
}

#[derive(Default)]
pub(super) struct Readers {
    last_read_ms: Option<i64>,
    /// Where recent reads from files ended, so that the next ones need neither an index nor a search.
    cursors: VecDeque<(SegmentId, Mark)>,
    /// The last failure that was logged. Clients retry, and the log should say it once.
    reported: String,
}

impl Readers {
    pub fn note_read(&mut self, now_ms: i64) {
        self.last_read_ms = Some(now_ms);
    }

    pub fn are_about(&self, now_ms: i64) -> bool {
        self.last_read_ms.is_some_and(|last| now_ms - last < READERS_GONE_MS)
    }
}

impl Slot {
    pub(super) fn tell_watches(&self, bytes: u64, concerns: impl Fn(Isolation) -> bool) {
        let goes_on = |watch: &Weak<Watch>| watch.upgrade().is_some_and(|watch| watch.add(bytes));
        self.watches.borrow_mut().retain(|(watch, isolation)| !concerns(*isolation) || goes_on(watch));
    }

    pub(super) fn watch(&self, watch: &Arc<Watch>, isolation: Isolation) {
        let mut watches = self.watches.borrow_mut();
        if watches.len() == watches.capacity() {
            watches.retain(|(watch, _)| watch.strong_count() > 0);
            let live = watches.len();
            watches.reserve(live);
        }
        watches.push((Arc::downgrade(watch), isolation));
    }
}

enum Step {
    /// With the offset after its last batch.
    Found(Chunk, u64),
    /// The rest of the segment has no records; try from this offset.
    SkipTo(u64),
}

impl Shard {
    pub(super) fn readable(&self, log: LogId) -> Result<Rc<Slot>, ReadError> {
        let slot = self.slot(log).ok_or(ReadError::Unknown)?;
        if slot.damaged.is_some() { Err(ReadError::Offline) } else { Ok(slot) }
    }

    /// Whole batches from one segment, beginning with the first that has a record at or after `offset`.
    pub(super) async fn read(
        &self,
        slot: &Slot,
        mut offset: u64,
        max_bytes: u64,
        isolation: Isolation,
    ) -> Result<Fetched, ReadError> {
        loop {
            let (limit, summary) = {
                let log = slot.log.borrow();
                let (bounds, limit, segment) = (log.bounds, log.limit(isolation), log.holding(offset));
                if slot.deleted.get() {
                    return Err(ReadError::Unknown);
                } else if !(bounds.start..=bounds.end).contains(&offset) {
                    return Err(ReadError::OutOfRange(bounds));
                } else if offset >= limit {
                    return Ok(log.fetched(Vec::new(), offset..offset, isolation));
                } else if let Some(open) = &segment.open
                    && let Some((span, end)) = open.tail.span(offset, max_bytes, limit)
                {
                    let chunks = open.tail.share(span).into_iter().map(Chunk::from).collect();
                    return Ok(log.fetched(chunks, offset..end.unwrap_or(segment.summary.end), isolation));
                }
                let size = segment.open.as_ref().map_or(segment.summary.size, |open| open.committed);
                (limit, Summary { size, end: segment.summary.end.min(bounds.end), ..segment.summary })
            };
            // Once a trim or a compaction has come between, the log may no longer know which of the batches were aborted.
            let is_overtaken = |log: &Log| offset < log.bounds.start || !log.has(summary.id(slot.id));
            match Box::pin(self.read_file(slot, &summary, offset, max_bytes, limit)).await {
                Ok(Step::Found(..)) if isolation == Isolation::Committed && is_overtaken(&slot.log.borrow()) => {}
                Ok(Step::Found(chunk, end)) => {
                    return Ok(slot.log.borrow().fetched(vec![chunk], offset..end, isolation));
                }
                Ok(Step::SkipTo(next)) => offset = next,
                // The segment was deleted or rewritten meanwhile, so the failure says nothing.
                Err(_) if slot.deleted.get() || !slot.log.borrow().has(summary.id(slot.id)) => {}
                // After a failed sync the file may have lost what the journal still has. That is not damage.
                Err(_) if self.shared.failure.initialized() => return Err(Error::from(crate::Stopped).into()),
                Err(error) => {
                    let message = error.to_string();
                    if std::mem::replace(&mut slot.readers.borrow_mut().reported, message.clone()) != message {
                        tracing::error!("{message}");
                    }
                    return Err(error.into());
                }
            }
        }
    }

    async fn read_file(
        &self,
        slot: &Slot,
        segment: &Summary,
        offset: u64,
        max_bytes: u64,
        limit: u64,
    ) -> Result<Step, Error> {
        let _permit = self.reading.acquire().await;
        let id = segment.id(slot.id);
        let cursor = slot
            .readers
            .borrow()
            .cursors
            .iter()
            .find(|(at, mark)| *at == id && mark.offset == offset)
            .map(|(_, mark)| *mark);
        let (from, latest) = match cursor {
            Some(mark) => (mark, mark),
            None if offset == segment.base => (segment.start_mark(), segment.start_mark()),
            None => self.with_index(slot, segment, |index| index.around(segment, offset)).await?,
        };

        let path = self.shared.directory.segment(id);
        let mut walk = Walk { path: &path, at: from, end: segment.end_mark() };
        let mut reach = latest.position.saturating_add(max_bytes.max(HEADER_BYTES as u64));
        loop {
            let range = walk.at.position..reach.min(segment.size);
            let chunk = match self.load(slot, id, range.clone()).await {
                Err(Error::Disk(error)) if error.is_not_found() => {
                    return Err(walk.damage("the file is missing").into());
                }
                chunk => chunk?,
            };
            let (span, needed) = select(&mut walk, &chunk.bytes, offset, max_bytes, limit)?;
            if !span.is_empty() {
                let mut readers = slot.readers.borrow_mut();
                readers.cursors.retain(|&entry| Some(entry) != cursor.map(|mark| (id, mark)));
                readers.cursors.truncate(CURSORS_MAX - 1);
                readers.cursors.push_front((id, walk.at));
                return Ok(Step::Found(self.lend(chunk, span), walk.at.offset));
            } else if walk.is_done() || walk.at.offset >= limit {
                return Ok(Step::SkipTo(walk.at.offset));
            } else if range.end == segment.size || (chunk.bytes.len() as u64) < range.end - range.start {
                return Err(walk.damage(Malformed::Truncated).into());
            }
            reach = walk.at.position.saturating_add(max_bytes.max(needed as u64));
        }
    }

    /// A part of what was loaded, for a reader who may keep it long. It pins little more memory than its own size,
    /// and no mapping or descriptor unless that pays.
    fn lend(&self, loaded: Chunk, span: Range<usize>) -> Chunk {
        if span.len() < LENT_BYTES_MIN.max(loaded.bytes.len() / 2) {
            return Bytes::copy_from_slice(&loaded.bytes[span]).into();
        }
        let file = loaded.file.filter(|_| self.disk.volume().open_files() < self.caches.lending_files_max);
        let file = file.map(|(file, position)| (file, position + span.start as u64));
        Chunk { bytes: loaded.bytes.slice(span), file }
    }

    /// A range of a segment, unchecked. It comes back short if the file is.
    async fn load(&self, slot: &Slot, id: SegmentId, range: Range<u64>) -> Result<Chunk, Error> {
        let in_memory = slot.log.borrow_mut().open_at(id.base).filter(|_| id.revision == 0).map(|(_, open)| {
            let from = open.tail.start().clamp(range.start, range.end);
            (from, open.tail.share(from..range.end))
        });
        let Some((stored_end, pieces)) = in_memory else {
            let file = self.file(id, Access::Read).await?;
            let place = Some((file.clone(), range.start));
            return Ok(Chunk { bytes: self.disk.run(move |_| file.map(range)).await?, file: place });
        };

        // The page cache must not see an open segment: reading ahead would cache the zeros of its preallocated end.
        let origin = if stored_end > range.start { block_floor(range.start) } else { range.start };
        let mut buffer = Buffer::with_capacity((block_ceil(range.end) - origin) as usize);
        if stored_end > range.start {
            // Opening for direct I/O would create a file that is missing, so it must not overlap a removal.
            let file = match self.caches.files.get(&(id, Access::Direct)) {
                Some(file) => file,
                None => {
                    let _turn = slot.turn.lock().await;
                    if slot.deleted.get() || !slot.log.borrow().has(id) {
                        return Ok(Bytes::new().into());
                    }
                    self.file(id, Access::Direct).await?
                }
            };
            buffer = self.disk.read(&file, origin, (block_ceil(stored_end) - origin) as usize, buffer).await?;
            buffer.truncate((stored_end - origin) as usize);
        }
        if origin + buffer.len() as u64 == stored_end {
            pieces.iter().for_each(|piece| buffer.extend_from_slice(piece));
        }
        let skipped = buffer.len().min((range.start - origin) as usize);
        Ok(buffer.freeze().slice(skipped..).into())
    }

    /// Looks at a segment's index, which is read, or rebuilt, if it is not in memory.
    pub(super) async fn with_index<T>(
        &self,
        slot: &Slot,
        segment: &Summary,
        look: impl FnOnce(&Index) -> T,
    ) -> Result<T, Error> {
        let id = segment.id(slot.id);
        if let Some((_, open)) = slot.log.borrow_mut().open_at(id.base) {
            return Ok(look(&open.index));
        }
        if let Some(index) = self.caches.indexes.get(&id) {
            return Ok(look(&index));
        }
        // It may have grown and closed since the caller looked.
        let summary =
            Some(slot.log.borrow().holding(id.base).summary).filter(|now| now.id(slot.id) == id).unwrap_or(*segment);
        let (path, index_path) = (self.shared.directory.segment(id), self.shared.directory.index(id));
        let job = self.disk.run(move |volume| {
            if let Some(index) = volume.read(&index_path).ok().and_then(|bytes| Index::decode(&bytes, &summary)) {
                return Ok(index);
            }
            let (mut rebuilt, mut index) = (Summary::empty(summary.base), Index::default());
            let source = Source::whole(Some(volume.open(&path, Access::Read)?));
            let scan = Walk { path: &path, at: summary.start_mark(), end: summary.end_mark() }.scan(&source, |batch| {
                rebuilt.add(&batch.header, &mut index, 0);
                Ok(())
            });
            match scan {
                Ok(()) => drop(volume.write(&index_path, index.encode(&summary))),
                // What comes before the damage can still be read.
                Err(Error::Damaged(damage)) => tracing::error!("{damage}. {REMEDY}"),
                Err(error) => return Err(error),
            }
            Ok(index)
        });
        let index = Rc::new(job.await?);
        self.caches.indexes.insert(id, index.clone());
        Ok(look(&index))
    }
}

/// Finds in `bytes`, which begin where `walk` stands, the checked batches to serve from `offset` to `limit`, and moves past them.
/// If there are none yet, also says how many bytes the next step needs.
fn select(
    walk: &mut Walk<'_>,
    bytes: &[u8],
    offset: u64,
    max_bytes: u64,
    limit: u64,
) -> Result<(Range<usize>, usize), Error> {
    let mut span = 0..0;
    while !walk.is_done() && walk.at.offset < limit {
        let rest = bytes.get(span.end..).unwrap_or_default();
        if rest.len() < HEADER_BYTES {
            return Ok((span, HEADER_BYTES));
        }
        let checked = walk.header(rest).and_then(|header| {
            let is_read = header.end_offset() > offset && header.size() <= rest.len();
            if is_read { walk.batch(rest).map(|batch| batch.header) } else { Ok(header) }
        });
        let header = match checked {
            Ok(header) => header,
            // Serve what is sound; the next read will begin at the damage and report it.
            Err(_) if !span.is_empty() => break,
            Err(damage) => return Err(damage.into()),
        };
        if header.size() > rest.len() {
            return Ok((span, header.size()));
        }
        // Some clients make no progress on a reply with no records, so it never begins with an empty batch unless it must.
        let is_filler = header.count() == 0 && header.end_offset() < limit;
        if span.is_empty() && (header.end_offset() <= offset || is_filler) {
            span.start += header.size();
        } else if !span.is_empty() && (span.len() + header.size()) as u64 > max_bytes {
            break;
        }
        span.end += header.size();
        walk.step(&header);
    }
    Ok((span, 0))
}
