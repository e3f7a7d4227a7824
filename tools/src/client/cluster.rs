//! Finding things: a topic's leaders, its partitions' offsets, and coordinators.

use std::collections::BTreeMap;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::{FindCoordinatorRequest, ListOffsetsRequest, MetadataRequest};

use super::{Connection, Error, Position, Result, accepted, only, patiently, text};

/// The timestamps that ask for a partition's first offset, and for the one after its last.
pub const EARLIEST: i64 = -2;
pub const LATEST: i64 = -1;

#[derive(Clone, Debug)]
pub struct Topic {
    pub name: String,
    pub partitions: usize,
    pub leaders: Vec<Leader>,
}

/// A broker and the partitions of a topic that it leads, in order.
#[derive(Clone, Debug)]
pub struct Leader {
    pub address: String,
    pub partitions: Vec<i32>,
}

impl Connection {
    /// Where a topic's partitions are. Asking never creates it; wrap this in [`patiently`] for a new topic.
    pub async fn topic(&mut self, name: &str) -> Result<Topic> {
        const ACTION: &str = "describe the topic";
        let wanted = MetadataRequestTopic::default().with_name(Some(text(name)));
        let request = MetadataRequest::default().with_topics(Some(vec![wanted])).with_allow_auto_topic_creation(false);
        let metadata = self.call(&request).await?;
        let mut topic = only(metadata.topics)?;
        accepted(ACTION, topic.error_code, None)?;

        topic.partitions.sort_by_key(|partition| partition.partition_index);
        if topic.partitions.is_empty() || (0..).zip(&topic.partitions).any(|(n, found)| found.partition_index != n) {
            return Err(Error::protocol("a topic's partitions are not numbered from 0"));
        }
        let mut leaders = BTreeMap::new();
        for partition in &topic.partitions {
            let Some(broker) = metadata.brokers.iter().find(|broker| broker.node_id == partition.leader_id) else {
                let error = ResponseError::LeaderNotAvailable;
                return Err(Error::Refused { action: ACTION, error, detail: String::new() });
            };
            let new = || Leader { address: address(&broker.host, broker.port), partitions: Vec::new() };
            leaders.entry(broker.node_id.0).or_insert_with(new).partitions.push(partition.partition_index);
        }
        Ok(Topic { name: name.into(), partitions: topic.partitions.len(), leaders: leaders.into_values().collect() })
    }

    /// The address of the broker that coordinates a group.
    pub async fn coordinator(&mut self, group: &str) -> Result<String> {
        self.find(FindCoordinatorRequest::default().with_key(text(group))).await
    }

    pub async fn transaction_coordinator(&mut self, id: &str) -> Result<String> {
        self.find(FindCoordinatorRequest::default().with_key(text(id)).with_key_type(1)).await
    }

    async fn find(&mut self, request: FindCoordinatorRequest) -> Result<String> {
        patiently(async || {
            let answer = self.call(&request).await?;
            accepted("name a coordinator", answer.error_code, answer.error_message.as_deref())?;
            Ok(address(&answer.host, answer.port))
        })
        .await
    }

    /// As [`Topic::offsets`], for some partitions, in order, that this broker leads. No such time is `u64::MAX`.
    pub async fn offsets(&mut self, topic: &str, partitions: &[i32], timestamp: i64) -> Result<Vec<Position>> {
        self.list_offsets(topic, partitions, timestamp, false).await
    }

    /// Where these partitions end for a reader of committed records: before any open transaction.
    pub async fn stable_ends(&mut self, topic: &str, partitions: &[i32]) -> Result<Vec<Position>> {
        self.list_offsets(topic, partitions, LATEST, true).await
    }

    async fn list_offsets(
        &mut self,
        topic: &str,
        partitions: &[i32],
        timestamp: i64,
        is_committed: bool,
    ) -> Result<Vec<Position>> {
        let ask = |&index| ListOffsetsPartition::default().with_partition_index(index).with_timestamp(timestamp);
        let topic =
            ListOffsetsTopic::default().with_name(text(topic)).with_partitions(partitions.iter().map(ask).collect());
        let request = ListOffsetsRequest::default().with_replica_id((-1).into()).with_topics(vec![topic]);
        let request = request.with_isolation_level(is_committed.into());
        patiently(async || {
            let mut found = Vec::new();
            for answer in only(self.call(&request).await?.topics)?.partitions {
                accepted("list offsets", answer.error_code, None)?;
                found.push(Position { partition: answer.partition_index, offset: answer.offset as u64 });
            }
            found.sort_by_key(|position| position.partition);
            let as_asked = found.iter().map(|position| &position.partition).eq(partitions);
            if as_asked { Ok(found) } else { Err(Error::protocol("offsets came for other partitions than were asked")) }
        })
        .await
    }
}

impl Topic {
    /// Each partition's offset at a time, [`EARLIEST`] or [`LATEST`]. Returns once every leader is serving.
    pub async fn offsets(&self, timestamp: i64) -> Result<Vec<u64>> {
        let mut offsets = vec![0; self.partitions];
        for leader in &self.leaders {
            let mut connection = Connection::open(&leader.address).await?;
            for found in connection.offsets(&self.name, &leader.partitions, timestamp).await? {
                offsets[found.partition as usize] = found.offset;
            }
        }
        Ok(offsets)
    }
}

fn address(host: &str, port: i32) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}
