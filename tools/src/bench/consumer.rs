//! A consumer in the timed part. It counts batches by their headers and leaves their contents to the check.

use std::cell::{OnceCell, RefCell};
use std::collections::hash_map::Entry;
use std::time::{Duration, Instant};

use millrun_engine::batch::{Batch, Producer};
use rustc_hash::FxHashMap;

use super::phase::Phase;
use crate::client::Reader;
use crate::failure::{Failure, Result};

/// A broker that has acknowledged messages and then serves none for this long has lost them.
const STALL_MAX: Duration = Duration::from_secs(10);

/// When each batch was due to be sent, kept until every consumer has seen it.
pub struct Departures {
    consumers: u32,
    batches: RefCell<FxHashMap<BatchId, (Instant, u32)>>,
}

/// Partition, producer id and sequence number.
type BatchId = (i32, i64, i32);

impl Departures {
    pub fn new(consumers: u32) -> Self {
        Self { consumers, batches: RefCell::default() }
    }

    pub fn note(&self, partition: i32, producer: Producer, due: Instant) {
        self.batches.borrow_mut().insert((partition, producer.id, producer.sequence), (due, self.consumers));
    }

    fn arrive(&self, partition: i32, producer: Producer) -> Option<Instant> {
        let mut batches = self.batches.borrow_mut();
        let Entry::Occupied(mut entry) = batches.entry((partition, producer.id, producer.sequence)) else {
            return None;
        };
        entry.get_mut().1 -= 1;
        Some(if entry.get().1 == 0 { entry.remove().0 } else { entry.get().0 })
    }
}

/// Follows the tail, and once the producers have set `ends`, reads up to them.
pub async fn follow(reader: &mut Reader, phase: &Phase, sent: &Departures, ends: &OnceCell<Vec<u64>>) -> Result<()> {
    let mut count = |now: Instant, partition, batch: Batch<'_>| {
        if let Some(due) = batch.header.producer().and_then(|producer| sent.arrive(partition, producer)) {
            phase.read.time(now - due, batch.header.count().into());
        }
        tally(phase, now, batch)
    };
    loop {
        match ends.get() {
            Some(ends) => return read_to(reader, ends, || true, count).await,
            None => poll(reader, None, &mut count).await?,
        };
    }
}

/// Reads a backlog, up to `ends` or until `deadline` has passed.
pub async fn drain(reader: &mut Reader, phase: &Phase, ends: &[u64], duration: Duration) -> Result<()> {
    read_to(reader, ends, || phase.start.elapsed() < duration, |now, _, batch| tally(phase, now, batch)).await
}

/// Hands `each` every batch up to `ends` and the time that it arrived, for as long as `is_wanted`.
pub async fn read_to(
    reader: &mut Reader,
    ends: &[u64],
    is_wanted: impl Fn() -> bool,
    mut each: impl FnMut(Instant, i32, Batch<'_>) -> Result<()>,
) -> Result<()> {
    let mut progress = Instant::now();
    while !reader.has_reached(ends) && is_wanted() {
        progress = poll(reader, Some(ends), &mut each).await?.unwrap_or(progress);
        if progress.elapsed() > STALL_MAX && !reader.has_reached(ends) {
            return Err(Failure::Check("the broker does not serve messages that it acknowledged".into()));
        }
    }
    Ok(())
}

/// Returns when the batches arrived, if any did.
async fn poll(
    reader: &mut Reader,
    ends: Option<&[u64]>,
    each: &mut impl FnMut(Instant, i32, Batch<'_>) -> Result<()>,
) -> Result<Option<Instant>> {
    let mut now = None;
    reader.poll(ends, |partition, batch| each(*now.get_or_insert_with(Instant::now), partition, batch)).await?;
    Ok(now)
}

fn tally(phase: &Phase, now: Instant, batch: Batch<'_>) -> Result<()> {
    if !batch.header.is_control() {
        phase.read.add(now, batch.header.count().into(), 0, batch.bytes().len() as u64);
    }
    Ok(())
}
