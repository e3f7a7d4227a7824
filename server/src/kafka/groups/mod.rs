//! Kafka's group and offset requests, translated to and from the engine's coordinators, which make every decision.
//!
//! A field that an older version lacks is set only where the encoder is known to drop it silently.

mod admin;
mod classic;
mod commit;
mod committed;
mod consumer;

use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{GroupId, TopicName};
use kafka_protocol::protocol::StrBytes;
use millrun_engine::access::{self, Resource};
use millrun_engine::group::{Action, Answer, Blob, Caller, Client, Identity, Refusal, Request, TopicKey};
use rustc_hash::FxHashSet;
use uuid::Uuid;

pub(super) use admin::{consumer_group_describe, delete_groups, describe_groups, list_groups};
pub(super) use classic::{heartbeat, join_group, leave_group, sync_group};
pub(super) use commit::{offset_commit, offset_delete, txn_offset_commit};
pub(super) use committed::offset_fetch;
pub(super) use consumer::consumer_group_heartbeat;

use super::{Call, name, text};

/// How many groups of one request are asked about at a time, so that they can share a sync.
const GROUPS_IN_FLIGHT: usize = 64;
/// From this version, OffsetCommit and OffsetFetch both name topics by id.
const TOPIC_IDS: i16 = 10;

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("the user may not do that")]
    Denied(ResponseError),
    #[error("the broker is stopping")]
    Stopped,
}

impl Failure {
    fn code(&self) -> i16 {
        match self {
            Self::Refused(refusal) => error_for(refusal).code(),
            Self::Denied(error) => error.code(),
            Self::Stopped => ResponseError::CoordinatorNotAvailable.code(),
        }
    }

    fn message(&self) -> Option<StrBytes> {
        Some(self.to_string().into())
    }
}

fn error_for(refusal: &Refusal) -> ResponseError {
    match refusal {
        Refusal::InvalidGroupId => ResponseError::InvalidGroupId,
        Refusal::GroupNotFound | Refusal::OtherKind(_) | Refusal::CannotUpgrade(_) => ResponseError::GroupIdNotFound,
        Refusal::GroupNotEmpty => ResponseError::NonEmptyGroup,
        Refusal::SubscribedToTopic => ResponseError::GroupSubscribedToTopic,
        Refusal::GroupFull => ResponseError::GroupMaxSizeReached,
        Refusal::UnknownMember => ResponseError::UnknownMemberId,
        Refusal::MemberIdRequired(_) => ResponseError::MemberIdRequired,
        Refusal::FencedInstance => ResponseError::FencedInstanceId,
        Refusal::UnreleasedInstance => ResponseError::UnreleasedInstanceId,
        Refusal::IllegalGeneration => ResponseError::IllegalGeneration,
        Refusal::StaleEpoch => ResponseError::StaleMemberEpoch,
        Refusal::FencedEpoch => ResponseError::FencedMemberEpoch,
        Refusal::Rebalancing => ResponseError::RebalanceInProgress,
        Refusal::InconsistentProtocol => ResponseError::InconsistentGroupProtocol,
        Refusal::InvalidSessionTimeout => ResponseError::InvalidSessionTimeout,
        Refusal::UnsupportedAssignor => ResponseError::UnsupportedAssignor,
        Refusal::InvalidRegex(_) => ResponseError::InvalidRegularExpression,
        Refusal::RequestTooOld => ResponseError::UnsupportedVersion,
        Refusal::UnknownPartition => ResponseError::UnknownTopicOrPartition,
        Refusal::UnknownTopicId => ResponseError::UnknownTopicId,
        Refusal::MetadataTooLarge => ResponseError::OffsetMetadataTooLarge,
        Refusal::Invalid(_) => ResponseError::InvalidRequest,
        Refusal::OverLimit(_) => ResponseError::PolicyViolation,
    }
}

async fn ask(call: &Call, group: &GroupId, action: Action) -> Result<Answer, Failure> {
    // As in Kafka, to be a member or to commit is to read the group.
    let right = match action {
        Action::Describe | Action::FetchOffsets { .. } => access::Action::See,
        Action::Delete | Action::DeleteOffsets(_) => access::Action::Configure,
        _ => access::Action::Read,
    };
    call.pass.allow(right, Resource::Group(group)).map_err(Failure::Denied)?;
    match call.engine.ask_group(Request::Group(name(group), action)).await {
        Ok(Answer::Refused(refusal)) => Err(refusal.into()),
        Ok(answer) => Ok(answer),
        Err(_) => Err(Failure::Stopped),
    }
}

/// Asks in order. A group that is named twice is answered once, or a small request could ask for a huge reply.
async fn ask_each(call: &Call, mut actions: Vec<(GroupId, Action)>) -> Vec<(GroupId, Result<Answer, Failure>)> {
    let mut seen = FxHashSet::default();
    actions.retain(|(group, _)| seen.insert(group.clone()));
    let asks = stream::iter(actions).map(|(group, action)| async move {
        let answer = ask(call, &group, action).await;
        (group, answer)
    });
    asks.buffered(GROUPS_IN_FLIGHT).collect().await
}

fn unexpected(answer: &Answer) -> ! {
    unreachable!("the coordinator answered a different request: {answer:?}")
}

/// The error code of a request that has nothing else to say.
fn code_of(answer: &Result<Answer, Failure>) -> i16 {
    answer.as_ref().err().map_or(0, Failure::code)
}

/// Yields the error code of each part of a request in turn. If the whole failed, every part has that code.
fn codes_of(answer: Result<Answer, Failure>) -> impl FnMut() -> i16 {
    let whole = code_of(&answer);
    let mut outcomes = match answer {
        Ok(Answer::Outcomes(outcomes)) => outcomes.into_iter(),
        Ok(other) => unexpected(&other),
        Err(_) => Default::default(),
    };
    move || outcomes.next().and_then(Result::err).map_or(whole, |refusal| error_for(&refusal).code())
}

fn topic_key(call: &Call, topic: &TopicName, id: Uuid) -> TopicKey {
    if call.version >= TOPIC_IDS { TopicKey::Id(id) } else { TopicKey::Name(name(topic)) }
}

fn bytes(blob: Blob) -> Bytes {
    Bytes::from_owner(blob)
}

/// Kafka writes "none" as a negative number.
fn millis(count: impl Into<i64>) -> Option<Duration> {
    u64::try_from(count.into()).ok().map(Duration::from_millis)
}

fn identity(member: &StrBytes, instance: &Option<StrBytes>) -> Identity {
    Identity { member: name(member), instance: instance.as_ref().map(name) }
}

fn caller(member: &StrBytes, instance: &Option<StrBytes>, epoch: i32) -> Caller {
    Caller { identity: identity(member, instance), epoch }
}

fn client(call: &Call) -> Client {
    Client { id: name(&call.client_id), host: call.peer.ip().to_canonical().to_string().into() }
}
