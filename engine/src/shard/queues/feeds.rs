//! Hosts feeds. Every shard runs every feed, over the partitions that it owns, and keeps its positions in their ledgers.
//!
//! A feed names its topic, so it follows one that gains partitions, or is created later or again.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use crate::catalog::{Catalog, Done, Record, Topic};
use crate::log::Ledger;
use crate::queue::{Fed, FeedPartition, FeedStatus, Load, Position, Source};
use crate::routing::{self, Feed, FeedId};
use crate::shard::{Shard, Slot};

/// How long a feed rests after something new has stopped it, and after the same thing has done so again.
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const PAUSE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Feeds {
    running: RefCell<BTreeMap<FeedId, Rc<Running>>>,
    has_started: Cell<bool>,
    /// What their pages and loads take.
    pub memory: Cell<usize>,
}

impl Feeds {
    pub fn count(&self) -> usize {
        self.running.borrow().len()
    }
}

pub(super) struct Running {
    pub feed: Arc<Feed>,
    /// The partitions that it has on this shard.
    pub slots: RefCell<BTreeMap<u32, Rc<Slot>>>,
    /// The earliest load that is not yet durable everywhere.
    pub oldest: RefCell<Option<Arc<Load>>>,
    /// What ended its last attempt, until it gets any further.
    pub obstacle: RefCell<Option<String>>,
}

impl Running {
    pub fn position(&self, slot: &Slot) -> Position {
        let log = slot.log.borrow();
        let first = || self.feed.starts.get(&slot.id).map_or(0, |&start| start.min(log.bounds.end));
        let stored = log.ledger.fed.positions.get(&self.feed.id).copied();
        stored.unwrap_or_else(|| Position { offset: first(), ..Position::default() })
    }

    fn status(&self) -> FeedStatus {
        let oldest = self.oldest.borrow();
        let waiting = oldest.as_ref().and_then(|load| Some((load, load.first_waiting()?)));
        let describe = |(&partition, slot): (&u32, &Rc<Slot>)| {
            let mut position = self.position(slot);
            if let Some((load, (_, index))) = waiting.as_ref().filter(|(load, _)| load.source.log == slot.id) {
                position.offset = load.offsets[*index];
            }
            FeedPartition { partition, log: slot.id, position }
        };
        let partitions = self.slots.borrow().iter().map(describe).collect();
        let full = waiting.map(|(_, (queue, _))| format!("queue {} is full", queue.name));
        FeedStatus { feed: self.feed.clone(), partitions, paused: full.or_else(|| self.obstacle.borrow().clone()) }
    }

    pub fn title(&self) -> String {
        let Feed { exchange, vhost, topic, .. } = &*self.feed;
        format!("the feed from topic {topic} to exchange {exchange:?} in vhost {vhost:?}")
    }
}

/// Whether they have the same partitions.
pub(super) fn is_same(a: Option<&Arc<Topic>>, b: Option<&Arc<Topic>>) -> bool {
    a.map(|topic| (topic.id, topic.logs.len())) == b.map(|topic| (topic.id, topic.logs.len()))
}

impl Shard {
    /// Adds a feed, with the offsets at which it begins, for each exchange with a source that `done` declares.
    /// Both are then stored in one step.
    pub(in crate::shard) async fn define_feeds(&self, catalog: &mut Catalog, done: &mut Done) {
        for index in 0..done.records.len() {
            let Record::Topology(routing::Record::Exchange(exchange)) = &done.records[index] else { continue };
            let Some((topic, start)) = exchange.source_topic().zip(exchange.source_start(self.shared.clock.wall()))
            else {
                continue;
            };
            // A partition that cannot be read now is later read from its beginning, which loses nothing.
            let mut starts = BTreeMap::new();
            for (partition, &log) in (0..).zip(catalog.topic(topic).into_iter().flat_map(|topic| &topic.logs)) {
                starts.extend(self.open_cursor(partition, log, start).await.map(|cursor| (log, cursor.offset)));
            }
            let (id, vhost) = (FeedId(catalog.used_logs().end), exchange.vhost.clone());
            let feed = Arc::new(Feed { id, vhost, exchange: exchange.name.clone(), topic: topic.into(), starts });
            for record in [Record::Used { logs: id.0 + 1, producers: 0 }, Record::Topology(routing::Record::Feed(feed))]
            {
                catalog.apply(record.clone());
                done.records.push(record);
            }
        }
    }

    pub(super) fn start_feeds(self: &Rc<Self>) {
        self.queues.feeds.has_started.set(true);
        self.follow_sources();
        let running = self.queues.feeds.running.borrow();
        for slot in self.logs.borrow().values() {
            slot.log.borrow_mut().ledger.fed.positions.retain(|feed, _| running.contains_key(feed));
        }
        tokio::task::spawn_local(self.clone().keep_forgetting_receipts());
    }

    /// Called once a catalog with other topics or feeds has been published.
    pub(in crate::shard) fn follow_sources(self: &Rc<Self>) {
        self.queues.sources_changed.notify_waiters();
        let feeds = &self.queues.feeds;
        for feed in self.shared.catalog().topology.feeds().filter(|_| feeds.has_started.get()) {
            feeds.running.borrow_mut().entry(feed.id).or_insert_with(|| {
                let (slots, oldest, obstacle) = Default::default();
                let running = Rc::new(Running { feed: feed.clone(), slots, oldest, obstacle });
                self.take_partitions(&running, self.shared.catalog().topic(&feed.topic));
                tokio::task::spawn_local(self.clone().run_feed(running.clone()));
                running
            });
        }
    }

    /// Resolves once `holds` no longer does. It may look only at topics, feeds and whether those flow.
    pub(super) async fn outlive(&self, holds: impl Fn(&Catalog) -> bool) {
        loop {
            let news = self.queues.sources_changed.notified();
            if !holds(&self.shared.catalog()) {
                return;
            }
            news.await;
        }
    }

    fn take_partitions(&self, running: &Running, topic: Option<&Arc<Topic>>) {
        let unread = |slot: &Rc<Slot>| slot.log.borrow().bounds.end.saturating_sub(running.position(slot).offset);
        let unread: u64 = running.slots.borrow().values().filter(|slot| slot.deleted.get()).map(unread).sum();
        if unread > 0 {
            tracing::warn!("{}: the topic was deleted with {unread} records still to route", running.title());
        }
        let logs = (0..).zip(topic.into_iter().flat_map(|topic| &topic.logs));
        running.slots.replace(logs.filter_map(|(partition, &log)| Some((partition, self.slot(log)?))).collect());
        running.obstacle.replace(topic.is_none().then(|| "there is no such topic".into()));
    }

    async fn run_feed(self: Rc<Self>, running: Rc<Running>) {
        let feed = &running.feed;
        while self.shared.catalog().topology.has_feed(feed) {
            let topic = self.shared.catalog().topic(&feed.topic).cloned();
            self.take_partitions(&running, topic.as_ref());
            let stands = |now: &Catalog| now.topology.has_feed(feed) && is_same(now.topic(&feed.topic), topic.as_ref());
            tokio::select! {
                biased;
                () = self.outlive(stands) => {}
                () = self.keep_attempting(&running, topic.as_ref().is_some_and(|topic| topic.logs.len() > 1)) => {}
            }
        }
        for slot in running.slots.borrow().values() {
            slot.log.borrow_mut().ledger.fed.positions.remove(&feed.id);
        }
        self.queues.feeds.running.borrow_mut().remove(&feed.id);
    }

    /// Never returns.
    async fn keep_attempting(&self, running: &Running, has_partitions: bool) {
        let mut reported = String::new();
        loop {
            let obstacle = self.pump(running, has_partitions).await;
            let persists = running.obstacle.replace(Some(obstacle.clone())).as_ref() == Some(&obstacle);
            if persists && reported != obstacle {
                tracing::warn!("{} is paused: {obstacle:?}", running.title());
                reported = obstacle;
            }
            tokio::time::sleep(if persists { PAUSE } else { FIRST_PAUSE }).await;
        }
    }

    /// Nobody waits for the commit: at worst some records are sent again, and dropped.
    pub(super) fn advance_feed(&self, running: &Running, slot: &Rc<Slot>, position: Position) {
        slot.log.borrow_mut().note(&Ledger::of_feeds(Fed::position(running.feed.id, position)));
        self.enlist_lazily(slot, 0);
        running.obstacle.take();
    }

    /// For each source, an offset below which nothing will ever be sent again.
    pub async fn feed_floors(self: Rc<Self>, sources: Vec<Source>) -> Vec<u64> {
        let floor =
            |source: &Source| match (self.queues.feeds.running.borrow().get(&source.feed), self.slot(source.log)) {
                _ if !self.queues.feeds.has_started.get() => 0,
                (Some(running), Some(slot)) => running.position(&slot).offset,
                (Some(running), None) if running.slots.borrow().values().any(|slot| slot.id == source.log) => 0,
                _ => u64::MAX,
            };
        let floors = sources.iter().map(floor).collect();
        if self.committed().await.is_ok() { floors } else { vec![0; sources.len()] }
    }

    pub fn feed_statuses(&self) -> Vec<FeedStatus> {
        self.queues.feeds.running.borrow().values().map(|running| running.status()).collect()
    }
}
