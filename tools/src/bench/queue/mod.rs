//! The AMQP workloads: persistent messages go through durable queues, confirmed, consumed and acknowledged.
//!
//! One connection publishes and another consumes. `routes` says which queues a message goes to.

mod bodies;
mod consumer;
mod departures;
mod plan;
mod producer;
mod publisher;
mod routes;
mod rpc;

use std::cell::Cell;
use std::time::{Duration, Instant};

use millrun_engine::message::Table;
use millrun_server::amqp::codec::Method;
pub use plan::{QueueArgs, QueueLoad};
use tokio::sync::Notify;

use self::bodies::Bodies;
use self::consumer::Consumer;
use self::departures::Departures;
use self::producer::Producer;
use self::publisher::Publisher;
use super::Made;
use super::args::{Args, Workload};
use super::cpu::Meter;
use super::host::{Broker, OwnBroker};
use super::phase::Phase;
use super::report::{Flow, Measured};
use crate::client::amqp::{Connection, Url};
use crate::failure::{Failure, Result, refuse};
use crate::units;

/// What the publisher and the consumer share during one phase.
struct Run<'a> {
    load: &'a QueueLoad,
    phase: Phase,
    duration: Duration,
    departures: Departures,
    /// How many messages have been published, in this phase and before.
    sent: &'a Cell<u64>,
    /// How many of them have been delivered, and news of that.
    delivered: Cell<u64>,
    progress: Notify,
    /// Whether the consumer runs beside the publisher.
    follows_tail: bool,
}

struct Traffic<'a> {
    load: &'a QueueLoad,
    publisher: Publisher<'a>,
    /// Sends the messages in the publisher's place.
    producer: Option<Producer<'a>>,
    consumer: Consumer<'a>,
    sent: &'a Cell<u64>,
    /// In the last phase.
    held_up: Duration,
}

pub(super) async fn measure(args: &Args, load: &QueueLoad, name: &str, made: &mut Made) -> Result<(Broker, Measured)> {
    let bodies = Bodies::new(&load.payload)?;
    let (broker, url) = match plan::url(args)? {
        Some(url) => (Broker { amqp: url.address.clone(), ..Broker::default() }, url),
        None => {
            let broker = made.broker.insert(OwnBroker::spawn()?).ready().await?;
            (broker.clone(), Url::guest(broker.amqp))
        }
    };
    let pid = made.broker.as_ref().map(OwnBroker::pid).or(args.broker_pid);
    if args.workload == Workload::Rpc {
        return Ok((broker, rpc::run(args, load, &url, &bodies, pid).await?));
    }
    let (queues, sent) = (names(name, load), Cell::new(0));
    let mut publisher = Publisher::open(&url, routes::publishes(name, &queues, load), &bodies).await?;
    made.queues = true;
    declare(&mut publisher.connection, &queues, load).await?;
    let is_backlog = args.workload == Workload::Backlog;
    let feeds_later = is_backlog && load.via_topic;
    if !feeds_later {
        routes::bind(&mut publisher.connection, name, &queues, load).await?;
    }
    let consumer = Consumer::open(&url, &queues, &bodies, load).await?;
    let producer = match load.via_topic {
        true => Some(Producer::open(&broker.kafka, name, routes::keys(&queues, load), &bodies).await?),
        false => None,
    };
    let mut traffic = Traffic { load, publisher, producer, consumer, sent: &sent, held_up: Duration::ZERO };

    if !args.warmup.is_zero() && !feeds_later {
        traffic.consumer.subscribe().await?;
        traffic.flow("warm-up", args.warmup).await?;
        traffic.consumer.cancel().await?;
    }
    if !is_backlog {
        traffic.consumer.subscribe().await?;
    }
    let meter = Meter::start(pid).await?;
    let started = Instant::now();
    let (produce, consume) =
        if is_backlog { traffic.backlog(name, &queues).await? } else { traffic.flow("timed", args.duration()).await? };
    let seconds = Some(started.elapsed().as_secs_f64());
    refuse(consume.is_none(), "nothing was sent: --duration is too short")?;
    let cpu = meter.stop(produce.map_or(0, |flow| flow.messages)).await?;
    let held_up_seconds = load.rate.map(|_| traffic.held_up.as_secs_f64());

    let check = Some(traffic.finish(&queues).await.try_into()?);
    Ok((broker, Measured { produce, consume, seconds, held_up_seconds, check, ..Measured::new(cpu) }))
}

/// Deletes the queues and the exchange from a broker that was given by address.
pub async fn remove(args: &Args, load: &QueueLoad, name: &str) -> Result<()> {
    let Some(url) = plan::url(args)? else { return Ok(()) };
    let (mut connection, queues) = (Connection::open(&url).await?, names(name, load));
    let deletions = queues.iter().map(|queue| Method::QueueDelete {
        queue: queue.as_bytes(),
        if_unused: false,
        if_empty: false,
        no_wait: false,
    });
    // The exchange goes first: its bindings then go all at once.
    let exchange =
        load.bindings.map(|_| Method::ExchangeDelete { exchange: name.as_bytes(), if_unused: false, no_wait: false });
    connection.call_each(exchange.into_iter().chain(deletions), |_| {}).await?;
    Ok(connection.close().await?)
}

fn names(name: &str, load: &QueueLoad) -> Vec<String> {
    (0..load.queues).map(|index| format!("{name}-{index}")).collect()
}

/// Returns how many messages are ready in them.
async fn declare(connection: &mut Connection, queues: &[String], load: &QueueLoad) -> Result<u64> {
    let (mut table, mut arguments, mut ready) = (Table::default(), Vec::new(), 0);
    table.push("x-queue-type", load.queue_type.name());
    table.encode_entries(&mut arguments);
    let declarations = queues.iter().map(|queue| Method::QueueDeclare {
        queue: queue.as_bytes(),
        passive: false,
        durable: true,
        exclusive: false,
        auto_delete: false,
        no_wait: false,
        arguments: &arguments,
    });
    let count = |answer: Method<'_>| {
        if let Method::QueueDeclareOk { messages, .. } = answer {
            ready += u64::from(messages);
        }
    };
    connection.call_each(declarations, count).await?;
    Ok(ready)
}

impl<'a> Traffic<'a> {
    fn begin(&self, label: &'static str, duration: Duration, bytes: u64, follows_tail: bool) -> Run<'a> {
        let (phase, load, sent) = (Phase::begin(label, duration, bytes), self.load, self.sent);
        let departures = Departures::new(phase.start, sent.get(), load.rate);
        let (delivered, progress) = (sent.clone(), Notify::new());
        Run { load, phase, duration, departures, sent, delivered, progress, follows_tail }
    }

    /// The serial number at which a phase that starts now must stop.
    fn end(&self) -> u64 {
        self.sent.get().saturating_add(self.load.count.unwrap_or(u64::MAX))
    }

    /// Publishes and consumes at once.
    async fn flow(&mut self, label: &'static str, duration: Duration) -> Result<(Option<Flow>, Option<Flow>)> {
        let (run, end) = (self.begin(label, duration, self.load.bytes, true), self.end());
        let send = async {
            match &mut self.producer {
                Some(producer) => producer.run(&run, end).await,
                None => self.publisher.run(&run, end).await,
            }
        };
        run.phase.show(self.consumer.run(&run, send)).await?;
        self.held_up = run.phase.held_up();
        Ok((run.phase.written.since(run.phase.start), run.phase.read.since(run.phase.start)))
    }

    /// Publishes everything, and then consumes it.
    async fn backlog(&mut self, exchange: &str, queues: &[String]) -> Result<(Option<Flow>, Option<Flow>)> {
        let (fill, end) = (self.begin("fill", Duration::MAX, self.load.bytes, false), self.end());
        let filled = if let Some(producer) = &mut self.producer {
            // Nothing is delivered yet, so nothing may wait for that.
            fill.delivered.set(end);
            fill.phase.show(producer.run(&fill, end)).await?;
            let written = fill.phase.written.since(fill.phase.start).unwrap_or_default();
            self.feed(exchange, queues, written).await?
        } else {
            fill.phase.show(self.publisher.run(&fill, end)).await?;
            self.held_up = fill.phase.held_up();
            fill.phase.written.since(fill.phase.start)
        };

        let drain = self.begin("drain", Duration::MAX, filled.map_or(0, |flow| flow.payload_bytes).max(1), false);
        self.consumer.subscribe_without_waiting();
        drain.phase.show(self.consumer.run(&drain, async { Ok(()) })).await?;
        Ok((filled, drain.phase.read.since(drain.phase.start)))
    }

    /// Times a feed, from its binding until all that was `written` to its topic is ready in the queue.
    async fn feed(&mut self, exchange: &str, queues: &[String], written: Flow) -> Result<Option<Flow>> {
        let (phase, connection) = (Phase::begin("feed", Duration::MAX, u64::MAX), &mut self.publisher.connection);
        routes::bind(connection, exchange, queues, self.load).await?;
        let (mut ready, mut moved) = (0, Instant::now());
        while ready < written.messages {
            tokio::time::sleep(Duration::from_millis(2)).await;
            let before = std::mem::replace(&mut ready, declare(connection, queues, self.load).await?);
            if ready > before {
                moved = Instant::now();
            } else if moved.elapsed() > Duration::from_secs(60) {
                return Err(Failure::Check(format!("the feed stopped after {} messages", units::count(ready))));
            }
        }
        phase.written.add(Instant::now(), written.messages, written.payload_bytes, 0);
        Ok(phase.written.since(phase.start))
    }

    /// Closing the consumer's channel would bring back any message whose acknowledgement the broker had dropped.
    async fn finish(mut self, queues: &[String]) -> Result<String> {
        self.consumer.cancel().await?;
        self.consumer.connection.close().await?;
        let left = declare(&mut self.publisher.connection, queues, self.load).await?;
        self.publisher.connection.close().await?;
        if left > 0 {
            return Err(Failure::Check(format!("{} messages are left in the queues", units::count(left))));
        }
        Ok(format!("{} messages read back as written", units::count(self.sent.get())))
    }
}
