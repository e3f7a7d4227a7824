//! How streams and feeds read a topic: the committed records of some partitions, in turn, decompressed.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use crate::batch::{Codec, Malformed, Record, Records, Valid, batches};
use crate::catalog::Topic;
use crate::log::{Aborts, Isolation, LogId};
use crate::queue::{BATCH_BYTES, StreamStart};
use crate::shard::Shard;
use crate::{Engine, Fetched, ReadError, Seek, Stopped, Want, Watch};

/// A page takes no further batch once it has expanded to this.
pub(super) const EXPANDED_BYTES: usize = 1 << 20;

#[derive(Clone, Copy)]
pub(super) struct Cursor {
    pub partition: u32,
    pub log: LogId,
    pub offset: u64,
}

/// What a partition had next.
pub(super) struct Page {
    pub partition: u32,
    pub offsets: Range<u64>,
    /// Whether those offsets were deleted before they could be read.
    pub is_missed: bool,
    /// None is compressed, whatever its header says.
    batches: Vec<Valid>,
}

impl Page {
    pub fn records(&self) -> impl Iterator<Item = Result<Record<'_>, Malformed>> {
        let all = self.runs().flatten();
        all.filter(|record| !record.as_ref().is_ok_and(|record| record.offset < self.offsets.start))
    }

    /// Each batch's records. The first may have some from before the page's offsets.
    pub fn runs(&self) -> impl Iterator<Item = Records<'_>> {
        self.batches.iter().map(Valid::plain_records)
    }

    pub fn size(&self) -> usize {
        self.batches.iter().map(|batch| batch.body.len()).sum()
    }

    fn fill(mut self, bytes: &Bytes, aborts: &Aborts) -> Result<Self, Malformed> {
        let mut size = 0;
        for batch in batches(bytes) {
            let (batch, mut plain) = (batch?, Vec::new());
            self.offsets.end = batch.header.end_offset();
            if aborts.hide(&batch.header) {
                continue;
            }
            batch.records(&mut plain)?;
            let body = if batch.header.codec()? == Codec::None { bytes.slice_ref(batch.body()) } else { plain.into() };
            size += body.len();
            self.batches.push(Valid { header: batch.header, body });
            if size >= EXPANDED_BYTES {
                break;
            }
        }
        Ok(self)
    }
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Obstacle {
    #[error("partition {0} cannot be read: {1}")]
    Partition(u32, ReadError),
    #[error("{}", crate::queue::UNBOUND)]
    Unbound,
    #[error(transparent)]
    Batch(#[from] Malformed),
    #[error(transparent)]
    Stopped(#[from] Stopped),
}

pub(super) struct Tap {
    cursors: Vec<Cursor>,
    /// The most that it reads at once, apart from a first batch.
    bytes: u64,
    /// What the last read brought and has not been handed over, by the index of its cursor.
    unopened: VecDeque<(usize, Result<Fetched, ReadError>)>,
    /// The cursor that the next read begins with, so that none starves.
    turn: usize,
}

impl Tap {
    pub fn new(cursors: Vec<Cursor>, bytes: usize) -> Self {
        Self { cursors, bytes: bytes as u64, unopened: VecDeque::new(), turn: 0 }
    }

    /// For one that reads all of `topic`: takes up the partitions that it has gained, from their beginning.
    pub fn widen(&mut self, topic: &Topic) {
        let gained = (0..).zip(&topic.logs).skip(self.cursors.len());
        self.cursors.extend(gained.map(|(partition, &log)| Cursor { partition, log, offset: 0 }));
    }

    /// Waits until some partition has more. Dropping the future loses nothing.
    pub async fn next(&mut self, shard: &Shard) -> Result<Page, Obstacle> {
        loop {
            let watch = Watch::new(1);
            match self.try_next(shard, Some(watch.clone())).await? {
                Some(page) => return Ok(page),
                None => watch.wait().await,
            }
        }
    }

    async fn try_next(&mut self, shard: &Shard, watch: Option<Arc<Watch>>) -> Result<Option<Page>, Obstacle> {
        if self.unopened.is_empty() && !self.cursors.is_empty() {
            self.read(shard.engine(), watch).await?;
        }
        let Some((index, fetched)) = self.unopened.pop_front() else { return Ok(None) };
        let Cursor { partition, offset, .. } = self.cursors[index];
        let empty = Page { partition, offsets: offset..offset, is_missed: false, batches: Vec::new() };
        let page = match fetched {
            Err(ReadError::OutOfRange(bounds)) if offset < bounds.start => {
                Page { offsets: offset..bounds.start, is_missed: true, ..empty }
            }
            Err(error) => return Err(Obstacle::Partition(partition, error)),
            Ok(mut fetched) => {
                let (aborts, bytes) = (std::mem::take(&mut fetched.aborts), fetched.into_bytes());
                if batches(&bytes).flatten().all(|batch| batch.header.codec() == Ok(Codec::None)) {
                    empty.fill(&bytes, &aborts)?
                } else {
                    // Decompressing may take a while, and much memory.
                    let _turn = shard.queues.expanding.lock().await;
                    shard.disk.run(move |_| empty.fill(&bytes, &aborts)).await?
                }
            }
        };
        self.cursors[index].offset = page.offsets.end;
        Ok(Some(page))
    }

    async fn read(&mut self, engine: &Engine, watch: Option<Arc<Watch>>) -> Result<(), Stopped> {
        let (count, max_bytes) = (self.cursors.len(), self.bytes);
        let order = (self.turn..count).chain(0..self.turn);
        let want = |Cursor { log, offset, .. }| Want { log, offset, max_bytes, isolation: Isolation::Committed };
        let wants = order.clone().map(|index| want(self.cursors[index])).collect();
        let found = order.clone().zip(engine.read(wants, max_bytes, watch).await?);
        self.unopened.extend(found.filter(|(_, found)| !found.as_ref().is_ok_and(|found| found.chunks.is_empty())));

        // Each shard has a budget of its own, so the turn may pass only those before the first that was left out.
        let served = || self.unopened.iter().map(|(index, _)| *index);
        let in_a_row = served().zip(order).take_while(|(index, expected)| index == expected).map(|(index, _)| index);
        if let Some(passed) = in_a_row.last().or(served().next()) {
            self.turn = (passed + 1) % count;
        }
        Ok(())
    }
}

impl Shard {
    /// Where a reader begins in a partition. As for Kafka's readers, the end is where the first open transaction begins.
    pub(super) async fn open_cursor(&self, partition: u32, log: LogId, start: StreamStart) -> Result<Cursor, Obstacle> {
        let unreadable = |error| Obstacle::Partition(partition, error);
        let status = self.engine().status(vec![log]).await?.remove(0).map_err(unreadable)?;
        let (bounds, first) = (status.bounds, Cursor { partition, log, offset: status.bounds.start });
        let offset = match start {
            StreamStart::First => bounds.start,
            StreamStart::Next => status.stable,
            StreamStart::Last => self.last_record(first, status.stable).await?.unwrap_or(status.stable),
            StreamStart::Offset(offset) => offset,
            StreamStart::Time(ms) => {
                let mut found = self.engine().seek(vec![(log, Seek::Time(ms))], Isolation::Uncommitted).await?;
                found.remove(0).map_err(unreadable)?.map_or(bounds.end, |found| found.offset)
            }
        };
        Ok(Cursor { offset: offset.clamp(bounds.start, bounds.end), ..first })
    }

    /// Looks back from `end` in ever longer steps, since any number of markers and aborted records may lie before it.
    async fn last_record(&self, first: Cursor, mut end: u64) -> Result<Option<u64>, Obstacle> {
        let (mut step, mut last) = (2u64, None);
        while last.is_none() && end > first.offset {
            let offset = end.saturating_sub(step).max(first.offset);
            let mut tap = Tap::new(vec![Cursor { offset, ..first }], BATCH_BYTES);
            while tap.cursors[0].offset < end
                && let Some(page) = tap.try_next(self, None).await?
            {
                last = page.records().flatten().map(|record| record.offset).take_while(|&at| at < end).last().or(last);
            }
            (end, step) = (offset, step.saturating_mul(4));
        }
        Ok(last)
    }
}
