//! Everything that can be checked of a segment: its file, its batches, their records, and its index.

use std::path::Path;

use super::journals::read_if_there;
use super::{Fault, Found, Patched, StoredSegment};
use crate::batch::Batch;
use crate::catalog::{self, CATALOG_LOG, GROUP_LOGS, TRANSACTION_LOGS};
use crate::directory::Directory;
use crate::disk::{self, Volume};
use crate::log::{Index, LogId, Summary};
use crate::{decode_records, group, txn};

impl Found<'_> {
    /// Makes a fault of a batch whose records cannot be read. Those of an internal `log` are decoded as well.
    pub fn with_records_checked(self, path: &Path, log: Option<LogId>, scratch: &mut Vec<u8>) -> Self {
        let Self::Batch(position, batch) = self else { return self };
        let Err(cause) = check_records(&batch, log, scratch) else { return self };
        Self::Fault(Fault::at(path, position, cause).losing(batch.header.base_offset()..batch.header.end_offset()))
    }
}

fn check_records(batch: &Batch<'_>, log: Option<LogId>, scratch: &mut Vec<u8>) -> Result<(), String> {
    let mut allowed = batch.header.base_offset()..batch.header.end_offset();
    for record in batch.records(scratch).map_err(|cause| cause.to_string())? {
        let offset = record.map_err(|cause| cause.to_string())?.offset;
        if !allowed.contains(&offset) {
            return Err(format!("the record at offset {offset} is out of place"));
        }
        allowed.start = offset + 1;
    }
    let decoded = match log {
        Some(CATALOG_LOG) => decode_records(batch.bytes(), drop::<catalog::Record>),
        Some(log) if GROUP_LOGS.contains(&log.0) => decode_records(batch.bytes(), drop::<group::Record>),
        Some(log) if TRANSACTION_LOGS.contains(&log.0) => decode_records(batch.bytes(), drop::<txn::Record>),
        _ => return Ok(()),
    };
    decoded.map(drop).ok_or_else(|| "a record cannot be decoded".into())
}

impl StoredSegment {
    /// A fault if the file is missing or short.
    pub fn check_length(&self, volume: &Volume) -> disk::Result<Option<Fault>> {
        let (found, needed) = (Patched::open(volume, &self.path, &[])?.file_length(), self.stored_bytes);
        Ok((found.unwrap_or(0) < needed).then(|| match found {
            None => Fault::new(&self.path, "the file is missing"),
            Some(found) => Fault::at(&self.path, found, format!("the file ends here, and should have {needed} bytes")),
        }))
    }

    /// A fault if the index is not the one that the batches give. A missing one is none: indexes are not synced.
    pub fn check_index(
        &self,
        volume: &Volume,
        directory: &Directory,
        (summary, rebuilt): (&Summary, &Index),
    ) -> disk::Result<Option<Fault>> {
        let path = directory.index(self.id);
        let stored = read_if_there(volume, &path)?.filter(|bytes| !bytes.is_empty() && self.patches.is_empty());
        let is_wrong = stored.is_some_and(|bytes| Index::decode(&bytes, summary).as_ref() != Some(rebuilt));
        Ok(is_wrong.then(|| Fault::new(&path, "the index is damaged; it can be rebuilt, and no record is lost")))
    }

    /// Reads it all, and returns its summary and index if nothing is wrong with it.
    pub(super) fn check(
        &self,
        volume: &Volume,
        now_ms: i64,
        faults: &mut Vec<Fault>,
    ) -> disk::Result<Option<(Summary, Index)>> {
        let before = faults.len();
        faults.extend(self.check_length(volume)?);
        let (mut summary, mut index) =
            (Summary { revision: self.id.revision, ..Summary::empty(self.id.base) }, Index::default());
        let (mut scan, mut scratch) = (self.scan(volume)?, Vec::new());
        while let Some(found) = scan.step()? {
            match found.with_records_checked(&self.path, Some(self.id.log), &mut scratch) {
                Found::Batch(_, batch) => summary.add(&batch.header, &mut index, now_ms),
                Found::Fault(fault) => faults.push(fault),
            }
        }
        Ok((faults.len() == before).then_some((summary, index)))
    }
}
