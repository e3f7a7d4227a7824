//! Why the broker closes a channel or a connection, with RabbitMQ's codes.

use std::borrow::Cow;
use std::fmt::Display;

use millrun_engine::Stopped;
use millrun_engine::message::{Malformed, SHORT_BYTES_MAX, Unacceptable};
use millrun_engine::routing::{Refusal, RefusalKind};

use super::codec::{FrameError, Method, MethodError};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Code(u16, &'static str);

pub const CONNECTION_FORCED: Code = Code(320, "CONNECTION_FORCED");
pub const ACCESS_REFUSED: Code = Code(403, "ACCESS_REFUSED");
pub const NOT_FOUND: Code = Code(404, "NOT_FOUND");
pub const RESOURCE_LOCKED: Code = Code(405, "RESOURCE_LOCKED");
pub const PRECONDITION_FAILED: Code = Code(406, "PRECONDITION_FAILED");
pub const FRAME_ERROR: Code = Code(501, "FRAME_ERROR");
pub const SYNTAX_ERROR: Code = Code(502, "SYNTAX_ERROR");
pub const COMMAND_INVALID: Code = Code(503, "COMMAND_INVALID");
pub const CHANNEL_ERROR: Code = Code(504, "CHANNEL_ERROR");
pub const UNEXPECTED_FRAME: Code = Code(505, "UNEXPECTED_FRAME");
pub const RESOURCE_ERROR: Code = Code(506, "RESOURCE_ERROR");
pub const NOT_ALLOWED: Code = Code(530, "NOT_ALLOWED");
pub const NOT_IMPLEMENTED: Code = Code(540, "NOT_IMPLEMENTED");
pub const INTERNAL_ERROR: Code = Code(541, "INTERNAL_ERROR");

#[derive(Debug)]
pub struct Fault {
    code: u16,
    pub text: String,
    /// The class and method that caused it, or zeros.
    cause: (u16, u16),
}

pub type Outcome<T = ()> = Result<T, Fault>;

impl Code {
    #[cold]
    pub fn fault(self, reason: impl Display) -> Fault {
        Fault { code: self.0, text: format!("{} - {reason}", self.1), cause: (0, 0) }
    }

    #[cold]
    pub fn refuse<T>(self, reason: impl Display) -> Outcome<T> {
        Err(self.fault(reason))
    }
}

impl Fault {
    pub fn caused_by(self, cause: (u16, u16)) -> Self {
        Self { cause, ..self }
    }

    pub fn ends_only_its_channel(&self) -> bool {
        (400..500).contains(&self.code)
    }

    /// The method that closes a channel, or for channel 0 the connection.
    pub fn close(&self, channel: u16) -> Method<'_> {
        let text = &self.text.as_bytes()[..self.text.floor_char_boundary(SHORT_BYTES_MAX)];
        let (code, (class, method)) = (self.code, self.cause);
        match channel {
            0 => Method::ConnectionClose { code, text, class, method },
            _ => Method::ChannelClose { code, text, class, method },
        }
    }
}

/// A client's bytes, for a reply text.
pub fn lossy(bytes: &[u8]) -> Cow<'_, str> {
    String::from_utf8_lossy(bytes)
}

macro_rules! codes {
    ($($error:ty => $code:ident,)*) => {$(
        impl From<$error> for Fault {
            fn from(error: $error) -> Self {
                $code.fault(error)
            }
        }
    )*};
}

codes! {
    FrameError => FRAME_ERROR,
    MethodError => FRAME_ERROR,
    Malformed => FRAME_ERROR,
    Unacceptable => PRECONDITION_FAILED,
    Stopped => CONNECTION_FORCED,
}

impl From<Refusal> for Fault {
    fn from(refusal: Refusal) -> Self {
        let code = match refusal.kind {
            RefusalKind::AccessRefused => ACCESS_REFUSED,
            RefusalKind::NotFound => NOT_FOUND,
            RefusalKind::ResourceLocked => RESOURCE_LOCKED,
            RefusalKind::PreconditionFailed => PRECONDITION_FAILED,
        };
        code.fault(refusal)
    }
}

/// How a connection ends.
#[derive(Debug)]
pub enum End {
    /// The client sent `connection.close`.
    Requested,
    /// The client hung up.
    Gone,
    /// The broker hangs up without a word, since none would be read.
    Dropped(&'static str),
    Refused(Fault),
}

impl<E: Into<Fault>> From<E> for End {
    fn from(error: E) -> Self {
        Self::Refused(error.into())
    }
}
