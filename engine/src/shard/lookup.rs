//! Questions about a log that are not reads: where it stands, and which record a time names.

use super::{ReadError, Shard, Slot};
use crate::batch::{Malformed, batches};
use crate::log::{Bounds, Isolation, LogId, ProducerState};
use crate::{Damage, Error};

const STRIDE_BYTES: u64 = 64 << 10;

#[derive(Clone, Copy, Debug)]
pub enum Seek {
    /// The log's first offset, and the one after its last. These have no timestamp.
    Start,
    End,
    /// The first record whose timestamp is at least this.
    Time(i64),
    /// The first record with the greatest timestamp.
    Newest,
    /// The first record at or after this offset.
    Offset(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Located {
    pub offset: u64,
    pub timestamp: i64,
}

#[derive(Clone, Copy, Debug)]
pub struct Status {
    pub bounds: Bounds,
    /// The last stable offset.
    pub stable: u64,
    pub size_bytes: u64,
}

impl Shard {
    pub fn status(&self, log: LogId) -> Result<Status, ReadError> {
        let slot = self.readable(log)?;
        let log = slot.log.borrow();
        Ok(Status { bounds: log.bounds, stable: log.stable(), size_bytes: log.size() })
    }

    pub fn producers(&self, log: LogId) -> Result<Vec<ProducerState>, ReadError> {
        let slot = self.readable(log)?;
        let log = slot.log.borrow();
        Ok(log.producers.describe(&log.transactions))
    }

    pub async fn seek(&self, log: LogId, seek: Seek, isolation: Isolation) -> Result<Option<Located>, ReadError> {
        let slot = self.readable(log)?;
        let limit = || slot.log.borrow().limit(isolation);
        let found = match seek {
            Seek::Start => return Ok(Some(Located { offset: slot.log.borrow().bounds.start, timestamp: -1 })),
            Seek::End => return Ok(Some(Located { offset: limit(), timestamp: -1 })),
            Seek::Time(timestamp) => self.first_from(&slot, 0, timestamp).await?,
            Seek::Offset(offset) => self.first_from(&slot, offset, i64::MIN).await?,
            Seek::Newest => {
                let newest = slot.log.borrow().segments.iter().map(|segment| segment.summary.max_timestamp).max();
                self.committed().await.map_err(Error::from)?;
                match self.first_from(&slot, 0, newest.unwrap_or(0)).await? {
                    None => self.bisect_newest(&slot, newest.unwrap_or(0)).await?,
                    found => found,
                }
            }
        };
        Ok(found.filter(|found| found.offset < limit()))
    }

    /// For when the newest record has been trimmed from the first segment, whose summary still counts it.
    async fn bisect_newest(&self, slot: &Slot, mut absent: i64) -> Result<Option<Located>, ReadError> {
        let Some(mut best) = self.first_from(slot, 0, i64::MIN).await? else { return Ok(None) };
        while best.timestamp.saturating_add(1) < absent {
            let middle = best.timestamp.midpoint(absent);
            match self.first_from(slot, best.offset, middle).await? {
                Some(found) => best = found,
                None => absent = middle,
            }
        }
        Ok(Some(best))
    }

    /// The first record at or after `offset` whose timestamp is at least `timestamp`.
    async fn first_from(&self, slot: &Slot, mut offset: u64, timestamp: i64) -> Result<Option<Located>, ReadError> {
        loop {
            let segment = {
                let log = slot.log.borrow();
                offset = offset.max(log.bounds.start);
                let mut summaries = log.segments.iter().map(|segment| segment.summary);
                match summaries.find(|summary| summary.end > offset && summary.max_timestamp >= timestamp) {
                    Some(summary) if offset.max(summary.base) < log.bounds.end => summary,
                    _ => return Ok(None),
                }
            };
            offset = offset.max(segment.base);
            // Without the index the search is slower but no less right, and the read will report any real fault.
            if let Ok(mark) = self.with_index(slot, &segment, |index| index.before_time(&segment, timestamp)).await {
                offset = offset.max(mark.offset);
            }
            let max_bytes = if timestamp == i64::MIN { 0 } else { STRIDE_BYTES };
            let bytes = match self.read(slot, offset, max_bytes, Isolation::Uncommitted).await {
                Err(ReadError::OutOfRange(bounds)) if offset < bounds.start => continue,
                Err(ReadError::OutOfRange(_)) => return Ok(None),
                fetched => fetched?.into_bytes(),
            };
            // Decompressing may take a while.
            match self.disk.run(move |_| search(&bytes, offset, timestamp)).await {
                Ok(Ok(found)) => return Ok(Some(found)),
                Ok(Err(next)) if next > offset => offset = next,
                Ok(Err(_)) => return Ok(None),
                Err(cause) => {
                    let path = self.shared.directory.segment(segment.id(slot.id));
                    let damage = Damage { path, position: 0, offsets: offset..segment.end, cause: cause.to_string() };
                    return Err(Error::from(damage).into());
                }
            }
        }
    }
}

/// The record, or else the offset to go on from.
fn search(bytes: &[u8], offset: u64, timestamp: i64) -> Result<Result<Located, u64>, Malformed> {
    let (mut scratch, mut next) = (Vec::new(), offset);
    for batch in batches(bytes) {
        let batch = batch?;
        next = batch.header.end_offset();
        if batch.header.max_timestamp() < timestamp {
            continue;
        }
        for record in batch.records(&mut scratch)? {
            let record = record?;
            if record.offset >= offset && record.timestamp >= timestamp {
                return Ok(Ok(Located { offset: record.offset, timestamp: record.timestamp }));
            }
        }
    }
    Ok(Err(next))
}
