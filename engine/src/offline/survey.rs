//! What a data directory holds: its topics, queues and logs as a restart would find them, and what is wrong with the record.

use std::collections::BTreeSet;

use super::journals::Journals;
use super::{Fault, Found, StoredLog};
use crate::catalog::{CATALOG_LOG, Catalog, INTERNAL_LOGS, Record, TopicPolicy};
use crate::directory::Directory;
use crate::disk::{Access, Volume};
use crate::journal::Remains;
use crate::log::LogId;
use crate::routing;
use crate::{Error, decode_records};

pub struct Survey {
    pub volume: Volume,
    pub directory: Directory,
    pub catalog: Catalog,
    /// The logs of the catalog's queues. A priority level has one only once it has had a message.
    pub queue_logs: Vec<LogId>,
    /// Logs that belong to no topic or queue, and are not known to have been deleted.
    pub orphans: Vec<LogId>,
    /// Those of the manifest, the journals and the catalog. The other logs have not been read.
    pub faults: Vec<Fault>,
    pub(super) journals: Journals,
    pub(super) is_catalog_whole: bool,
    pub(super) now_ms: i64,
}

impl Survey {
    /// Whether there is a data directory here, even one without its manifest.
    pub fn recognizes(volume: &Volume, directory: &Directory) -> bool {
        let has = |path, wanted: fn(&String) -> bool| volume.list(path).is_ok_and(|names| names.iter().any(wanted));
        let (journals, logs) = (directory.journals(), directory.logs());
        !matches!(directory.read_manifest(volume), Err(Error::Disk(_) | Error::Unreadable { .. }))
            || has(&journals, |name| Directory::parse_journal_name(name).is_some())
            || has(directory.root(), |name| name == "lock") && has(&logs, |name| name.parse::<u64>().is_ok())
    }

    /// Whether a broker or a repair holds the lock.
    pub fn is_in_use(volume: &Volume, directory: &Directory) -> bool {
        let lock = volume.open(&directory.root().join("lock"), Access::Read);
        lock.and_then(|file| file.try_lock()).is_ok_and(|taken| !taken)
    }

    pub fn take(volume: &Volume, directory: &Directory, now_ms: i64) -> Result<Self, Error> {
        let mut journals = Journals::read(volume, directory)?;
        let mut survey = Self {
            volume: volume.clone(),
            directory: directory.clone(),
            catalog: Catalog::new(uuid::Uuid::nil(), TopicPolicy::default()),
            queue_logs: Vec::new(),
            orphans: Vec::new(),
            faults: std::mem::take(&mut journals.faults),
            journals,
            is_catalog_whole: true,
            now_ms,
        };
        let deleted = survey.replay_catalog()?;

        let on_disk = directory.list_logs(volume)?.into_iter();
        let mut unknown: BTreeSet<_> = on_disk.chain(survey.journals.logs.keys().copied()).collect();
        let is_of_queue = |log: &LogId| log.queue().is_some_and(|(id, _)| survey.catalog.topology.queue(id).is_some());
        survey.queue_logs = unknown.iter().copied().filter(is_of_queue).collect();
        for log in survey.logs() {
            unknown.remove(&log);
        }
        let used = survey.catalog.used_logs();
        let lowest = if survey.is_catalog_whole { used.end } else { used.start };
        unknown.retain(|log| log.family() >= lowest && !deleted.contains(&log.family()));
        survey
            .faults
            .extend(unknown.iter().map(|&log| Fault::new(&directory.log(log), "the catalog does not know this log")));
        survey.orphans = unknown.into_iter().collect();
        Ok(survey)
    }

    /// Returns the families of the logs that it saw deleted.
    fn replay_catalog(&mut self) -> Result<BTreeSet<u64>, Error> {
        let (log, mut deleted, before) = (self.log(CATALOG_LOG)?, BTreeSet::new(), self.faults.len());
        for segment in &log.segments {
            self.faults.extend(segment.check_length(&self.volume)?);
            let (mut scan, mut scratch) = (segment.scan(&self.volume)?, Vec::new());
            while let Some(found) = scan.step()? {
                match found.with_records_checked(&segment.path, Some(CATALOG_LOG), &mut scratch) {
                    Found::Fault(fault) => self.faults.push(fault),
                    Found::Batch(_, batch) if batch.header.end_offset() <= log.bounds.start => {}
                    Found::Batch(_, batch) => {
                        decode_records(batch.bytes(), |record| {
                            deleted.extend(deleted_by(&record, &self.catalog));
                            self.catalog.apply(record);
                        });
                    }
                }
            }
        }
        self.is_catalog_whole = self.faults.len() == before && log.accepted.is_some();
        Ok(deleted)
    }

    /// The engine's own logs, then the topics', the queues' and the orphans.
    pub fn logs(&self) -> impl Iterator<Item = LogId> {
        let partitions = self.catalog.topics().flat_map(|topic| &topic.logs);
        let others = partitions.chain(&self.queue_logs).chain(&self.orphans).copied();
        INTERNAL_LOGS.map(LogId).chain(others)
    }

    pub fn log(&self, id: LogId) -> Result<StoredLog, Error> {
        let (volume, directory, nothing) = (&self.volume, &self.directory, Remains::default());
        let remains = self.journals.logs.get(&id);
        // Without a manifest to count the journals, files may be all that is left of a log.
        let is_suspect = remains.is_none()
            && (self.journals.manifest.is_none() || self.orphans.binary_search(&id).is_ok())
            && !volume.list(&directory.log(id))?.is_empty();
        let remains = remains.unwrap_or(&nothing);
        if self.journals.is_whole(id)
            && !is_suspect
            && let Some(log) = StoredLog::outlined(volume, directory, id, remains, self.now_ms)?
        {
            return Ok(log);
        }
        Ok(StoredLog::pieced(volume, directory, id, remains)?)
    }

    /// A fault if a whole journal does not account for a log.
    pub fn check_outline(&self, log: &StoredLog) -> Option<Fault> {
        let cause = "the journal does not account for this log";
        (!log.is_outlined && self.journals.is_whole(log.id)).then(|| Fault::new(&self.directory.log(log.id), cause))
    }
}

fn deleted_by(record: &Record, catalog: &Catalog) -> Vec<u64> {
    match record {
        Record::TopicDeleted(id) => {
            catalog.topic_by_id(*id).iter().flat_map(|topic| &topic.logs).map(|log| log.family()).collect()
        }
        Record::Topology(routing::Record::QueueDeleted(id)) => vec![id.0],
        Record::Topology(routing::Record::VhostDeleted(name)) => {
            catalog.topology.vhost(name).iter().flat_map(|vhost| vhost.queues()).map(|queue| queue.id.0).collect()
        }
        _ => Vec::new(),
    }
}
