//! The engine's own state, kept as records in ordinary logs.
//!
//! Such a log is compacted by appending a snapshot of the whole state and trimming all that came before. That happens
//! when it has doubled, so its size, and the time to replay it, follow the state and not its history.

use std::cell::Cell;
use std::ops::Range;
use std::rc::Rc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{ReadError, Shard, Slot};
use crate::Error;
use crate::batch::{Builder, batches};
use crate::log::{Isolation, LogId};

const REPLAY_BYTES: u64 = 1 << 20;
const SNAPSHOT_BATCH_RECORDS: usize = 256;

pub(super) struct StateLog {
    slot: Rc<Slot>,
    snapshot_bytes: Cell<u64>,
    /// Bytes in the log from the last snapshot on.
    bytes: Cell<u64>,
}

/// Which of `logs` holds what has this name.
pub(super) fn log_for(name: &str, logs: Range<u64>) -> LogId {
    LogId(logs.start + u64::from(crc_fast::crc32_iscsi(name.as_bytes())) % (logs.end - logs.start))
}

/// Decodes the records in some whole batches of an internal log, and returns the offset after them.
pub fn decode_records<R: DeserializeOwned>(bytes: &[u8], mut apply: impl FnMut(R)) -> Option<u64> {
    let (mut scratch, mut end) = (Vec::new(), None);
    for batch in batches(bytes) {
        let batch = batch.ok()?;
        for record in batch.records(&mut scratch).ok()? {
            apply(postcard::from_bytes(record.ok()?.value?).ok()?);
        }
        end = Some(batch.header.end_offset());
    }
    end
}

impl StateLog {
    /// Replays the log through `apply`.
    pub async fn open<R: DeserializeOwned>(
        shard: &Shard,
        slot: Rc<Slot>,
        mut apply: impl FnMut(R),
    ) -> Result<Self, Error> {
        let unreadable =
            || Error::Unreadable { path: shard.shared.directory.log(slot.id), what: "a record cannot be decoded" };
        let bounds = slot.log.borrow().bounds;
        let mut offset = bounds.start;
        while offset < bounds.end {
            let fetched =
                shard.read(&slot, offset, REPLAY_BYTES, Isolation::Uncommitted).await.map_err(|error| match error {
                    ReadError::Failed(error) => error,
                    _ => unreadable(),
                })?;
            offset = decode_records(&fetched.into_bytes(), &mut apply).ok_or_else(unreadable)?;
        }
        let bytes = Cell::new(slot.log.borrow().size());
        Ok(Self { slot, snapshot_bytes: Cell::new(0), bytes })
    }

    pub fn is_durable(&self) -> bool {
        let log = self.slot.log.borrow();
        log.bounds.end == log.next_offset()
    }

    /// Appends the records as one batch, which a crash keeps or loses whole. It hurries no commit: waiting for it does.
    pub fn append<R: Serialize>(&self, shard: &Shard, records: impl IntoIterator<Item = R>) {
        let (mut batch, mut value, now_ms) = (Builder::default(), Vec::new(), shard.shared.clock.wall());
        for record in records {
            value.clear();
            value = postcard::to_extend(&record, value).expect("encoding into memory cannot fail");
            batch.push(now_ms, None, Some(&value), &[]);
        }
        if !batch.is_empty() {
            let size = batch.size() as u64;
            self.bytes.update(|bytes| bytes + size);
            self.slot.log.borrow_mut().push(batch.finish_valid(), now_ms);
            shard.enlist_lazily(&self.slot, size);
        }
    }

    /// `snapshot` must reflect every record appended so far.
    pub fn compact_if_due<R: Serialize>(&self, shard: &Rc<Shard>, snapshot: impl Iterator<Item = R>) {
        if self.bytes.get() < shard.shared.settings.tuning.snapshot_bytes.max(2 * self.snapshot_bytes.get()) {
            return;
        }
        self.slot.log.borrow_mut().roll();
        let start = self.slot.log.borrow().next_offset();
        self.bytes.set(0);
        let mut snapshot = snapshot.peekable();
        while snapshot.peek().is_some() {
            self.append(shard, snapshot.by_ref().take(SNAPSHOT_BATCH_RECORDS));
        }
        self.snapshot_bytes.set(self.bytes.get());
        let (owner, slot) = (shard.clone(), self.slot.clone());
        shard.after_commit(move || owner.trim_slot(&slot, start));
    }
}
