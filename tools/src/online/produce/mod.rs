//! `millrun produce`: an idempotent producer that succeeds only once every record is durable.
//!
//! One thread reads into a batch, and another takes whatever is there when it has room to send. So a fast input makes
//! full batches and a slow one is sent at once, with no timer to tune.

mod amqp;

use std::ffi::OsString;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, anyhow};
use millrun_engine::batch::{Builder, Codec, Producer};
use millrun_engine::catalog::partition_for;
use serde::Serialize;
use tokio::sync::{Notify, mpsc};

use super::routing::Vhost;
use super::target::Target;
use super::{Server, Span, block_on};
use crate::client::{Connection, Outgoing, acknowledged, advance};
use crate::failure::Result;
use crate::lines::Lines;
use crate::output::Output;
use crate::units::{self, parse_assignment};

const EXAMPLES: &str = "\
Examples:
  millrun produce orders first second
  millrun produce orders '{\"total\": 12}' --key customer-7 --header source=shell
  millrun produce logs --codec zstd < /var/log/syslog
  tail -F app.log | millrun produce logs
  millrun produce queue:jobs first second
  millrun produce exchange:events created --key orders.eu";

const BATCH_BYTES_MAX: usize = 1 << 20;
/// The most that framing adds to a record, and to each of its headers.
const FRAMING_BYTES: usize = 32;
/// With the one that is being awaited, the five that a broker remembers of a producer.
const QUEUED_MAX: usize = 4;
/// A broker drops a quiet connection sooner or later, so after this long the next batch gets a new one.
const IDLE_MAX: Duration = Duration::from_secs(60);

#[derive(Debug, clap::Args)]
#[command(before_help = EXAMPLES)]
pub struct Args {
    /// A topic, queue:NAME or exchange:NAME; a missing topic is created if the broker allows it
    target: Target,
    /// One record for each [default: the lines of standard input]
    values: Vec<OsString>,
    /// Every record's key, which chooses the partition as the Java client does, or an exchange's routing key
    #[arg(long)]
    key: Option<OsString>,
    /// A header on every record; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_assignment)]
    header: Vec<(String, String)>,
    /// Only this partition [default: the key's, or each in turn]
    #[arg(long, value_name = "N")]
    partition: Option<u32>,
    /// Compression: none, gzip, snappy, lz4 or zstd
    #[arg(long, default_value = "none")]
    codec: Codec,
    #[command(flatten)]
    vhost: Vhost,
    #[command(flatten)]
    server: Server,
}

/// The batch that the reader is filling.
#[derive(Default)]
struct Tray {
    state: Mutex<Filling>,
    filled: Notify,
    emptied: Condvar,
}

#[derive(Default)]
struct Filling {
    batch: Builder,
    has_ended: bool,
}

impl Tray {
    /// Starts the thread that reads the input.
    fn start(args: Args, value_bytes_max: usize) -> (Arc<Self>, JoinHandle<anyhow::Result<()>>) {
        let tray = Arc::new(Self::default());
        let shared = tray.clone();
        let reader = std::thread::spawn(move || {
            let outcome = tray.fill(&args, value_bytes_max);
            tray.lock().has_ended = true;
            tray.filled.notify_one();
            outcome
        });
        (shared, reader)
    }

    fn lock(&self) -> MutexGuard<'_, Filling> {
        self.state.lock().expect("a panic stops the process")
    }

    /// Blocks until the input ends.
    fn fill(&self, args: &Args, value_bytes_max: usize) -> anyhow::Result<()> {
        let key = args.key.as_deref().map(OsStrExt::as_bytes);
        let headers = Vec::from_iter(args.header.iter().map(|(name, value)| (name.as_bytes(), Some(value.as_bytes()))));
        let header_bytes: usize =
            args.header.iter().map(|(name, value)| name.len() + value.len() + FRAMING_BYTES).sum();
        let overhead = FRAMING_BYTES + key.map_or(0, <[u8]>::len) + header_bytes;
        // A codec can make a batch a little larger.
        let room = value_bytes_max.min(BATCH_BYTES_MAX) / 8 * 7;
        let push = |value: &[u8]| {
            let is_full =
                |state: &mut Filling| !state.batch.is_empty() && state.batch.size() + overhead + value.len() > room;
            let mut state = self.emptied.wait_while(self.lock(), is_full).expect("a panic stops the process");
            state.batch.push(jiff::Timestamp::now().as_millisecond(), key, Some(value), &headers);
            if state.batch.count() == 1 {
                self.filled.notify_one();
            }
        };
        if !args.values.is_empty() {
            args.values.iter().for_each(|value| push(value.as_bytes()));
            return Ok(());
        }
        let mut lines = Lines::open(Path::new("-"), value_bytes_max as u64)?;
        while let Some(line) = lines.next_line()? {
            push(line);
        }
        Ok(())
    }

    /// Waits for a record. False if there will be no more.
    async fn has_more(&self) -> bool {
        loop {
            match &*self.lock() {
                state if !state.batch.is_empty() => return true,
                state if state.has_ended => return false,
                _ => {}
            }
            self.filled.notified().await;
        }
    }

    fn exchange(&self, empty: &mut Builder) {
        std::mem::swap(&mut self.lock().batch, empty);
        self.emptied.notify_one();
    }
}

#[derive(Serialize)]
struct Produced {
    topic: String,
    /// Those that have been acknowledged.
    records: u64,
}

struct Sending {
    produced: Produced,
    codec: Codec,
    /// The partitions to take in turn, each with its next sequence.
    turns: std::collections::VecDeque<(i32, Producer)>,
}

impl Sending {
    /// Sends until the input ends or falls quiet, and returns once all of that is acknowledged.
    async fn send(&mut self, tray: &Tray, Connection { mut sender, mut receiver }: Connection) -> Result<()> {
        let (sent, mut unanswered) = mpsc::channel(QUEUED_MAX);
        let Self { produced: Produced { topic, records }, codec, turns } = self;
        let send = async move {
            let (mut batch, mut bytes) = (Builder::default(), Vec::new());
            while tokio::time::timeout(IDLE_MAX, tray.has_more()).await == Ok(true) {
                let Ok(place) = sent.reserve().await else { break };
                tray.exchange(&mut batch);
                let ((partition, producer), count) = (turns[0], batch.count());
                advance(&mut turns[0].1, count);
                turns.rotate_left(1);
                bytes.clear();
                batch.finish(*codec, Some(producer), &mut bytes);
                place.send((sender.produce(topic, &[Outgoing::of(partition, &bytes)]).await?, count));
            }
            // Dropping it would shut the connection down before the last answers have come.
            Ok(sender)
        };
        let receive = async {
            while let Some((pending, count)) = unanswered.recv().await {
                acknowledged(receiver.receive(pending).await?)?;
                *records += u64::from(count);
            }
            Ok(())
        };
        tokio::try_join!(send, receive).map(drop)
    }
}

pub fn run(args: Args, output: Output) -> Result<()> {
    match args.target.clone() {
        Target::Topic(name) => block_on(produce(args, name, output)),
        Target::Amqp(node) => block_on(amqp::publish(args, node, output)),
    }
}

async fn produce(args: Args, name: String, output: Output) -> Result<()> {
    args.target.refuse(&[("--vhost", args.vhost.vhost.is_some())])?;
    let (address, mut kafka) = args.server.kafka().await?;
    kafka.use_topic(&name).await?;
    let (topic, producer) = (args.server.topic(&name)?, kafka.new_producer().await?);
    let limit = topic.configs.iter().find(|config| config.name == "max.message.bytes");
    let limit = limit.and_then(|config| config.value.parse().ok()).context("the topic has no max.message.bytes")?;
    let keyed = args.key.as_ref().map(|key| partition_for(key.as_bytes(), topic.topic.partitions as u32));
    let spans = Span::of(&topic, args.partition.or(keyed))?;
    let mut sending = Sending {
        produced: Produced { topic: name, records: 0 },
        codec: args.codec,
        turns: spans.iter().map(|span| (span.partition, producer)).collect(),
    };
    sending.turns.rotate_left(fastrand::usize(..spans.len()));

    let (tray, reader) = Tray::start(args, limit);
    let outcome: Result<()> = async {
        sending.send(&tray, kafka).await?;
        while tray.has_more().await {
            sending.send(&tray, Connection::open(&address).await?).await?;
        }
        Ok(reader.join().expect("a panic stops the process")?)
    }
    .await;

    let (produced, records) = (&sending.produced, units::count(sending.produced.records));
    outcome.map_err(|failure| anyhow!("{failure}\nRecords acknowledged before that: {records}."))?;
    output.print(produced, |_| {
        let noun = if produced.records == 1 { "record" } else { "records" };
        writeln!(std::io::stderr(), "Produced {records} {noun} to {}.", produced.topic)
    })
}
