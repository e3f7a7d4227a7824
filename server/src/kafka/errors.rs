//! The engine's errors under Kafka's codes.

use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;
use millrun_engine::batch::{Invalid, Malformed};
use millrun_engine::catalog::TopicError;
use millrun_engine::log::AppendError;
use millrun_engine::{Error, ReadError, Stopped};

use super::LEADER_EPOCH;

/// Messages quote what the client sent, and older versions cannot carry a long string.
const MESSAGE_BYTES_MAX: usize = 1000;

/// A code, and the words that go with it where the reply has room for them.
#[derive(Clone, Debug)]
pub struct Refusal {
    pub error: ResponseError,
    message: Option<StrBytes>,
}

impl Refusal {
    pub fn new(error: ResponseError, message: impl ToString) -> Self {
        let mut message = message.to_string();
        message.truncate(message.floor_char_boundary(MESSAGE_BYTES_MAX));
        Self { error, message: Some(message.into()) }
    }

    pub fn code(&self) -> i16 {
        self.error.code()
    }

    pub fn message(&self) -> Option<StrBytes> {
        self.message.clone()
    }
}

/// The code and the message of a reply's part.
pub fn code_and_message<T>(outcome: &Result<T, Refusal>) -> (i16, Option<StrBytes>) {
    outcome.as_ref().err().map_or((0, None), |refusal| (refusal.code(), refusal.message()))
}

/// Checks the leader epoch that a client believes in; -1 means that it has none.
pub fn check_epoch(epoch: i32) -> Result<(), ResponseError> {
    match epoch {
        -1 | LEADER_EPOCH => Ok(()),
        ..-1 => Err(ResponseError::FencedLeaderEpoch),
        _ => Err(ResponseError::UnknownLeaderEpoch),
    }
}

pub fn read_error(error: &ReadError) -> ResponseError {
    match error {
        ReadError::Unknown => ResponseError::UnknownTopicOrPartition,
        ReadError::OutOfRange(_) => ResponseError::OffsetOutOfRange,
        ReadError::Failed(Error::Damaged(_)) => ResponseError::CorruptMessage,
        ReadError::Offline | ReadError::Failed(_) => ResponseError::KafkaStorageError,
    }
}

impl From<ResponseError> for Refusal {
    fn from(error: ResponseError) -> Self {
        Self { error, message: None }
    }
}

impl From<Stopped> for Refusal {
    fn from(stopped: Stopped) -> Self {
        // Clients take a timeout to mean that the outcome is unknown, which it is.
        Self::new(ResponseError::RequestTimedOut, stopped)
    }
}

impl From<Invalid> for Refusal {
    fn from(invalid: Invalid) -> Self {
        let error = match &invalid {
            Invalid::Malformed(Malformed::Checksum | Malformed::Length) => ResponseError::CorruptMessage,
            Invalid::Malformed(Malformed::Expands(_)) | Invalid::TooLarge { .. } => ResponseError::MessageTooLarge,
            Invalid::Timestamp(_) | Invalid::AppendTime => ResponseError::InvalidTimestamp,
            Invalid::Malformed(_) | Invalid::Shape(_) | Invalid::MissingKey(_) => ResponseError::InvalidRecord,
        };
        Self::new(error, invalid)
    }
}

impl From<AppendError> for Refusal {
    fn from(cause: AppendError) -> Self {
        let error = match cause {
            AppendError::Unknown => ResponseError::UnknownTopicOrPartition,
            AppendError::Damaged | AppendError::Full => ResponseError::KafkaStorageError,
            AppendError::ExceedsSegment => ResponseError::RecordListTooLarge,
            AppendError::StaleEpoch => ResponseError::InvalidProducerEpoch,
            AppendError::OutsideTransaction => ResponseError::InvalidTxnState,
            AppendError::OutOfOrder { .. } => ResponseError::OutOfOrderSequenceNumber,
        };
        Self::new(error, cause)
    }
}

impl From<TopicError> for Refusal {
    fn from(cause: TopicError) -> Self {
        let error = match cause {
            TopicError::Name(_) => ResponseError::InvalidTopicException,
            TopicError::Exists(_) => ResponseError::TopicAlreadyExists,
            TopicError::Unknown => ResponseError::UnknownTopicOrPartition,
            TopicError::TooFewPartitions(_) => ResponseError::InvalidPartitions,
            TopicError::TooManyPartitions => ResponseError::PolicyViolation,
            TopicError::Config(_) => ResponseError::InvalidConfig,
        };
        Self::new(error, cause)
    }
}
