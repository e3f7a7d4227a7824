//! Makes a damaged directory one that starts, keeping every intact batch and reusing no offset or id.
//!
//! Only new files are written until the manifest is replaced, which is the one step in which a repair takes effect.
//! A crash before it leaves the directory as damaged as it was, and the repair can be run again.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use super::journals::read_if_there;
use super::rewrite::{SegmentWriter, write_journal};
use super::{Fault, StoredLog, Survey, aside, queues};
use crate::Error;
use crate::batch::Builder;
use crate::catalog::{CATALOG_LOG, FIRST_TOPIC_LOG, Record, TopicRecord, fresh_id};
use crate::directory::{Directory, Manifest};
use crate::disk::{self, Access, File, Volume};
use crate::journal::Remains;
use crate::log::{Image, LogId, SegmentId, Summary};

/// How many offsets or ids are passed over where a lost commit may have given some out.
/// That is 16 for each byte of a shard's journal at its largest.
const SKIP: u64 = 1 << 32;

/// What is wrong with a directory, and what repairing it would do. It holds the directory's lock.
pub struct Repair {
    /// Its catalog is the one that the repair would leave.
    pub survey: Survey,
    pub faults: Vec<Fault>,
    /// Logs whose last offset is unknown, each with the offset that its next record will get.
    pub skips: BTreeMap<LogId, u64>,
    logs: Vec<Examined>,
    dice: fastrand::Rng,
    _lock: File,
}

struct Examined {
    log: StoredLog,
    /// For each segment, its summary if its file can stay as it is.
    kept: Vec<Option<Summary>>,
    is_intact: bool,
    /// Where the repaired log will end.
    end: u64,
    bad_indexes: Vec<PathBuf>,
}

impl Repair {
    /// Reads everything. Beyond finishing the moves of a repair that has taken effect, it changes nothing.
    pub fn examine(volume: &Volume, directory: &Directory, now_ms: i64, seed: u64) -> Result<Self, Error> {
        let lock = directory.lock(volume)?;
        if let Ok(manifest) = directory.read_manifest(volume) {
            // A killed process may have replaced it without syncing.
            volume.sync_dir(directory.root())?;
            aside::finish_setting_aside(volume, directory, &manifest)?;
        }
        let survey = Survey::take(volume, directory, now_ms)?;
        let (faults, dice) = (survey.faults.clone(), fastrand::Rng::with_seed(seed));
        let mut repair = Self { survey, faults, skips: BTreeMap::new(), logs: Vec::new(), dice, _lock: lock };
        for id in repair.survey.logs().collect::<Vec<_>>() {
            let examined = repair.examine_log(id)?;
            repair.logs.push(examined);
        }
        if repair.rebuilds_catalog() {
            repair.mend_catalog();
        }
        Ok(repair)
    }

    /// Whether changes to topics or queues may have been lost.
    pub fn rebuilds_catalog(&self) -> bool {
        !self.survey.is_catalog_whole || !self.survey.orphans.is_empty()
    }

    fn examine_log(&mut self, id: LogId) -> Result<Examined, Error> {
        let Survey { volume, directory, now_ms, .. } = &self.survey;
        let (log, mut faults, mut kept, mut bad_indexes) = (self.survey.log(id)?, Vec::new(), Vec::new(), Vec::new());
        for segment in &log.segments {
            let checked = segment.check(volume, *now_ms, &mut faults)?;
            if let Some((summary, index)) = &checked {
                bad_indexes.extend(segment.check_index(volume, directory, (summary, index))?);
            }
            let closed = checked.filter(|_| segment.patches.is_empty());
            kept.push(closed.map(|(summary, _)| segment.summary.unwrap_or(summary)));
        }
        let is_intact = faults.is_empty() && log.accepted.is_some();
        let unaccounted = self.survey.check_outline(&log);
        let mut end = log.bounds.end;
        if id.0 >= FIRST_TOPIC_LOG && (unaccounted.is_some() || !self.survey.journals.knows_end(id)) {
            end += SKIP;
            self.skips.insert(id, end);
        }
        // The survey has the catalog's.
        self.faults
            .extend(faults.into_iter().filter(|_| id != CATALOG_LOG).chain(unaccounted).chain(bad_indexes.clone()));
        Ok(Examined {
            log,
            kept,
            is_intact,
            end,
            bad_indexes: bad_indexes.into_iter().map(|fault| fault.path).collect(),
        })
    }

    /// Gives each orphan a queue, or a topic that deletes nothing. Passes over the ids that lost records may have used.
    fn mend_catalog(&mut self) {
        let Survey { catalog, orphans, now_ms, is_catalog_whole, .. } = &mut self.survey;
        // A lost record may have lengthened a topic's retention, so the one that is left must not be applied.
        let in_doubt: Vec<_> =
            catalog.topics().filter(|_| !*is_catalog_whole).map(|topic| TopicRecord::clone(topic)).collect();
        for mut topic in in_doubt {
            topic.overrides.extend(["retention.bytes", "retention.ms"].map(|name| (name.into(), "-1".into())));
            catalog.apply(Record::Topic(topic));
        }
        queues::adopt(catalog, orphans);
        for &log in orphans.iter().filter(|log| log.queue().is_none()) {
            let mut name = format!("recovered-{log}");
            while catalog.topic(&name).is_some() {
                name.push('_');
            }
            let overrides = [("cleanup.policy", "delete"), ("retention.bytes", "-1"), ("retention.ms", "-1")];
            let overrides = overrides.map(|(name, value)| (name.into(), value.into())).into();
            let id = fresh_id(&mut self.dice);
            catalog.apply(Record::Topic(TopicRecord { name: name.into(), id, logs: vec![log], overrides }));
        }
        // The time stands in for the skips of earlier repairs, whose record may be lost too.
        let producers = (catalog.next_producer() + SKIP as i64).max(*now_ms * 1000);
        catalog.apply(Record::Used { logs: catalog.used_logs().end + SKIP, producers });
    }

    /// Returns where the files that it replaced now are.
    pub fn apply(mut self) -> Result<PathBuf, Error> {
        let (volume, directory) = (&self.survey.volume.clone(), &self.survey.directory.clone());
        let old = read_if_there(volume, &directory.manifest())?;
        let known = self.survey.journals.manifest.as_ref().map(|manifest| manifest.cluster);
        let cluster =
            known.or_else(|| Directory::cluster_in(old.as_ref()?)).unwrap_or_else(|| fresh_id(&mut self.dice));
        // Each repair needs a place of its own in `damaged/`, even if the record of the runs is lost.
        let repairs = volume.list(&directory.damaged(0).with_file_name(""))?;
        let last = repairs.iter().filter_map(|name| name.parse().ok()).fold(self.survey.journals.newest_run, u64::max);
        let run = Manifest { cluster, run: last + 1, shards: 1, salt: self.dice.u64(..) };

        let (mut logs, mut replaced) = (Vec::new(), Vec::new());
        for examined in &self.logs {
            let remains = self.mend_log(examined, &mut replaced)?;
            if remains.image.is_some() || !remains.pieces.is_empty() {
                logs.push((examined.log.id, remains));
            }
        }
        if !self.survey.faults.is_empty() {
            let names = volume.list(&directory.journals())?;
            let journals = names.iter().filter(|name| Directory::parse_journal_name(name).is_some());
            replaced.extend(journals.map(|name| directory.journals().join(name)));
        }
        if let Some(bytes) = old.filter(|_| known.is_none()) {
            let copy = directory.root().join("manifest.damaged");
            volume.write(&copy, bytes)?.sync()?;
            replaced.push(copy);
        }
        write_journal(volume, directory, &run, &logs)?;
        aside::list(volume, directory, &run, &replaced)?;

        directory.write_manifest(volume, &run)?;
        aside::finish_setting_aside(volume, directory, &run)?;
        directory.remove_other_journals(volume, &run)?;
        Ok(directory.damaged(run.run))
    }

    /// Writes what the log needs, and returns what the journal is to say of it.
    fn mend_log(&self, examined: &Examined, replaced: &mut Vec<PathBuf>) -> disk::Result<Remains> {
        let (Survey { volume, directory, .. }, log) = (&self.survey, &examined.log);
        let names = volume.list(&directory.log(log.id))?;
        let files: Vec<_> =
            names.iter().filter_map(|name| Some((SegmentId::from_file_name(log.id, name)?, name))).collect();
        let revision = files.iter().map(|(id, _)| id.revision).max().unwrap_or(0).saturating_add(1);

        let is_rebuilt = log.id == CATALOG_LOG && self.rebuilds_catalog();
        let (remains, live): (_, BTreeSet<_>) = match &log.accepted {
            Some(remains) if examined.is_intact && !is_rebuilt => {
                (remains.clone(), log.segments.iter().map(|segment| segment.id).collect())
            }
            _ => {
                let (start, closed) = match is_rebuilt {
                    true => (examined.end, vec![self.write_catalog(examined.end, revision)?]),
                    false => (log.bounds.start, self.write_segments(examined, revision)?),
                };
                let live = closed.iter().map(|summary| summary.id(log.id)).collect();
                let (end, mut ledger) = match log.id.queue() {
                    Some(_) => (examined.end, log.mended_ledger(volume, examined.end)?),
                    None => (closed.last().map_or(start, |last| last.end), log.ledger.clone()),
                };
                ledger.truncate(end);
                let active = Summary::empty(end);
                let (producers, transactions) = (log.producers.clone(), log.mended_transactions(volume)?);
                let image = Image { start, closed, active, producers, transactions, ledger, ..Image::default() };
                (Remains { image: Some(image.encode()), start, ..Remains::default() }, live)
            }
        };
        let unused = files.iter().filter(|(id, _)| !live.contains(id));
        replaced.extend(unused.map(|(_, name)| directory.log(log.id).join(name)).chain(examined.bad_indexes.clone()));
        Ok(remains)
    }

    fn write_segments(&self, examined: &Examined, revision: u32) -> disk::Result<Vec<Summary>> {
        let (Survey { volume, directory, now_ms, .. }, log) = (&self.survey, &examined.log);
        let writer = |base| SegmentWriter::new(volume, directory, SegmentId { log: log.id, base, revision }, *now_ms);
        let mut closed = Vec::new();
        for (segment, kept) in log.segments.iter().zip(&examined.kept) {
            if let Some(summary) = kept {
                // The commit that said it was synced may be lost, or may never have been.
                volume.open(&segment.path, Access::Read)?.sync()?;
                closed.push(*summary);
            } else {
                let mut writer = writer(segment.id.base)?;
                writer.salvage(segment, &log.transactions.0)?;
                closed.push(writer.finish()?);
            }
        }
        // A queue needs no batches for offsets that are settled.
        if examined.end > log.bounds.end && log.id.queue().is_none() {
            let mut writer = writer(log.bounds.end)?;
            writer.fill_to(examined.end)?;
            closed.push(writer.finish()?);
        }
        if !closed.is_empty() {
            volume.make_dir(&directory.log(log.id))?;
            volume.sync_dir(&directory.log(log.id))?;
        }
        Ok(closed)
    }

    fn write_catalog(&self, base: u64, revision: u32) -> disk::Result<Summary> {
        let Survey { volume, directory, catalog, now_ms, .. } = &self.survey;
        let mut writer =
            SegmentWriter::new(volume, directory, SegmentId { log: CATALOG_LOG, base, revision }, *now_ms)?;
        for record in catalog.snapshot() {
            let value = postcard::to_stdvec(&record).expect("encoding into memory cannot fail");
            let mut batch = Builder::default();
            batch.push(*now_ms, None, Some(&value), &[]);
            writer.append(batch.finish_valid())?;
        }
        writer.finish()
    }
}
