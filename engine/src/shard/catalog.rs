//! The catalog's one writer, and how each shard follows it.
//!
//! A change is made durable, then carried out by every shard, and only then published. So whoever can see a
//! partition in the catalog finds its log at its owner.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use tokio::sync::{MappedMutexGuard, MutexGuard};

use super::state::StateLog;
use super::{Input, Shard, Slot};
use crate::catalog::{Catalog, Change, Done, Record, Topic, TopicError, UserChange, UserError, fresh_id};
use crate::log::Log;
use crate::routing::{self, Queue, Refusal};
use crate::{Engine, Error, Stopped};

/// Producer ids are reserved this many at a time. A restart skips what is left of them.
const PRODUCER_IDS_RESERVED: i64 = 1000;

pub(super) struct Writer {
    log: StateLog,
    catalog: Catalog,
    producer_ids: Range<i64>,
    dice: fastrand::Rng,
}

impl Writer {
    async fn store(&mut self, shard: &Rc<Shard>, records: &[Record]) -> Result<(), Stopped> {
        self.log.append(shard, records);
        self.log.compact_if_due(shard, self.catalog.snapshot());
        shard.committed().await
    }
}

impl Shard {
    pub(super) async fn open_catalog(&self, slot: Rc<Slot>, cluster: uuid::Uuid) -> Result<Catalog, Error> {
        let mut catalog = Catalog::new(cluster, self.shared.settings.topics.clone());
        let log = StateLog::open(self, slot, |record| catalog.apply(record)).await?;
        let dice = fastrand::Rng::with_seed(self.shared.draw("topics", 0));
        *self.catalog_writer.lock().await = Some(Writer { log, catalog: catalog.clone(), producer_ids: 0..0, dice });
        Ok(catalog)
    }

    async fn writer(&self) -> Result<MappedMutexGuard<'_, Writer>, Stopped> {
        let writer = self.catalog_writer.lock().await;
        // It may hold a change that was never stored, and no answer may tell of it.
        if self.shared.failure.initialized() {
            return Err(Stopped);
        }
        Ok(MutexGuard::map(writer, |writer| writer.as_mut().expect("the catalog's owner has its writer")))
    }

    pub async fn change_topics(
        self: Rc<Self>,
        engine: Engine,
        changes: Vec<Change>,
        dry_run: bool,
    ) -> Result<Vec<Result<Arc<Topic>, TopicError>>, Stopped> {
        let writer = &mut *self.writer().await?;
        let (mut catalog, mut done, mut outcomes) = (writer.catalog.clone(), Done::default(), Vec::new());
        for change in changes {
            outcomes.push(catalog.change(change, fresh_id(&mut writer.dice), &mut done));
            tokio::task::consume_budget().await;
        }
        if !dry_run {
            self.carry_out(&engine, writer, catalog, done).await?;
        }
        Ok(outcomes)
    }

    pub async fn change_topology(
        self: Rc<Self>,
        engine: Engine,
        change: routing::Change,
    ) -> Result<Result<Option<Arc<Queue>>, Refusal>, Stopped> {
        let writer = &mut *self.writer().await?;
        let (mut catalog, mut done) = (writer.catalog.clone(), Done::default());
        let outcome = catalog.change_topology(change, fresh_id(&mut writer.dice), &mut done);
        if outcome.is_ok() {
            self.carry_out(&engine, writer, catalog, done).await?;
        }
        Ok(outcome)
    }

    pub async fn change_user(
        self: Rc<Self>,
        engine: Engine,
        name: String,
        change: UserChange,
    ) -> Result<Result<(), UserError>, Stopped> {
        let writer = &mut *self.writer().await?;
        let mut catalog = writer.catalog.clone();
        let records = match catalog.change_user(&name, change, uuid::Uuid::new_v4()) {
            Ok(records) => records,
            Err(refusal) => return Ok(Err(refusal)),
        };
        self.carry_out(&engine, writer, catalog, Done { records, ..Done::default() }).await?;
        self.shared.users_changed.send_replace(());
        Ok(Ok(()))
    }

    pub async fn change_topology_wholly(
        self: Rc<Self>,
        engine: Engine,
        changes: Vec<routing::Change>,
        dry_run: bool,
        refusals_max: usize,
    ) -> Result<Vec<(usize, Refusal)>, Stopped> {
        let writer = &mut *self.writer().await?;
        let (mut catalog, mut done, mut refusals) = (writer.catalog.clone(), Done::default(), Vec::new());
        for (index, change) in changes.into_iter().enumerate() {
            let mut next = catalog.clone();
            match next.change_topology(change, fresh_id(&mut writer.dice), &mut done) {
                Ok(_) => catalog = next,
                Err(refusal) => {
                    refusals.push((index, refusal));
                    if refusals.len() >= refusals_max {
                        break;
                    }
                }
            }
            tokio::task::consume_budget().await;
        }
        if refusals.is_empty() && !dry_run {
            self.carry_out(&engine, writer, catalog, done).await?;
        }
        Ok(refusals)
    }

    async fn carry_out(
        self: &Rc<Self>,
        engine: &Engine,
        writer: &mut Writer,
        mut catalog: Catalog,
        mut done: Done,
    ) -> Result<(), Stopped> {
        if done.records.is_empty() {
            return Ok(());
        }
        self.define_feeds(&mut catalog, &mut done).await;
        let has_feeds = !catalog.topology.has_same_feeds(&writer.catalog.topology);
        writer.catalog = catalog.clone();
        writer.store(self, &done.records).await?;
        if done.topics.iter().any(|(_, is_deleted)| *is_deleted)
            || done.queues.iter().any(|(_, is_deleted)| *is_deleted)
        {
            // Files are about to be removed on the strength of these records, so they are proven as well as durable.
            self.seal().await?;
        }
        let (has_topics, done) = (!done.topics.is_empty(), Arc::new(done));
        engine.on_all(move |shard| async move { shard.follow(&done) }).await?;
        self.shared.publish(catalog);
        if has_topics || has_feeds {
            engine.on_all(|shard| async move { shard.follow_sources() }).await?;
        }
        if has_topics {
            engine.on_all(|shard| async move { shard.tell_groups_of_topics() }).await?;
        }
        Ok(())
    }

    fn follow(self: &Rc<Self>, done: &Done) {
        done.topics.iter().for_each(|(topic, is_deleted)| self.follow_topic(topic, *is_deleted));
        for (queue, is_deleted) in &done.queues {
            if *is_deleted {
                self.drop_queue(queue.id);
            } else {
                self.define_queue(queue);
                self.tell_queue(queue.id, Input::Look);
            }
        }
    }

    fn follow_topic(self: &Rc<Self>, topic: &Topic, is_deleted: bool) {
        for &log in topic.logs.iter().filter(|&&log| self.owns(log)) {
            if is_deleted {
                self.delete_log(log);
            } else if let Some(slot) = self.slot(log) {
                slot.log.borrow_mut().config = topic.config.clone();
            } else {
                self.logs.borrow_mut().insert(log, Slot::new(Log::empty(log, topic.config.clone()), None));
            }
        }
    }

    pub async fn new_producer_id(self: Rc<Self>) -> Result<i64, Stopped> {
        let writer = &mut *self.writer().await?;
        if writer.producer_ids.is_empty() {
            let ids = writer.catalog.next_producer()..writer.catalog.next_producer() + PRODUCER_IDS_RESERVED;
            let record = Record::Used { logs: 0, producers: ids.end };
            writer.catalog.apply(record.clone());
            writer.store(&self, &[record]).await?;
            self.shared.publish(writer.catalog.clone());
            writer.producer_ids = ids;
        }
        Ok(writer.producer_ids.next().expect("some are reserved"))
    }
}
