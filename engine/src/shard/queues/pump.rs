//! One attempt of a feed: reads from its positions, routes, and sends loads, many at once; and moves the positions as
//! the loads become durable, in order.
//!
//! It may be given up at any moment. The next attempt reads the same records again, and the queues drop the repeats.

use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};
use std::convert::Infallible;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, mpsc, oneshot};

use super::feeds::Running;
use super::tap::{Cursor, Obstacle, Page, Tap};
use crate::Stopped;
use crate::catalog::Catalog;
use crate::queue::{Attempt, Load, Packed, Packer, Position};
use crate::shard::{Shard, Slot};

const READ_BYTES_MIN: usize = 4 << 10;
/// As much as a page takes.
const READ_BYTES_MAX: usize = super::tap::EXPANDED_BYTES;
/// What a load costs however few records it has.
const LOAD_OVERHEAD_BYTES: usize = 1 << 10;
/// How often a feed looks whether the others have given memory back.
const MEMORY_PAUSE: Duration = Duration::from_millis(10);

/// Some of a count, for as long as it lives.
struct Charge<'a>(&'a Cell<usize>, usize);

impl<'a> Charge<'a> {
    fn new(count: &'a Cell<usize>, bytes: usize) -> Self {
        count.update(|total| total + bytes);
        Self(count, bytes)
    }
}

impl Drop for Charge<'_> {
    fn drop(&mut self) {
        self.0.update(|total| total - self.1);
    }
}

/// A load that has been sent.
struct Flight<'a> {
    load: Arc<Load>,
    answers: Vec<oneshot::Receiver<()>>,
    /// What it was routed by.
    catalog: Arc<Catalog>,
    slot: Rc<Slot>,
    /// Where its partition stands after it.
    position: Position,
    _charges: [Charge<'a>; 2],
}

struct Pump<'a> {
    shard: &'a Shard,
    running: &'a Running,
    has_partitions: bool,
    attempt: Arc<Attempt>,
    flying_bytes: Cell<usize>,
    landed: Notify,
    /// For all of the shard's feeds.
    memory_max: usize,
}

impl Drop for Pump<'_> {
    fn drop(&mut self) {
        self.attempt.end("");
        self.running.oldest.take();
    }
}

impl Shard {
    /// Runs until something is in the way, and says what.
    pub(super) async fn pump(&self, running: &Running, has_partitions: bool) -> String {
        let (attempt, flying_bytes, landed) = Default::default();
        let memory_max = self.shared.settings.feed_bytes();
        let pump = Pump { shard: self, running, has_partitions, attempt, flying_bytes, landed, memory_max };
        let (sender, flights) = mpsc::unbounded_channel();
        tokio::select! {
            biased;
            obstacle = pump.land(flights) => obstacle,
            Err(error) = pump.send(&sender) => error.to_string(),
        }
    }
}

impl Pump<'_> {
    /// A read from the disk may wait behind a commit, so it should bring much.
    fn read_bytes(&self) -> usize {
        (self.memory_max / 4 / self.shard.queues.feeds.count().max(1)).clamp(READ_BYTES_MIN, READ_BYTES_MAX)
    }

    fn load_bytes(&self) -> usize {
        self.read_bytes().min(4 * self.shard.shared.settings.tuning.direct_bytes as usize)
    }

    fn is_memory_spent(&self) -> bool {
        self.shard.queues.feeds.memory.get() > self.memory_max
    }

    async fn send<'p>(&'p self, flights: &mpsc::UnboundedSender<Flight<'p>>) -> Result<Infallible, Obstacle> {
        let slots = self.running.slots.borrow().clone();
        let mut positions: BTreeMap<_, _> = slots.iter().map(|(&at, slot)| (at, self.running.position(slot))).collect();
        let cursor =
            |(&at, slot): (&u32, &Rc<Slot>)| Cursor { partition: at, log: slot.id, offset: positions[&at].offset };
        let mut tap = Tap::new(slots.iter().map(cursor).collect(), self.read_bytes());
        self.shard.outlive(|now| !now.topology.is_flowing(&self.running.feed)).await;
        loop {
            while self.is_memory_spent() {
                tokio::time::sleep(MEMORY_PAUSE).await;
            }
            let page = tap.next(self.shard).await?;
            let position = positions.get_mut(&page.partition).expect("the tap reads these partitions");
            if page.is_missed {
                position.missed += page.offsets.end - page.offsets.start;
            }
            self.send_page(&page, &slots[&page.partition], position, flights).await?;
        }
    }

    async fn send_page<'p>(
        &'p self,
        page: &Page,
        slot: &Rc<Slot>,
        position: &mut Position,
        flights: &mpsc::UnboundedSender<Flight<'p>>,
    ) -> Result<(), Obstacle> {
        let (memory, size) = (&self.shard.queues.feeds.memory, page.size());
        let (_charge, mut runs) = (Charge::new(memory, size), page.runs().collect::<VecDeque<_>>());
        loop {
            // One load may always fly, or a page that has spent the memory could never give it back.
            while self.flying_bytes.get() > if self.is_memory_spent() { 0 } else { self.memory_max / 2 } {
                self.landed.notified().await;
            }
            let catalog = self.shard.shared.catalog();
            let partition = self.has_partitions.then_some(page.partition);
            let mut packer = Packer::new(&catalog, &self.running.feed, partition).ok_or(Obstacle::Unbound)?;
            packer.reserve(self.load_bytes().min(2 * size));
            packer.fill(&mut runs, page.offsets.start, self.load_bytes())?;
            let next = runs.iter().find_map(|records| records.clone().next()).transpose()?;
            position.offset = next.map_or(page.offsets.end, |record| record.offset.max(page.offsets.start));
            position.unrouted += packer.unrouted;

            let weight = packer.weight + LOAD_OVERHEAD_BYTES;
            let _charges = [memory, &self.flying_bytes].map(|count| Charge::new(count, weight));
            let Packed { load, parcels, answers } = packer.finish(slot.id, self.attempt.clone());
            self.shard.engine().send_parcels(parcels).await;
            let flight = Flight { load, answers, catalog, slot: slot.clone(), position: *position, _charges };
            flights.send(flight).map_err(|_| Stopped)?;
            tokio::task::yield_now().await;
            if next.is_none() {
                return Ok(());
            }
        }
    }

    async fn land(&self, mut flights: mpsc::UnboundedReceiver<Flight<'_>>) -> String {
        while let Some(mut flight) = flights.recv().await {
            self.running.oldest.replace(Some(flight.load.clone()));
            while let Some(answer) = flight.answers.last_mut() {
                match tokio::time::timeout(self.shard.shared.settings.tuning.tick, answer).await {
                    Ok(Ok(())) => drop(flight.answers.pop()),
                    Ok(Err(_)) => return self.attempt.end(Stopped.to_string()),
                    Err(_) => drop(self.reason_to_give_up(&flight).map(|reason| self.attempt.end(reason))),
                }
                if self.attempt.is_over() {
                    return self.attempt.end("");
                }
            }
            let missed = flight.position.missed - self.running.position(&flight.slot).missed;
            if missed > 0 {
                let title = self.running.title();
                tracing::warn!("{title}: {missed} records were deleted from the topic before they could be routed");
            }
            self.running.oldest.take();
            self.shard.advance_feed(self.running, &flight.slot, flight.position);
            drop(flight);
            self.landed.notify_one();
        }
        Stopped.to_string()
    }

    /// A load waits for a full queue, unless it keeps memory from other feeds or is no longer meant for that queue.
    fn reason_to_give_up(&self, flight: &Flight<'_>) -> Option<String> {
        let (queue, index) = flight.load.first_waiting()?;
        let (catalog, message, mut queues) = (self.shard.shared.catalog(), &flight.load.messages[index], Vec::new());
        let (vhost, properties) = (catalog.topology.vhost(&queue.vhost)?, message.properties());
        let has_changed = !flight.catalog.topology.vhost(&queue.vhost).is_some_and(|old| std::ptr::eq(old, vhost));
        let parts = crate::message::Parts { routing_key: message.parts().record_key(&properties), ..message.parts() };
        vhost.route(parts, &properties, &mut queues).ok()?;
        let is_unbound = has_changed && queues.iter().all(|other| other.id != queue.id);
        (is_unbound || self.is_memory_spent()).then(|| format!("queue {} is full", queue.name))
    }
}
