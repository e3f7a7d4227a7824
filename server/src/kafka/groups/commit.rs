//! The requests that change a group's offsets: OffsetCommit, TxnOffsetCommit and OffsetDelete.
//!
//! Their partitions have the same fields under different types, which is what the macros are for.

use kafka_protocol::messages::offset_commit_response::{OffsetCommitResponsePartition, OffsetCommitResponseTopic};
use kafka_protocol::messages::offset_delete_response::{OffsetDeleteResponsePartition, OffsetDeleteResponseTopic};
use kafka_protocol::messages::txn_offset_commit_response::{
    TxnOffsetCommitResponsePartition, TxnOffsetCommitResponseTopic,
};
use kafka_protocol::messages::{
    GroupId, OffsetCommitRequest, OffsetCommitResponse, OffsetDeleteRequest, OffsetDeleteResponse,
    TxnOffsetCommitRequest, TxnOffsetCommitResponse,
};
use millrun_engine::access::{self, Resource};
use millrun_engine::group::{Action, Answer, Commit, NewOffset, Refusal, TopicKey};

use super::{Call, Failure, ask, caller, codes_of, millis, name, topic_key};
use crate::kafka::transactions::{OFFSET_COMMIT, owner};

macro_rules! new_offsets {
    ($topic:expr) => {
        Vec::from_iter($topic.partitions.iter().map(|asked| NewOffset {
            partition: asked.partition_index,
            offset: asked.committed_offset,
            leader_epoch: asked.committed_leader_epoch,
            metadata: asked.committed_metadata.as_ref().filter(|metadata| !metadata.is_empty()).map(name),
        }))
    };
}

/// Answers each partition of a topic, with the topic's refusal or else with the next code.
macro_rules! answers {
    ($answer:ty, $topic:expr, $refusal:expr, $next_code:expr) => {
        Vec::from_iter($topic.partitions.iter().map(|asked| {
            let code = $refusal.unwrap_or_else(&mut $next_code);
            <$answer>::default().with_partition_index(asked.partition_index).with_error_code(code)
        }))
    };
}

/// The topics whose offsets may be changed, and for each topic the code that refuses it, if any. The group's comes first.
fn screen<T>(
    call: &Call,
    group: &GroupId,
    topics: impl Iterator<Item = (TopicKey, T)>,
) -> (Vec<(TopicKey, T)>, Vec<Option<i16>>) {
    let (catalog, mut refusals) = (call.engine.catalog(), Vec::new());
    let for_group = call.pass.allow(access::Action::See, Resource::Group(group));
    let refusal_of = |key: &TopicKey| {
        let name = match key {
            TopicKey::Name(name) => name,
            TopicKey::Id(id) => &catalog.topic_by_id(*id)?.name,
        };
        Some(for_group.and(call.pass.allow(access::Action::Read, Resource::Topic(name))).err()?.code())
    };
    let allowed = topics.filter(|(key, _)| {
        let refusal = refusal_of(key);
        refusals.push(refusal);
        refusal.is_none()
    });
    (allowed.collect(), refusals)
}

pub(crate) async fn offset_commit(call: &Call, request: OffsetCommitRequest) -> OffsetCommitResponse {
    let asked = request.topics.iter().map(|topic| (topic_key(call, &topic.name, topic.topic_id), new_offsets!(topic)));
    let (topics, refusals) = screen(call, &request.group_id, asked);
    let commit = Commit {
        caller: caller(&request.member_id, &request.group_instance_id, request.generation_id_or_member_epoch),
        knows_member_epochs: call.version >= 9,
        retention: millis(request.retention_time_ms),
        topics,
    };
    let mut next_code = codes_of(ask(call, &request.group_id, Action::Commit(commit)).await);
    let topics = request.topics.into_iter().zip(refusals).map(|(topic, refusal)| {
        let partitions = answers!(OffsetCommitResponsePartition, topic, refusal, next_code);
        let response = OffsetCommitResponseTopic::default().with_partitions(partitions);
        response.with_name(topic.name).with_topic_id(topic.topic_id)
    });
    OffsetCommitResponse::default().with_topics(topics.collect())
}

pub(crate) async fn txn_offset_commit(call: &Call, request: TxnOffsetCommitRequest) -> TxnOffsetCommitResponse {
    let asked = request.topics.iter().map(|topic| (TopicKey::Name(name(&topic.name)), new_offsets!(topic)));
    let (topics, mut refusals) = screen(call, &request.group_id, asked);
    let caller = caller(&request.member_id, &request.group_instance_id, request.generation_id_or_member_epoch);
    let commit = Commit { caller, knows_member_epochs: true, retention: None, topics };
    let staged = async {
        let (id, owner) = (name(&request.transactional_id), owner(request.producer_id, request.producer_epoch));
        call.pass.allow(access::Action::Write, Resource::Transaction(&id))?;
        call.pass.allow(access::Action::Read, Resource::Group(&request.group_id))?;
        let joining = OFFSET_COMMIT.joining(call.version);
        let staged = call.engine.commit_in_transaction(id, owner, joining, name(&request.group_id), commit).await;
        staged.map_err(|refusal| OFFSET_COMMIT.error(call.version, refusal))
    };
    let mut next_code = codes_of(match staged.await {
        Ok(Answer::Refused(refusal)) => Err(refusal.into()),
        Ok(Answer::Outcomes(outcomes)) => Ok(Answer::Outcomes(outcomes.into_iter().map(for_producer).collect())),
        Ok(other) => Ok(other),
        Err(error) => {
            // What refuses the producer comes before what refuses a topic.
            refusals.fill(None);
            Err(Failure::Denied(error))
        }
    });
    let topics = request.topics.into_iter().zip(refusals).map(|(topic, refusal)| {
        let partitions = answers!(TxnOffsetCommitResponsePartition, topic, refusal, next_code);
        TxnOffsetCommitResponseTopic::default().with_partitions(partitions).with_name(topic.name)
    });
    TxnOffsetCommitResponse::default().with_topics(topics.collect())
}

/// Producers know only the classic protocol's refusals.
fn for_producer(outcome: Result<(), Refusal>) -> Result<(), Refusal> {
    match outcome {
        Err(Refusal::StaleEpoch | Refusal::GroupNotFound) => Err(Refusal::IllegalGeneration),
        outcome => outcome,
    }
}

pub(crate) async fn offset_delete(call: &Call, request: OffsetDeleteRequest) -> OffsetDeleteResponse {
    let asked = request.topics.iter().map(|topic| {
        (TopicKey::Name(name(&topic.name)), topic.partitions.iter().map(|asked| asked.partition_index).collect())
    });
    let (topics, refusals) = screen(call, &request.group_id, asked);
    let mut next_code = match ask(call, &request.group_id, Action::DeleteOffsets(topics)).await {
        Err(failure) => return OffsetDeleteResponse::default().with_error_code(failure.code()),
        answer => codes_of(answer),
    };
    let topics = request.topics.into_iter().zip(refusals).map(|(topic, refusal)| {
        let partitions = answers!(OffsetDeleteResponsePartition, topic, refusal, next_code);
        OffsetDeleteResponseTopic::default().with_partitions(partitions).with_name(topic.name)
    });
    OffsetDeleteResponse::default().with_topics(topics.collect())
}
