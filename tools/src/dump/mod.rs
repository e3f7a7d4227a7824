//! `millrun dump`: shows what a data directory, a partition or one file holds. It never writes to any of them.

mod files;
mod lines;
mod partition;
mod queues;

use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow};
use millrun_engine::catalog::{CATALOG_LOG, FIRST_TOPIC_LOG};
use millrun_engine::directory::Directory;
use millrun_engine::disk::{Os, Volume};
use millrun_engine::log::{LogId, SegmentId};
use millrun_engine::offline::{StoredLog, Survey};

use self::lines::{Line, Printer, Totals};
pub(crate) use self::partition::Name;
use self::partition::{Part, Reading};
use crate::failure::{Failure, Result};
use crate::output::Output;
use crate::point::Point;
use crate::table::escape;

const EXAMPLES: &str = "\
Examples:
  millrun dump data                                   every partition and queue
  millrun dump data --topic logs --records --from end-10
  millrun dump data --queue jobs --records            its unsettled messages
  millrun dump data --verify                          check every byte
  millrun dump kafka/logs-0/00000000000000000000.log  one of Apache Kafka's segments";

/// A running broker can write to a journal between the reading of its two files, which looks like a gap.
const LIVE_ATTEMPTS: usize = 3;

#[derive(clap::Args)]
#[command(before_help = EXAMPLES)]
pub struct Args {
    /// A data directory, a partition's directory, or a segment, index or journal file
    path: PathBuf,
    /// Only this topic of a data directory
    #[arg(long, value_name = "NAME")]
    topic: Option<String>,
    /// Only partitions with this number
    #[arg(long, value_name = "N")]
    partition: Option<usize>,
    /// Only this queue of a data directory
    #[arg(long, value_name = "NAME", conflicts_with_all = ["topic", "partition"])]
    queue: Option<String>,
    /// Only queues of this virtual host [default: all, or / with --queue]
    #[arg(long, value_name = "NAME", conflicts_with_all = ["topic", "partition"])]
    vhost: Option<String>,
    /// Show every batch and record, and every unsettled message
    #[arg(long)]
    records: bool,
    /// Also check each record, the indexes and the internal logs, and list no batches
    #[arg(long)]
    verify: bool,
    /// Begin at start, end, an offset, end-10, 15m-ago or 2027-01-02T09:00:00Z
    #[arg(long, value_name = "POINT")]
    from: Option<Point>,
    /// Stop before this point
    #[arg(long, value_name = "POINT")]
    until: Option<Point>,
}

impl Args {
    fn chooses_topics(&self) -> bool {
        self.topic.is_some() || self.partition.is_some()
    }

    fn chooses_queues(&self) -> bool {
        self.queue.is_some() || self.vhost.is_some()
    }
}

struct Dump {
    args: Args,
    volume: Volume,
    printer: Printer,
    is_live: bool,
}

pub fn run(args: Args, output: Output) -> Result<()> {
    let mut dump = Dump { args, volume: Volume::new(Os::default()), printer: Printer::new(output), is_live: false };
    let outcome = dump.path();
    let faults = dump.printer.finish();
    let (faults, ()) = (faults?, outcome?);
    let found = format!("found {faults} {}", if faults == 1 { "fault" } else { "faults" });
    match faults {
        0 if dump.args.verify => eprintln!("No faults."),
        0 => {}
        _ if dump.is_live => return Err(Failure::Check(format!("{found}; stop the broker and look again to be sure"))),
        _ => return Err(Failure::Check(found)),
    }
    Ok(())
}

impl Dump {
    fn path(&mut self) -> Result<()> {
        let given = self.args.path.clone();
        let path = given.canonicalize().with_context(|| format!("{}: could not open", given.display()))?;
        if path.is_dir() && Survey::recognizes(&self.volume, &Directory::new(&given)) {
            let survey = self.survey(&Directory::new(given))?;
            return self.directory(&survey);
        }
        if self.args.chooses_topics() || self.args.chooses_queues() {
            return Err(Failure::Usage(
                "--topic, --partition, --queue and --vhost choose from a data directory, and this is not one".into(),
            ));
        }
        match path.extension().and_then(|extension| extension.to_str()) {
            _ if path.is_dir() => self.partition_directory(&path),
            _ if !path.is_file() => Err(anyhow!("{}: is neither a file nor a directory", given.display()).into()),
            Some("journal") => self.journal(&path),
            Some("index") => self.index(&path),
            Some("log") => self.segment(&path),
            _ => Err(anyhow!("{}: is not a .log, .index or .journal file", given.display()).into()),
        }
    }

    fn survey(&mut self, directory: &Directory) -> Result<Survey> {
        self.is_live = Survey::is_in_use(&self.volume, directory);
        if self.is_live {
            let root = directory.root().display();
            eprintln!("millrun: a broker is running on {root}; files that change meanwhile may show as faults");
        }
        let take = || Survey::take(&self.volume, directory, jiff::Timestamp::now().as_millisecond());
        let mut survey = take();
        for _ in 1..if self.is_live { LIVE_ATTEMPTS } else { 1 } {
            if !survey.as_ref().is_ok_and(|survey| survey.faults.is_empty()) {
                survey = take();
            }
        }
        let survey = survey.map_err(anyhow::Error::new)?;
        survey.faults.iter().try_for_each(|fault| self.printer.fault(fault))?;
        Ok(survey)
    }

    fn directory(&mut self, survey: &Survey) -> Result<()> {
        if self.args.chooses_queues() {
            return self.queues(survey);
        }
        let Args { topic, partition, .. } = &self.args;
        let mut names = Name::all(survey);
        names.retain(|name| name.queue.is_none());
        names.retain(|name| topic.as_deref().is_none_or(|topic| name.topic.as_deref() == Some(topic)));
        if let Some(topic) = topic.as_ref().filter(|_| names.is_empty()) {
            return Err(anyhow!("there is no topic '{}'", escape(topic.as_bytes())).into());
        }
        names.retain(|name| partition.is_none() || name.partition == *partition);
        if let Some(partition) = partition.filter(|_| names.is_empty()) {
            return Err(anyhow!("there is no partition {partition}").into());
        }
        for name in names {
            match name.log {
                Some(LogId(FIRST_TOPIC_LOG..)) => self.log(survey, name, None, self.args.records)?,
                Some(log) if self.args.verify && log != CATALOG_LOG => self.check_internal(survey, log)?,
                _ => {}
            }
        }
        if self.args.chooses_topics() { Ok(()) } else { self.queues(survey) }
    }

    fn open(&mut self, survey: &Survey, id: LogId) -> Result<StoredLog> {
        let log = survey.log(id).map_err(anyhow::Error::new)?;
        survey.check_outline(&log).iter().try_for_each(|fault| self.printer.fault(fault))?;
        Ok(log)
    }

    fn check_internal(&mut self, survey: &Survey, log: LogId) -> Result<()> {
        let log = self.open(survey, log)?;
        let parts: Vec<_> = log.segments.iter().map(|segment| Part::Known(segment, &survey.directory)).collect();
        self.read(&parts, Reading::silent()).map(drop)
    }

    /// Shows a log, or only one of its segments.
    fn log(&mut self, survey: &Survey, name: Name, only: Option<SegmentId>, lists: bool) -> Result<()> {
        let id = name.log.expect("a survey's logs have ids");
        if id.queue().is_some() && only.is_none() {
            return self.queue(survey, &name, &[id], lists);
        }
        let log = self.open(survey, id)?;
        let segments: Vec<_> = log.segments.iter().filter(|segment| only.is_none_or(|id| id == segment.id)).collect();
        let (start, end) = match (only, segments.first()) {
            (Some(_), Some(segment)) => (segment.id.base.max(log.bounds.start), segment.end.offset),
            _ => (log.bounds.start, log.bounds.end),
        };
        let parts: Vec<_> = segments.iter().map(|segment| Part::Known(segment, &survey.directory)).collect();
        let totals = self.read(&parts, Reading::new(&self.args, &name, start..end, lists))?;
        self.printer.print(&Line::Partition { name: &name, start, end, totals: &totals })
    }

    /// The data directory that has `path` among its logs.
    fn above(&mut self, path: &Path) -> Result<Option<(Survey, Name)>> {
        let log = path.file_name().and_then(|name| name.to_str()?.parse().ok()).map(LogId);
        let Some((log, directory)) = log.zip(path.ancestors().nth(2).map(Directory::new)) else { return Ok(None) };
        if directory.log(log) != path || !Survey::recognizes(&self.volume, &directory) {
            return Ok(None);
        }
        let survey = self.survey(&directory)?;
        Ok(Name::all(&survey).into_iter().find(|name| name.log == Some(log)).map(|name| (survey, name)))
    }

    fn lists_batches(&self) -> bool {
        self.args.records || !self.args.verify
    }

    fn partition_directory(&mut self, path: &Path) -> Result<()> {
        if let Some((survey, name)) = self.above(path)? {
            return self.log(&survey, name, None, self.lists_batches());
        }
        let names = self.volume.list(path).map_err(anyhow::Error::new)?;
        let segments =
            names.iter().filter(|name| name.ends_with(".log") && SegmentId::from_file_name(LogId(0), name).is_some());
        let paths: Vec<_> = segments.map(|name| path.join(name)).collect();
        if paths.is_empty() {
            return Err(
                anyhow!("{}: is neither a Millrun data directory nor a directory of segments", path.display()).into()
            );
        }
        self.loose(&paths, Name::of_kafka(path))
    }

    fn segment(&mut self, path: &Path) -> Result<()> {
        let parent = path.parent().expect("a canonical file is in a directory");
        if let Some((survey, name)) = self.above(parent)? {
            let log = survey.log(name.log.expect("a survey's logs have ids")).map_err(anyhow::Error::new)?;
            if let Some(segment) = log.segments.iter().find(|segment| segment.path == path) {
                return self.log(&survey, name, Some(segment.id), self.lists_batches());
            }
        }
        self.loose(&[path.to_owned()], Name::of_kafka(parent))
    }

    /// Shows segments that no journal describes.
    fn loose(&mut self, paths: &[PathBuf], name: Name) -> Result<()> {
        let parts: Vec<_> = paths.iter().map(|path| Part::Loose(path)).collect();
        let counts_back =
            [self.args.from, self.args.until].iter().any(|point| matches!(point, Some(Point::BeforeEnd(_))));
        let end = if counts_back { self.end_of(&parts)? } else { u64::MAX };
        let totals = self.read(&parts, Reading::new(&self.args, &name, 0..end, self.lists_batches()))?;
        let Totals { offsets, .. } = &totals;
        let (start, end) = offsets.as_ref().map_or((0, 0), |offsets| (offsets.start, offsets.end));
        self.printer.print(&Line::Partition { name: &name, start, end, totals: &totals })
    }
}
