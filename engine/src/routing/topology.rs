//! All the virtual hosts, and the records that make and remake them.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::policy::Compiled;
use super::{Binding, Changed, DEFAULT_VHOST, ExchangeRecord, Feed, Policy, Queue, QueueId, QueueRecord, Vhost};

/// Each record sets something outright, so replaying a snapshot over the state that it came from changes nothing.
/// One that speaks of something missing does nothing, so replay may begin anywhere before a snapshot.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Record {
    Vhost(Arc<str>),
    /// With all that is in it.
    VhostDeleted(Arc<str>),
    Exchange(ExchangeRecord),
    /// With its bindings.
    ExchangeDeleted {
        vhost: Arc<str>,
        name: Arc<str>,
    },
    Queue(QueueRecord),
    /// With its bindings.
    QueueDeleted(QueueId),
    Binding {
        vhost: Arc<str>,
        binding: Arc<Binding>,
        bound: bool,
    },
    Policy {
        vhost: Arc<str>,
        policy: Policy,
    },
    PolicyDeleted {
        vhost: Arc<str>,
        name: Arc<str>,
    },
    /// Follows its exchange's record, and goes with that exchange.
    Feed(Arc<Feed>),
}

#[derive(Clone, Debug)]
pub struct Topology {
    vhosts: imbl::OrdMap<Arc<str>, Arc<Vhost>>,
    queues: imbl::OrdMap<QueueId, Arc<Queue>>,
    /// By virtual host and exchange.
    feeds: imbl::OrdMap<(Arc<str>, Arc<str>), Arc<Feed>>,
    binding_count: usize,
}

impl Default for Topology {
    fn default() -> Self {
        let (vhosts, queues, feeds) = Default::default();
        let mut topology = Self { vhosts, queues, feeds, binding_count: 0 };
        topology.apply(Record::Vhost(DEFAULT_VHOST.into()));
        topology
    }
}

impl Topology {
    pub fn vhost(&self, name: &str) -> Option<&Vhost> {
        self.vhosts.get(name).map(Arc::as_ref)
    }

    /// In order of name.
    pub fn vhosts(&self) -> impl ExactSizeIterator<Item = &Vhost> {
        self.vhosts.values().map(Arc::as_ref)
    }

    pub fn queue(&self, id: QueueId) -> Option<&Arc<Queue>> {
        self.queues.get(&id)
    }

    /// In order of id.
    pub fn queues(&self) -> impl ExactSizeIterator<Item = &Arc<Queue>> {
        self.queues.values()
    }

    /// In order of virtual host and exchange.
    pub fn feeds(&self) -> impl ExactSizeIterator<Item = &Arc<Feed>> {
        self.feeds.values()
    }

    pub fn has_feed(&self, feed: &Feed) -> bool {
        self.feeds.get(&(feed.vhost.clone(), feed.exchange.clone())).is_some_and(|known| known.id == feed.id)
    }

    /// Whether a feed is there, and its exchange has a binding. Until then it waits, rather than route to nowhere.
    pub fn is_flowing(&self, feed: &Feed) -> bool {
        let exchange = self.vhost(&feed.vhost).and_then(|vhost| vhost.exchange(&feed.exchange));
        self.has_feed(feed) && exchange.is_some_and(|exchange| exchange.is_used())
    }

    /// Whether both have the same feeds, and the same of them flow.
    pub(crate) fn has_same_feeds(&self, other: &Self) -> bool {
        let state = |topology: &Self, feed: &Feed| (feed.id, topology.is_flowing(feed));
        self.feeds().map(|feed| state(self, feed)).eq(other.feeds().map(|feed| state(other, feed)))
    }

    pub fn queue_count(&self) -> usize {
        self.queues.len()
    }

    pub fn binding_count(&self) -> usize {
        self.binding_count
    }

    pub fn apply(&mut self, record: Record) {
        self.apply_noting(record, &mut Changed::default());
    }

    /// Notes in `changed` what happens to queues.
    pub(super) fn apply_noting(&mut self, record: Record, changed: &mut Changed) {
        match record {
            Record::Vhost(name) => {
                self.vhosts.entry(name.clone()).or_insert_with(|| Arc::new(Vhost::new(name)));
            }
            Record::VhostDeleted(name) => {
                if let Some(vhost) = self.vhosts.remove(&name) {
                    self.binding_count -= vhost.binding_count();
                    self.feeds = self.feeds.clone().into_iter().filter(|(_, feed)| feed.vhost != name).collect();
                    changed.deleted.extend(vhost.queues().filter_map(|queue| self.queues.remove(&queue.id)));
                }
            }
            Record::Exchange(exchange) => {
                self.edit(&exchange.vhost.clone(), |vhost| vhost.put_exchange(exchange));
            }
            Record::ExchangeDeleted { vhost, name } => {
                self.edit(&vhost, |vhost| vhost.remove_exchange(&name));
                self.feeds.remove(&(vhost, name));
            }
            Record::Feed(feed) => {
                if self.vhost(&feed.vhost).is_some_and(|vhost| vhost.exchange(&feed.exchange).is_some()) {
                    self.feeds.insert((feed.vhost.clone(), feed.exchange.clone()), feed);
                }
            }
            Record::Queue(queue) => self.put_queue(queue, changed),
            Record::QueueDeleted(id) => {
                if let Some(queue) = self.queues.remove(&id) {
                    self.edit(&queue.vhost, |vhost| vhost.remove_queue(&queue.name));
                    changed.deleted.push(queue);
                }
            }
            Record::Binding { vhost, binding, bound } => {
                self.edit(&vhost, |vhost| vhost.set_binding(&binding, bound));
            }
            Record::Policy { vhost, policy } => {
                let name = policy.name.clone();
                let policy = Compiled::new(policy).expect("the pattern was checked when the policy was set");
                self.set_policy(&vhost, &name, Some(Arc::new(policy)), changed);
            }
            Record::PolicyDeleted { vhost, name } => self.set_policy(&vhost, &name, None, changed),
        }
    }

    fn edit<T>(&mut self, vhost: &str, edit: impl FnOnce(&mut Vhost) -> T) -> Option<T> {
        let vhost = Arc::make_mut(self.vhosts.get_mut(vhost)?);
        self.binding_count -= vhost.binding_count();
        let result = edit(vhost);
        self.binding_count += vhost.binding_count();
        Some(result)
    }

    fn put_queue(&mut self, record: QueueRecord, changed: &mut Changed) {
        let namesake = self.vhost(&record.vhost).and_then(|vhost| vhost.queue(&record.name));
        if let Some(replaced) = namesake.map(|queue| queue.id).filter(|&id| id != record.id) {
            self.apply_noting(Record::QueueDeleted(replaced), changed);
        }
        let Some(queue) = self.edit(&record.vhost.clone(), |vhost| vhost.put_queue(record)) else { return };
        if self.queues.insert(queue.id, queue.clone()).is_none_or(|old| old.rules != queue.rules) {
            changed.updated.push(queue);
        }
    }

    fn set_policy(&mut self, vhost: &str, name: &Arc<str>, policy: Option<Arc<Compiled>>, changed: &mut Changed) {
        for queue in self.edit(vhost, |vhost| vhost.set_policy(name, policy)).unwrap_or_default() {
            self.put_queue(QueueRecord::clone(&queue), changed);
        }
    }

    /// The records that turn the default topology into this one.
    pub fn snapshot(&self) -> impl Iterator<Item = Record> + '_ {
        let default_gone = self.vhost(DEFAULT_VHOST).is_none().then(|| Record::VhostDeleted(DEFAULT_VHOST.into()));
        default_gone
            .into_iter()
            .chain(self.vhosts().flat_map(snapshot_of))
            .chain(self.feeds().cloned().map(Record::Feed))
    }
}

/// Policies come before what they apply to, so that each queue's rules are worked out once.
fn snapshot_of(vhost: &Vhost) -> impl Iterator<Item = Record> + '_ {
    let name = || vhost.name.clone();
    let policies = vhost.policies().map(move |policy| Record::Policy { vhost: name(), policy: policy.clone() });
    let exchanges = vhost.exchanges().map(|exchange| Record::Exchange(ExchangeRecord::clone(exchange)));
    let queues = vhost.queues().map(|queue| Record::Queue(QueueRecord::clone(queue)));
    let bindings =
        vhost.bindings().map(move |bound| Record::Binding { vhost: name(), binding: bound.clone(), bound: true });
    [Record::Vhost(name())].into_iter().chain(policies).chain(exchanges).chain(queues).chain(bindings)
}
