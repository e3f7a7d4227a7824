//! `millrun consume`: prints committed records. With a group, what has been printed is committed, and nothing else.

mod amqp;

use std::borrow::Cow;
use std::io::{self, BufWriter, IsTerminal, StdoutLock, Write};

use anyhow::Context;
use millrun_engine::batch::{Batch, Record};
use serde::Serialize;

use super::routing::Vhost;
use super::target::Target;
use super::{Server, Span, block_on, group, locate};
use crate::client::{Connection, Leader, Position, Reader};
use crate::failure::Result;
use crate::message::Data;
use crate::output::{Output, write_failure, write_json};
use crate::point::Point;
use crate::table::escape;
use crate::units;

const EXAMPLES: &str = "\
Examples:
  millrun consume orders                             all of it, and then whatever arrives
  millrun consume orders --from 15m-ago --until end
  millrun consume orders --from end-1 --json         with keys, headers and offsets
  millrun consume orders --group audit --count 100   the group's next hundred
  millrun consume queue:jobs --until end             take what is ready, and stop
  millrun consume exchange:events --key 'orders.#'   copies of what is published from now on";

#[derive(Debug, clap::Args)]
#[command(before_help = EXAMPLES)]
pub struct Args {
    /// A topic, queue:NAME or exchange:NAME; a queue's messages are removed as they are printed
    target: Target,
    /// The first record: start, end, an offset, end-10, 15m-ago or a time [default: the group's offsets, or start]
    #[arg(long, value_name = "POINT")]
    from: Option<Point>,
    /// Stop before this record [default: wait for more]
    #[arg(long, value_name = "POINT")]
    until: Option<Point>,
    /// Stop after this many records
    #[arg(long, value_name = "N")]
    count: Option<u64>,
    /// Resume from this group's offsets and commit to them; it must have no members
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    group: Option<String>,
    /// Only this partition
    #[arg(long, value_name = "N")]
    partition: Option<u32>,
    /// The routing key, or a pattern for it, of the messages that are wanted from an exchange [default: all]
    #[arg(long)]
    key: Option<String>,
    #[command(flatten)]
    vhost: Vhost,
    #[command(flatten)]
    server: Server,
}

struct Sink {
    out: BufWriter<StdoutLock<'static>>,
    json: bool,
    escapes: bool,
}

impl Sink {
    fn new(output: Output) -> Self {
        let out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
        Self { out, json: output.json, escapes: io::stdout().is_terminal() }
    }

    fn line(&mut self, value: &[u8]) -> io::Result<()> {
        let shown = if self.escapes { Cow::Owned(escape(value).into_bytes()) } else { Cow::Borrowed(value) };
        self.out.write_all(&shown)?;
        self.out.write_all(b"\n")
    }
}

/// The vectors have an item for each of the topic's partitions.
struct Printer {
    sink: Sink,
    next: Vec<u64>,
    ends: Vec<u64>,
    /// A partition ends at its first record from this time on.
    until_ms: Option<i64>,
    wanted: u64,
}

pub fn run(args: Args, output: Output) -> Result<()> {
    match &args.target {
        Target::Topic(name) => block_on(consume(&args, name, output)),
        Target::Amqp(node) => block_on(amqp::consume(&args, node, output)),
    }
}

async fn consume(args: &Args, name: &str, output: Output) -> Result<()> {
    args.target.refuse(&[("--key", args.key.is_some()), ("--vhost", args.vhost.vhost.is_some())])?;
    let (topic, (address, mut kafka)) = (args.server.topic(name)?, args.server.kafka().await?);
    let (spans, width) = (Span::of(&topic, args.partition)?, topic.by_partition.len());
    let mut printer = Printer {
        sink: Sink::new(output),
        next: vec![0; width],
        ends: vec![0; width],
        until_ms: if let Some(Point::Time(time)) = args.until { Some(time) } else { None },
        wanted: args.count.unwrap_or(u64::MAX),
    };
    let leader = Leader { address, partitions: spans.iter().map(|span| span.partition).collect() };
    let stable_ends = kafka.stable_ends(name, &leader.partitions).await?;
    for ((span, stable), start) in spans.iter().zip(stable_ends).zip(starts(args, name, &mut kafka, &spans).await?) {
        printer.next[span.partition as usize] = start.offset;
        printer.ends[span.partition as usize] = match args.until {
            Some(Point::Offset(offset)) => offset,
            until => until.and_then(|until| until.offset_within(span.start, stable.offset)).unwrap_or(u64::MAX),
        };
    }
    let mut reader = Reader::open(name, &leader, &printer.next).await?.read_committed();
    let (mut committed, mut deadline_ms, mut scratch) = (vec![None; width], printer.until_ms, Vec::new());
    while printer.wanted > 0 && !reader.has_reached(&printer.ends) {
        if deadline_ms.take_if(|time| *time <= jiff::Timestamp::now().as_millisecond()).is_some() {
            for end in reader.connection().stable_ends(name, &leader.partitions).await? {
                printer.end_at(end.partition, end.offset);
            }
        }
        let (ends, skipped) = (printer.ends.clone(), reader.skipped());
        reader.poll(Some(&ends), |partition, batch| printer.batch(partition, batch, &mut scratch)).await?;
        printer.catch_up(reader.positions());
        printer.sink.out.flush().map_err(write_failure)?;
        if reader.skipped() > skipped {
            let lost = units::count(reader.skipped() - skipped);
            let _ = writeln!(io::stderr(), "millrun: {lost} records were deleted before they could be read");
        }
        if let Some(group) = &args.group {
            let positions = leader
                .partitions
                .iter()
                .map(|&partition| Position { partition, offset: printer.next[partition as usize] });
            let moved = Vec::from_iter(
                positions.filter(|at| committed[at.partition as usize].replace(at.offset) != Some(at.offset)),
            );
            if !moved.is_empty() {
                reader.connection().commit(group, name, &moved).await?;
            }
        }
    }
    Ok(())
}

async fn starts(args: &Args, name: &str, kafka: &mut Connection, spans: &[Span]) -> Result<Vec<Position>> {
    let group = args.group.as_deref().map(|group| args.server.idle_group(group)).transpose()?.flatten();
    if let Some(from) = args.from {
        return locate(kafka, name, spans, from).await;
    }
    let resume = |span: &Span| {
        let committed = group::committed(group.as_ref(), name, span.partition);
        Position { partition: span.partition, offset: committed.unwrap_or(0).clamp(span.start, span.end) }
    };
    Ok(spans.iter().map(resume).collect())
}

impl Printer {
    fn end_at(&mut self, partition: i32, offset: u64) {
        self.ends[partition as usize] = self.ends[partition as usize].min(offset);
    }

    /// Moves past offsets that have nothing to print: markers, aborted records, and gaps that compaction left.
    fn catch_up(&mut self, read: &[Position]) {
        for at in read.iter().filter(|_| self.wanted > 0) {
            let index = at.partition as usize;
            self.next[index] = self.next[index].max(at.offset.min(self.ends[index]));
        }
    }

    fn batch(&mut self, partition: i32, batch: Batch<'_>, scratch: &mut Vec<u8>) -> Result<()> {
        let damaged = || format!("partition {partition} has a damaged batch at offset {}", batch.header.base_offset());
        let index = partition as usize;
        for record in batch.verify().and_then(|()| batch.records(scratch)).with_context(damaged)? {
            let record = record.with_context(damaged)?;
            if record.offset < self.next[index] {
                continue;
            }
            if self.until_ms.is_some_and(|time| record.timestamp >= time) {
                self.end_at(partition, record.offset);
            }
            if self.wanted == 0 || record.offset >= self.ends[index] {
                return Ok(());
            }
            self.record(partition, record).map_err(write_failure)?;
            (self.next[index], self.wanted) = (record.offset + 1, self.wanted - 1);
        }
        Ok(())
    }

    fn record(&mut self, partition: i32, record: Record<'_>) -> io::Result<()> {
        if self.sink.json {
            let Record { offset, timestamp, key, value, headers, .. } = record;
            let headers = headers.into_iter().map(|(name, value)| (Data(Some(name)), Data(value))).collect();
            let (key, value) = (Data(key), Data(value));
            return write_json(&mut self.sink.out, &Line { partition, offset, timestamp, key, value, headers });
        }
        self.sink.line(record.value.unwrap_or_default())
    }
}

#[derive(Serialize)]
struct Line<'a> {
    partition: i32,
    offset: u64,
    timestamp: i64,
    key: Data<'a>,
    value: Data<'a>,
    headers: Vec<(Data<'a>, Data<'a>)>,
}
