//! What a coordinator replies.

use std::collections::BTreeSet;
use std::time::Duration;

use uuid::Uuid;

use super::{Blob, Committed, Description, Kind, Name, Partition, Summary, Topics};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Answer {
    Refused(Refusal),
    Done,
    /// One for each member or partition of the request, in its order.
    Outcomes(Vec<Result<(), Refusal>>),
    Joined(Box<Joined>),
    Synced(Synced),
    Beat(Beat),
    Offsets(Vec<TopicOffsets>),
    Description(Box<Description>),
    Descriptions(Vec<Description>),
    Summaries(Vec<Summary>),
}

/// Why a request, or a part of it, was not carried out.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("the group id is empty or too long")]
    InvalidGroupId,
    #[error("there is no such group")]
    GroupNotFound,
    #[error("the group uses the {} protocol", .0.as_str())]
    OtherKind(Kind),
    #[error("the group cannot move to the consumer protocol: {0}")]
    CannotUpgrade(&'static str),
    #[error("the group has members")]
    GroupNotEmpty,
    #[error("the group is subscribed to the topic")]
    SubscribedToTopic,
    #[error("the group has no room for another member")]
    GroupFull,
    #[error("the group has no such member")]
    UnknownMember,
    #[error("join again with the member id {0}")]
    MemberIdRequired(Name),
    #[error("another member has taken over the instance id")]
    FencedInstance,
    #[error("the instance id belongs to a member that has not left")]
    UnreleasedInstance,
    #[error("the generation is not the current one")]
    IllegalGeneration,
    #[error("the member epoch is not the current one")]
    StaleEpoch,
    #[error("the member epoch is not the current one: give up all partitions and join again")]
    FencedEpoch,
    #[error("the group is rebalancing: join again")]
    Rebalancing,
    #[error("the member shares no protocol with the group")]
    InconsistentProtocol,
    #[error("the session timeout is out of bounds")]
    InvalidSessionTimeout,
    #[error("the assignor is neither uniform nor range")]
    UnsupportedAssignor,
    #[error("invalid regular expression: {0}")]
    InvalidRegex(Name),
    #[error("a member of the consumer protocol must commit with a newer request")]
    RequestTooOld,
    #[error("there is no such topic or partition")]
    UnknownPartition,
    #[error("no topic has that id")]
    UnknownTopicId,
    #[error("the offset's metadata is too long")]
    MetadataTooLarge,
    #[error("{0}")]
    Invalid(&'static str),
    #[error("over the limit on {0}")]
    OverLimit(&'static str),
}

impl Refusal {
    pub(super) fn unless(self, allowed: bool) -> Result<(), Self> {
        if allowed { Ok(()) } else { Err(self) }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Joined {
    pub member: Name,
    pub epoch: i32,
    pub protocol_type: Name,
    pub protocol: Name,
    /// Empty when the coordinator assigns.
    pub leader: Name,
    /// The leader should watch the members' topics, but the assignment stands.
    pub skip_assignment: bool,
    /// For the leader alone.
    pub members: Vec<JoinedMember>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JoinedMember {
    pub id: Name,
    pub instance: Option<Name>,
    pub metadata: Blob,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Synced {
    pub protocol_type: Name,
    pub protocol: Name,
    pub assignment: Blob,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Beat {
    pub member: Name,
    pub epoch: i32,
    pub interval: Duration,
    /// Sorted. `None` if the member knows it already.
    pub assignment: Option<Vec<Partition>>,
}

/// Of a topic that does not exist, only the name or id that was asked for is set.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TopicOffsets {
    pub name: Name,
    pub id: Uuid,
    pub exists: bool,
    /// `None` only for a partition that was asked for and has no offset.
    pub partitions: Vec<(i32, Option<Committed>)>,
    /// The partitions for which an open transaction has an offset.
    pub unstable: BTreeSet<i32>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TopicPartitions {
    pub name: Name,
    pub id: Uuid,
    pub partitions: Vec<i32>,
}

impl TopicPartitions {
    /// Names the topics of sorted partitions, leaving out those that have been deleted.
    pub(super) fn of(partitions: &[Partition], topics: &dyn Topics) -> Vec<Self> {
        let named = |run: &[Partition]| {
            let topic = topics.by_id(run[0].topic)?;
            Some(Self { name: topic.name.into(), id: topic.id, partitions: run.iter().map(|p| p.index).collect() })
        };
        partitions.chunk_by(|a, b| a.topic == b.topic).filter_map(named).collect()
    }
}
