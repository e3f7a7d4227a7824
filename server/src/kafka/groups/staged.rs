//! TxnOffsetCommit.

use kafka_protocol::messages::txn_offset_commit_request::TxnOffsetCommitRequestPartition;
use kafka_protocol::messages::txn_offset_commit_response::{
    TxnOffsetCommitResponsePartition, TxnOffsetCommitResponseTopic,
};
use kafka_protocol::messages::{TxnOffsetCommitRequest, TxnOffsetCommitResponse};
use millrun_engine::access::{Action, Resource};
use millrun_engine::group::{Answer, Commit, NewOffset, Refusal, TopicKey};

use super::offsets::{permitted, refusals};
use super::{Call, caller, codes_of, name};
use crate::kafka::transactions::{OFFSET_COMMIT, owner};

pub(crate) async fn txn_offset_commit(call: &Call, request: TxnOffsetCommitRequest) -> TxnOffsetCommitResponse {
    let new_offset = |partition: &TxnOffsetCommitRequestPartition| NewOffset {
        partition: partition.partition_index,
        offset: partition.committed_offset,
        leader_epoch: partition.committed_leader_epoch,
        metadata: partition.committed_metadata.as_ref().map(name),
    };
    let refusals = refusals(call, &request.group_id, request.topics.iter().map(|t| TopicKey::Name(name(&t.name))));
    let topics = permitted(&request.topics, &refusals);
    let commit = Commit {
        caller: caller(&request.member_id, &request.group_instance_id, request.generation_id_or_member_epoch),
        knows_member_epochs: true,
        retention: None,
        topics: topics
            .map(|t| (TopicKey::Name(name(&t.name)), t.partitions.iter().map(new_offset).collect()))
            .collect(),
    };
    let (id, owner) = (name(&request.transactional_id), owner(request.producer_id, request.producer_epoch));
    let joining = OFFSET_COMMIT.joining(call.version);
    let allowed = call.pass.allow(Action::Write, Resource::Transaction(&id));
    let allowed = allowed.and(call.pass.allow(Action::Read, Resource::Group(&request.group_id)));
    let staged = match allowed {
        Ok(()) => {
            let staged = call.engine.commit_in_transaction(id, owner, joining, name(&request.group_id), commit).await;
            staged.map_err(|refusal| OFFSET_COMMIT.error(call.version, refusal))
        }
        Err(error) => Err(error),
    };
    let mut codes = staged.map_err(|error| error.code()).map(|answer| {
        codes_of(match answer {
            Answer::Refused(refusal) => Err(refusal.into()),
            Answer::Outcomes(outcomes) => Ok(Answer::Outcomes(outcomes.into_iter().map(for_producer).collect())),
            other => Ok(other),
        })
    });
    let topics = request.topics.into_iter().zip(refusals).map(|(topic, refusal)| {
        let partitions = topic.partitions.iter().map(|asked| {
            let code = codes.as_mut().map_or_else(|code| *code, |next| refusal.unwrap_or_else(next));
            TxnOffsetCommitResponsePartition::default()
                .with_partition_index(asked.partition_index)
                .with_error_code(code)
        });
        TxnOffsetCommitResponseTopic::default().with_partitions(partitions.collect()).with_name(topic.name)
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
