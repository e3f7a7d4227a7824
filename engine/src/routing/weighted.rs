//! The consistent-hash exchange, by weighted rendezvous hashing: each binding draws a score from the message's key
//! and its own destination's name, and the best wins.
//!
//! The choice depends on nothing else, so a restart or another order of binding moves no key, and a binding that comes
//! or goes moves only its own share. Changing how scores are drawn would move keys in an upgrade.

use std::sync::Arc;

use siphasher::sip::SipHasher13;

use super::small::SmallMap;
use super::{Binding, Destination, Refusal};
use crate::message::{Properties, Table, Value};

const HEADER: &str = "hash-header";
const PROPERTY: &str = "hash-property";

#[derive(Clone, Debug)]
enum HashOn {
    RoutingKey,
    Header(Arc<[u8]>),
    CorrelationId,
    MessageId,
    Timestamp,
}

#[derive(Clone, Copy, Debug, Default)]
struct Share {
    seed: u64,
    weight: u64,
}

#[derive(Clone, Debug)]
pub(super) struct Weighted {
    on: HashOn,
    shares: SmallMap<Arc<Binding>, Share>,
}

fn hash(bytes: &[u8]) -> u64 {
    SipHasher13::new().hash(bytes)
}

/// SplitMix64's finalizer.
fn mix(mut bits: u64) -> u64 {
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

pub(super) fn weight(key: &[u8]) -> Result<u64, Refusal> {
    let key = String::from_utf8_lossy(key);
    match key.parse::<i64>() {
        Ok(weight @ 1..) => Ok(weight as u64),
        Ok(_) => Err(Refusal::precondition("The binding key must be greater than 0")),
        Err(_) => Err(Refusal::precondition(format!("The binding key must be an integer: {key}"))),
    }
}

#[derive(Clone, Copy)]
struct Draw {
    bits: u64,
    weight: u64,
}

impl Draw {
    fn beats(self, other: Self) -> bool {
        let score = |draw: Self| ((draw.bits as f64 + 1.0) / u64::MAX as f64).ln() / draw.weight as f64;
        if self.weight == other.weight { self.bits > other.bits } else { score(self) > score(other) }
    }
}

impl Weighted {
    pub fn new(arguments: &Table) -> Result<Self, Refusal> {
        let on = match (arguments.get(HEADER), arguments.get(PROPERTY)) {
            (None, None) => Ok(HashOn::RoutingKey),
            (Some(Value::Text(name)), None) => Ok(HashOn::Header(name[..].into())),
            (Some(_), None) => Err(format!("{HEADER} must be a string")),
            (None, Some(property)) => match property.as_str() {
                Some("correlation_id") => Ok(HashOn::CorrelationId),
                Some("message_id") => Ok(HashOn::MessageId),
                Some("timestamp") => Ok(HashOn::Timestamp),
                _ => Err(format!("Unsupported property: {property}")),
            },
            (Some(_), Some(_)) => Err(format!("{HEADER} and {PROPERTY} are mutually exclusive")),
        };
        Ok(Self { on: on.map_err(Refusal::precondition)?, shares: SmallMap::default() })
    }

    pub fn set(&mut self, binding: &Arc<Binding>, bound: bool) {
        let seed = match &binding.destination {
            Destination::Queue(name) => hash(name.as_bytes()),
            Destination::Exchange(name) => !hash(name.as_bytes()),
        };
        match weight(&binding.key) {
            Ok(weight) if bound => *self.shares.entry(binding.clone()) = Share { seed, weight },
            _ => self.shares.remove(binding),
        }
    }

    /// Messages that lack what is hashed all go the same way.
    fn key(&self, routing_key: &[u8], properties: &Properties<'_>) -> u64 {
        let key = match &self.on {
            HashOn::RoutingKey => Some(hash(routing_key)),
            HashOn::Header(name) => properties.header(name).map(|value| {
                let is_long = b"SxAF".contains(&value.letter());
                let integer = if is_long { None } else { value.to_value().as_integer() };
                integer.map_or_else(|| hash(value.content()), |integer| mix(integer as u64))
            }),
            HashOn::CorrelationId => properties.correlation_id.map(hash),
            HashOn::MessageId => properties.message_id.map(hash),
            HashOn::Timestamp => properties.timestamp.map(mix),
        };
        key.unwrap_or(0)
    }

    pub fn choose(&self, routing_key: &[u8], properties: &Properties<'_>) -> Option<&Binding> {
        let key = self.key(routing_key, properties);
        let mut best: Option<(&Binding, Draw)> = None;
        self.shares.for_each(|binding, share| {
            let draw = Draw { bits: mix(key ^ share.seed), weight: share.weight };
            if best.is_none_or(|(_, best)| draw.beats(best)) {
                best = Some((binding, draw));
            }
        });
        best.map(|best| best.0)
    }
}
