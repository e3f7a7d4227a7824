//! Queues, exchanges, bindings and policies, under RabbitMQ's names.

use millrun_engine::routing::ApplyTo;
use serde::{Deserialize, Serialize};

use super::Object;

/// What a path calls the exchange whose name is empty.
pub const DEFAULT_EXCHANGE: &str = "amq.default";

#[derive(Debug, Serialize, Deserialize)]
pub struct Queue {
    pub name: String,
    pub vhost: String,
    #[serde(rename = "type")]
    pub kind: String,
    pub durable: bool,
    pub auto_delete: bool,
    pub exclusive: bool,
    pub arguments: Object,
    pub policy: Option<String>,
    pub effective_policy_definition: Object,
    /// `running`, or `down` if it cannot be read. Then it has no counts.
    pub state: String,
    #[serde(flatten)]
    pub counts: Option<Counts>,
    pub message_stats: MessageStats,
    /// As in [`super::Backlog`].
    pub recovery_seconds: Option<f64>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Counts {
    pub messages: u64,
    pub messages_ready: u64,
    pub messages_unacknowledged: u64,
    pub message_bytes: u64,
    pub consumers: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct MessageStats {
    pub publish_details: Rate,
    pub ack_details: Rate,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Rate {
    pub rate: f64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Exchange {
    pub name: String,
    pub vhost: String,
    #[serde(rename = "type")]
    pub kind: String,
    pub durable: bool,
    pub auto_delete: bool,
    pub internal: bool,
    pub arguments: Object,
    pub policy: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Binding {
    pub vhost: String,
    pub source: String,
    pub destination: String,
    /// `queue` or `exchange`.
    pub destination_type: String,
    pub routing_key: String,
    pub arguments: Object,
    /// Tells it from the other bindings between the same two ends.
    pub properties_key: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Policy {
    pub vhost: String,
    pub name: String,
    pub pattern: String,
    #[serde(rename = "apply-to")]
    pub apply_to: ApplyTo,
    pub definition: Object,
    pub priority: i64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Vhost {
    pub name: String,
    #[serde(flatten)]
    pub counts: Counts,
}
