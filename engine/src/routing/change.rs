//! What can be asked of a topology. A change is checked whole before any of it is applied.

use std::sync::Arc;

use super::policy::Compiled;
use super::{
    BINDINGS_MAX, Binding, Declaration, Destination, EXCHANGES_MAX, ExchangeRecord, NAME_BYTES_MAX, POLICIES_MAX,
    Policy, QUEUES_MAX, Queue, QueueId, Record, Refusal, Topology, VHOSTS_MAX, Vhost, arguments,
};

/// Making what exists, or removing what does not, succeeds and has no records.
#[derive(Clone, Debug)]
pub enum Change {
    CreateVhost(Arc<str>),
    DeleteVhost(Arc<str>),
    DeclareExchange(ExchangeRecord),
    DeleteExchange {
        vhost: Arc<str>,
        name: Arc<str>,
        if_unused: bool,
    },
    DeclareQueue(Declaration),
    /// The caller has checked who may, with [`Queue::check_access`].
    DeleteQueue(QueueId),
    /// Only its own `connection` may bind an exclusive queue.
    Bind {
        vhost: Arc<str>,
        binding: Binding,
        connection: Option<u64>,
    },
    Unbind {
        vhost: Arc<str>,
        binding: Binding,
        connection: Option<u64>,
    },
    SetPolicy {
        vhost: Arc<str>,
        policy: Policy,
    },
    DeletePolicy {
        vhost: Arc<str>,
        name: Arc<str>,
    },
    /// For start-up: removes the queues and exchanges that are not durable, exclusive queues among them.
    DropTransient,
}

#[derive(Clone, Debug, Default)]
pub struct Changed {
    pub records: Vec<Record>,
    /// The one declared, new or not.
    pub queue: Option<Arc<Queue>>,
    /// Those that are new, or have new rules.
    pub updated: Vec<Arc<Queue>>,
    pub deleted: Vec<Arc<Queue>>,
}

fn check_name(noun: &str, name: &str) -> Result<(), Refusal> {
    if (1..=NAME_BYTES_MAX).contains(&name.len()) {
        return Ok(());
    }
    Err(Refusal::precondition(format!("the {noun} name must be from 1 to {NAME_BYTES_MAX} bytes long")))
}

pub(crate) fn check_room(noun: &str, count: usize, limit: usize) -> Result<(), Refusal> {
    if count < limit { Ok(()) } else { Err(Refusal::precondition(format!("{noun} limit ({limit}) is reached"))) }
}

fn check_not_default(exchange: &str) -> Result<(), Refusal> {
    if exchange.is_empty() { Err(Refusal::access("operation not permitted on the default exchange")) } else { Ok(()) }
}

/// The record that a change comes to, if it changes anything.
type Plan = Result<Option<Record>, Refusal>;

impl Topology {
    /// Makes a change. A new queue gets the id `fresh`.
    pub fn change(&mut self, change: Change, fresh: QueueId) -> Result<Changed, Refusal> {
        let mut changed = Changed::default();
        let record = match change {
            Change::CreateVhost(name) => self.create_vhost(name)?,
            Change::DeleteVhost(name) => self.vhost(&name).map(|_| Record::VhostDeleted(name)),
            Change::DeclareExchange(exchange) => self.declare_exchange(exchange)?,
            Change::DeleteExchange { vhost, name, if_unused } => self.delete_exchange(vhost, name, if_unused)?,
            Change::DeclareQueue(declaration) => self.declare_queue(declaration, fresh, &mut changed.queue)?,
            Change::DeleteQueue(id) => self.queue(id).map(|_| Record::QueueDeleted(id)),
            Change::Bind { vhost, binding, connection } => self.bind(vhost, binding.normalized(), connection)?,
            Change::Unbind { vhost, binding, connection } => self.unbind(vhost, binding.normalized(), connection)?,
            Change::SetPolicy { vhost, policy } => self.declare_policy(vhost, policy)?,
            Change::DeletePolicy { vhost, name } => {
                self.existing(&vhost)?.policy(&name).map(|_| Record::PolicyDeleted { vhost, name })
            }
            Change::DropTransient => {
                self.transient().into_iter().for_each(|record| self.commit(record, &mut changed));
                None
            }
        };
        if let Some(record) = record {
            let declares = matches!(record, Record::Queue(_));
            self.commit(record, &mut changed);
            changed.queue = self.queue(fresh).filter(|_| declares).cloned();
        }
        Ok(changed)
    }

    /// Applies a record, and deletes each auto-delete exchange that so loses its last binding.
    fn commit(&mut self, record: Record, changed: &mut Changed) {
        let mut pending = vec![record];
        while let Some(record) = pending.pop() {
            let unbound = self.sources_unbound_by(&record);
            self.apply_noting(record.clone(), changed);
            changed.records.push(record);
            let Some((vhost, sources)) = unbound else { continue };
            for name in sources {
                let source = self.vhost(&vhost).and_then(|vhost| vhost.exchange(&name));
                if source.is_some_and(|source| source.auto_delete && !source.is_used()) {
                    pending.push(Record::ExchangeDeleted { vhost: vhost.clone(), name });
                }
            }
        }
    }

    /// The virtual host and exchanges whose bindings a record will take away.
    fn sources_unbound_by(&self, record: &Record) -> Option<(Arc<str>, Vec<Arc<str>>)> {
        let (vhost, destination) = match record {
            Record::Binding { vhost, binding, bound: false } => {
                return Some((vhost.clone(), vec![binding.source.clone()]));
            }
            Record::ExchangeDeleted { vhost, name } => (vhost, Destination::Exchange(name.clone())),
            Record::QueueDeleted(id) => {
                self.queue(*id).map(|queue| (&queue.vhost, Destination::Queue(queue.name.clone())))?
            }
            _ => return None,
        };
        let mut sources: Vec<_> =
            self.vhost(vhost)?.bindings_to(&destination).map(|bound| bound.source.clone()).collect();
        sources.dedup();
        Some((vhost.clone(), sources))
    }

    fn existing(&self, vhost: &str) -> Result<&Vhost, Refusal> {
        self.vhost(vhost).ok_or_else(|| Refusal::no_vhost(vhost))
    }

    fn create_vhost(&self, name: Arc<str>) -> Plan {
        if self.vhost(&name).is_some() {
            return Ok(None);
        }
        check_name("vhost", &name)?;
        check_room("vhost", self.vhosts().len(), VHOSTS_MAX)?;
        Ok(Some(Record::Vhost(name)))
    }

    fn declare_exchange(&self, exchange: ExchangeRecord) -> Plan {
        let vhost = self.existing(&exchange.vhost)?;
        check_not_default(&exchange.name)?;
        if let Some(current) = vhost.exchange(&exchange.name) {
            return exchange.check_same(current).map(|()| None);
        }
        check_name("exchange", &exchange.name)?;
        exchange.check_new()?;
        check_room("exchange", vhost.exchange_count(), EXCHANGES_MAX)?;
        Ok(Some(Record::Exchange(exchange)))
    }

    fn delete_exchange(&self, vhost: Arc<str>, name: Arc<str>, if_unused: bool) -> Plan {
        check_not_default(&name)?;
        let Some(exchange) = self.existing(&vhost)?.exchange(&name) else { return Ok(None) };
        let resource = exchange.resource();
        resource
            .check_not_reserved()
            .map_err(|_| Refusal::access(format!("deletion of system {resource} not allowed")))?;
        if if_unused && exchange.is_used() {
            return Err(Refusal::precondition(format!("{resource} in use")));
        }
        Ok(Some(Record::ExchangeDeleted { vhost, name }))
    }

    fn declare_queue(&self, declaration: Declaration, fresh: QueueId, found: &mut Option<Arc<Queue>>) -> Plan {
        declaration.check_reserved()?;
        if let Some(current) = self.existing(&declaration.vhost)?.queue(&declaration.name) {
            *found = Some(current.clone());
            return declaration.check_same(current).map(|()| None);
        }
        check_name("queue", &declaration.name)?;
        check_room("queue", self.queue_count(), QUEUES_MAX)?;
        assert!(self.queue(fresh).is_none(), "a queue's id is never reused");
        Ok(Some(Record::Queue(declaration.into_record(fresh)?)))
    }

    fn bind(&self, vhost: Arc<str>, binding: Binding, connection: Option<u64>) -> Plan {
        let host = self.existing(&vhost)?;
        check_access(host, &binding, connection)?;
        let exchange = |name: &str| host.exchange(name).ok_or_else(|| Refusal::no_exchange(&vhost, name));
        let source = exchange(&binding.source)?;
        match &binding.destination {
            Destination::Queue(name) => host.queue(name).map(drop).ok_or_else(|| Refusal::no_queue(&vhost, name))?,
            Destination::Exchange(name) => exchange(name).map(drop)?,
        }
        if source.has(&binding) {
            return Ok(None);
        }
        if binding.key.len() > NAME_BYTES_MAX {
            return Err(Refusal::precondition(format!("the binding key is longer than {NAME_BYTES_MAX} bytes")));
        }
        source.check_binding(&binding)?;
        check_room("binding", self.binding_count(), BINDINGS_MAX)?;
        Ok(Some(Record::Binding { vhost, binding: Arc::new(binding), bound: true }))
    }

    fn unbind(&self, vhost: Arc<str>, binding: Binding, connection: Option<u64>) -> Plan {
        let host = self.existing(&vhost)?;
        check_access(host, &binding, connection)?;
        Ok(host.has(&binding).then(|| Record::Binding { vhost, binding: Arc::new(binding), bound: false }))
    }

    fn declare_policy(&self, vhost: Arc<str>, policy: Policy) -> Plan {
        let host = self.existing(&vhost)?;
        match host.policy(&policy.name) {
            Some(current) if *current == policy => return Ok(None),
            Some(_) => {}
            None => check_room("policy", host.policies().len(), POLICIES_MAX)?,
        }
        check_name("policy", &policy.name)?;
        arguments::check_definition(&policy.definition)?;
        Ok(Some(Record::Policy { vhost, policy: Compiled::new(policy)?.policy }))
    }

    fn transient(&self) -> Vec<Record> {
        let exchanges = self.vhosts().flat_map(Vhost::exchanges).filter(|exchange| !exchange.durable);
        let exchanges =
            exchanges.map(|gone| Record::ExchangeDeleted { vhost: gone.vhost.clone(), name: gone.name.clone() });
        let queues = self.queues().filter(|queue| !queue.durable).map(|queue| Record::QueueDeleted(queue.id));
        exchanges.chain(queues).collect()
    }
}

/// Whether a binding is one that this connection may make or remove.
fn check_access(vhost: &Vhost, binding: &Binding, connection: Option<u64>) -> Result<(), Refusal> {
    check_not_default(&binding.source)?;
    match &binding.destination {
        Destination::Queue(name) => vhost.queue(name).map_or(Ok(()), |queue| queue.check_access(connection)),
        Destination::Exchange(name) => check_not_default(name),
    }
}
