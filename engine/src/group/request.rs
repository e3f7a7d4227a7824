//! What can be asked of a coordinator. Nothing here has been checked yet.

use std::time::Duration;

use uuid::Uuid;

use super::{Blob, Name, Partition, Protocol, Refusal, TopicView, Topics};
use crate::batch::Owner;

#[derive(Clone, Debug)]
pub enum Request {
    /// An action on the named group.
    Group(Name, Action),
    /// Answered with `Summaries`.
    List,
    /// Answered with `Descriptions`: every group's state, members, assignments and offsets.
    DescribeAll,
}

impl Request {
    /// `None` for a request that every coordinator must answer.
    pub fn group(&self) -> Option<&str> {
        match self {
            Self::Group(group, _) => Some(group),
            Self::List | Self::DescribeAll => None,
        }
    }
}

/// Each is answered as its line says, or with `Refused`.
#[derive(Clone, Debug)]
pub enum Action {
    /// `Joined`, once the other members have joined too.
    Join(Box<Join>),
    /// `Synced`, once the leader has assigned.
    Sync(Box<SyncRequest>),
    /// `Done`.
    Heartbeat(Caller),
    /// `Outcomes`, one for each member. An operator may name a static member by its instance alone.
    Leave(Vec<Identity>),
    /// `Beat`.
    ConsumerHeartbeat(Box<ConsumerHeartbeat>),
    /// `Outcomes`, one for each partition.
    Commit(Commit),
    /// The same, for offsets that take effect if this owner's transaction commits.
    Stage(Owner, Commit),
    /// `Offsets`, in the order asked; without `topics`, all that there are.
    FetchOffsets { caller: Option<Caller>, topics: Option<Vec<(TopicKey, Vec<i32>)>> },
    /// `Outcomes`, one for each partition.
    DeleteOffsets(Vec<(TopicKey, Vec<i32>)>),
    /// `Description`.
    Describe,
    /// `Done`.
    Delete,
}

#[derive(Clone, Debug, Default)]
pub struct Identity {
    /// Empty if the client has none.
    pub member: Name,
    /// A static member's own name for itself, which outlives its restarts.
    pub instance: Option<Name>,
}

/// A member, and the epoch that it believes it is in.
#[derive(Clone, Debug)]
pub struct Caller {
    pub identity: Identity,
    pub epoch: i32,
}

impl Caller {
    /// An operator, or a consumer that chooses its own partitions.
    pub fn outsider() -> Self {
        Self { identity: Identity::default(), epoch: -1 }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Client {
    pub id: Name,
    pub host: Name,
}

#[derive(Clone, Debug)]
pub struct Join {
    pub identity: Identity,
    pub client: Client,
    pub session_timeout: Duration,
    pub rebalance_timeout: Duration,
    pub protocol_type: Name,
    /// Best first.
    pub protocols: Vec<Protocol>,
    /// The client understands `MemberIdRequired`.
    pub can_retry_with_id: bool,
    /// The client understands [`Joined::skip_assignment`](super::Joined::skip_assignment).
    pub can_skip_assignment: bool,
}

#[derive(Clone, Debug)]
pub struct SyncRequest {
    pub caller: Caller,
    pub protocol_type: Option<Name>,
    pub protocol: Option<Name>,
    /// By member id. Only the leader's count.
    pub assignments: Vec<(Name, Blob)>,
}

impl SyncRequest {
    pub(super) fn check_protocol(&self, protocol_type: &str, protocol: &str) -> Result<(), Refusal> {
        let agrees = |given: &Option<Name>, actual| given.as_deref().is_none_or(|given| given == actual);
        Refusal::InconsistentProtocol
            .unless(agrees(&self.protocol_type, protocol_type) && agrees(&self.protocol, protocol))
    }
}

/// The one request of the consumer protocol. `None` means unchanged since the last one.
#[derive(Clone, Debug)]
pub struct ConsumerHeartbeat {
    pub caller: Caller,
    pub client: Client,
    /// The client makes up its own member id, so an empty one is an error.
    pub names_itself: bool,
    pub rack: Option<Name>,
    pub rebalance_timeout: Option<Duration>,
    pub topics: Option<Vec<Name>>,
    /// Empty to remove it.
    pub regex: Option<Name>,
    pub assignor: Option<Name>,
    pub owned: Option<Vec<Partition>>,
}

impl ConsumerHeartbeat {
    /// The epoch with which a member joins, or joins again.
    pub const JOIN: i32 = 0;
    /// The epoch with which a member leaves.
    pub const LEAVE: i32 = -1;
    /// The epoch with which a static member leaves and has its partitions kept for one session.
    pub const STEP_OUT: i32 = -2;
}

#[derive(Clone, Debug)]
pub struct Commit {
    pub caller: Caller,
    /// The client understands the refusals of the consumer protocol.
    pub knows_member_epochs: bool,
    /// Overrides the retention setting for these offsets.
    pub retention: Option<Duration>,
    pub topics: Vec<(TopicKey, Vec<NewOffset>)>,
}

#[derive(Clone, Debug)]
pub struct NewOffset {
    pub partition: i32,
    pub offset: i64,
    pub leader_epoch: i32,
    pub metadata: Option<Name>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum TopicKey {
    Name(Name),
    Id(Uuid),
}

impl TopicKey {
    pub(super) fn find<'a>(&self, topics: &'a dyn Topics) -> Result<TopicView<'a>, Refusal> {
        match self {
            Self::Name(name) => topics.by_name(name).ok_or(Refusal::UnknownPartition),
            Self::Id(id) => topics.by_id(*id).ok_or(Refusal::UnknownTopicId),
        }
    }
}
