//! The flags of the AMQP workloads, settled into one plan.

use clap::{ValueEnum, value_parser};
use serde::Serialize;

use crate::bench::args::{Args, GroupArgs, MessageArgs, Workload};
use crate::bench::plan::{Payload, REQUEST_BYTES_MAX};
use crate::client::amqp::Url;
use crate::failure::{Result, refuse};
use crate::units;

#[derive(Debug, Default, PartialEq, clap::Args)]
#[command(next_help_heading = "Queues")]
pub struct QueueArgs {
    /// The x-queue-type to declare [default: classic]
    #[arg(long)]
    pub queue_type: Option<QueueType>,
    /// Queues, which take the messages in turn [default: 1; 100 for routed]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=100_000))]
    pub queues: Option<u32>,
    /// The most messages that the timed part sends [default: 10000000 for backlog]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    pub count: Option<u64>,
    /// routed: wildcard bindings; a multiple of --queues and of --fan-out [default: 1000]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1_000_000))]
    pub bindings: Option<u32>,
    /// routed: the queues that each message reaches [default: 5]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub fan_out: Option<u32>,
    /// queue, routed, backlog: a Kafka producer writes the messages to a topic, which feeds the exchange
    #[arg(long)]
    pub via_topic: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum QueueType {
    Classic,
    Quorum,
}

#[derive(Debug, Serialize)]
pub struct QueueLoad {
    #[serde(flatten)]
    pub payload: Payload,
    pub queue_type: QueueType,
    pub queues: u32,
    /// None for the default exchange.
    pub bindings: Option<u32>,
    pub fan_out: u32,
    pub via_topic: bool,
    pub in_flight: u32,
    pub rate: Option<u64>,
    pub bytes: u64,
    pub count: Option<u64>,
}

impl QueueType {
    pub fn name(self) -> &'static str {
        match self {
            Self::Classic => "classic",
            Self::Quorum => "quorum",
        }
    }
}

impl QueueLoad {
    pub fn new(args: &Args) -> Result<Self> {
        let (&MessageArgs { size, ref input, rate, bytes, .. }, flags) = (&args.messages, &args.queues);
        let [is_backlog, is_routed, is_rpc] =
            [Workload::Backlog, Workload::Routed, Workload::Rpc].map(|w| w == args.workload);
        let has_topic = args.topic.is_some() || args.partitions.is_some() || !args.topic_config.is_empty();
        let has_more = args.messages != MessageArgs { size, input: input.clone(), rate, bytes, ..Default::default() };
        refuse(args.kafka.is_some(), "this workload speaks AMQP: give --amqp, or no address")?;
        refuse(has_topic || args.groups != GroupArgs::default(), "this workload has no topic and no groups")?;
        refuse(has_more, "of the flags for messages, this workload takes --size, --input, --rate and --bytes")?;
        refuse(is_backlog && args.duration.is_some(), "backlog is bounded by --count and --bytes, not --duration")?;
        refuse(size == Some(0) || bytes == Some(0), "--size and --bytes cannot be 0")?;
        refuse(size > Some(REQUEST_BYTES_MAX), &format!("--size goes up to {}", units::size(REQUEST_BYTES_MAX)))?;
        let has_flow =
            flags.queue_type.is_some() || flags.queues.is_some() || args.in_flight.is_some() || rate.is_some();
        refuse(is_rpc && has_flow, "rpc takes no --queue-type, --queues, --in-flight or --rate")?;
        refuse(!is_routed && flags.bindings.or(flags.fan_out).is_some(), "--bindings and --fan-out are for routed")?;
        // A feed starts at its first binding, so a backlog can go to one queue only.
        let is_unfed = (is_backlog && flags.queues > Some(1)) || is_rpc || rate.is_some() || args.amqp.is_some();
        refuse(
            flags.via_topic && is_unfed,
            "--via-topic is for queue, routed and a backlog in one queue, without --amqp or --rate",
        )?;
        let (queues, fan_out) = if is_routed { (100, 5) } else { (1, 1) };
        let (queues, fan_out) = (flags.queues.unwrap_or(queues), flags.fan_out.unwrap_or(fan_out));
        let bindings = flags.bindings.or(is_routed.then_some(1000));
        refuse(fan_out > queues, "--fan-out cannot be more than --queues")?;
        let is_uneven = bindings.is_some_and(|n| !n.is_multiple_of(queues) || !n.is_multiple_of(fan_out));
        refuse(is_uneven, "--bindings must be a multiple of --queues and of --fan-out")?;
        url(args)?;
        Ok(Self {
            payload: input.clone().map_or(Payload::Size(size.unwrap_or(100)), Payload::Input),
            queue_type: flags.queue_type.unwrap_or(QueueType::Classic),
            queues,
            bindings,
            fan_out,
            via_topic: flags.via_topic,
            in_flight: args.in_flight.unwrap_or(if is_rpc { 1 } else { 2000 }),
            rate,
            bytes: bytes.unwrap_or(if is_backlog { 16 << 30 } else { 4 << 30 }),
            count: flags.count.or(is_backlog.then_some(10_000_000)),
        })
    }
}

pub fn url(args: &Args) -> Result<Option<Url>> {
    args.amqp.as_deref().map(|text| args.login.url(text)).transpose()
}
