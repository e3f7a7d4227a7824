//! The Kafka protocol, for a cluster of one node that leads everything.

mod access;
mod acls;
mod api;
mod cluster;
mod configs;
mod connection;
mod errors;
mod fetch;
mod groups;
mod metadata;
mod offsets;
mod produce;
mod sasl;
mod topics;
mod transactions;
mod wire;

use std::net::SocketAddr;
use std::sync::Arc;

use kafka_protocol::messages::BrokerId;
use kafka_protocol::protocol::StrBytes;
use millrun_engine::Engine;
use millrun_engine::group::Name;

pub use api::{APIS, Api};
pub(crate) use connection::serve;
pub(crate) use metadata::encode_id;
pub use produce::decode as decode_produce;
pub use wire::Reader;

use crate::login::Pass;
use crate::{Address, Broker};

pub(crate) const NODE: BrokerId = BrokerId(1);
/// Leadership never moves, and a restart loses nothing, so there is only ever one epoch.
const LEADER_EPOCH: i32 = 0;

/// A connection, and the request that it is making.
struct Call {
    engine: Engine,
    broker: Arc<Broker>,
    pass: Pass,
    peer: SocketAddr,
    /// Where this client should be told that the broker is.
    advertised: Address,
    seat: std::rc::Rc<crate::census::Seat>,
    version: i16,
    client_id: StrBytes,
}

/// Why a connection is being closed.
#[derive(Debug, thiserror::Error)]
pub enum Closed {
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error(transparent)]
    Stopped(#[from] millrun_engine::Stopped),
    #[error("{0}")]
    Login(&'static str),
    #[error("a request is malformed: {0}")]
    Malformed(String),
    #[error("a request has {size} bytes, and the limit for its kind is {limit}")]
    TooLarge { size: usize, limit: usize },
    #[error("API {key} is not served at version {version}; is this a Kafka client, without TLS?")]
    Unsupported { key: i16, version: i16 },
    #[error("a batch sent with acks=0 was refused: {0}")]
    Unacknowledged(String),
    #[error("a reply could not be encoded: {0}")]
    Unencodable(String),
}

/// A copy, since the text would keep its whole request in memory.
fn name(text: &StrBytes) -> Name {
    text.as_str().into()
}

fn text(text: impl ToString) -> StrBytes {
    text.to_string().into()
}
