//! What clients have sent and been told.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use millrun_engine::batch::Batch;
use millrun_engine::log::LogId;
use uuid::Uuid;

#[derive(Default)]
pub struct Model {
    pub topics: BTreeMap<Uuid, Topic>,
    /// Names whose creation was asked for and never answered.
    pub maybe_created: BTreeSet<String>,
    pub producer_ids: BTreeSet<i64>,
    pub logs_seen: BTreeSet<LogId>,
    pub queues: crate::queues::Model,
    /// In a schedule that has them, they are the only work.
    pub transactions: Option<crate::transactions::Model>,
    pub feeds: crate::feeds::Model,
    pub acknowledged: u64,
}

pub struct Topic {
    pub name: String,
    pub maybe_deleted: bool,
    pub partitions: Vec<Partition>,
}

pub struct Partition {
    pub log: LogId,
    pub retention_bytes: Option<u64>,
    /// In the order that they were sent, less those that were refused.
    pub batches: Vec<Sent>,
    /// The greatest start that was confirmed, and that was asked for.
    pub start: (u64, u64),
    /// The same, of the offset that a group committed.
    pub committed: (i64, i64),
    pub sequence: i32,
}

#[derive(Clone)]
pub struct Sent {
    pub bytes: Bytes,
    /// Known once it has been acknowledged, or a reader has seen it.
    pub offset: Option<u64>,
}

impl Sent {
    pub fn batch(&self) -> Batch<'_> {
        Batch::parse(&self.bytes).unwrap()
    }

    /// Only the base offset may differ.
    pub fn is(&self, stored: &Batch<'_>) -> bool {
        self.bytes[8..] == stored.bytes()[8..]
    }

    pub fn end(&self) -> Option<u64> {
        Some(self.offset? + u64::from(self.batch().header.count()))
    }
}

impl Model {
    pub fn add_topic(&mut self, topic: &millrun_engine::catalog::Topic) -> crate::Verdict {
        if !topic.logs.iter().all(|&log| self.logs_seen.insert(log)) {
            return Err(format!("{} reuses a log id", topic.name));
        }
        let retention_bytes = topic.config.retention_bytes;
        let partition =
            |&log| Partition { log, retention_bytes, batches: vec![], start: (0, 0), committed: (-1, -1), sequence: 0 };
        let partitions = topic.logs.iter().map(partition).collect();
        self.topics.insert(topic.id, Topic { name: topic.name.to_string(), maybe_deleted: false, partitions });
        Ok(())
    }

    pub fn partition(&mut self, log: LogId) -> Option<&mut Partition> {
        self.topics.values_mut().flat_map(|topic| &mut topic.partitions).find(|partition| partition.log == log)
    }

    pub fn is_doomed(&self, log: LogId) -> bool {
        !self
            .topics
            .values()
            .any(|topic| !topic.maybe_deleted && topic.partitions.iter().any(|partition| partition.log == log))
    }
}

impl Partition {
    /// The offset after the last batch that is known to be stored.
    pub fn end(&self) -> u64 {
        self.batches.iter().filter_map(Sent::end).max().unwrap_or(0).max(self.start.0)
    }

    /// Notes where a batch is, which must agree with all that was said of it before.
    pub fn place(&mut self, is_it: impl Fn(&Sent) -> bool, offset: u64) -> crate::Verdict {
        let log = self.log;
        let sent = self
            .batches
            .iter_mut()
            .find(|sent| is_it(sent))
            .ok_or(format!("log {log}: invented a batch at {offset}"))?;
        match sent.offset.replace(offset) {
            Some(before) if before != offset => Err(format!("log {log}: a batch moved from {before} to {offset}")),
            _ if !self.batches.iter().filter_map(|sent| sent.offset).is_sorted_by(|a, b| a < b) => {
                Err(format!("log {log}: the batch at {offset} is out of order"))
            }
            _ => Ok(()),
        }
    }
}
