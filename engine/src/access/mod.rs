//! Who may do what. [`Caller::may`] is the one function that decides, whichever listener asks.
//!
//! Users are kept in the catalog. Proving who a client is belongs to the listeners: the engine stores the verifiers of
//! passwords and never looks inside them.

mod grant;
mod routes;
mod user;

use std::fmt;
use std::sync::Arc;

pub use grant::{Grant, Kind, Rights};
pub use user::{Password, Role, User, Verifier};

use crate::routing::{DEFAULT_VHOST, Queue, QueueKind};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Learn that it exists, and its settings and figures. Any of the other three implies it.
    See,
    Read,
    Write,
    Configure,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource<'a> {
    /// The whole. Monitors may see it: metrics, totals and connections. All else is for administrators.
    Broker,
    /// To read one is to connect to it. To configure one is to make or delete it, or its policies.
    Vhost(&'a str),
    Topic(&'a str),
    Group(&'a str),
    /// A transactional id.
    Transaction(&'a str),
    /// A virtual host and a name. For a queue that exists, use [`Resource::queue`].
    Queue(&'a str, &'a str),
    /// A virtual host and a name.
    Exchange(&'a str, &'a str),
}

impl<'a> Resource<'a> {
    /// A stream is a topic, so it is the grants on topics that count for it.
    pub fn queue(queue: &'a Queue) -> Self {
        if queue.kind == QueueKind::Stream { Self::Topic(&queue.name) } else { Self::Queue(&queue.vhost, &queue.name) }
    }
}

/// Who is asking.
#[derive(Clone, Debug)]
pub enum Caller {
    /// There are no users, so nothing is refused.
    Anyone,
    User(Arc<User>),
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Denied(String);

impl Caller {
    pub fn name(&self) -> &str {
        match self {
            Self::Anyone => "guest",
            Self::User(user) => &user.name,
        }
    }

    /// Whether nothing can be refused, so that there is no need to work out what to ask.
    #[inline]
    pub fn is_unrestricted(&self) -> bool {
        self.restricted().is_none()
    }

    #[inline]
    fn restricted(&self) -> Option<&User> {
        match self {
            Self::User(user) if user.role != Role::Admin => Some(user),
            _ => None,
        }
    }

    #[inline]
    pub fn may(&self, action: Action, resource: Resource<'_>) -> bool {
        let Some(user) = self.restricted() else { return true };
        if action == Action::See && user.role == Role::Monitor {
            return true;
        }
        let (kind, vhost, name) = match resource {
            Resource::Broker => return false,
            Resource::Vhost(vhost) => {
                return matches!(action, Action::See | Action::Read) && user.grants.iter().any(|it| it.opens(vhost));
            }
            Resource::Topic(name) => (Kind::Topic, DEFAULT_VHOST, name),
            Resource::Group(name) => (Kind::Group, DEFAULT_VHOST, name),
            Resource::Transaction(name) => (Kind::Transaction, DEFAULT_VHOST, name),
            Resource::Queue(vhost, name) => (Kind::Queue, vhost, name),
            Resource::Exchange(vhost, name) => (Kind::Exchange, vhost, name),
        };
        user.grants.iter().any(|grant| grant.rights.allow(action) && grant.covers(kind, vhost, name))
    }

    /// As [`Self::may`], with the refusal in RabbitMQ's words.
    #[inline]
    pub fn check(&self, action: Action, resource: Resource<'_>) -> Result<(), Denied> {
        if self.may(action, resource) { Ok(()) } else { Err(self.denied(action, resource)) }
    }

    #[cold]
    fn denied(&self, action: Action, resource: Resource<'_>) -> Denied {
        let right = match (action, resource) {
            (Action::See, _) | (Action::Read, Resource::Vhost(_)) => "",
            (Action::Read, _) => "read ",
            (Action::Write, _) => "write ",
            (Action::Configure, _) => "configure ",
        };
        Denied(format!("{right}access to {resource} refused for user '{}'", self.name()))
    }
}

impl fmt::Display for Resource<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Broker => write!(out, "the broker as a whole"),
            Self::Vhost(name) => write!(out, "vhost '{name}'"),
            Self::Topic(name) => write!(out, "topic '{name}'"),
            Self::Group(name) => write!(out, "group '{name}'"),
            Self::Transaction(name) => write!(out, "transactional id '{name}'"),
            Self::Queue(vhost, name) => write!(out, "queue '{name}' in vhost '{vhost}'"),
            Self::Exchange(vhost, name) => write!(out, "exchange '{name}' in vhost '{vhost}'"),
        }
    }
}
