//! One virtual host's names. Every binding in it has both its ends, and can be found from either.

use std::sync::Arc;

use super::binding::{Bindings, set_under};
use super::policy::{Compiled, Policies, Subject};
use super::{Binding, Destination, Exchange, ExchangeKind, ExchangeRecord, HashMap, Policy, Queue, QueueRecord};
use crate::message::Table;

const STANDARD_EXCHANGES: [(&str, ExchangeKind); 6] = [
    ("", ExchangeKind::Direct),
    ("amq.direct", ExchangeKind::Direct),
    ("amq.fanout", ExchangeKind::Fanout),
    ("amq.headers", ExchangeKind::Headers),
    ("amq.match", ExchangeKind::Headers),
    ("amq.topic", ExchangeKind::Topic),
];

#[derive(Clone, Debug, Default)]
pub struct Vhost {
    pub name: Arc<str>,
    queues: HashMap<Arc<str>, Arc<Queue>>,
    exchanges: HashMap<Arc<str>, Arc<Exchange>>,
    inbound: HashMap<Destination, Bindings>,
    binding_count: usize,
    policies: Policies,
}

fn by_name<T>(map: &HashMap<Arc<str>, T>) -> impl Iterator<Item = &T> {
    let mut entries: Vec<_> = map.iter().collect();
    entries.sort_unstable_by_key(|entry| entry.0);
    entries.into_iter().map(|entry| entry.1)
}

impl Vhost {
    pub(super) fn new(name: Arc<str>) -> Self {
        let mut vhost = Self { name, ..Self::default() };
        for (name, kind) in STANDARD_EXCHANGES {
            vhost.put_exchange(ExchangeRecord {
                vhost: vhost.name.clone(),
                name: name.into(),
                kind,
                durable: true,
                auto_delete: false,
                internal: false,
                arguments: Table::default(),
            });
        }
        vhost
    }

    #[inline]
    pub fn queue(&self, name: &str) -> Option<&Arc<Queue>> {
        self.queues.get(name)
    }

    /// The default exchange has the empty name.
    #[inline]
    pub fn exchange(&self, name: &str) -> Option<&Arc<Exchange>> {
        self.exchanges.get(name)
    }

    pub fn policy(&self, name: &str) -> Option<&Policy> {
        self.policies.0.get(name).map(|compiled| &compiled.policy)
    }

    /// In order of name, as are the other listings.
    pub fn queues(&self) -> impl Iterator<Item = &Arc<Queue>> {
        by_name(&self.queues)
    }

    pub fn exchanges(&self) -> impl Iterator<Item = &Arc<Exchange>> {
        by_name(&self.exchanges)
    }

    pub fn policies(&self) -> impl ExactSizeIterator<Item = &Policy> {
        self.policies.0.values().map(|compiled| &compiled.policy)
    }

    /// Without the default exchange's, which are implied.
    pub fn bindings(&self) -> impl Iterator<Item = &Arc<Binding>> {
        self.exchanges().flat_map(|exchange| exchange.bindings())
    }

    pub fn bindings_to(&self, destination: &Destination) -> impl Iterator<Item = &Arc<Binding>> + use<'_> {
        self.inbound.get(destination).into_iter().flat_map(Bindings::keys)
    }

    pub fn queue_count(&self) -> usize {
        self.queues.len()
    }

    pub fn exchange_count(&self) -> usize {
        self.exchanges.len()
    }

    pub fn binding_count(&self) -> usize {
        self.binding_count
    }

    pub(super) fn has(&self, binding: &Binding) -> bool {
        self.exchange(&binding.source).is_some_and(|source| source.has(binding))
    }

    pub(super) fn put_queue(&mut self, record: QueueRecord) -> Arc<Queue> {
        let policy = self.policies.best(Subject::Queue(&record.name, record.kind));
        let queue = Arc::new(Queue::new(record, policy));
        self.queues.insert(queue.name.clone(), queue.clone());
        queue
    }

    pub(super) fn remove_queue(&mut self, name: &Arc<str>) {
        self.unbind_all(self.bindings_to(&Destination::Queue(name.clone())).cloned().collect());
        self.queues.remove(name);
    }

    /// One that is there already keeps its bindings.
    pub(super) fn put_exchange(&mut self, record: ExchangeRecord) {
        let mut exchange = Exchange::new(record);
        exchange.follow(self.policies.best(Subject::Exchange(&exchange.name)));
        let kept = self.exchange(&exchange.name).into_iter().flat_map(|old| old.bindings());
        kept.for_each(|binding| exchange.set(binding, true));
        self.exchanges.insert(exchange.name.clone(), Arc::new(exchange));
    }

    pub(super) fn remove_exchange(&mut self, name: &Arc<str>) {
        let outbound = self.exchange(name).into_iter().flat_map(|exchange| exchange.bindings());
        self.unbind_all(self.bindings_to(&Destination::Exchange(name.clone())).chain(outbound).cloned().collect());
        self.exchanges.remove(name);
    }

    fn unbind_all(&mut self, bindings: Vec<Arc<Binding>>) {
        bindings.iter().for_each(|binding| self.set_binding(binding, false));
    }

    pub(super) fn set_binding(&mut self, binding: &Arc<Binding>, bound: bool) {
        let leads_somewhere = match &binding.destination {
            Destination::Queue(name) => self.queues.contains_key(name),
            Destination::Exchange(name) => self.exchanges.contains_key(name),
        };
        if leads_somewhere
            && self.has(binding) != bound
            && let Some(source) = self.exchanges.get_mut(&binding.source)
        {
            Arc::make_mut(source).set(binding, bound);
            set_under(&mut self.inbound, &binding.destination, binding, bound);
            self.binding_count = if bound { self.binding_count + 1 } else { self.binding_count - 1 };
        }
    }

    /// Sets or deletes a policy, and returns the queues that followed it or now might.
    pub(super) fn set_policy(&mut self, name: &Arc<str>, policy: Option<Arc<Compiled>>) -> Vec<Arc<Queue>> {
        match &policy {
            Some(policy) => self.policies.0.insert(name.clone(), policy.clone()),
            None => self.policies.0.remove(name),
        };
        let concerns = |followed: &Option<Arc<str>>, subject: Subject<'_>| {
            followed.as_ref() == Some(name) || policy.as_ref().is_some_and(|policy| policy.applies_to(subject))
        };
        for (name, exchange) in &self.exchanges.clone() {
            if concerns(&exchange.policy, Subject::Exchange(name)) {
                let mut exchange = Exchange::clone(exchange);
                exchange.follow(self.policies.best(Subject::Exchange(name)));
                self.exchanges.insert(name.clone(), Arc::new(exchange));
            }
        }
        let queues = self.queues.values();
        queues.filter(|queue| concerns(&queue.policy, Subject::Queue(&queue.name, queue.kind))).cloned().collect()
    }
}
