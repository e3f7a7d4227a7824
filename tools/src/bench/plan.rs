//! Settles a workload's preset and the user's flags into one plan, and refuses flags that would have no effect.

use std::path::PathBuf;

use millrun_engine::batch::Codec;
use serde::Serialize;

use super::args::{Args, MessageArgs, Mode, Protocol, Workload};
use super::queue::{QueueArgs, QueueLoad};
use crate::failure::{Failure, Result, refuse};
use crate::units;

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
/// Brokers take no larger request by default.
pub const REQUEST_BYTES_MAX: u64 = 100 * MIB;
const SYSTEM_LOGS: [&str; 5] =
    ["/var/log/dpkg.log", "/var/log/syslog", "/var/log/messages", "/var/log/dnf.log", "/var/log/pacman.log"];

#[derive(Debug, Serialize)]
#[serde(untagged)]
pub enum Plan {
    Messages(Load),
    Queue(QueueLoad),
    ExactlyOnce { commit_every: u32, input: Load },
    Commits { groups: u32, in_flight: u32 },
    Rebalance { members: u32, protocol: Protocol },
}

#[derive(Debug, Serialize)]
pub struct Load {
    pub mode: Mode,
    #[serde(flatten)]
    pub payload: Payload,
    pub key_size: u64,
    pub batch: u64,
    pub request: u64,
    pub codec: Codec,
    pub producers: u32,
    pub consumers: u32,
    pub commit_interval_ms: Option<u64>,
    pub in_flight: u32,
    pub rate: Option<u64>,
    pub bytes: u64,
    pub backlog: Option<u64>,
    pub retention: Option<u64>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Payload {
    Size(u64),
    Input(#[serde(serialize_with = "lossy")] PathBuf),
}

impl Plan {
    pub fn new(args: &Args) -> Result<Self> {
        let (workload, groups) = (args.workload, &args.groups);
        let rebalances = workload == Workload::Rebalance;
        refuse(args.duration().is_zero(), "--duration must be more than 0")?;
        if matches!(workload, Workload::Queue | Workload::Backlog | Workload::Routed | Workload::Rpc) {
            return QueueLoad::new(args).map(Self::Queue);
        }
        let has_queues = args.amqp.is_some() || args.queues != QueueArgs::default();
        refuse(has_queues, "--amqp and the flags for queues are for the AMQP workloads")?;
        refuse(args.in_flight > Some(5), "--in-flight goes up to 5 for Kafka")?;
        refuse(groups.groups.is_some() && workload != Workload::Commits, "--groups is for the commits workload")?;
        let has_members = groups.members.is_some() || groups.protocol.is_some();
        refuse(has_members && !rebalances, "--members and --protocol are for the rebalance workload")?;
        refuse(args.in_flight.is_some() && rebalances, "--in-flight is not for the rebalance workload")?;
        let has_transactions = workload == Workload::ExactlyOnce;
        refuse(groups.commit_every.is_some() && !has_transactions, "--commit-every is for the exactly-once workload")?;
        let plan = match workload {
            Workload::ExactlyOnce => return Self::exactly_once(args),
            Workload::Commits => {
                Self::Commits { groups: groups.groups.unwrap_or(32), in_flight: args.in_flight.unwrap_or(1) }
            }
            Workload::Rebalance => Self::Rebalance {
                members: groups.members.unwrap_or(100),
                protocol: groups.protocol.unwrap_or(Protocol::Classic),
            },
            _ => return Load::new(args).map(Self::Messages),
        };
        refuse(args.messages != MessageArgs::default(), "this workload sends no messages, so takes no flags for them")?;
        Ok(plan)
    }

    fn exactly_once(args: &Args) -> Result<Self> {
        let (&MessageArgs { size, bytes, .. }, commit_every) =
            (&args.messages, args.groups.commit_every.unwrap_or(100));
        let has_more = args.messages != MessageArgs { size, bytes, ..Default::default() };
        refuse(has_more, "of the flags for messages, this workload takes --size and --bytes")?;
        refuse(args.topic.is_some() || args.in_flight.is_some(), "this workload takes no --topic and no --in-flight")?;
        let (input, batch) = (Load::new(args)?, size.unwrap_or(KIB) * u64::from(commit_every));
        let limit = units::size(REQUEST_BYTES_MAX);
        refuse(batch > REQUEST_BYTES_MAX, &format!("--size times --commit-every goes up to {limit}"))?;
        Ok(Self::ExactlyOnce { commit_every, input: Load { batch, producers: partitions(args), ..input } })
    }

    /// The settings of a new topic.
    pub fn topic_configs(&self, args: &Args) -> Vec<(String, String)> {
        let mut configs = args.topic_config.clone();
        if let Self::Messages(Load { retention: Some(bytes), .. }) = *self {
            // Only closed segments are deleted, and Kafka's smallest is 1 MiB.
            let sizes = [("retention.bytes", bytes), ("segment.bytes", (bytes / 2).clamp(MIB, GIB))];
            let unset = sizes.iter().filter(|(key, _)| args.topic_config.iter().all(|(given, _)| given != key));
            configs.extend(unset.map(|(key, size)| (key.to_string(), size.to_string())));
        }
        configs
    }
}

pub fn partitions(args: &Args) -> u32 {
    args.partitions.unwrap_or(match args.workload {
        Workload::Queue | Workload::Backlog | Workload::Routed | Workload::Rpc => unreachable!("these have no topic"),
        Workload::Commits => 8,
        Workload::Bulk | Workload::Zstd => 16,
        Workload::ExactlyOnce => 32,
        Workload::Typical | Workload::Pipeline | Workload::Drain => 64,
        Workload::Rebalance => 1000,
        Workload::Keyed => 1024,
    })
}

impl Load {
    pub fn preset(workload: Workload) -> Self {
        let typical = Self {
            mode: Mode::Produce,
            payload: Payload::Size(KIB),
            key_size: 0,
            batch: 16 * KIB,
            request: MIB,
            codec: Codec::None,
            producers: 8,
            consumers: 1,
            commit_interval_ms: None,
            in_flight: 5,
            rate: None,
            bytes: 4 * GIB,
            backlog: None,
            retention: None,
        };
        match workload {
            Workload::Bulk => Self { batch: 256 * KIB, ..typical },
            // At 1 MiB a request, these producers would have half a million batches in flight.
            Workload::Keyed => Self {
                payload: Payload::Size(100),
                key_size: 8,
                batch: KIB,
                request: 64 * KIB,
                producers: 100,
                ..typical
            },
            Workload::Zstd => Self { batch: 128 * KIB, codec: Codec::Zstd, ..typical },
            Workload::Pipeline => Self {
                mode: Mode::EndToEnd,
                consumers: 2,
                commit_interval_ms: Some(1000),
                retention: Some(16 * MIB),
                ..typical
            },
            Workload::Drain => Self { mode: Mode::EndToEnd, backlog: Some(2 * GIB), ..typical },
            Workload::ExactlyOnce => Self { bytes: GIB, ..typical },
            _ => typical,
        }
    }

    fn new(args: &Args) -> Result<Self> {
        let (flags, preset) = (&args.messages, Self::preset(args.workload));
        let implies_reading = flags.consumers.is_some() || flags.backlog.is_some();
        let mode = flags.mode.unwrap_or(if implies_reading { Mode::EndToEnd } else { preset.mode });
        let reads = mode != Mode::Produce;
        refuse(!reads && implies_reading, "--mode produce has no --consumers and no --backlog")?;
        refuse(mode == Mode::Consume && flags.rate.is_some(), "--rate paces producers, and --mode consume has none")?;
        refuse(flags.interval.is_some_and(|interval| interval.as_secs() == 0), "--interval must be at least 1s")?;
        let backlog = flags.backlog.or(preset.backlog).filter(|_| reads);
        let follows_tail = mode == Mode::EndToEnd && backlog.is_none();
        refuse(!follows_tail && flags.commit_interval.is_some(), "--commit-interval is for consumers at the tail")?;
        let commit_interval_ms = flags.commit_interval.map(|every| every.as_micros().div_ceil(1000) as u64);
        let payload = match (&flags.input, flags.size) {
            (Some(path), _) => Payload::Input(path.clone()),
            (None, Some(size)) => Payload::Size(size),
            (None, None) if args.workload == Workload::Zstd => Payload::Input(system_log()?),
            (None, None) => preset.payload,
        };
        let load = Self {
            mode,
            payload,
            key_size: flags.key_size.unwrap_or(preset.key_size),
            batch: flags.batch.unwrap_or(preset.batch),
            request: flags.request.unwrap_or(preset.request),
            codec: flags.codec.unwrap_or(preset.codec),
            producers: flags.producers.unwrap_or(preset.producers),
            consumers: if reads { flags.consumers.unwrap_or(preset.consumers) } else { 0 },
            commit_interval_ms: commit_interval_ms.or(preset.commit_interval_ms).filter(|&ms| follows_tail && ms > 0),
            in_flight: args.in_flight.unwrap_or(preset.in_flight),
            rate: flags.rate,
            bytes: flags.bytes.unwrap_or(preset.bytes),
            backlog,
            retention: flags.retention.or(preset.retention),
        };
        let size = flags.size.unwrap_or(1);
        refuse(
            [size, load.bytes, load.backlog.unwrap_or(1)].contains(&0),
            "--size, --bytes and --backlog cannot be 0",
        )?;
        let too_large = [size, load.key_size, load.batch, load.request].iter().any(|&bytes| bytes > REQUEST_BYTES_MAX);
        let limit = units::size(REQUEST_BYTES_MAX);
        refuse(too_large, &format!("--size, --key-size, --batch and --request go up to {limit}"))?;
        Ok(load)
    }
}

fn system_log() -> Result<PathBuf> {
    let has_lines = |path: &&str| std::fs::File::open(path).and_then(|f| f.metadata()).is_ok_and(|m| m.len() > 0);
    let found = SYSTEM_LOGS.into_iter().find(has_lines).map(PathBuf::from);
    found.ok_or_else(|| Failure::Usage("the zstd workload sends real log lines: name a file with --input".into()))
}

fn lossy<S: serde::Serializer>(path: &std::path::Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&path.display())
}
