//! A small AMQP 0-9-1 client for any broker: one channel on one connection, without heartbeats.
//!
//! Nothing is allocated for a message in either direction. It retries nothing, and every wait is bounded.

mod connection;
mod receiver;
mod url;

pub use connection::{CHANNEL, Connection, Sender, subscription};
pub use receiver::{Incoming, Receiver};
pub use url::Url;

use super::PATIENCE;
use crate::failure::Failure;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{address}: could not connect: {cause}. Is an AMQP broker listening there?")]
    Unreachable { address: String, cause: std::io::Error },
    #[error("the connection to the broker was lost: {0}")]
    Lost(std::io::Error),
    #[error("the broker did not answer in {PATIENCE:?}")]
    Silent,
    #[error("the broker blocked publishing for {PATIENCE:?}: {0}")]
    Blocked(String),
    #[error("the broker broke the AMQP 0-9-1 protocol: {0}")]
    Protocol(String),
    #[error("{0} is another broker than the one that --server names")]
    Stranger(String),
    /// It closed the channel or the connection.
    #[error("the broker refused: {text} ({code})")]
    Refused { code: u16, text: String },
}

impl Error {
    fn protocol(cause: impl ToString) -> Self {
        Self::Protocol(cause.to_string())
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::Unreachable { .. } => Self::Unreachable(error.to_string()),
            _ => Self::Failed(error.into()),
        }
    }
}
