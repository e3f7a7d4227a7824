//! What a queue must do: its arguments and its policy, merged by RabbitMQ's precedence.

use std::sync::Arc;

use bytes::Bytes;

use super::QueueKind;
use super::arguments::age_ms;
use crate::message::{EXPIRY_MS_MAX, Table, Value};

const DEFAULT_DELIVERY_LIMIT: u32 = 20;
/// A quorum queue treats priorities from this one up as high, and the rest as normal.
const QUORUM_HIGH_PRIORITY: u8 = 5;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Overflow {
    #[default]
    DropHead,
    RejectPublish,
    RejectPublishDeadLetter,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeadLetter {
    pub exchange: Arc<str>,
    pub routing_key: Option<Bytes>,
    pub at_least_once: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rules {
    /// The highest level: 0 without priorities, and 1 for a quorum queue. It never changes.
    pub max_priority: u8,
    /// A quorum queue's two levels are normal and high. RabbitMQ delivers two high messages for each normal one.
    pub two_levels: bool,
    pub message_ttl_ms: Option<u64>,
    pub expires_ms: Option<u64>,
    pub max_length: Option<u64>,
    /// For a stream, how much to retain.
    pub max_length_bytes: Option<u64>,
    pub overflow: Overflow,
    pub dead_letter: Option<DeadLetter>,
    /// How often a message may be returned. Only quorum queues have one.
    pub delivery_limit: Option<u32>,
    pub single_active_consumer: bool,
    pub consumer_timeout_ms: Option<u64>,
    /// For streams only.
    pub max_age_ms: Option<u64>,
    /// For streams only.
    pub segment_bytes: Option<u64>,
}

/// Both have been checked.
struct Sources<'a> {
    arguments: &'a Table,
    policy: Option<&'a Table>,
}

impl<'a> Sources<'a> {
    /// The argument, and then the policy's value.
    fn both(&self, key: &str) -> impl DoubleEndedIterator<Item = &'a Value> + use<'a> {
        [self.arguments.get(format!("x-{key}")), self.policy.and_then(|policy| policy.get(key))].into_iter().flatten()
    }

    fn numbers(&self, key: &str) -> impl DoubleEndedIterator<Item = u64> + use<'a> {
        self.both(key).filter_map(|value| value.as_integer()?.try_into().ok())
    }

    fn words(&self, key: &str) -> impl DoubleEndedIterator<Item = &'a str> + use<'a> {
        self.both(key).filter_map(Value::as_str)
    }

    fn overflow(&self, kind: QueueKind) -> Overflow {
        let mut words = self.words("overflow");
        match if kind == QueueKind::Quorum { words.next_back() } else { words.next() } {
            Some("reject-publish") => Overflow::RejectPublish,
            Some("reject-publish-dlx") if kind == QueueKind::Classic => Overflow::RejectPublishDeadLetter,
            _ => Overflow::DropHead,
        }
    }

    fn dead_letter(&self, overflow: Overflow) -> Option<DeadLetter> {
        let wants_guarantee = self.words("dead-letter-strategy").next() == Some("at-least-once");
        Some(DeadLetter {
            exchange: self.words("dead-letter-exchange").next()?.into(),
            routing_key: self.both("dead-letter-routing-key").find_map(Value::as_text).map(Bytes::copy_from_slice),
            at_least_once: wants_guarantee && overflow == Overflow::RejectPublish,
        })
    }

    /// A negative limit is no limit.
    fn delivery_limit(&self) -> Option<u32> {
        if self.both("delivery-limit").next().is_none() {
            return Some(DEFAULT_DELIVERY_LIMIT);
        }
        self.numbers("delivery-limit").min().map(|limit| limit.try_into().unwrap_or(u32::MAX))
    }
}

impl Rules {
    pub(super) fn resolve(kind: QueueKind, arguments: &Table, policy: Option<&Table>) -> Self {
        let given = Sources { arguments, policy };
        let consumer_timeout_ms = given.numbers("consumer-timeout").min().map(|ms| ms.min(EXPIRY_MS_MAX));
        if kind == QueueKind::Stream {
            return Self {
                max_length_bytes: given.numbers("max-length-bytes").next_back(),
                max_age_ms: given.both("max-age").next_back().and_then(Value::as_text).and_then(age_ms),
                segment_bytes: given.numbers("stream-max-segment-size-bytes").next_back(),
                consumer_timeout_ms,
                ..Self::default()
            };
        }
        let (is_quorum, overflow) = (kind == QueueKind::Quorum, given.overflow(kind));
        Self {
            max_priority: given.numbers("max-priority").next().map_or(is_quorum.into(), |priority| priority as u8),
            two_levels: is_quorum,
            message_ttl_ms: given.numbers("message-ttl").min(),
            expires_ms: given.numbers("expires").min(),
            max_length: given.numbers("max-length").min(),
            max_length_bytes: given.numbers("max-length-bytes").min(),
            overflow,
            dead_letter: given.dead_letter(overflow),
            delivery_limit: given.delivery_limit().filter(|_| is_quorum),
            single_active_consumer: given.both("single-active-consumer").find_map(Value::as_bool) == Some(true),
            consumer_timeout_ms,
            ..Self::default()
        }
    }

    /// The level at which a message of this priority waits.
    pub fn level(&self, priority: Option<u8>) -> u8 {
        let priority = priority.unwrap_or(0);
        if self.two_levels { (priority >= QUORUM_HIGH_PRIORITY).into() } else { priority.min(self.max_priority) }
    }
}
