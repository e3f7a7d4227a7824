//! Why something was refused, in RabbitMQ's words: clients and their users match on them.

use std::fmt::{self, Display};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RefusalKind {
    AccessRefused,
    NotFound,
    ResourceLocked,
    PreconditionFailed,
}

impl RefusalKind {
    /// AMQP's reply code. Each of them closes the channel and not the connection.
    pub fn code(self) -> u16 {
        match self {
            Self::AccessRefused => 403,
            Self::NotFound => 404,
            Self::ResourceLocked => 405,
            Self::PreconditionFailed => 406,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text}")]
pub struct Refusal {
    pub kind: RefusalKind,
    /// Without the code's name before it. It may be longer than a short string.
    pub text: String,
}

impl Refusal {
    pub fn no_vhost(name: &str) -> Self {
        Self { kind: RefusalKind::NotFound, text: format!("vhost '{name}' not found") }
    }

    pub fn no_queue(vhost: &str, name: &str) -> Self {
        Resource::queue(vhost, name).missing()
    }

    pub fn no_exchange(vhost: &str, name: &str) -> Self {
        Resource::exchange(vhost, name).missing()
    }

    pub(super) fn access(text: impl Into<String>) -> Self {
        Self { kind: RefusalKind::AccessRefused, text: text.into() }
    }

    pub(crate) fn precondition(text: impl Into<String>) -> Self {
        Self { kind: RefusalKind::PreconditionFailed, text: text.into() }
    }
}

/// A queue or an exchange, as errors name it.
#[derive(Clone, Copy)]
pub(super) struct Resource<'a> {
    noun: &'static str,
    vhost: &'a str,
    name: &'a str,
}

impl<'a> Resource<'a> {
    pub fn queue(vhost: &'a str, name: &'a str) -> Self {
        Self { noun: "queue", vhost, name }
    }

    pub fn exchange(vhost: &'a str, name: &'a str) -> Self {
        Self { noun: "exchange", vhost, name }
    }

    fn missing(self) -> Refusal {
        Refusal { kind: RefusalKind::NotFound, text: format!("no {self}") }
    }

    pub fn invalid(self, argument: &str, fault: impl Display) -> Refusal {
        Refusal::precondition(format!("invalid arg '{argument}' for {self}: {fault}"))
    }

    pub fn inequivalent(self, argument: &str, received: impl Display, current: impl Display) -> Refusal {
        Refusal::precondition(format!(
            "inequivalent arg '{argument}' for {self}: received {received} but current is {current}"
        ))
    }

    pub fn check_same<T: PartialEq + Display>(self, property: &str, received: T, current: T) -> Result<(), Refusal> {
        if received == current {
            return Ok(());
        }
        Err(self.inequivalent(property, format_args!("'{received}'"), format_args!("'{current}'")))
    }

    pub fn check_not_reserved(self) -> Result<(), Refusal> {
        let Self { noun, name, .. } = self;
        if name.starts_with("amq.") {
            return Err(Refusal::access(format!("{noun} name '{name}' contains reserved prefix 'amq.*'")));
        }
        Ok(())
    }
}

impl Display for Resource<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} '{}' in vhost '{}'", self.noun, self.name, self.vhost)
    }
}
