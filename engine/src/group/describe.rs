//! A group as an operator sees it, in the same terms for both protocols.

use std::sync::Arc;

use super::{Blob, Name, Profile, TopicOffsets, TopicPartitions};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Classic,
    Consumer,
}

impl Kind {
    /// As Kafka spells it.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Classic => "classic",
            Self::Consumer => "consumer",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Empty,
    /// Classic: waiting for the members to join.
    PreparingRebalance,
    /// Classic: waiting for the leader to assign.
    CompletingRebalance,
    /// Consumer: the next heartbeat computes new targets.
    Assigning,
    /// Consumer: some member has not reached its target.
    Reconciling,
    Stable,
}

impl State {
    /// As Kafka spells it.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Empty => "Empty",
            Self::PreparingRebalance => "PreparingRebalance",
            Self::CompletingRebalance => "CompletingRebalance",
            Self::Assigning => "Assigning",
            Self::Reconciling => "Reconciling",
            Self::Stable => "Stable",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Summary {
    pub group: Name,
    pub kind: Kind,
    pub state: State,
    /// Empty for a group that has only ever stored offsets.
    pub protocol_type: Name,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Description {
    pub summary: Summary,
    pub epoch: i32,
    /// The epoch that the assignments were computed for.
    pub assignment_epoch: i32,
    /// A classic group's protocol, empty unless it is stable; or a consumer group's assignor.
    pub assignor: Name,
    pub members: Vec<MemberDescription>,
    pub offsets: Vec<TopicOffsets>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MemberDescription {
    pub profile: Arc<Profile>,
    pub epoch: i32,
    /// Empty in a classic group that is rebalancing, or whose members are not consumers.
    pub assigned: Vec<TopicPartitions>,
    /// Where the member is headed. In a classic group, the same as `assigned`.
    pub target: Vec<TopicPartitions>,
    /// The member's own bytes, in a stable classic group.
    pub metadata: Blob,
    /// The leader's bytes for the member, in a stable classic group.
    pub assignment: Blob,
}
