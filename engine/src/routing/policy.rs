//! Policies give settings to the queues and exchanges whose names they match. At most one applies to each.

use std::sync::Arc;

use regex::{Regex, RegexBuilder};
use serde::{Deserialize, Serialize};

use super::{PATTERN_BYTES_MAX, QueueKind, Refusal, arguments};
use crate::message::Table;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ApplyTo {
    #[default]
    All,
    Exchanges,
    Queues,
    ClassicQueues,
    QuorumQueues,
    Streams,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Policy {
    pub name: Arc<str>,
    /// A regular expression, which may match anywhere in a name.
    pub pattern: Arc<str>,
    pub apply_to: ApplyTo,
    pub priority: i64,
    pub definition: Table,
}

/// What a policy might apply to.
#[derive(Clone, Copy)]
pub(super) enum Subject<'a> {
    Exchange(&'a str),
    Queue(&'a str, QueueKind),
}

#[derive(Debug)]
pub(super) struct Compiled {
    pub policy: Policy,
    pattern: Regex,
}

impl Compiled {
    pub fn new(policy: Policy) -> Result<Self, Refusal> {
        match RegexBuilder::new(&policy.pattern).size_limit(PATTERN_BYTES_MAX).build() {
            Ok(pattern) => Ok(Self { policy, pattern }),
            Err(fault) => {
                Err(Refusal::precondition(format!("the pattern is not a usable regular expression: {fault}")))
            }
        }
    }

    pub fn applies_to(&self, subject: Subject<'_>) -> bool {
        use {ApplyTo::*, QueueKind::*};
        match (self.policy.apply_to, subject) {
            (All | Exchanges, Subject::Exchange(name)) => !name.is_empty() && self.pattern.is_match(name),
            (All | Queues, Subject::Queue(name, kind))
            | (ClassicQueues, Subject::Queue(name, kind @ Classic))
            | (QuorumQueues, Subject::Queue(name, kind @ Quorum))
            | (Streams, Subject::Queue(name, kind @ Stream)) => {
                self.pattern.is_match(name) && arguments::supports(kind, &self.policy.definition)
            }
            _ => false,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Policies(pub imbl::OrdMap<Arc<str>, Arc<Compiled>>);

impl Policies {
    /// The one with the highest priority, and among equals the first by name.
    pub fn best(&self, subject: Subject<'_>) -> Option<&Policy> {
        let matching = self.0.values().filter(|compiled| compiled.applies_to(subject));
        matching.map(|compiled| &compiled.policy).min_by_key(|policy| std::cmp::Reverse(policy.priority))
    }
}
