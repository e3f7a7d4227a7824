//! The flags of `millrun bench`. Those that a workload presets are optional here and settled in `plan`.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::ArgPredicate;
use clap::{ValueEnum, value_parser};
use millrun_engine::batch::Codec;
use serde::Serialize;

use super::login::LoginArgs;
use super::queue::QueueArgs;
use crate::units::{parse_assignment, parse_duration, parse_size};

const EXAMPLES: &str = "\
Examples:
  millrun bench                                     a broker of its own, the typical workload
  millrun bench bulk --kafka 127.0.0.1:9092         any Kafka broker
  millrun bench zstd --input /var/log/syslog        the lines of a file, compressed
  millrun bench --mode end-to-end --rate 50000      latency at a fixed rate
  millrun bench queue --amqp amqp://localhost       any AMQP broker
  millrun bench keyed --kafka 127.0.0.1:9092 --broker-pid 4242 --json";

#[derive(Debug, clap::Args)]
#[command(before_help = EXAMPLES)]
pub struct Args {
    /// A preset of the flags below; any that you give win
    #[arg(default_value = "typical", default_value_if("amqp", ArgPredicate::IsPresent, "queue"))]
    pub workload: Workload,
    /// The broker to drive [default: start one in a temporary directory]
    #[arg(long, value_name = "ADDR", group = "address")]
    pub kafka: Option<String>,
    /// The same for the AMQP workloads: amqp://[USER@]HOST[:PORT][/VHOST], or amqps:// for TLS
    #[arg(long, value_name = "URL", group = "address")]
    pub amqp: Option<String>,
    /// Report this local process's CPU as the broker's
    #[arg(long, value_name = "PID", requires = "address")]
    pub broker_pid: Option<u32>,
    /// The topic to use; one that exists already is added to, and kept [default: a new one]
    #[arg(long, value_name = "NAME")]
    pub topic: Option<String>,
    /// Keep the topic afterwards
    #[arg(long, requires = "kafka")]
    pub keep: bool,
    /// Partitions of the new topic
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=100_000))]
    pub partitions: Option<u32>,
    /// A setting of the new topic
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_assignment)]
    pub topic_config: Vec<(String, String)>,
    /// The longest that the timed part starts new work for [default: 10s]
    #[arg(long, value_parser = parse_duration)]
    pub duration: Option<Duration>,
    /// The same load beforehand, untimed
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = parse_duration)]
    pub warmup: Duration,
    /// Unanswered requests on each connection, or unconfirmed messages [default: 5; 1 for commits; 2000 for AMQP]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=65_535))]
    pub in_flight: Option<u32>,
    #[command(flatten)]
    pub messages: MessageArgs,
    #[command(flatten)]
    pub groups: GroupArgs,
    #[command(flatten)]
    pub queues: QueueArgs,
    #[command(flatten)]
    pub login: LoginArgs,
}

impl Args {
    pub fn duration(&self) -> Duration {
        self.duration.unwrap_or(Duration::from_secs(10))
    }
}

#[derive(Debug, Default, PartialEq, clap::Args)]
#[command(next_help_heading = "Messages")]
pub struct MessageArgs {
    /// What is timed
    #[arg(long)]
    pub mode: Option<Mode>,
    /// Bytes in each generated value
    #[arg(long, value_parser = parse_size, conflicts_with = "input")]
    pub size: Option<u64>,
    /// Bytes in each key; 0 for none
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub key_size: Option<u64>,
    /// Send the lines of this file, over and over; - is standard input
    #[arg(long, value_name = "FILE")]
    pub input: Option<PathBuf>,
    /// Keys and values in each batch, before compression
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub batch: Option<u64>,
    /// The most that one request carries
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub request: Option<u64>,
    /// none, gzip, snappy, lz4 or zstd
    #[arg(long)]
    pub codec: Option<Codec>,
    /// Producers, each writing to every partition
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=10_000))]
    pub producers: Option<u32>,
    /// Consumers, each reading every partition
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1_000))]
    pub consumers: Option<u32>,
    /// Each consumer at the tail commits its offsets this often, to a group of its own; 0 for never
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub commit_interval: Option<Duration>,
    /// Messages a second from all producers together [default: flat out]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    pub rate: Option<u64>,
    /// The most payload that the timed part writes, and the warm-up too [default: 4GiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub bytes: Option<u64>,
    /// Payload written beforehand, which the consumers read instead of the tail
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub backlog: Option<u64>,
    /// Drop the files under the broker's data directory from the page cache before timing
    #[arg(long, value_name = "DIR", requires = "kafka")]
    pub evict: Option<PathBuf>,
    /// Also report the latency of each stretch this long; at least 1s
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub interval: Option<Duration>,
    /// Have the broker keep this much of each partition
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub retention: Option<u64>,
}

#[derive(Debug, Default, PartialEq, clap::Args)]
#[command(next_help_heading = "Groups")]
pub struct GroupArgs {
    /// commits: groups, each with a connection of its own [default: 32]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=10_000))]
    pub groups: Option<u32>,
    /// rebalance: members of the group [default: 100]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=10_000))]
    pub members: Option<u32>,
    /// rebalance: the group protocol [default: classic]
    #[arg(long)]
    pub protocol: Option<Protocol>,
    /// exactly-once: records in each transaction [default: 100]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub commit_every: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Workload {
    /// 1 KiB messages, 256 KiB batches, 16 partitions, 8 producers
    Bulk,
    /// 1 KiB messages, 16 KiB batches, 64 partitions, 8 producers
    Typical,
    /// 100 B messages with keys, 1 KiB batches, 1,024 partitions, 100 producers
    Keyed,
    /// Log lines in 128 KiB batches, compressed by 8 producers, 16 partitions
    Zstd,
    /// Typical, with two groups at the tail and retention deleting
    Pipeline,
    /// Typical, while a consumer reads a cold 2 GiB backlog
    Drain,
    /// 32 processors read, write and commit 100 messages of 1 KiB in each transaction
    ExactlyOnce,
    /// Offset commits a second, from 32 groups, of 8 partitions each
    Commits,
    /// The time for 100 members to share out 1,000 partitions
    Rebalance,
    /// AMQP: persistent 100 B messages, confirmed, consumed and acknowledged, 2,000 in flight
    Queue,
    /// AMQP: ten million such messages, queued and then drained
    Backlog,
    /// AMQP: such messages through a topic exchange with 1,000 wildcard bindings, each to 5 of 100 queues
    Routed,
    /// AMQP: one transient request and its reply at a time
    Rpc,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Mode {
    /// Producers alone
    Produce,
    /// Consumers alone, reading a backlog or an existing topic
    Consume,
    /// Both at once
    EndToEnd,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    /// JoinGroup and SyncGroup
    Classic,
    /// ConsumerGroupHeartbeat (KIP-848)
    Consumer,
}
