//! Each kind of line that a dump prints, as JSON and as text.

use std::borrow::Cow;
use std::io::{self, BufWriter, StdoutLock, Write};
use std::ops::Range;

use millrun_engine::batch::{Header, Record};
use millrun_engine::journal::Append;
use millrun_engine::log::{LogId, Mark};
use millrun_engine::offline::Fault;
use serde::Serialize;

use super::Name;
use crate::failure::Result;
use crate::message::{Data, Shown};
use crate::output::{Output, write_failure, write_json};
use crate::table::{Table, escape};
use crate::units;

#[derive(Default, Serialize)]
pub struct Totals {
    #[serde(skip)]
    pub offsets: Option<Range<u64>>,
    pub segments: u64,
    batches: u64,
    records: u64,
    pub bytes: u64,
    plain_bytes: u64,
    ratio: Option<f64>,
}

impl Totals {
    pub fn add(&mut self, header: &Header, plain_bytes: u64) {
        self.offsets.get_or_insert(header.base_offset()..0).end = header.end_offset();
        self.batches += 1;
        self.records += u64::from(header.count());
        self.bytes += header.size() as u64;
        self.plain_bytes += plain_bytes;
        self.ratio = Some(self.plain_bytes as f64 / self.bytes as f64);
    }
}

#[derive(Default, Serialize)]
pub struct QueueTotals {
    pub unsettled: u64,
    /// Of their bodies.
    pub unsettled_bytes: u64,
    pub segments: u64,
    /// Of the segments, which may have settled messages too.
    pub bytes: u64,
}

#[derive(Serialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum Line<'a> {
    Partition {
        #[serde(flatten)]
        name: &'a Name,
        start: u64,
        end: u64,
        #[serde(flatten)]
        totals: &'a Totals,
    },
    Queue {
        #[serde(flatten)]
        name: &'a Name,
        #[serde(flatten)]
        totals: &'a QueueTotals,
    },
    Message {
        #[serde(flatten)]
        name: &'a Name,
        offset: u64,
        timestamp: i64,
        #[serde(flatten)]
        message: Shown<'a>,
    },
    Segment {
        #[serde(flatten)]
        name: &'a Name,
        path: Cow<'a, str>,
    },
    Batch {
        #[serde(flatten)]
        name: &'a Name,
        position: u64,
        start: u64,
        end: u64,
        records: u32,
        codec: &'static str,
        bytes: usize,
        plain_bytes: u64,
        ratio: f64,
        max_timestamp: i64,
        leader_epoch: i32,
        producer: Option<i64>,
        producer_epoch: Option<i16>,
        sequence: Option<i32>,
        transactional: bool,
        control: bool,
    },
    Record {
        #[serde(flatten)]
        name: &'a Name,
        offset: u64,
        timestamp: i64,
        key: Data<'a>,
        value: Data<'a>,
        headers: Vec<(Data<'a>, Data<'a>)>,
    },
    /// A record of a control batch, which consumers never see.
    Marker {
        #[serde(flatten)]
        name: &'a Name,
        offset: u64,
        marker: &'static str,
    },
    Fault {
        path: Cow<'a, str>,
        position: Option<u64>,
        offsets: &'a Option<Range<u64>>,
        cause: &'a str,
    },
    Frame {
        sequence: u64,
        oldest: u64,
        position: u64,
        bytes: Option<usize>,
    },
    Append {
        #[serde(flatten)]
        append: Append,
        bytes: usize,
    },
    Image {
        log: LogId,
        start: u64,
        end: u64,
        segments: usize,
        bytes: usize,
    },
    Note {
        log: LogId,
        bytes: usize,
    },
    Start {
        log: LogId,
        offset: u64,
    },
    Index {
        start: u64,
        end: u64,
        segment_bytes: u64,
    },
    Mark {
        #[serde(flatten)]
        mark: Mark,
        timestamp_before: i64,
    },
}

impl<'a> Line<'a> {
    pub fn batch(name: &'a Name, position: u64, header: &Header, plain_bytes: u64) -> Self {
        let producer = header.producer();
        Self::Batch {
            name,
            position,
            start: header.base_offset(),
            end: header.end_offset(),
            records: header.count(),
            codec: header.codec().map_or("unknown", |codec| codec.name()),
            bytes: header.size(),
            plain_bytes,
            ratio: plain_bytes as f64 / header.size() as f64,
            max_timestamp: header.max_timestamp(),
            leader_epoch: header.leader_epoch(),
            producer: producer.map(|producer| producer.id),
            producer_epoch: producer.map(|producer| producer.epoch),
            sequence: producer.map(|producer| producer.sequence),
            transactional: header.is_transactional(),
            control: header.is_control(),
        }
    }

    pub fn record(name: &'a Name, header: &Header, record: &Record<'a>) -> Self {
        let Record { offset, timestamp, key, value, headers, .. } = *record;
        if header.is_control() {
            // The key is a version and then a type.
            let marker = match key {
                Some([_, _, 0, 0]) => "abort",
                Some([_, _, 0, 1]) => "commit",
                _ => "other",
            };
            return Self::Marker { name, offset, marker };
        }
        let headers = headers.into_iter().map(|(name, value)| (Data(Some(name)), Data(value))).collect();
        Self::Record { name, offset, timestamp, key: Data(key), value: Data(value), headers }
    }
}

fn time(ms: i64) -> String {
    jiff::Timestamp::from_millisecond(ms).ok().filter(|_| ms >= 0).map_or(ms.to_string(), |time| format!("{time:.3}"))
}

fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

pub struct Printer {
    out: BufWriter<StdoutLock<'static>>,
    json: bool,
    /// As text, partitions are shown together at the end, and then queues.
    partitions: Option<Table>,
    queues: Option<Table>,
    pub faults: u64,
}

impl Printer {
    pub fn new(output: Output) -> Self {
        Self { out: BufWriter::new(io::stdout().lock()), json: output.json, partitions: None, queues: None, faults: 0 }
    }

    pub fn print(&mut self, line: &Line<'_>) -> Result<()> {
        if self.json { write_json(&mut self.out, line) } else { self.text(line) }.map_err(write_failure)
    }

    pub fn fault(&mut self, fault: &Fault) -> Result<()> {
        self.faults += 1;
        let Fault { path, position, offsets, cause } = fault;
        match self.json {
            true => self.print(&Line::Fault { path: path.to_string_lossy(), position: *position, offsets, cause }),
            false => writeln!(self.out, "FAULT {}", escape(fault.to_string().as_bytes())).map_err(write_failure),
        }
    }

    /// Returns the number of faults.
    pub fn finish(&mut self) -> Result<u64> {
        let tables = [self.partitions.take(), self.queues.take()].into_iter().flatten();
        let mut spaced = tables.zip(["", "\n"]);
        let written =
            spaced.try_for_each(|(table, gap)| write!(self.out, "{gap}").and_then(|()| table.write(&mut self.out)));
        written.and_then(|()| self.out.flush()).map(|()| self.faults).map_err(write_failure)
    }

    fn text(&mut self, line: &Line<'_>) -> io::Result<()> {
        let out = &mut self.out;
        match line {
            Line::Partition { name, start, end, totals } => {
                let headings =
                    ["TOPIC", ">PARTITION", ">LOG", ">START", ">END", ">RECORDS", ">SIZE", ">SEGMENTS", ">RATIO"];
                self.partitions.get_or_insert_with(|| Table::new(&headings)).row([
                    or_dash(name.topic.as_ref()),
                    or_dash(name.partition),
                    or_dash(name.log),
                    start.to_string(),
                    end.to_string(),
                    units::count(totals.records),
                    units::size(totals.bytes),
                    totals.segments.to_string(),
                    or_dash(totals.ratio.map(|ratio| format!("{ratio:.2}"))),
                ]);
                return Ok(());
            }
            Line::Queue { name, totals } => {
                let headings = ["QUEUE", "VHOST", ">UNSETTLED", ">BODIES", ">SIZE", ">SEGMENTS"];
                self.queues.get_or_insert_with(|| Table::new(&headings)).row([
                    or_dash(name.queue.as_ref()),
                    or_dash(name.vhost.as_ref()),
                    units::count(totals.unsettled),
                    units::size(totals.unsettled_bytes),
                    units::size(totals.bytes),
                    totals.segments.to_string(),
                ]);
                return Ok(());
            }
            Line::Message { name, offset, timestamp, message: Shown { exchange, routing_key, properties, body } } => {
                let (queue, level) = (Data(name.queue.as_deref().map(str::as_bytes)), or_dash(name.level));
                write!(out, "message {offset} {} queue={queue} level={level}", time(*timestamp))?;
                let properties = escape(&serde_json::to_vec(properties)?);
                write!(out, " exchange={exchange} routing_key={routing_key} properties={properties} body={body}")?;
            }
            Line::Segment { name, path } => {
                write!(out, "segment {}", escape(path.as_bytes()))?;
                if let Some((topic, partition)) = name.topic.as_ref().zip(name.partition) {
                    write!(out, " of {}, partition {partition}", escape(topic.as_bytes()))?;
                }
            }
            Line::Batch {
                position,
                start,
                end,
                records,
                codec,
                bytes,
                ratio,
                max_timestamp,
                producer,
                producer_epoch,
                sequence,
                transactional,
                control,
                ..
            } => {
                let (last, newest) = (end - 1, time(*max_timestamp));
                write!(out, "batch {start}-{last} position={position} records={records} bytes={bytes}")?;
                write!(out, " codec={codec} ratio={ratio:.2} newest={newest}")?;
                if let Some((producer, epoch)) = producer.zip(*producer_epoch) {
                    write!(out, " producer={producer} epoch={epoch}")?;
                }
                if let Some(sequence) = sequence.filter(|_| !control) {
                    write!(out, " sequence={sequence}")?;
                }
                write!(
                    out,
                    "{}",
                    if *control {
                        " control"
                    } else if *transactional {
                        " transactional"
                    } else {
                        ""
                    }
                )?;
            }
            Line::Record { offset, timestamp, key, value, headers, .. } => {
                write!(out, "  {offset} {} key={key}", time(*timestamp))?;
                headers.iter().try_for_each(|(name, value)| write!(out, " header={name}:{value}"))?;
                write!(out, " value={value}")?;
            }
            Line::Marker { offset, marker, .. } => write!(out, "  {offset} marker={marker}")?,
            Line::Fault { .. } => unreachable!("a fault has a text of its own"),
            Line::Frame { sequence, oldest, position, bytes } => {
                let bytes = bytes.map_or("damaged or torn".into(), |bytes| format!("bytes={bytes}"));
                write!(out, "frame {sequence} position={position} oldest={oldest} {bytes}")?;
            }
            Line::Append { append: Append { log, base, size, end_offset }, bytes } => {
                write!(out, "  append log={log} segment={base} size={size} end={end_offset} bytes={bytes}")?;
            }
            Line::Image { log, start, end, segments, bytes } => {
                write!(out, "  image log={log} start={start} end={end} segments={segments} bytes={bytes}")?;
            }
            Line::Note { log, bytes } => write!(out, "  note log={log} bytes={bytes}")?,
            Line::Start { log, offset } => write!(out, "  start log={log} offset={offset}")?,
            Line::Index { start, end, segment_bytes } => {
                write!(out, "index start={start} end={end} segment_bytes={segment_bytes}")?
            }
            Line::Mark { mark: Mark { offset, position }, timestamp_before } => {
                write!(out, "  {offset} position={position} newest_before={}", time(*timestamp_before))?;
            }
        }
        writeln!(out)
    }
}
