//! What a run found, as JSON and as text.

use std::io::{self, Write};
use std::time::Duration;

use clap::ValueEnum;
use serde::Serialize;

use super::args::Workload;
use super::cpu::Cpu;
use super::exactly_once::Transactions;
use super::host::Broker;
use super::plan::{Payload, Plan};
use crate::failure::{Failure, Result};
use crate::units::{count, duration, size};

/// The generator has one thread. Above this share of it, a faster broker would not show.
const GENERATOR_BUSY_SHARE: f64 = 0.85;
/// A generator that was held up for this share of a run has set its p99.
const HELD_UP_SHARE: f64 = 0.01;

#[derive(Serialize)]
pub struct Report<'a> {
    pub workload: Workload,
    pub broker: Broker,
    pub topic: Option<&'a str>,
    pub partitions: Option<usize>,
    pub settings: &'a Plan,
    #[serde(flatten)]
    pub measured: Measured,
}

#[derive(Default, Serialize)]
pub struct Measured {
    pub produce: Option<Flow>,
    pub consume: Option<Flow>,
    pub commit: Option<Flow>,
    pub call: Option<Flow>,
    pub transactions: Option<Transactions>,
    pub intervals: Option<Vec<Interval>>,
    pub settle_seconds: Option<f64>,
    /// Messages that retention deleted before a consumer reached them.
    pub skipped: u64,
    /// The whole timed part of an AMQP workload.
    pub seconds: Option<f64>,
    /// With a rate: how long the generator itself kept messages from leaving on schedule.
    pub held_up_seconds: Option<f64>,
    pub peak_resident_bytes: Option<u64>,
    pub cpu: Cpu,
    pub check: Option<Verdict>,
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct Flow {
    pub seconds: f64,
    pub messages: u64,
    /// Keys and values. Only producers know it.
    pub payload_bytes: u64,
    /// Whole batches, as they crossed the wire.
    pub batch_bytes: u64,
    pub messages_per_second: f64,
    pub payload_bytes_per_second: f64,
    pub latency_ms: Option<Latency>,
}

#[derive(Clone, Copy, Serialize)]
pub struct Latency {
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
    pub p999: f64,
    pub max: f64,
}

/// One `--interval`: to receipt where consumers follow the tail, otherwise to the acknowledgement.
#[derive(Serialize)]
pub struct Interval {
    pub messages: u64,
    pub latency_ms: Option<Latency>,
}

#[derive(Serialize)]
pub struct Verdict {
    pub passed: bool,
    pub detail: String,
}

/// A check that found something still has a report to print. Any other failure does not.
impl TryFrom<Result<String>> for Verdict {
    type Error = Failure;

    fn try_from(outcome: Result<String>) -> Result<Self> {
        match outcome {
            Ok(detail) => Ok(Self { passed: true, detail }),
            Err(Failure::Check(detail)) => Ok(Self { passed: false, detail }),
            Err(failure) => Err(failure),
        }
    }
}

impl Measured {
    pub fn new(cpu: Cpu) -> Self {
        let peak_resident_bytes = cpu.broker.as_ref().map(|broker| broker.peak_resident_bytes);
        Self { peak_resident_bytes, cpu, ..Self::default() }
    }
}

impl Report<'_> {
    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let mut row = |label: &str, text: String| writeln!(out, "{label:<10} {text}");
        let Measured { produce, consume, commit, intervals, settle_seconds, skipped, cpu, check, .. } = &self.measured;
        let Measured { call, transactions, .. } = &self.measured;
        let unit = commit.map(|_| "commits").or(call.map(|_| "calls")).unwrap_or("messages");
        let written = if transactions.is_some() { "committed" } else { "acknowledged" };
        row("broker", self.broker())?;
        row("workload", self.shape())?;
        for (label, flow, until) in [
            ("produce", produce, written),
            ("consume", consume, "received"),
            ("commit", commit, "answered"),
            ("call", call, "answered"),
        ] {
            let Some(flow) = flow else { continue };
            row(label, flow.rates(unit))?;
            if let Some(Latency { p50, p90, p99, p999, max }) = flow.latency_ms {
                let [p50, p90, p99, p999, max] = [p50, p90, p99, p999, max].map(|ms| seconds(ms / 1e3));
                row("", format!("{until} in p50 {p50}, p90 {p90}, p99 {p99}, p99.9 {p999}, max {max}"))?;
            }
        }
        for (number, Interval { messages, latency_ms }) in (1..).zip(intervals.iter().flatten()) {
            let p99 = latency_ms.map(|latency| format!(", p99 {}", seconds(latency.p99 / 1e3)));
            row("interval", format!("{number}: {} messages{}", count(*messages), p99.unwrap_or_default()))?;
        }
        if let Some(Transactions { committed, protocol, retries }) = *transactions {
            let (committed, retries) = (count(committed), count(retries));
            row("", format!("{committed} transactions under protocol {protocol}; {retries} requests were sent again"))?;
        }
        if let Some(settled) = *settle_seconds {
            row("settled", format!("in {}", seconds(settled)))?;
        }
        let main = produce.or(*consume).or(*commit).or(*call);
        let spent = |who: &str, time: f64, rate: Option<f64>| {
            let rate =
                rate.filter(|_| main.is_some()).map(|rate| format!(": {} {unit} a CPU-second", count(rate as u64)));
            format!("{who} {time:.2} s{}", rate.unwrap_or_default())
        };
        row("cpu", spent("generator", cpu.generator_seconds, None))?;
        if let Some(broker) = &cpu.broker {
            row("", spent("broker", broker.broker_seconds, broker.messages_per_broker_second))?;
            row("", spent("machine less generator", broker.machine_seconds, broker.messages_per_machine_second))?;
            if broker.rest_after_seconds.is_none() {
                row("note", "the broker was still busy when the wait for it ended".into())?;
            }
        }
        if let Some(bytes) = self.measured.peak_resident_bytes {
            row("memory", format!("broker at most {} resident", size(bytes)))?;
        }
        let timed = self.measured.seconds.or(main.map(|flow| flow.seconds));
        if timed.is_some_and(|timed| cpu.generator_seconds > GENERATOR_BUSY_SHARE * timed) {
            row("note", "the generator was the limit".into())?;
        }
        if let Some((held_up, timed)) = self.measured.held_up_seconds.zip(timed)
            && held_up > HELD_UP_SHARE * timed
        {
            row("note", format!("the generator was held up for {} in all, which is in the p99", seconds(held_up)))?;
        }
        if *skipped > 0 {
            row("note", format!("retention deleted {} messages ahead of the consumers", count(*skipped)))?;
        }
        match check {
            Some(Verdict { passed: true, detail }) => row("check", detail.clone()),
            Some(Verdict { passed: false, detail }) => row("check", format!("FAILED: {detail}")),
            None => row("check", "none: nothing was written".into()),
        }
    }

    fn broker(&self) -> String {
        match &self.broker {
            Broker { shards: Some(shards), io: Some(io), .. } => format!("Millrun, {shards} shards, {io}"),
            Broker { kafka, amqp, .. } => format!("{kafka}{amqp}"),
        }
    }

    fn shape(&self) -> String {
        let shape = match self.settings {
            Plan::Commits { groups, .. } => format!("{groups} groups"),
            Plan::Rebalance { members, protocol } => format!("{members} members, {protocol:?} protocol").to_lowercase(),
            Plan::Messages(_) if self.measured.check.is_none() => format!("topic {}", self.topic.unwrap_or_default()),
            Plan::Messages(load) => {
                let payload = describe(&load.payload);
                format!("{payload}, {} batches, codec {}, {} producers", size(load.batch), load.codec, load.producers)
            }
            Plan::ExactlyOnce { commit_every, input } => {
                format!("{}, {commit_every} in each transaction", describe(&input.payload))
            }
            Plan::Queue(load) if self.workload == Workload::Rpc => describe(&load.payload),
            Plan::Queue(load) => {
                let routes = load.bindings.map(|n| format!(", {} bindings, fan-out {}", count(n.into()), load.fan_out));
                let (payload, kind, plural) =
                    (describe(&load.payload), load.queue_type.name(), if load.queues > 1 { "s" } else { "" });
                format!(
                    "{payload}, {} in flight, {} {kind} queue{plural}{}",
                    count(load.in_flight.into()),
                    count(load.queues.into()),
                    routes.unwrap_or_default()
                )
            }
        };
        let partitions = self.partitions.map(|partitions| format!(", {partitions} partitions")).unwrap_or_default();
        format!("{}: {shape}{partitions}", self.workload.to_possible_value().expect("none is hidden").get_name())
    }
}

fn describe(payload: &Payload) -> String {
    match payload {
        Payload::Size(bytes) => format!("{} messages", size(*bytes)),
        Payload::Input(path) => format!("lines of {path:?}"),
    }
}

impl Flow {
    fn rates(&self, unit: &str) -> String {
        let bytes = [(self.payload_bytes, "of payload"), (self.batch_bytes, "of batches")].map(|(bytes, what)| {
            if bytes == 0 {
                String::new()
            } else {
                format!(", {}/s {what}", size((bytes as f64 / self.seconds) as u64))
            }
        });
        format!("{} {unit}/s{}, for {}", count(self.messages_per_second as u64), bytes.concat(), seconds(self.seconds))
    }
}

fn seconds(seconds: f64) -> String {
    duration(Duration::from_secs_f64(seconds))
}
