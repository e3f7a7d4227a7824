//! Hosts a shard's queues.
//!
//! Messages are delivered without waiting for their commit; only their confirms wait.

mod arrival;
mod feeds;
mod inbox;
mod intake;
mod letters;
mod pump;
mod storage;
mod stream;
mod tap;

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::{BTreeSet, VecDeque};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;
use tokio::sync::{Mutex, Notify};
use tokio::task::spawn_local;

pub(crate) use self::inbox::Input;
use super::{Shard, Slot};
use crate::Engine;
use crate::log::LogId;
use crate::queue::{BATCH_BYTES, Consumer, Parcel, Refusal, State};
use crate::routing::{Queue, QueueId};

/// The system's clock may be set meanwhile, so a timer never trusts it for longer than this.
const NAP_MS_MAX: i64 = 1000;

#[derive(Default)]
pub(super) struct Queues {
    pub engine: OnceCell<Engine>,
    hosts: RefCell<FxHashMap<QueueId, Rc<Host>>>,
    /// Those that have been given inputs and not yet started on them. It has a task while it is not `None`.
    line: RefCell<Option<VecDeque<Rc<Host>>>>,
    alarms: RefCell<BTreeSet<(i64, QueueId)>>,
    alarm_moved: Notify,
    /// What all the queues' loaded messages take.
    memory: Cell<usize>,
    /// How many queues have consumers, and so share that memory.
    consumed: Cell<usize>,
    feeds: feeds::Feeds,
    /// The logs whose ledgers have receipts.
    receipted: RefCell<BTreeSet<LogId>>,
    /// Tells streams' readers and feeds that topics or feeds have changed.
    sources_changed: Notify,
    /// Held while a topic's batches are decompressed for one of them.
    expanding: Mutex<()>,
}

struct Host {
    id: QueueId,
    state: RefCell<State>,
    /// The log of each level in use.
    slots: RefCell<Vec<(u8, Rc<Slot>)>>,
    readers: stream::Readers,
    inbox: RefCell<VecDeque<Input>>,
    /// From feeds, in line for room.
    parcels: RefCell<VecDeque<Parcel>>,
    is_running: Cell<bool>,
    is_forwarding: Cell<bool>,
    /// Why it takes no more commands.
    closed: Cell<Option<Refusal>>,
    alarm_ms: Cell<Option<i64>>,
    /// Its part of [`Queues::memory`].
    memory: Cell<usize>,
    is_consumed: Cell<bool>,
    /// Whether it has had an input since the last tick.
    is_active: Cell<bool>,
}

impl Shard {
    pub(super) fn restore_queues(&self, engine: Engine) {
        self.queues.engine.get_or_init(|| engine);
        let catalog = self.shared.catalog();
        catalog.topology.queues().for_each(|queue| self.define_queue(queue));
        for slot in self.slots() {
            if let Some((queue, level)) = slot.id.queue()
                && let Some(host) = self.host(queue)
            {
                host.adopt(level, slot);
            }
        }
    }

    pub(super) fn start_queues(self: &Rc<Self>) {
        self.queues.hosts.borrow().keys().for_each(|&queue| self.tell_queue(queue, Input::Look));
        spawn_local(self.clone().keep_queue_time());
        self.start_feeds();
    }

    /// Makes a queue, or gives it new rules, if it is this shard's.
    pub(super) fn define_queue(&self, queue: &Arc<Queue>) {
        if !self.owns(queue.id.log(0)) {
            return;
        }
        let fresh = || {
            let state = RefCell::new(State::new(queue.clone(), self.shared.clock.wall()));
            let (slots, readers, inbox, is_running, is_forwarding, closed, alarm_ms, memory, is_active) =
                Default::default();
            Rc::new(Host {
                id: queue.id,
                state,
                slots,
                readers,
                inbox,
                parcels: RefCell::default(),
                is_running,
                is_forwarding,
                closed,
                alarm_ms,
                memory,
                is_active,
                is_consumed: Cell::new(false),
            })
        };
        self.queues.hosts.borrow_mut().entry(queue.id).or_insert_with(fresh).state.borrow_mut().redefine(queue.clone());
    }

    /// Drops a queue whose deletion is durable.
    pub(super) fn drop_queue(self: &Rc<Self>, queue: QueueId) {
        let Some(host) = self.queues.hosts.borrow_mut().remove(&queue) else { return };
        self.close_queue(&host, Refusal::NotFound);
        host.slots.borrow().iter().for_each(|(_, slot)| self.delete_log(slot.id));
    }

    fn close_queue(&self, host: &Host, why: Refusal) {
        host.closed.set(Some(why));
        let mut state = host.state.borrow_mut();
        state.abandon_get(why);
        state.unsubscribe(|_| true, 0).into_iter().for_each(Consumer::end);
        state.unload();
        drop(state);
        host.parcels.take().into_iter().for_each(|parcel| host.turn_away(parcel, why));
        host.readers.remove(|_| true).into_iter().for_each(Consumer::end);
        self.account(host);
    }

    pub(super) fn hosts_queue(&self, queue: QueueId) -> bool {
        self.host(queue).is_some()
    }

    fn host(&self, queue: QueueId) -> Option<Rc<Host>> {
        self.queues.hosts.borrow().get(&queue).cloned()
    }

    fn engine(&self) -> &Engine {
        self.queues.engine.get().expect("queues have started")
    }

    /// Lets a queue do all that it can, reading what it needs, and then stores and schedules what came of it.
    async fn drive(self: &Rc<Self>, host: &Rc<Host>, now_ms: i64) {
        let step = || {
            loop {
                let needed = host.closed.get().map_or_else(|| host.state.borrow_mut().advance(now_ms), |_| None);
                if needed.is_some() || !self.admit_parcel(host, now_ms) {
                    return needed;
                }
            }
        };
        while let Some(place) = step() {
            self.record_changes(host);
            self.forward_letters(host);
            Box::pin(self.load_place(host, place)).await;
        }
        if host.closed.get().is_some() {
            return;
        }
        self.record_changes(host);
        self.forward_letters(host);
        self.account(host);
        if host.state.borrow().is_abandoned(now_ms) {
            let _ = Box::pin(self.delete_queue(host)).await;
        }
    }

    /// Brings the shard's books up to date with a queue's memory and its next deadline.
    fn account(&self, host: &Host) {
        let state = host.state.borrow();
        let memory = state.memory();
        self.queues.memory.update(|total| total + memory - host.memory.replace(memory));
        let is_consumed = state.has_consumers();
        self.queues
            .consumed
            .update(|count| count + usize::from(is_consumed) - usize::from(host.is_consumed.replace(is_consumed)));

        // An alarm that comes too early costs one look, which is less than moving it for each message would.
        let deadline = state.deadline_ms().filter(|_| host.closed.get().is_none());
        if host.closed.get().is_some() || deadline.is_some_and(|due| host.alarm_ms.get().is_none_or(|set| due < set)) {
            let mut alarms = self.queues.alarms.borrow_mut();
            host.alarm_ms.replace(deadline).map(|old| alarms.remove(&(old, host.id)));
            alarms.extend(deadline.map(|due| (due, host.id)));
            self.queues.alarm_moved.notify_one();
        }
    }

    fn queue_memory_max(&self) -> usize {
        (self.shared.settings.cache_bytes() / 4) as usize
    }

    /// How much a queue reads at once for its consumers: the more queues are being read, the less.
    fn read_ahead_bytes(&self) -> usize {
        (self.queue_memory_max() / 4 / self.queues.consumed.get().max(1)).clamp(4 << 10, 2 * BATCH_BYTES)
    }

    async fn keep_queue_time(self: Rc<Self>) {
        loop {
            let (now_ms, first) = (self.shared.clock.wall(), self.queues.alarms.borrow().first().copied());
            match first {
                Some((due_ms, queue)) if due_ms <= now_ms => {
                    self.queues.alarms.borrow_mut().pop_first();
                    self.host(queue).inspect(|host| host.alarm_ms.set(None));
                    self.tell_queue(queue, Input::Look);
                    tokio::task::consume_budget().await;
                }
                Some((due_ms, _)) => {
                    let nap = Duration::from_millis((due_ms - now_ms).min(NAP_MS_MAX) as u64);
                    let _ = tokio::time::timeout(nap, self.queues.alarm_moved.notified()).await;
                }
                None => self.queues.alarm_moved.notified().await,
            }
        }
    }

    /// Called at each tick: queues that have gone quiet give back their memory, and empty ones their files.
    pub(super) fn tend_queues(self: &Rc<Self>) {
        self.queues.hosts.borrow().values().for_each(|host| self.drop_stale_parcels(host));
        for host in self.queues.hosts.borrow().values().filter(|host| !host.is_running.get() && !host.is_active.take())
        {
            if host.memory.get() > 0 {
                host.state.borrow_mut().unload();
                self.account(host);
            }
            host.slots.borrow().iter().for_each(|(_, slot)| self.drop_settled(slot, true));
        }
    }
}
