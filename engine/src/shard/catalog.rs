//! The catalog's one writer, and how each shard follows it.
//!
//! A change is made durable, then carried out by every shard, and only then published. So whoever can see a
//! partition in the catalog finds its log at its owner.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use super::state::StateLog;
use super::{Shard, Slot};
use crate::catalog::{Catalog, Change, Record, Topic, TopicError};
use crate::log::Log;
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
        // Files are removed on the strength of these records, so they are proven as well as durable.
        shard.seal().await
    }

    /// Kafka's tools take an id whose base64 form begins with a dash for an option.
    fn fresh_id(&mut self) -> uuid::Uuid {
        uuid::Builder::from_random_bytes((self.dice.u128(..) >> 1).to_be_bytes()).into_uuid()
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

    pub async fn change_topics(
        self: Rc<Self>,
        engine: Engine,
        changes: Vec<Change>,
        dry_run: bool,
    ) -> Result<Vec<Result<Arc<Topic>, TopicError>>, Stopped> {
        let mut writer = self.catalog_writer.lock().await;
        let writer = writer.as_mut().expect("the catalog's owner has its writer");
        let (mut catalog, mut done, mut outcomes) = (writer.catalog.clone(), Vec::new(), Vec::new());
        for change in changes {
            let outcome = catalog.change(change, writer.fresh_id());
            outcomes.push(outcome.as_ref().map(|(_, topic)| topic.clone()).map_err(Clone::clone));
            done.extend(outcome);
            tokio::task::consume_budget().await;
        }
        if dry_run || done.is_empty() {
            return Ok(outcomes);
        }

        writer.catalog = catalog.clone();
        writer.store(&self, &done.iter().map(|(record, _)| record.clone()).collect::<Vec<_>>()).await?;
        let done = Arc::new(done);
        engine
            .on_all(move |shard| async move { done.iter().for_each(|(record, topic)| shard.follow(record, topic)) })
            .await?;
        self.shared.publish(catalog);
        engine.on_all(|shard| async move { shard.tell_groups_of_topics() }).await?;
        Ok(outcomes)
    }

    fn follow(self: &Rc<Self>, record: &Record, topic: &Topic) {
        for &log in topic.logs.iter().filter(|&&log| self.owns(log)) {
            if let Record::TopicDeleted(_) = record {
                self.delete_log(log);
            } else if let Some(slot) = self.slot(log) {
                slot.log.borrow_mut().config = topic.config.clone();
            } else {
                self.logs.borrow_mut().insert(log, Slot::new(Log::empty(log, topic.config.clone()), None));
            }
        }
    }

    pub async fn new_producer_id(self: Rc<Self>) -> Result<i64, Stopped> {
        let mut writer = self.catalog_writer.lock().await;
        let writer = writer.as_mut().expect("the catalog's owner has its writer");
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
