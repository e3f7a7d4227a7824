//! The workloads that send messages: backlog, warm-up, the timed part and the check, in that order.

use std::cell::{OnceCell, RefCell};
use std::time::Duration;

use super::args::Mode;
use super::check::{self, Allowed, Ledger};
use super::consumer::{Consumer, Departures};
use super::deck::Dealer;
use super::phase::{Phase, all};
use super::plan::Load;
use super::producer::{Lane, Run};
use super::report::Measured;
use super::{Bench, host};
use crate::client::{EARLIEST, LATEST, Reader};
use crate::failure::{Failure, Result};

/// The most memory that is readied for all consumers together.
const ROOM_BYTES_MAX: u64 = 256 << 20;

pub async fn run(bench: &Bench<'_>, load: &Load, dealer: &Dealer<'_>) -> Result<Measured> {
    let (args, topic) = (bench.args, &bench.topic);
    let backlog = load.backlog.or((load.mode == Mode::Consume && bench.is_new).then_some(load.bytes));
    let writes = load.mode != Mode::Consume || backlog.is_some();
    let lanes = if writes { open_lanes(bench, load, dealer).await? } else { Vec::new() };
    let ledger = RefCell::new(Ledger::new(topic.offsets(LATEST).await?));
    let mut traffic = Traffic { bench, load, lanes, ledger, backlog: None };

    if let Some(bytes) = backlog {
        let phase = Phase::begin("backlog", Duration::MAX, bytes);
        phase.show(traffic.produce(&phase, None, None)).await?;
    }
    if backlog.is_some() || load.mode == Mode::Consume {
        traffic.backlog = Some((topic.offsets(EARLIEST).await?, topic.offsets(LATEST).await?));
    }
    let mut consumers = traffic.open_consumers().await?;
    if !args.warmup.is_zero() {
        traffic.run("warm-up", args.warmup, &mut consumers).await?;
        // Those at the tail go on, with their connections warm.
        if traffic.backlog.is_some() {
            consumers = traffic.open_consumers().await?;
        }
    }
    if let Some(directory) = bench.evict {
        host::evict(directory)?;
    }

    traffic.make_room(args.duration(), &mut consumers);
    let meter = bench.start_meter().await?;
    let (phase, skipped) = traffic.run("timed", args.duration(), &mut consumers).await?;
    let (produce, consume) = (phase.written.since(phase.start), phase.read.since(phase.start));
    let Some(main) = produce.or(consume) else {
        return Err(Failure::Usage("nothing was sent or read: the topic is empty, or --duration too short".into()));
    };
    let cpu = meter.stop(main.messages).await?;
    let held_up_seconds = load.rate.map(|_| phase.held_up().as_secs_f64());
    drop(consumers);

    let decks = traffic.lanes.into_iter().map(Lane::into_deck).collect();
    let retains = args.topic_config.iter().any(|(key, _)| key.starts_with("retention."));
    let compaction = args.topic_config.iter().any(|(key, value)| key == "cleanup.policy" && value.contains("compact"));
    let deletion = !bench.is_new || load.retention.is_some() || retains;
    let allowed = Allowed { strangers: !bench.is_new, deletion, compaction };
    let check = match writes {
        true => Some(check::read_back(topic, traffic.ledger.into_inner(), decks, allowed).await.try_into()?),
        false => None,
    };
    let intervals = phase.read.intervals().or_else(|| phase.written.intervals());
    Ok(Measured { produce, consume, intervals, skipped, held_up_seconds, check, ..Measured::new(cpu) })
}

async fn open_lanes(bench: &Bench<'_>, load: &Load, dealer: &Dealer<'_>) -> Result<Vec<Lane>> {
    let (leaders, producers) = (&bench.topic.leaders, load.producers as usize);
    let mut lanes = Vec::new();
    for producer in 0..producers {
        for leader in leaders {
            let partitions = leader.partitions.len();
            let deck = dealer.deck(lanes.len(), producers * leaders.len(), partitions);
            lanes.push(Lane::open(lanes.len(), leader, deck, partitions * producer / producers).await?);
        }
    }
    Ok(lanes)
}

struct Traffic<'a> {
    bench: &'a Bench<'a>,
    load: &'a Load,
    lanes: Vec<Lane>,
    ledger: RefCell<Ledger>,
    /// The offsets that consumers read from and to, unless they follow the tail.
    backlog: Option<(Vec<u64>, Vec<u64>)>,
}

impl Traffic<'_> {
    async fn open_consumers(&self) -> Result<Vec<Consumer>> {
        let from = self.backlog.as_ref().map_or_else(|| self.ledger.borrow().ends(), |(from, _)| from.clone());
        let (topic, mut consumers) = (&self.bench.topic, Vec::new());
        for group in (0..self.load.consumers).map(|_| super::fresh_name()) {
            for leader in &topic.leaders {
                let mut consumer = Consumer::from(Reader::open(&topic.name, leader, &from).await?);
                if let Some(ms) = self.load.commit_interval_ms {
                    consumer.commit_to(self.bench, &group, Duration::from_millis(ms)).await?;
                }
                consumers.push(consumer);
            }
        }
        Ok(consumers)
    }

    /// At a fixed rate, a page fault in the timed part would be charged to the broker, so they are taken beforehand.
    /// A consumer gets room for a second's traffic, which it must catch up on after a stall.
    fn make_room(&self, duration: Duration, consumers: &mut [Consumer]) {
        let Some(rate) = self.load.rate else { return };
        let (messages, size) = self.lanes[0].deck().average();
        let batches_per_second = rate as f64 / messages;
        self.ledger.borrow_mut().make_room((batches_per_second * duration.as_secs_f64()) as u64);
        let each = ((batches_per_second * size) as u64).min(ROOM_BYTES_MAX / consumers.len().max(1) as u64);
        consumers.iter_mut().for_each(|consumer| consumer.reader.make_room(each));
    }

    /// Also returns how many messages retention deleted ahead of the consumers.
    async fn run(
        &mut self,
        label: &'static str,
        duration: Duration,
        consumers: &mut [Consumer],
    ) -> Result<(Phase, u64)> {
        let (load, backlog) = (self.load, self.backlog.clone());
        let (departures, ends) = (Departures::new(load.consumers), OnceCell::new());
        let follows_tail = backlog.is_none() && !consumers.is_empty();
        let skipped = |consumers: &[Consumer]| consumers.iter().map(|one| one.reader.skipped()).sum::<u64>();
        let skipped_before = skipped(consumers);
        let phase = Phase::begin(label, duration, load.bytes).with_intervals(self.bench.args.messages.interval);
        let produce = async {
            if load.mode != Mode::Consume {
                self.produce(&phase, load.rate, follows_tail.then_some(&departures)).await?;
                ends.get_or_init(|| self.ledger.borrow().ends());
            }
            Ok(())
        };
        let consume = all(consumers.iter_mut().map(async |consumer| match &backlog {
            Some((_, ends)) => consumer.drain(&phase, ends, duration).await,
            None => consumer.follow(&phase, &departures, &ends).await,
        }));
        phase.show(async { tokio::try_join!(produce, consume) }).await?;
        Ok((phase, skipped(consumers) - skipped_before))
    }

    async fn produce(&mut self, phase: &Phase, rate: Option<u64>, departures: Option<&Departures>) -> Result<()> {
        let (topic, lanes) = (&self.bench.topic.name, self.lanes.len());
        let rate = rate.map(|rate| rate as f64 / lanes as f64);
        let run = Run { topic, load: self.load, phase, rate, lanes, ledger: &self.ledger, departures };
        all(self.lanes.iter_mut().map(|lane| lane.run(&run))).await
    }
}
