//! A consumer in the timed part. It counts batches by their headers and leaves their contents to the check.

use std::cell::{OnceCell, RefCell};
use std::collections::hash_map::Entry;
use std::time::{Duration, Instant};

use millrun_engine::batch::{Batch, Producer};
use rustc_hash::FxHashMap;
use tokio::sync::watch;

use super::Bench;
use super::phase::Phase;
use crate::client::{Connection, Reader, patiently};
use crate::failure::{Failure, Result};

/// A broker that has acknowledged messages and then serves none for this long has lost them.
const STALL_MAX: Duration = Duration::from_secs(10);

/// Reads the partitions of one leader.
pub struct Consumer {
    pub reader: Reader,
    group: Option<Group>,
}

/// Where a consumer commits its offsets. It is not a member: it has its partitions from the start.
struct Group {
    connection: Connection,
    name: String,
    topic: String,
    interval: Duration,
}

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

impl Consumer {
    /// Commits to `group` from now on. This first commit waits until the coordinator is ready.
    pub async fn commit_to(&mut self, bench: &Bench<'_>, group: &str, interval: Duration) -> Result<()> {
        let coordinator = Connection::open(bench.address).await?.coordinator(group).await?;
        let (mut connection, topic) = (Connection::open(&coordinator).await?, &bench.topic.name);
        patiently(async || connection.commit(group, topic, self.reader.positions()).await).await?;
        self.group = Some(Group { connection, name: group.into(), topic: topic.clone(), interval });
        Ok(())
    }

    /// Follows the tail, and once the producers have set `ends`, reads up to them.
    /// As in Kafka's own consumer, reading does not wait for a commit, and there is a last one at the end.
    pub async fn follow(&mut self, phase: &Phase, sent: &Departures, ends: &OnceCell<Vec<u64>>) -> Result<()> {
        let mut count = |now: Instant, partition, batch: Batch<'_>| {
            if let Some(due) = batch.header.producer().and_then(|producer| sent.arrive(partition, producer)) {
                phase.read.time(now - due, batch.header.count().into());
            }
            tally(phase, now, batch)
        };
        let Self { reader, group } = self;
        let interval = group.as_ref().map_or(Duration::MAX, |group| group.interval);
        let (reached, mut to_commit) = watch::channel(Vec::new());
        let read = async move {
            let mut committed = phase.start;
            let ends = loop {
                if let Some(ends) = ends.get() {
                    break ends;
                }
                poll(reader, None, &mut count).await?;
                if committed.elapsed() >= interval {
                    committed = Instant::now();
                    reached.send_replace(reader.positions().to_vec());
                }
            };
            read_to(reader, ends, || true, count).await?;
            reached.send_replace(reader.positions().to_vec());
            Ok::<_, Failure>(())
        };
        let commit = async {
            let Some(Group { connection, name, topic, .. }) = group else { return Ok(()) };
            while to_commit.changed().await.is_ok() {
                let positions = to_commit.borrow_and_update().clone();
                connection.commit(name, topic, &positions).await?;
            }
            Ok(())
        };
        tokio::try_join!(read, commit).map(drop)
    }

    /// Reads a backlog, up to `ends` or until `duration` has passed.
    pub async fn drain(&mut self, phase: &Phase, ends: &[u64], duration: Duration) -> Result<()> {
        let is_wanted = || phase.start.elapsed() < duration;
        read_to(&mut self.reader, ends, is_wanted, |now, _, batch| tally(phase, now, batch)).await
    }
}

impl From<Reader> for Consumer {
    fn from(reader: Reader) -> Self {
        Self { reader, group: None }
    }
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
