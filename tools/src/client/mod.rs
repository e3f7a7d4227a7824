//! A small pipelining Kafka client. It negotiates versions and follows Metadata, so it works with any broker.
//!
//! It waits for a broker that is getting ready, and retries nothing else: a lost connection or a moved
//! leader is the caller's to handle. Every wait is bounded.

mod admin;
pub mod amqp;
mod cluster;
mod commits;
mod connection;
mod produce;
mod reader;
mod sasl;
mod security;
mod transaction;

use std::time::{Duration, Instant};

pub use cluster::{EARLIEST, LATEST, Leader, Topic};
pub use commits::{commit_accepted, commit_request};
pub use connection::{Connection, Pending, Receiver, Sender};
use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;
pub use produce::{Outgoing, acknowledged, advance};
pub use reader::{Position, Reader};
pub use sasl::{Mechanism, Security};
pub use security::{Login, Trust};
pub use transaction::Transactor;

use crate::failure::Failure;

/// How long a broker may take over one request, or over getting ready.
const PATIENCE: Duration = Duration::from_secs(60);
const PATIENCE_MS: i32 = PATIENCE.as_millis() as i32;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{address}: could not connect: {cause}. Is a Kafka broker listening there?")]
    Unreachable { address: String, cause: std::io::Error },
    #[error("{address}: the connection was lost: {cause}")]
    Lost { address: String, cause: std::io::Error },
    #[error("the broker does not serve {0} at a version that this client speaks")]
    Unsupported(String),
    #[error("the broker broke the Kafka protocol: {0}")]
    Protocol(String),
    #[error("the broker refused to {action}: {error}{detail}")]
    Refused { action: &'static str, error: ResponseError, detail: String },
}

impl Error {
    /// The broker's error, if that is what this is.
    pub fn refusal(&self) -> Option<ResponseError> {
        if let Self::Refused { error, .. } = self { Some(*error) } else { None }
    }

    pub fn protocol(cause: impl ToString) -> Self {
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

/// Turns a response's error code, and the message that came with it, into an error.
pub fn accepted(action: &'static str, code: i16, message: Option<&str>) -> Result<()> {
    let Some(error) = ResponseError::try_from_code(code) else { return Ok(()) };
    let detail = message.filter(|text| !text.is_empty()).map(|text| format!(" ({})", text.escape_debug()));
    Err(Error::Refused { action, error, detail: detail.unwrap_or_default() })
}

/// Repeats `attempt` while the broker's answer means "not yet".
pub async fn patiently<T>(mut attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    let started = Instant::now();
    loop {
        match attempt().await {
            Err(Error::Refused { error, .. }) if error.is_retriable() && started.elapsed() < PATIENCE => {}
            outcome => return outcome,
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

/// Any of the protocol's string types.
pub fn text<T: From<StrBytes>>(text: &str) -> T {
    StrBytes::from_string(text.into()).into()
}

/// The answer to a request that asked about one thing.
pub fn only<T>(answers: Vec<T>) -> Result<T> {
    let [answer] = answers.try_into().map_err(|_| Error::protocol("expected exactly one answer"))?;
    Ok(answer)
}
