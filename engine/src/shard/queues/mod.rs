//! Hosts a shard's queues.
//!
//! Each queue takes its inputs one at a time, in a task that exists only while it has some. It may wait for a read in
//! between, and holds up no other queue by doing so. Messages are delivered without waiting for their commit; only
//! their confirms wait.

mod feeds;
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
use tokio::sync::{Mutex, Notify, oneshot};
use tokio::task::spawn_local;

use super::{Shard, Slot};
use crate::Engine;
use crate::log::LogId;
use crate::message::Message;
use crate::queue::{BATCH_BYTES, Command, Consumer, Parcel, Refusal, Reply, Share, State};
use crate::routing::{Change, Queue, QueueId, QueueKind};

/// The system's clock may be set meanwhile, so a timer never trusts it for longer than this.
const NAP_MS_MAX: i64 = 1000;

pub(crate) enum Input {
    Command(Command),
    Publish(Arc<Vec<Message>>, Share, oneshot::Sender<Vec<u32>>),
    /// Time has passed, or something else has changed that may let the queue go on.
    Look,
}

#[derive(Default)]
pub(super) struct Queues {
    pub engine: OnceCell<Engine>,
    hosts: RefCell<FxHashMap<QueueId, Rc<Host>>>,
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

    pub fn tell_queue(self: &Rc<Self>, queue: QueueId, input: Input) {
        let Some(host) = self.host(queue) else { return refuse(input, Refusal::NotFound) };
        host.inbox.borrow_mut().push_back(input);
        if !host.is_running.replace(true) {
            spawn_local(self.clone().run_queue(host));
        }
    }

    async fn run_queue(self: Rc<Self>, host: Rc<Host>) {
        let next = || host.inbox.borrow_mut().pop_front();
        while let Some(input) = next() {
            match (host.closed.get(), input) {
                (Some(Refusal::Damaged | Refusal::Unavailable), Input::Command(Command::Delete { reply, .. })) => {
                    let _ = self.delete_queue(&host).await.map(|()| reply.send(Ok(0)));
                }
                (Some(why), input) => refuse(input, why),
                (None, Input::Publish(messages, share, reply)) => self.enqueue(&host, &messages, share, reply).await,
                (None, Input::Command(command)) if host.state.borrow().queue.kind == QueueKind::Stream => {
                    Box::pin(self.command_stream(&host, command)).await;
                }
                (None, Input::Command(command)) => self.command(&host, command).await,
                (None, Input::Look) => self.drive(&host, self.shared.clock.wall()).await,
            }
            tokio::task::consume_budget().await;
        }
        host.inbox.take();
        host.is_running.set(false);
        host.is_active.set(true);
        // Its fair share stays, or many busy queues would read the same messages over and over.
        if self.queues.memory.get() > self.queue_memory_max() && host.memory.get() > 4 * self.read_ahead_bytes() {
            host.state.borrow_mut().unload();
            self.account(&host);
        }
    }

    async fn command(self: &Rc<Self>, host: &Rc<Host>, command: Command) {
        let now_ms = self.shared.clock.wall();
        let state = || host.state.borrow_mut();
        match command {
            Command::Consume(subscription, reply) => drop(reply.send(state().subscribe(subscription))),
            Command::Credit(id, bytes) => state().credit(id, bytes),
            Command::Get(holder, reply) => state().get((holder, reply), now_ms),
            Command::Settle(holder, places, verdict) => state().settle(holder, &places, verdict),
            Command::Sync(reply) => self.answer_durably(reply, ()),
            Command::Survey { from, count, reply } => {
                let places = state().ready_from(from).take(count).collect();
                return self.answer_durably(reply, places);
            }
            Command::Cancel(id) => {
                let gone = state().unsubscribe(|other| other == id, now_ms);
                self.drive(host, now_ms).await;
                return gone.into_iter().for_each(Consumer::end);
            }
            Command::Release(holder, reply) => {
                state().release(holder, now_ms);
                self.drive(host, now_ms).await;
                return drop(reply.send(Ok(())));
            }
            Command::Purge(reply) => {
                let count = state().purge();
                self.record_changes(host);
                self.answer_durably(reply, count);
            }
            Command::Inspect { is_use, with_oldest, reply } => {
                if is_use {
                    state().note_use(now_ms);
                }
                self.drive(host, now_ms).await;
                let oldest_ms = if with_oldest { Box::pin(self.oldest_ms(host)).await } else { None };
                let status = crate::queue::Status { oldest_ms, ..state().status() };
                return drop(reply.send(host.closed.get().map_or(Ok(status), Err)));
            }
            Command::Delete { if_unused, if_empty, reply } => {
                let status = state().status();
                return Box::pin(self.delete_if(host, status, if_unused, if_empty, reply)).await;
            }
        }
        self.drive(host, now_ms).await;
    }

    fn answer_durably<T: 'static>(&self, reply: Reply<T>, value: T) {
        self.after_commit(move || drop(reply.send(Ok(value))));
    }

    async fn delete_if(
        &self,
        host: &Host,
        status: crate::queue::Status,
        if_unused: bool,
        if_empty: bool,
        reply: Reply<u64>,
    ) {
        let _ = if if_unused && status.consumers > 0 {
            reply.send(Err(Refusal::InUse))
        } else if if_empty && status.ready > 0 {
            reply.send(Err(Refusal::NotEmpty))
        } else if self.delete_queue(host).await.is_ok() {
            reply.send(Ok(status.ready))
        } else {
            return;
        };
    }

    async fn delete_queue(&self, host: &Host) -> Result<(), crate::Stopped> {
        self.engine().change_topology(Change::DeleteQueue(host.id)).await.map(drop)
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

fn refuse(input: Input, why: Refusal) {
    let command = match input {
        Input::Command(command) => command,
        // A queue that has just been deleted is as if it had been deleted just after taking the messages.
        Input::Publish(_, _, reply) if why == Refusal::NotFound => return drop(reply.send(Vec::new())),
        Input::Publish(_, share, reply) => {
            return drop(reply.send(share.messages.iter().map(|(index, _)| *index).collect()));
        }
        Input::Look => return,
    };
    match command {
        Command::Consume(_, reply) | Command::Release(_, reply) | Command::Sync(reply) => drop(reply.send(Err(why))),
        Command::Purge(reply) | Command::Delete { reply, .. } => drop(reply.send(Err(why))),
        Command::Get(_, reply) => drop(reply.send(Err(why))),
        Command::Inspect { reply, .. } => drop(reply.send(Err(why))),
        Command::Survey { reply, .. } => drop(reply.send(Err(why))),
        Command::Cancel(_) | Command::Credit(..) | Command::Settle(..) => {}
    }
}
