//! Reads a partition's segments once, in order, and shows what lies between `--from` and `--until`.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use millrun_engine::batch::{Batch, HEADER_BYTES, Record};
use millrun_engine::catalog::INTERNAL_LOGS;
use millrun_engine::directory::Directory;
use millrun_engine::disk::{self, DiskError, Volume};
use millrun_engine::log::{Index, Ledger, LogId, Summary};
use millrun_engine::message::Parts;
use millrun_engine::offline::{Found, Layout, Patched, Scan, StoredSegment, Survey};
use millrun_engine::routing::Queue;
use serde::Serialize;

use super::lines::{Line, Totals};
use super::{Args, Dump};
use crate::failure::{Failure, Result};
use crate::message::Shown;
use crate::point::Point;

/// What a log is called, as far as that is known.
#[derive(Clone, Default, Serialize)]
pub struct Name {
    pub topic: Option<Arc<str>>,
    pub partition: Option<usize>,
    pub log: Option<LogId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vhost: Option<Arc<str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub queue: Option<Arc<str>>,
    /// The priority level whose log it is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub level: Option<u8>,
}

impl Name {
    pub(super) fn of_queue(queue: &Queue) -> Self {
        Self { vhost: Some(queue.vhost.clone()), queue: Some(queue.name.clone()), ..Self::default() }
    }

    /// Of a log that is no topic's.
    pub(super) fn of_level(survey: &Survey, log: LogId) -> Self {
        let (id, level) = log.queue().unzip();
        let queue = id.and_then(|id| survey.catalog.topology.queue(id));
        Self { log: Some(log), level, ..queue.map(|queue| Self::of_queue(queue)).unwrap_or_default() }
    }

    pub fn all(survey: &Survey) -> Vec<Self> {
        let partitions = survey.catalog.topics().flat_map(|topic| {
            let name = |(partition, &log)| Self {
                topic: Some(topic.name.clone()),
                partition: Some(partition),
                log: Some(log),
                ..Self::default()
            };
            topic.logs.iter().enumerate().map(name)
        });
        let others = survey.queue_logs.iter().chain(&survey.orphans).copied().chain(INTERNAL_LOGS.map(LogId));
        partitions.chain(others.map(|log| Self::of_level(survey, log))).collect()
    }

    /// Kafka names a partition's directory `TOPIC-N`, and keeps a file of metadata there.
    pub(super) fn of_kafka(directory: &Path) -> Self {
        let name = directory.file_name().filter(|_| directory.join("partition.metadata").exists());
        let parts = name.and_then(|name| name.to_str()?.rsplit_once('-'));
        let parts = parts.and_then(|(topic, partition)| Some((topic.into(), partition.parse().ok()?)));
        let (topic, partition) = parts.unzip();
        Self { topic, partition, ..Self::default() }
    }
}

pub(super) enum Part<'a> {
    Known(&'a StoredSegment, &'a Directory),
    Loose(&'a Path),
}

impl Part<'_> {
    fn scan(&self, volume: &Volume) -> disk::Result<Scan<'_>> {
        match self {
            Self::Known(segment, _) => segment.scan(volume),
            Self::Loose(path) => Ok(Scan::new(path, Patched::open(volume, path, &[])?, Layout::Loose)),
        }
    }
}

pub(super) struct Reading<'a> {
    /// `None` if batches are not listed.
    listed_as: Option<&'a Name>,
    offsets: Range<u64>,
    /// A time becomes an offset at the first record that is stamped at or after it.
    from_ms: Option<i64>,
    until_ms: Option<i64>,
    /// If this is a queue's log.
    ledger: Option<&'a Ledger>,
}

impl<'a> Reading<'a> {
    pub fn new(args: &Args, name: &'a Name, all: Range<u64>, lists: bool) -> Self {
        let offset = |point: Option<Point>| point?.offset_within(all.start, all.end);
        let time = |point| if let Some(Point::Time(ms)) = point { Some(ms) } else { None };
        let offsets = offset(args.from).unwrap_or(all.start)..offset(args.until).unwrap_or(all.end);
        let (from_ms, until_ms) = (time(args.from), time(args.until));
        Self { listed_as: lists.then_some(name), offsets, from_ms, until_ms, ledger: None }
    }

    pub fn of_queue(self, ledger: &'a Ledger) -> Self {
        Self { ledger: Some(ledger), ..self }
    }

    pub fn silent() -> Self {
        Self { listed_as: None, offsets: 0..u64::MAX, from_ms: None, until_ms: None, ledger: None }
    }

    /// Whether any of the batch is wanted.
    fn admits(&mut self, batch: &Batch<'_>, scratch: &mut Vec<u8>) -> bool {
        let mut reached = |time: &mut Option<i64>| {
            let ms = time.filter(|&ms| ms <= batch.header.max_timestamp())?;
            let offset = batch.records(scratch).ok()?.flatten().find(|record| record.timestamp >= ms)?.offset;
            *time = None;
            Some(offset)
        };
        self.offsets.start = self.offsets.start.max(reached(&mut self.from_ms).unwrap_or(0));
        self.offsets.end = self.offsets.end.min(reached(&mut self.until_ms).unwrap_or(u64::MAX));
        self.from_ms.is_none() && self.overlaps(batch.header.base_offset()..batch.header.end_offset())
    }

    fn overlaps(&self, offsets: Range<u64>) -> bool {
        offsets.start.max(self.offsets.start) < offsets.end.min(self.offsets.end)
    }
}

pub(super) fn failed(error: DiskError) -> Failure {
    anyhow::anyhow!("{error}").into()
}

impl Dump {
    pub(super) fn read(&mut self, parts: &[Part<'_>], mut reading: Reading<'_>) -> Result<Totals> {
        let mut totals = Totals::default();
        for part in parts {
            if !matches!(part, Part::Known(segment, _) if !reading.overlaps(segment.id.base..segment.end.offset)) {
                self.read_part(part, &mut reading, &mut totals)?;
            }
        }
        Ok(totals)
    }

    /// The offset after the last intact batch.
    pub(super) fn end_of(&self, parts: &[Part<'_>]) -> Result<u64> {
        for part in parts.iter().rev() {
            let (mut scan, mut end) = (part.scan(&self.volume).map_err(failed)?, None);
            while let Some(found) = scan.step().map_err(failed)? {
                if let Found::Batch(_, batch) = found {
                    end = Some(batch.header.end_offset());
                }
            }
            if let Some(end) = end {
                return Ok(end);
            }
        }
        Ok(0)
    }

    fn read_part(&mut self, part: &Part<'_>, reading: &mut Reading<'_>, totals: &mut Totals) -> Result<()> {
        let faults_before = self.printer.faults;
        let (path, id) = match part {
            Part::Loose(path) => (*path, None),
            Part::Known(segment, _) => {
                segment
                    .check_length(&self.volume)
                    .map_err(failed)?
                    .iter()
                    .try_for_each(|fault| self.printer.fault(fault))?;
                (&*segment.path, Some(segment.id))
            }
        };
        totals.segments += 1;
        if let Some(name) = reading.listed_as.filter(|_| reading.ledger.is_none() || !self.args.records) {
            self.printer.print(&Line::Segment { name, path: path.to_string_lossy() })?;
        }

        let (mut summary, mut index) = (Summary::empty(id.map_or(0, |id| id.base)), Index::default());
        let (mut scan, mut scratch) = (part.scan(&self.volume).map_err(failed)?, Vec::new());
        while let Some(mut found) = scan.step().map_err(failed)? {
            if let Found::Batch(_, batch) = &found {
                summary.add(&batch.header, &mut index, 0);
                if !reading.admits(batch, &mut scratch) {
                    continue;
                }
            }
            if self.args.verify || self.args.records {
                found = found.with_records_checked(path, id.map(|id| id.log), &mut scratch);
            }
            match found {
                Found::Batch(position, batch) => self.show(reading, (path, position), &batch, totals, &mut scratch)?,
                Found::Fault(fault) => self.printer.fault(&fault)?,
            }
        }
        if let Part::Known(segment, directory) = part
            && self.args.verify
            && self.printer.faults == faults_before
            && let Some(fault) = segment.check_index(&self.volume, directory, (&summary, &index)).map_err(failed)?
        {
            self.printer.fault(&fault)?;
        }
        Ok(())
    }

    fn show(
        &mut self,
        reading: &Reading<'_>,
        (path, position): (&Path, u64),
        batch: &Batch<'_>,
        totals: &mut Totals,
        scratch: &mut Vec<u8>,
    ) -> Result<()> {
        let header = &batch.header;
        let records = match batch.records(scratch) {
            Ok(records) => records,
            Err(cause) => {
                let fault = millrun_engine::offline::Fault::at(path, position, cause);
                return self.printer.fault(&fault.losing(header.base_offset()..header.end_offset()));
            }
        };
        let plain_bytes = (HEADER_BYTES + records.plain_bytes()) as u64;
        totals.add(header, plain_bytes);
        let Some(name) = reading.listed_as else { return Ok(()) };
        if reading.ledger.is_none() || !self.args.records {
            self.printer.print(&Line::batch(name, position, header, plain_bytes))?;
        }
        if self.args.records {
            for record in records.flatten().filter(|record| reading.offsets.contains(&record.offset)) {
                let Record { offset, timestamp, .. } = record;
                self.printer.print(&match reading.ledger {
                    None => Line::record(name, header, &record),
                    Some(ledger) if ledger.covers(offset..offset + 1) => continue,
                    Some(_) => Line::Message { name, offset, timestamp, message: Shown::of(Parts::of_record(&record)) },
                })?;
            }
        }
        Ok(())
    }
}
