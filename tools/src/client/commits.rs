//! A group's offsets, from outside the group. These requests must go to its coordinator.

use kafka_protocol::messages::offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::{OffsetCommitRequest, OffsetCommitResponse, OffsetFetchRequest};

use super::{Connection, Position, Result, accepted, only, text};

impl Connection {
    /// The group must have no members.
    pub async fn commit(&mut self, group: &str, topic: &str, positions: &[Position]) -> Result<()> {
        commit_accepted(self.call(&commit_request(group, topic, positions)).await?)
    }

    /// The group's offset in each of the partitions, or -1.
    /// With `must_be_stable`, the broker refuses while a transaction may change one.
    pub async fn committed(
        &mut self,
        group: &str,
        topic: &str,
        partitions: Vec<i32>,
        must_be_stable: bool,
    ) -> Result<Vec<i64>> {
        let topic = OffsetFetchRequestTopic::default().with_name(text(topic)).with_partition_indexes(partitions);
        let request = OffsetFetchRequest::default().with_group_id(text(group)).with_topics(Some(vec![topic]));
        let response = self.call(&request.with_require_stable(must_be_stable)).await?;
        accepted("fetch offsets", response.error_code, None)?;
        let answers = only(response.topics)?.partitions.into_iter();
        answers.map(|one| accepted("fetch offsets", one.error_code, None).map(|()| one.committed_offset)).collect()
    }
}

pub fn commit_request(group: &str, topic: &str, positions: &[Position]) -> OffsetCommitRequest {
    let partitions = positions.iter().map(|at| {
        OffsetCommitRequestPartition::default()
            .with_partition_index(at.partition)
            .with_committed_offset(at.offset as i64)
    });
    let topic = OffsetCommitRequestTopic::default().with_name(text(topic)).with_partitions(partitions.collect());
    OffsetCommitRequest::default().with_group_id(text(group)).with_topics(vec![topic])
}

pub fn commit_accepted(response: OffsetCommitResponse) -> Result<()> {
    only(response.topics)?.partitions.iter().try_for_each(|answer| accepted("commit offsets", answer.error_code, None))
}
