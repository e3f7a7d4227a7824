//! What is stored. Every record sets or removes a value outright, so applying it twice does no harm.
//!
//! Records are written with postcard, which knows fields and variants by position: add variants at the end,
//! and never change one, nor any type inside it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Blob, Committed, Name, Partition, Profile, Time};
use crate::batch::Owner;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    pub(super) group: Name,
    pub(super) change: Change,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Change {
    Commit(Vec<(Partition, Committed)>),
    DeleteOffsets(Vec<Partition>),
    DeleteGroup,
    /// Makes the group a classic one, if it is not.
    Classic(ClassicChange),
    /// Makes the group a consumer group, if it is not.
    Consumer(ConsumerChange),
    /// Adds to the offsets of an open transaction.
    Stage(Owner, Vec<(Partition, Committed)>),
    Unstage(Owner),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum ClassicChange {
    Generation(Arc<Generation>),
    /// Takes the place of the member with the same instance id.
    Successor(Arc<Profile>),
}

/// A classic group at the end of a rebalance.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Generation {
    pub epoch: i32,
    pub began: Time,
    pub protocol_type: Name,
    pub protocol: Name,
    pub leader: Name,
    /// Each with its assignment.
    pub members: Vec<(Arc<Profile>, Blob)>,
    /// The assignments were inherited from a consumer group and may leave partitions out.
    pub needs_rebalance: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum ConsumerChange {
    Epochs(Epochs),
    Member(Arc<Profile>),
    Target(Name, Vec<Partition>),
    Progress(Name, Progress),
    Remove(Name),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Epochs {
    /// Rises whenever the members, their subscriptions or those topics change.
    pub group: i32,
    /// When it last rose.
    pub began: Time,
    /// The group epoch that the members' targets were computed for.
    pub target: i32,
}

/// How far a member has come towards its target. Both lists are sorted.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Progress {
    pub epoch: i32,
    /// The epoch that the member still speaks if it missed the reply that moved it on.
    pub previous_epoch: i32,
    pub assigned: Vec<Grant>,
    /// Taken from the member, which has yet to say that it has let go.
    pub revoking: Vec<Grant>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Grant {
    pub partition: Partition,
    /// The epoch since which the member has held the partition without a break.
    pub since: i32,
}
