//! `millrun bench`: a load generator for any Kafka or AMQP broker.
//!
//! It runs on one thread, and does as little as it can while the clock runs, because it shares the machine with
//! the broker. However it ends, short of SIGKILL, it removes the topic, the queues or the broker that it made.

mod args;
mod check;
mod commits;
mod consumer;
mod cpu;
mod deck;
mod exactly_once;
mod host;
mod login;
mod messages;
mod phase;
mod plan;
mod producer;
mod queue;
mod rebalance;
mod report;

use std::path::Path;

use anyhow::{Context, anyhow};
pub use args::Args;
use kafka_protocol::ResponseError;
use tokio::signal::unix::{Signal, SignalKind, signal};

use self::cpu::Meter;
use self::deck::Dealer;
use self::host::{Broker, OwnBroker};
use self::plan::Plan;
use self::report::{Report, Verdict};
use crate::client::{Connection, LATEST, Topic, patiently};
use crate::failure::{Failure, Result, refuse};
use crate::output::Output;

/// A broker and a topic, ready for a workload.
struct Bench<'a> {
    args: &'a Args,
    address: &'a str,
    topic: Topic,
    /// Whether this run made the topic.
    is_new: bool,
    broker_pid: Option<u32>,
    evict: Option<&'a Path>,
}

/// What a run has made, and must remove.
#[derive(Default)]
struct Made {
    broker: Option<OwnBroker>,
    topics: Vec<String>,
    queues: bool,
}

pub fn run(args: Args, output: Output) -> Result<()> {
    let plan = Plan::new(&args)?;
    // What can be wrong with the arguments comes out before anything is started.
    let dealer = match &plan {
        Plan::Messages(load) | Plan::ExactlyOnce { input: load, .. } => Some(Dealer::new(load)?),
        _ => None,
    };
    args.broker_pid.map(cpu::process_seconds).transpose()?;
    refuse(args.messages.evict.as_ref().is_some_and(|path| !path.is_dir()), "--evict takes a directory")?;

    args.login.apply(&args)?;

    let topic = args.topic.clone().unwrap_or_else(fresh_name);
    let report = crate::block_on(async {
        let (mut signals, mut made) = (Signals::catch().context("could not catch signals")?, Made::default());
        let outcome = signals.or(measure(&args, &plan, dealer.as_ref(), &topic, &mut made)).await;
        for topic in &made.topics {
            let (Some(address), false) = (&args.kafka, args.keep) else { break };
            let delete = async { Ok(Connection::open(address).await?.delete_topic(topic).await?) };
            if let Err(failure) = signals.or(delete).await {
                eprintln!("millrun: the topic {topic} was left behind: {failure}");
            }
        }
        if let (Plan::Queue(load), true) = (&plan, made.queues)
            && let Err(failure) = signals.or(queue::remove(&args, load, &topic)).await
        {
            eprintln!("millrun: the queues {topic}-* were left behind: {failure}");
        }
        match (outcome, &mut made.broker) {
            (Err(Failure::Failed(error)), Some(broker)) if !made.topics.is_empty() || made.queues => {
                Err(anyhow!("{error:#}\nThe broker's log:\n{}", broker.log()).into())
            }
            (outcome, _) => outcome,
        }
    })?;

    let printed = output.print(&report, |out| report.write(out));
    match report.measured.check {
        Some(Verdict { passed: false, detail }) => Err(Failure::Check(detail)),
        _ => printed,
    }
}

async fn measure<'a>(
    args: &Args,
    plan: &'a Plan,
    dealer: Option<&Dealer<'_>>,
    name: &'a str,
    made: &mut Made,
) -> Result<Report<'a>> {
    if let Plan::Queue(load) = plan {
        let (broker, measured) = queue::measure(args, load, name, made).await?;
        return Ok(Report { workload: args.workload, broker, topic: None, partitions: None, settings: plan, measured });
    }
    let broker = match &args.kafka {
        Some(address) => Broker { kafka: address.clone(), ..Broker::default() },
        None => made.broker.insert(OwnBroker::spawn()?).ready().await?,
    };
    let topic = find_or_create(&broker.kafka, name, args, plan, &mut made.topics).await?;
    let (own, has_backlog) = (made.broker.as_ref(), matches!(plan, Plan::Messages(load) if load.backlog.is_some()));
    let bench = Bench {
        args,
        address: &broker.kafka,
        topic,
        is_new: !made.topics.is_empty(),
        broker_pid: own.map(OwnBroker::pid).or(args.broker_pid),
        evict: own.filter(|_| has_backlog).map(OwnBroker::directory).or(args.messages.evict.as_deref()),
    };
    let measured = match *plan {
        Plan::Messages(ref load) => messages::run(&bench, load, dealer.expect("made for this plan")).await?,
        Plan::ExactlyOnce { commit_every, ref input } => {
            let output = find_or_create(bench.address, &format!("{name}-out"), args, plan, &mut made.topics).await?;
            exactly_once::run(&bench, &output, input, dealer.expect("made for this plan"), commit_every).await?
        }
        Plan::Commits { groups, in_flight } => commits::run(&bench, groups, in_flight).await?,
        Plan::Rebalance { members, protocol } => rebalance::run(&bench, members, protocol).await?,
        Plan::Queue(_) => unreachable!("measured above"),
    };
    let partitions = Some(bench.topic.partitions);
    Ok(Report { workload: args.workload, broker, topic: Some(name), partitions, settings: plan, measured })
}

async fn find_or_create(address: &str, name: &str, args: &Args, plan: &Plan, made: &mut Vec<String>) -> Result<Topic> {
    let (mut cluster, configs) = (Connection::open(address).await?, plan.topic_configs(args));
    match cluster.topic(name).await {
        Err(error) if error.refusal() == Some(ResponseError::UnknownTopicOrPartition) => {}
        found => {
            let topic = found?;
            let differs = !configs.is_empty() || args.partitions.is_some_and(|n| n as usize != topic.partitions);
            refuse(differs, &format!("the topic {name} exists, so its partitions, settings and retention are fixed"))?;
            return Ok(topic);
        }
    }
    // Noted first, so that an interruption now still removes the topic.
    made.push(name.into());
    cluster.create_topic(name, plan::partitions(args) as i32, &configs).await.inspect_err(|_| drop(made.pop()))?;
    let topic = patiently(async || cluster.topic(name).await).await?;
    topic.offsets(LATEST).await?;
    Ok(topic)
}

impl Bench<'_> {
    async fn start_meter(&self) -> Result<Meter> {
        Ok(Meter::start(self.broker_pid).await?)
    }
}

fn fresh_name() -> String {
    format!("millrun-bench-{:012x}", fastrand::u64(..1 << 48))
}

struct Signals([Signal; 3]);

impl Signals {
    fn catch() -> std::io::Result<Self> {
        Ok(Self([signal(SignalKind::hangup())?, signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?]))
    }

    /// The outcome of `work`, unless a signal comes first.
    async fn or<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let [hangup, interrupt, terminate] = &mut self.0;
        let kind = tokio::select! {
            outcome = work => return outcome,
            _ = hangup.recv() => SignalKind::hangup(),
            _ = interrupt.recv() => SignalKind::interrupt(),
            _ = terminate.recv() => SignalKind::terminate(),
        };
        Err(Failure::Signal(kind.as_raw_value() as u8))
    }
}
