//! A queue's definition, and what a declaration must satisfy. Its messages are not here.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::refusal::Resource;
use super::{DEFAULT_VHOST, Policy, Refusal, RefusalKind, Rules, arguments};
use crate::catalog::check_name;
use crate::message::Table;

const KIND_ARGUMENT: &str = "x-queue-type";

/// Never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct QueueId(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum QueueKind {
    Classic,
    Quorum,
    Stream,
}

impl QueueKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Classic => "classic",
            Self::Quorum => "quorum",
            Self::Stream => "stream",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct QueueRecord {
    pub id: QueueId,
    pub vhost: Arc<str>,
    pub name: Arc<str>,
    /// Never true of an exclusive queue.
    pub durable: bool,
    /// The connection to which it is exclusive.
    pub owner: Option<u64>,
    pub auto_delete: bool,
    pub kind: QueueKind,
    pub arguments: Table,
}

#[derive(Debug)]
pub struct Queue {
    record: QueueRecord,
    pub rules: Arc<Rules>,
    /// The name of the policy that applies.
    pub policy: Option<Arc<str>>,
}

impl std::ops::Deref for Queue {
    type Target = QueueRecord;

    fn deref(&self) -> &QueueRecord {
        &self.record
    }
}

impl Queue {
    pub(super) fn new(record: QueueRecord, policy: Option<&Policy>) -> Self {
        let rules = Rules::resolve(record.kind, &record.arguments, policy.map(|policy| &policy.definition));
        Self { record, rules: Arc::new(rules), policy: policy.map(|policy| policy.name.clone()) }
    }

    /// Refuses all but its owner, if it has one.
    pub fn check_access(&self, connection: Option<u64>) -> Result<(), Refusal> {
        if self.owner.is_none() || self.owner == connection { Ok(()) } else { Err(self.locked()) }
    }

    fn locked(&self) -> Refusal {
        let text = format!(
            "cannot obtain exclusive access to locked {}. It could be originally declared on another connection or \
             the exclusive property value does not match that of the original declaration.",
            Resource::queue(&self.vhost, &self.name)
        );
        Refusal { kind: RefusalKind::ResourceLocked, text }
    }
}

/// A request for a queue, which may exist already.
#[derive(Clone, Debug, Default)]
pub struct Declaration {
    pub vhost: Arc<str>,
    pub name: Arc<str>,
    /// The client gave no name and the caller made this one up, so it may begin with `amq.`.
    pub server_named: bool,
    pub durable: bool,
    /// The declaring connection, if it asks for an exclusive queue.
    pub owner: Option<u64>,
    pub auto_delete: bool,
    pub arguments: Table,
}

impl Declaration {
    fn resource(&self) -> Resource<'_> {
        Resource::queue(&self.vhost, &self.name)
    }

    fn is_durable(&self) -> bool {
        self.durable && self.owner.is_none()
    }

    fn kind(&self) -> Result<QueueKind, Refusal> {
        let Some(value) = self.arguments.get(KIND_ARGUMENT) else { return Ok(QueueKind::Classic) };
        let kinds = [QueueKind::Classic, QueueKind::Quorum, QueueKind::Stream];
        let kind = kinds.into_iter().find(|kind| value.as_str() == Some(kind.name()));
        kind.ok_or_else(|| self.resource().invalid(KIND_ARGUMENT, format_args!("\"unsupported queue type '{value}'\"")))
    }

    pub(super) fn check_reserved(&self) -> Result<(), Refusal> {
        if self.server_named { Ok(()) } else { self.resource().check_not_reserved() }
    }

    pub(super) fn check_same(&self, queue: &Queue) -> Result<(), Refusal> {
        if self.owner != queue.owner {
            return Err(queue.locked());
        }
        let resource = self.resource();
        resource.check_same("durable", self.is_durable(), queue.durable)?;
        resource.check_same("auto_delete", self.auto_delete, queue.auto_delete)?;
        resource.check_same(KIND_ARGUMENT, self.kind()?.name(), queue.kind.name())?;
        arguments::check_same_queue(resource, queue.kind, &self.arguments, &queue.arguments)
    }

    pub(super) fn into_record(self, id: QueueId) -> Result<QueueRecord, Refusal> {
        let (kind, durable) = (self.kind()?, self.is_durable());
        arguments::check_queue(self.resource(), kind, &self.arguments)?;
        if kind != QueueKind::Classic {
            self.check_lasting()?;
        }
        if kind == QueueKind::Stream {
            self.check_topic()?;
        }
        let Self { vhost, name, owner, auto_delete, arguments, .. } = self;
        Ok(QueueRecord { id, vhost, name, durable, owner, auto_delete, kind, arguments })
    }

    fn check_lasting(&self) -> Result<(), Refusal> {
        let properties = [
            (self.auto_delete, "auto-delete"),
            (self.owner.is_some(), "exclusive-owner"),
            (!self.durable, "non-durable"),
            (self.server_named, "server-named"),
        ];
        let Some((_, property)) = properties.into_iter().find(|property| property.0) else { return Ok(()) };
        Err(Refusal::precondition(format!("invalid property '{property}' for {}", self.resource())))
    }

    fn check_topic(&self) -> Result<(), Refusal> {
        let fault = match check_name(&self.name) {
            _ if *self.vhost != *DEFAULT_VHOST => format!("topics are only in vhost '{DEFAULT_VHOST}'"),
            Err(fault) => fault.to_string(),
            Ok(()) => return Ok(()),
        };
        Err(Refusal::precondition(format!("cannot declare {}: a stream is a topic, and {fault}", self.resource())))
    }
}
