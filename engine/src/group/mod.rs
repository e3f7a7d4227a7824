//! Consumer groups and their committed offsets, as a state machine with no I/O and no clock.
//!
//! A [`Coordinator`] is handed the time, the topics and a [`Request`], and emits [`Effect`]s. The same inputs
//! always give the same effects. Kafka has two group protocols, and both are served: the *classic* one, where
//! a member computes the assignment, and the *consumer* one (KIP-848), where the coordinator does.
//! They share their words: a classic generation is an *epoch*, and whoever belongs to a group is a *member*.

mod answer;
mod classic;
mod consumer;
mod coordinator;
mod describe;
mod dispatch;
mod embedded;
pub mod limits;
mod offsets;
mod record;
mod request;
mod roster;
mod staged;
mod turn;
mod watch;

use std::ops::Add;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

pub use answer::{Answer, Beat, Joined, JoinedMember, Refusal, Synced, TopicOffsets, TopicPartitions};
pub use consumer::Assignor;
pub use coordinator::Coordinator;
pub use describe::{Description, Kind, MemberDescription, State, Summary};
pub use offsets::Committed;
pub use record::Record;
pub use request::{
    Action, Caller, Client, Commit, ConsumerHeartbeat, Identity, Join, NewOffset, Request, SyncRequest, TopicKey,
};
pub use roster::{Profile, Protocol, Subscription};

/// A client's text. Making one copies, so nothing kept here can pin the frame that it came in.
pub type Name = Arc<str>;

/// A client's bytes, passed on untouched. Making one copies, as with [`Name`].
pub type Blob = Arc<[u8]>;

/// Milliseconds since the Unix epoch, never going backwards within a run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Time(pub i64);

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(span.as_millis().try_into().unwrap_or(i64::MAX)))
    }
}

/// Ties a reply to its request. The caller chooses it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub u64);

/// Names its topic by id, so that nothing carries over to a later topic of the same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Partition {
    pub topic: Uuid,
    pub index: i32,
}

#[derive(Clone, Debug)]
pub struct Settings {
    /// How long a member of the consumer protocol may stay silent.
    pub session_timeout: Duration,
    /// How often such a member is told to call while its group is at rest.
    pub heartbeat_interval: Duration,
    /// How long an empty classic group waits for a further member before its first assignment.
    pub initial_delay: Duration,
    /// How long offsets outlive their use.
    pub offsets_retention: Duration,
    /// The shortest session that a classic member may ask for.
    pub min_session_timeout: Duration,
    /// The longest session that a classic member may ask for.
    pub max_session_timeout: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            session_timeout: Duration::from_secs(45),
            heartbeat_interval: Duration::from_secs(5),
            initial_delay: Duration::from_secs(3),
            offsets_retention: Duration::from_hours(7 * 24),
            min_session_timeout: Duration::from_secs(6),
            max_session_timeout: Duration::from_mins(30),
        }
    }
}

/// What groups need to know of the catalog.
pub trait Topics {
    fn by_name(&self, name: &str) -> Option<TopicView<'_>>;
    fn by_id(&self, id: Uuid) -> Option<TopicView<'_>>;
    fn all(&self) -> Box<dyn Iterator<Item = TopicView<'_>> + '_>;
}

#[derive(Clone, Copy, Debug)]
pub struct TopicView<'a> {
    pub name: &'a str,
    pub id: Uuid,
    pub partitions: u32,
}

/// The `Persist`s of one call must be stored atomically, and a `Reply` held back until they and all earlier
/// ones are durable. Each request gets exactly one `Reply`, in its own call or a later one.
#[derive(Debug)]
pub enum Effect {
    Persist(Record),
    Reply(RequestId, Answer),
}
