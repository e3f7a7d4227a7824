//! Transactions, as a state machine with no I/O and no clock.
//!
//! A transaction's *participants* are the logs that it writes and the groups whose offsets it commits. Its decision is
//! one record, and a *marker* then ends it at each participant. Kafka has two protocols, and both are served: in the
//! explicit one a client adds each participant before it uses it; in KIP-890's, using it adds it, and every
//! transaction has an epoch of its own.
//!
//! Participants know durably which transactions are open in them, and recovery asks them. So nothing is stored when
//! a participant is added by use, or when the last marker is written. Two rules make that safe, and the host keeps them:
//!
//! - Markers go out only once their decision is durable.
//! - An id's next record is stored only once those markers are durable, since it may take the decision's place.

mod decide;
mod resume;
mod state;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use crate::batch::{Marker, Outcome, Owner};
pub use decide::{Action, Joining, Step};
pub use state::{Coordinator, Description, Record, State};

use crate::group::Name;
use crate::log::LogId;

/// For each of the coordinators.
pub const IDS_MAX: usize = 100_000;
pub const GROUPS_MAX: usize = 1000;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Participant {
    Log(LogId),
    Group(Name),
}

impl Participant {
    /// The log that holds its part of a transaction.
    pub fn log(&self) -> LogId {
        match self {
            Self::Log(log) => *log,
            Self::Group(group) => crate::group_log(group),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Settings {
    /// The longest timeout that a producer may ask for.
    pub timeout_max: Duration,
    /// How long a transactional id outlives its last use.
    pub id_retention: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self { timeout_max: Duration::from_mins(15), id_retention: Duration::from_hours(7 * 24) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("the transactional id is empty or too long")]
    InvalidId,
    #[error("the transaction timeout is out of bounds")]
    InvalidTimeout,
    #[error("the producer id is not the one that the transactional id has")]
    UnknownProducer,
    #[error("the producer's epoch is over: its transaction timed out, or another producer has its transactional id")]
    Fenced,
    #[error("the partition or group has not been added to an open transaction")]
    NotAdded,
    #[error("there is no transaction that can end that way")]
    InvalidState,
    #[error("over the limit on {0}")]
    OverLimit(&'static str),
    /// The request may or may not have taken effect.
    #[error("the broker is stopping")]
    Stopped,
}

impl From<crate::Stopped> for Refusal {
    fn from(_: crate::Stopped) -> Self {
        Self::Stopped
    }
}
