//! The JSON that the HTTP API gives, for the server to write and the commands to read. Rates are records a second.

mod management;
mod properties;
mod table;
mod user;

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

pub use self::management::*;
pub use self::properties::properties_to_json;
pub(crate) use self::table::table_from_json;
pub use self::table::{Object, bytes_to_json, table_to_json};
pub use self::user::User;

/// The body of a refusal.
#[derive(Debug, Serialize, Deserialize)]
pub struct Problem {
    pub error: String,
    pub reason: String,
}

/// The part of the overview that leads to the other listeners.
#[derive(Debug, Deserialize)]
pub struct Directions {
    /// The cluster id that Kafka clients see.
    pub cluster_name: String,
    pub listeners: Vec<Listener>,
    /// Whether there are users.
    pub needs_login: bool,
    /// For the body of an AMQP message.
    pub max_message_size: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Listener {
    pub protocol: String,
    pub ip_address: IpAddr,
    pub port: u16,
    pub tls: bool,
    /// What clients are told to use, if that was set.
    pub advertised: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Topic {
    pub name: String,
    pub id: String,
    pub partitions: usize,
    /// The offsets between start and end. Compaction leaves fewer records than that.
    pub records: u64,
    pub size_bytes: u64,
    pub produce_rate: f64,
    pub damaged_partitions: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct TopicDetail {
    #[serde(flatten)]
    pub topic: Topic,
    pub by_partition: Vec<Partition>,
    pub configs: Vec<Config>,
}

/// A damaged partition has no start, end or size.
#[derive(Debug, Serialize, Deserialize)]
pub struct Partition {
    pub partition: i32,
    pub start: Option<u64>,
    pub end: Option<u64>,
    pub size_bytes: Option<u64>,
    pub produce_rate: f64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Config {
    pub name: String,
    pub value: String,
    /// `topic`, `broker` or `default`.
    pub source: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Group {
    pub name: String,
    /// `classic` or `consumer`.
    pub protocol: String,
    pub state: String,
    pub consumers: usize,
    pub topics: Vec<String>,
    pub lag: Option<u64>,
    pub produce_rate: f64,
    pub consume_rate: f64,
    pub recovery_seconds: Option<f64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct GroupDetail {
    #[serde(flatten)]
    pub group: Group,
    pub assignor: String,
    pub members: Vec<Member>,
    pub by_topic: Vec<Lag>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Member {
    pub id: String,
    pub instance: Option<String>,
    pub client: String,
    pub host: String,
    pub partitions: usize,
}

/// One group or feed on one topic, or a queue in its virtual host.
#[derive(Debug, Serialize, Deserialize)]
pub struct Lag {
    pub kind: String,
    pub name: String,
    pub source: String,
    /// The members that hold some of the topic's partitions, or the queue's consumers.
    pub consumers: usize,
    #[serde(flatten)]
    pub backlog: Backlog,
    #[serde(flatten)]
    pub feed: Option<FeedState>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub by_partition: Vec<PartitionLag>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FeedState {
    pub vhost: String,
    /// What it waits for, if that is not more records.
    pub paused: Option<String>,
    /// Records that matched no queue.
    pub unrouted: u64,
    /// Records that were deleted before it came to them.
    pub missed: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct PartitionLag {
    pub partition: i32,
    pub member: Option<String>,
    pub committed: Option<u64>,
    pub end: Option<u64>,
    #[serde(flatten)]
    pub backlog: Backlog,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Backlog {
    /// Unknown until there is a commit.
    pub lag: Option<u64>,
    /// The age of the first unread record.
    pub oldest_seconds: Option<f64>,
    pub produce_rate: f64,
    pub consume_rate: f64,
    /// None when the lag is not shrinking.
    pub recovery_seconds: Option<f64>,
}
