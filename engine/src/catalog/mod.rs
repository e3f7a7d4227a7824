//! What exists: topics, queues and the logs that belong to them, exchanges, bindings and users.
//!
//! A catalog is a value. Cloning it is cheap, so one writer changes a copy while every shard reads the last one.

mod change;
mod config;
mod keys;
mod topology;
mod users;

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

pub use change::{Change, Edit, PARTITIONS_MAX, TopicError, check_name, is_reserved};
pub use config::{
    ConfigError, DEFINITIONS, Definition, Effect, Kind, ONE_COPY, Origin, Overrides, TopicConfig, TopicPolicy,
};
pub use keys::partition_for;
pub use topology::Done;
pub use users::{USERS_MAX, UserChange, UserError, Users};

use crate::access::User;
use crate::group::{TopicView, Topics};
use crate::log::LogId;
use crate::routing::{self, Topology};

/// The log that holds the catalog's own records.
pub const CATALOG_LOG: LogId = LogId(0);
/// The logs that hold groups and their offsets.
pub const GROUP_LOGS: Range<u64> = 1..17;
/// The logs that hold transactional ids.
pub const TRANSACTION_LOGS: Range<u64> = 17..33;
/// All of the engine's own.
pub const INTERNAL_LOGS: Range<u64> = CATALOG_LOG.0..TRANSACTION_LOGS.end;
/// Ids below this are kept for the engine's own logs.
pub const FIRST_TOPIC_LOG: u64 = 100;

/// For a topic or a cluster. Kafka's tools take an id whose base64 form begins with a dash for an option.
pub(crate) fn fresh_id(dice: &mut fastrand::Rng) -> Uuid {
    uuid::Builder::from_random_bytes((dice.u128(..) >> 1).to_be_bytes()).into_uuid()
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TopicRecord {
    pub name: Arc<str>,
    pub id: Uuid,
    /// One for each partition, in order.
    pub logs: Vec<LogId>,
    pub overrides: Overrides,
}

#[derive(Debug)]
pub struct Topic {
    record: TopicRecord,
    pub config: Arc<TopicConfig>,
}

impl std::ops::Deref for Topic {
    type Target = TopicRecord;

    fn deref(&self) -> &TopicRecord {
        &self.record
    }
}

impl Topic {
    pub fn log(&self, partition: i32) -> Option<LogId> {
        self.logs.get(usize::try_from(partition).ok()?).copied()
    }

    /// The partition that Kafka's Java producer would give a record with this key.
    pub fn log_for(&self, key: &[u8]) -> LogId {
        self.logs[partition_for(key, self.logs.len() as u32) as usize]
    }

    fn view(&self) -> TopicView<'_> {
        TopicView { name: &self.name, id: self.id, partitions: self.logs.len() as u32 }
    }
}

/// Each record sets something outright, so replaying a snapshot over the state that it came from changes nothing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Record {
    Topic(TopicRecord),
    TopicDeleted(Uuid),
    /// Ids below these have been given out.
    Used {
        logs: u64,
        producers: i64,
    },
    Topology(routing::Record),
    User(Arc<User>),
    UserDeleted(Arc<str>),
    UserSecret(Uuid),
}

#[derive(Clone, Debug)]
pub struct Catalog {
    pub cluster: Uuid,
    pub policy: Arc<TopicPolicy>,
    pub topology: Topology,
    pub users: Users,
    by_name: imbl::OrdMap<Arc<str>, Arc<Topic>>,
    by_id: imbl::OrdMap<Uuid, Arc<Topic>>,
    partitions: usize,
    next_log: u64,
    next_producer: i64,
}

impl Catalog {
    pub fn new(cluster: Uuid, policy: TopicPolicy) -> Self {
        let (by_name, by_id) = Default::default();
        Self {
            cluster,
            policy: Arc::new(policy),
            topology: Topology::default(),
            users: Users::default(),
            by_name,
            by_id,
            partitions: 0,
            next_log: FIRST_TOPIC_LOG,
            next_producer: 0,
        }
    }

    pub fn topic(&self, name: &str) -> Option<&Arc<Topic>> {
        self.by_name.get(name)
    }

    pub fn topic_by_id(&self, id: Uuid) -> Option<&Arc<Topic>> {
        self.by_id.get(&id)
    }

    /// In order of name.
    pub fn topics(&self) -> impl Iterator<Item = &Arc<Topic>> {
        self.by_name.values()
    }

    /// The ids that topics have been given. One that no topic has now belonged to a topic that was deleted.
    pub fn used_logs(&self) -> Range<u64> {
        FIRST_TOPIC_LOG..self.next_log
    }

    /// Producer ids from this one up have never been given out.
    pub fn next_producer(&self) -> i64 {
        self.next_producer
    }

    pub fn apply(&mut self, record: Record) {
        match record {
            Record::Topic(record) => {
                self.apply(Record::TopicDeleted(record.id));
                self.partitions += record.logs.len();
                self.next_log = record.logs.iter().fold(self.next_log, |next, log| next.max(log.0 + 1));
                let topic = Arc::new(Topic { config: self.policy.resolve(&record.overrides), record });
                self.by_id.insert(topic.id, topic.clone());
                self.by_name.insert(topic.name.clone(), topic);
            }
            Record::TopicDeleted(id) => {
                if let Some(topic) = self.by_id.remove(&id) {
                    self.partitions -= topic.logs.len();
                    self.by_name.remove(&topic.name);
                }
            }
            Record::Topology(record) => self.topology.apply(record),
            Record::User(user) => drop(self.users.by_name.insert(user.name.clone(), user)),
            Record::UserDeleted(name) => drop(self.users.by_name.remove(&name)),
            Record::UserSecret(secret) => self.users.secret = Some(secret),
            Record::Used { logs, producers } => {
                (self.next_log, self.next_producer) = (self.next_log.max(logs), self.next_producer.max(producers));
            }
        }
    }

    pub fn snapshot(&self) -> impl Iterator<Item = Record> + '_ {
        let used = Record::Used { logs: self.next_log, producers: self.next_producer };
        [used]
            .into_iter()
            .chain(self.users.snapshot())
            .chain(self.topics().map(|topic| Record::Topic(topic.record.clone())))
            .chain(self.topology.snapshot().map(Record::Topology))
    }
}

impl Topics for Catalog {
    fn by_name(&self, name: &str) -> Option<TopicView<'_>> {
        self.topic(name).map(|topic| topic.view())
    }

    fn by_id(&self, id: Uuid) -> Option<TopicView<'_>> {
        self.topic_by_id(id).map(|topic| topic.view())
    }

    fn all(&self) -> Box<dyn Iterator<Item = TopicView<'_>> + '_> {
        Box::new(self.topics().map(|topic| topic.view()))
    }
}
