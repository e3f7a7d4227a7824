//! Changes to exchanges, queues and bindings, and what ties a stream to its topic.

use std::sync::Arc;

use uuid::Uuid;

use super::{Catalog, Change, Edit, Record, Topic, TopicError};
use crate::routing::{self, DEFAULT_VHOST, FEEDS_MAX, Queue, QueueId, QueueKind, Refusal, check_room};

const SEGMENT_BYTES_MIN: u64 = 32 << 20;

/// All that one or more changes did.
#[derive(Default)]
pub struct Done {
    pub records: Vec<Record>,
    /// Each with whether it was deleted.
    pub topics: Vec<(Arc<Topic>, bool)>,
    pub queues: Vec<(Arc<Queue>, bool)>,
    /// How many of the exchanges that they declared have a source, and still need their feed.
    pub feeds: usize,
}

impl Catalog {
    /// `None` for any other kind of queue.
    pub fn stream_topic(&self, queue: &Queue) -> Option<&Arc<Topic>> {
        self.topic(&queue.name).filter(|_| queue.kind == QueueKind::Stream)
    }

    /// A stream's topic, if declaring the stream is what made it: queues and logs take their ids from one sequence.
    /// Only then does it go with the stream.
    pub fn own_topic(&self, stream: &Queue) -> Option<&Arc<Topic>> {
        self.stream_topic(stream).filter(|topic| topic.logs[0].0 > stream.id.0)
    }

    pub(super) fn stream(&self, topic: &str) -> Option<&Arc<Queue>> {
        self.topology.vhost(DEFAULT_VHOST)?.queue(topic).filter(|queue| queue.kind == QueueKind::Stream)
    }

    /// Returns the queue that was declared, if one was. After a refusal the catalog must be thrown away.
    pub fn change_topology(
        &mut self,
        change: routing::Change,
        fresh_id: Uuid,
        done: &mut Done,
    ) -> Result<Option<Arc<Queue>>, Refusal> {
        let (before, fresh) = (self.topology.clone(), QueueId(self.next_log));
        let changed = self.topology.change(change, fresh)?;
        for record in &changed.records {
            if let routing::Record::Exchange(exchange) = record
                && let Some(topic) = exchange.source_topic()
            {
                exchange.check_source_partitions(self.topic(topic).map_or(0, |topic| topic.logs.len()))?;
                check_room("feed", self.topology.feeds().len() + done.feeds, FEEDS_MAX)?;
                done.feeds += 1;
            }
        }
        done.records.extend(changed.records.into_iter().map(Record::Topology));
        if self.topology.queue(fresh).is_some() {
            self.next_log += 1;
            done.records.push(Record::Used { logs: self.next_log, producers: 0 });
        }
        for queue in changed.updated {
            if queue.kind == QueueKind::Stream {
                let outcome = self.keep_stream(&queue, before.queue(queue.id), fresh_id, done);
                outcome.map_err(|cause| Refusal::precondition(format!("stream '{}': {cause}", queue.name)))?;
            }
            done.queues.push((queue, false));
        }
        for queue in changed.deleted {
            if let Some(id) = self.own_topic(&queue).map(|topic| topic.id) {
                self.change(Change::Delete { id }, fresh_id, done).expect("the topic is there");
            }
            done.queues.push((queue, true));
        }
        Ok(changed.queue)
    }

    /// Makes a stream's topic, or passes on to it the limits that the stream has changed.
    fn keep_stream(
        &mut self,
        stream: &Queue,
        before: Option<&Arc<Queue>>,
        fresh_id: Uuid,
        done: &mut Done,
    ) -> Result<(), TopicError> {
        let configs = |queue: Option<&Queue>| {
            let rule = |pick: fn(&routing::Rules) -> Option<u64>| queue.and_then(|queue| pick(&queue.rules));
            let limit = |value: Option<u64>| value.map_or(-1, |value| value.min(i64::MAX as u64) as i64).to_string();
            // A segment must be able to hold the largest message.
            let segment_bytes =
                rule(|rules| rules.segment_bytes).unwrap_or(500_000_000).clamp(SEGMENT_BYTES_MIN, i32::MAX as u64);
            [
                ("retention.ms".to_owned(), limit(rule(|rules| rules.max_age_ms))),
                ("retention.bytes".to_owned(), limit(rule(|rules| rules.max_length_bytes))),
                ("segment.bytes".to_owned(), segment_bytes.to_string()),
            ]
        };
        let change = match self.topic(&stream.name) {
            None => Change::Create {
                name: stream.name.to_string(),
                partitions: Some(1),
                overrides: configs(Some(stream)).into(),
            },
            Some(topic) => {
                let news = configs(Some(stream))
                    .into_iter()
                    .zip(configs(before.map(|queue| &**queue)))
                    .filter(|(new, old)| new != old);
                Change::Configure {
                    id: topic.id,
                    replace: false,
                    edits: news.map(|((name, value), _)| (name, Edit::Set(value))).collect(),
                }
            }
        };
        self.change(change, fresh_id, done).map(drop)
    }
}
