//! What `produce` writes to and `consume` reads from.

use std::fmt;

use super::parse_topic;
use super::routing::parse_name;
use crate::failure::{Failure, Result};
use crate::table::escape;

#[derive(Clone, Debug)]
pub enum Target {
    Topic(String),
    Amqp(Node),
}

#[derive(Clone, Debug, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Node {
    Queue(String),
    Exchange(String),
}

impl std::str::FromStr for Target {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.split_once(':') {
            Some(("queue", name)) => parse_name(name).map(Node::Queue).map(Self::Amqp),
            Some(("exchange", name)) => parse_name(name).map(Node::Exchange).map(Self::Amqp),
            _ => parse_topic(text).map(Self::Topic),
        }
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Queue(name) => write!(f, "queue {}", escape(name.as_bytes())),
            Self::Exchange(name) => write!(f, "exchange {}", escape(name.as_bytes())),
        }
    }
}

impl Target {
    /// Takes flags that mean nothing for this kind of target, each with whether it was given.
    pub fn refuse(&self, flags: &[(&str, bool)]) -> Result<()> {
        let kind = match self {
            Self::Topic(_) => "a topic",
            Self::Amqp(Node::Queue(_)) => "a queue",
            Self::Amqp(Node::Exchange(_)) => "an exchange",
        };
        let given = flags.iter().find(|(_, is_given)| *is_given);
        given.map_or(Ok(()), |(flag, _)| Err(Failure::Usage(format!("{flag} does not apply to {kind}"))))
    }

    pub fn is_queue(&self) -> bool {
        matches!(self, Self::Amqp(Node::Queue(_)))
    }
}
