//! An exchange: its definition, its bindings, and the index that finds which of them a message matches.

use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::arguments::{self, Shape};
use super::binding::{Bindings, set_under};
use super::refusal::Resource;
use super::topic::Trie;
use super::weighted::{self, Weighted};
use super::{Binding, HashMap, Policy, Refusal, headers};
use crate::message::{Properties, Table, Value};

const ALTERNATE: &str = "alternate-exchange";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ExchangeKind {
    Direct,
    Fanout,
    Topic,
    Headers,
    ConsistentHash,
}

impl ExchangeKind {
    pub const ALL: [Self; 5] = [Self::Direct, Self::Fanout, Self::Topic, Self::Headers, Self::ConsistentHash];

    pub fn parse(name: &str) -> Result<Self, Refusal> {
        let kind = Self::ALL.into_iter().find(|kind| kind.name() == name);
        kind.ok_or_else(|| Refusal::precondition(format!("unknown exchange type '{name}'")))
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Direct => "direct",
            Self::Fanout => "fanout",
            Self::Topic => "topic",
            Self::Headers => "headers",
            Self::ConsistentHash => "x-consistent-hash",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ExchangeRecord {
    pub vhost: Arc<str>,
    pub name: Arc<str>,
    pub kind: ExchangeKind,
    pub durable: bool,
    pub auto_delete: bool,
    /// Clients may not publish to it.
    pub internal: bool,
    pub arguments: Table,
}

impl ExchangeRecord {
    pub(super) fn resource(&self) -> Resource<'_> {
        Resource::exchange(&self.vhost, &self.name)
    }

    pub(super) fn check_new(&self) -> Result<(), Refusal> {
        self.resource().check_not_reserved()?;
        arguments::check_storable(&self.arguments)?;
        if let Some(alternate) = self.arguments.get(ALTERNATE) {
            Shape::Name.check(alternate).map_err(|fault| self.resource().invalid(ALTERNATE, fault))?;
        }
        self.check_source()?;
        Index::new(self).map(drop)
    }

    pub(super) fn check_same(&self, current: &Self) -> Result<(), Refusal> {
        let resource = self.resource();
        resource.check_same("type", self.kind.name(), current.kind.name())?;
        resource.check_same("durable", self.durable, current.durable)?;
        resource.check_same("auto_delete", self.auto_delete, current.auto_delete)?;
        resource.check_same("internal", self.internal, current.internal)?;
        self.check_same_source(current)?;
        arguments::check_same(resource, ALTERNATE, &self.arguments, &current.arguments)
    }

    pub(super) fn check_binding(&self, binding: &Binding) -> Result<(), Refusal> {
        arguments::check_storable(&binding.arguments)?;
        match self.kind {
            ExchangeKind::Headers => headers::check(&binding.arguments),
            ExchangeKind::ConsistentHash => weighted::weight(&binding.key).map(drop),
            ExchangeKind::Direct | ExchangeKind::Fanout | ExchangeKind::Topic => Ok(()),
        }
    }
}

#[derive(Clone, Debug)]
enum Index {
    Direct(HashMap<Bytes, Bindings>),
    Fanout,
    Topic(Trie),
    Headers,
    ConsistentHash(Weighted),
}

impl Index {
    fn new(exchange: &ExchangeRecord) -> Result<Self, Refusal> {
        Ok(match exchange.kind {
            ExchangeKind::Direct => Self::Direct(HashMap::default()),
            ExchangeKind::Fanout => Self::Fanout,
            ExchangeKind::Topic => Self::Topic(Trie::default()),
            ExchangeKind::Headers => Self::Headers,
            ExchangeKind::ConsistentHash => Self::ConsistentHash(Weighted::new(&exchange.arguments)?),
        })
    }
}

#[derive(Clone, Debug)]
pub struct Exchange {
    record: Arc<ExchangeRecord>,
    /// The name of the policy that applies.
    pub policy: Option<Arc<str>>,
    /// Where what matches no binding goes.
    pub alternate: Option<Arc<str>>,
    bindings: Bindings,
    index: Index,
}

impl std::ops::Deref for Exchange {
    type Target = ExchangeRecord;

    fn deref(&self) -> &ExchangeRecord {
        &self.record
    }
}

impl Exchange {
    pub(super) fn new(record: ExchangeRecord) -> Self {
        let index = Index::new(&record).expect("the exchange was checked when it was declared");
        Self { record: Arc::new(record), policy: None, alternate: None, bindings: Bindings::default(), index }
    }

    pub(super) fn follow(&mut self, policy: Option<&Policy>) {
        let alternate = self.arguments.get(ALTERNATE).or_else(|| policy?.definition.get(ALTERNATE));
        self.alternate = alternate.and_then(Value::as_str).map(Arc::from);
        self.policy = policy.map(|policy| policy.name.clone());
    }

    /// Those of which it is the source, in order.
    pub fn bindings(&self) -> impl Iterator<Item = &Arc<Binding>> {
        self.bindings.keys()
    }

    pub(super) fn is_used(&self) -> bool {
        !self.bindings.is_empty()
    }

    pub(super) fn has(&self, binding: &Binding) -> bool {
        self.bindings.get(binding).is_some()
    }

    pub(super) fn set(&mut self, binding: &Arc<Binding>, bound: bool) {
        let edit = |bindings: &mut Bindings| bindings.set(binding, bound);
        edit(&mut self.bindings);
        match &mut self.index {
            Index::Direct(by_key) => set_under(by_key, &binding.key, binding, bound),
            Index::Topic(trie) => trie.edit(&binding.key, edit),
            Index::ConsistentHash(weighted) => weighted.set(binding, bound),
            Index::Fanout | Index::Headers => {}
        }
    }

    /// Finds the bindings that a message matches by its routing key or its further `copies`, some perhaps twice.
    #[inline]
    pub(super) fn find<'a>(
        &'a self,
        routing_key: &[u8],
        copies: &[&[u8]],
        properties: &Properties<'_>,
        found: &mut impl FnMut(&'a Binding),
    ) {
        let keys = std::iter::once(routing_key).chain(copies.iter().copied());
        match &self.index {
            Index::Direct(by_key) => {
                keys.filter_map(|key| by_key.get(key)).for_each(|bound| bound.for_each(|binding, ()| found(binding)));
            }
            Index::Fanout => self.bindings.for_each(|binding, ()| found(binding)),
            Index::Topic(trie) => keys.for_each(|key| trie.find(key, found)),
            Index::Headers => self.bindings.for_each(|binding, ()| {
                if headers::matches(&binding.arguments, properties) {
                    found(binding);
                }
            }),
            Index::ConsistentHash(weighted) => weighted.choose(routing_key, properties).into_iter().for_each(found),
        }
    }
}
