//! Group commit. A commit is whatever arrived while the last one was in flight. Only what holds nobody up waits longer.
//!
//! A commit is one journal frame, plus a direct write for each segment that has much to write. It counts when all of
//! them are durable. Only then do readers see its records and producers get their answers.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::{Notify, oneshot};
use tokio::task::{JoinHandle, spawn_local};

use super::checkpoint::Checkpoints;
use super::{Shard, Slot, join};
use crate::Stopped;
use crate::batch::{Owner, Valid};
use crate::disk::{Access, block_floor};
use crate::journal::{Append, Entry, FrameBuilder, Writer};
use crate::log::{AppendError, Isolation, LogId};
use crate::txn::Joining;

/// Beyond this many in one commit, segments go through the journal, which bounds its syncs.
const DIRECT_SEGMENTS_MAX: usize = 32;
const ENTRY_HEAD_BYTES: usize = 48;
/// The witness hears of every seal, and of one commit in this many.
const WITNESS_COMMITS: u64 = 256;
/// How long a shard is idle before it writes an empty frame, to prove the last commit finished.
const SEAL_AFTER: Duration = Duration::from_millis(50);
/// How long an answer may be put off for a client that goes on without it.
const LINGER: Duration = Duration::from_millis(1);

/// Dropped without being called if the commit fails.
type Waiter = Box<dyn FnOnce()>;

#[derive(Default)]
struct Pending {
    dirty: Vec<Rc<Slot>>,
    entries: Vec<(Entry, Bytes)>,
    /// The most that they take in a frame.
    entry_bytes: usize,
    waiters: Vec<Waiter>,
    /// Whether to commit now, even an empty frame. What nobody waits for rides with the next commit that is due.
    is_due: bool,
}

impl Pending {
    fn has_work(&self) -> bool {
        self.is_due || !self.dirty.is_empty()
    }
}

#[derive(Default)]
pub(super) struct Commits {
    next: RefCell<Pending>,
    /// The waiters of the commit in flight, if there is one.
    in_flight: RefCell<Option<Vec<Waiter>>>,
    work: Notify,
    lingering: Notify,
    /// Producers' bytes that wait for the next commit.
    pub waiting_bytes: Cell<u64>,
    /// Those that went into the latest, and how many logs it had.
    pub taken_bytes: Cell<u64>,
    pub taken_logs: Cell<u64>,
    count: Cell<u64>,
    sealed: Cell<u64>,
    unsealed: Notify,
    pub checkpoints: Checkpoints,
}

impl Commits {
    pub fn wake(&self) {
        self.work.notify_one();
    }

    pub fn force(&self) {
        if !std::mem::replace(&mut self.next.borrow_mut().is_due, true) {
            self.wake();
        }
    }

    pub fn add(&self, entry: Entry, payload: Bytes) {
        self.force();
        let mut next = self.next.borrow_mut();
        next.entry_bytes += ENTRY_HEAD_BYTES + payload.len();
        next.entries.push((entry, payload));
    }

    pub fn entry_bytes(&self) -> usize {
        self.next.borrow().entry_bytes
    }
}

/// A commit whose frame is built and whose direct writes have started.
struct Commit {
    frame: FrameBuilder,
    appends: Vec<(Rc<Slot>, Append)>,
    direct: Vec<JoinHandle<Result<(), Stopped>>>,
    /// What it adds to the work of a restart.
    weight: u64,
}

impl Shard {
    /// Appends to topics' logs. The batches are not durable, nor visible, until the next commit has finished.
    pub fn append_many(
        &self,
        batches: Vec<(LogId, Valid)>,
        transaction: Option<(Owner, Joining)>,
    ) -> Vec<Result<crate::Appended, AppendError>> {
        let now_ms = self.shared.clock.wall();
        let outcomes = batches.into_iter().map(|(log, batch)| self.append(log, batch, transaction, now_ms)).collect();
        self.throttle();
        outcomes
    }

    fn append(
        &self,
        log: LogId,
        batch: Valid,
        transaction: Option<(Owner, Joining)>,
        now_ms: i64,
    ) -> Result<crate::Appended, AppendError> {
        let slot = self.slot(log).ok_or(AppendError::Unknown)?;
        if slot.damaged.is_some() {
            return Err(AppendError::Damaged);
        }
        let size = batch.header.size() as u64;
        self.spend_space(size)?;
        let offset = slot.log.borrow_mut().append(batch, transaction, now_ms)?;
        self.enlist(&slot);
        self.commits.waiting_bytes.update(|bytes| bytes + size);
        Ok(crate::Appended { offset, start: slot.log.borrow().bounds.start })
    }

    /// Has the next commit look at a log, which has grown or rolled.
    pub(super) fn enlist(&self, slot: &Rc<Slot>) {
        if !slot.dirty.replace(true) {
            self.commits.next.borrow_mut().dirty.push(slot.clone());
        }
        self.commits.force();
    }

    /// The same for a change, of so many bytes, that can wait for a commit that is made anyway, or for a quiet moment.
    pub(super) fn enlist_lazily(&self, slot: &Rc<Slot>, bytes: u64) {
        if !slot.dirty.replace(true) {
            self.commits.next.borrow_mut().dirty.push(slot.clone());
            self.commits.unsealed.notify_one();
        }
        self.commits.waiting_bytes.update(|waiting| waiting + bytes);
        if self.commits.waiting_bytes.get() >= self.shared.settings.tuning.write_bytes {
            self.commits.force();
            self.throttle();
        }
    }

    /// Calls `then` once everything done on this shard so far is durable, or drops it if that will never be.
    pub fn after_commit(&self, then: impl FnOnce() + 'static) {
        if self.commits.next.borrow().has_work() {
            self.commits.force();
        }
        self.after_lazy_commit(then);
    }

    /// The same, but gives others [`LINGER`] to share the sync.
    pub(super) fn after_unhurried_commit(&self, then: impl FnOnce() + 'static) {
        self.commits.lingering.notify_one();
        self.after_lazy_commit(then);
    }

    /// The same, without hurrying what can wait.
    pub(super) fn after_lazy_commit(&self, then: impl FnOnce() + 'static) {
        if self.shared.failure.initialized() {
            return;
        }
        if self.commits.next.borrow().has_work() {
            return self.commits.next.borrow_mut().waiters.push(Box::new(then));
        }
        if let Some(waiters) = &mut *self.commits.in_flight.borrow_mut() {
            return waiters.push(Box::new(then));
        }
        then();
    }

    pub async fn committed(&self) -> Result<(), Stopped> {
        let (done, outcome) = oneshot::channel();
        self.after_commit(move || _ = done.send(()));
        outcome.await.map_err(|_| Stopped)
    }

    /// Commits what is pending, and then a frame that proves it.
    pub async fn seal(&self) -> Result<(), Stopped> {
        self.committed().await?;
        self.commits.force();
        self.committed().await
    }

    pub(super) fn start_committing(self: &Rc<Self>, mut journal: Writer) {
        let shard = self.clone();
        spawn_local(async move {
            while !shard.shared.failure.initialized() {
                if !shard.commits.next.borrow().is_due {
                    shard.commits.work.notified().await;
                } else if shard.commit(&mut journal).await.is_err() {
                    break;
                }
            }
            drop((shard.commits.next.take(), shard.commits.in_flight.take()));
            shard.throttle();
        });
        spawn_local(self.clone().end_lingering());
        spawn_local(self.clone().seal_when_idle());
    }

    async fn commit(self: &Rc<Self>, journal: &mut Writer) -> Result<(), Stopped> {
        let started = tokio::time::Instant::now();
        let ends_checkpoint = self.advance_checkpoint(journal);
        let Pending { dirty, entries, entry_bytes, waiters, .. } = self.commits.next.take();
        self.commits.in_flight.replace(Some(waiters));
        self.commits.taken_logs.set(dirty.len() as u64);
        self.commits.taken_bytes.set(self.commits.waiting_bytes.take());
        self.throttle();

        let mut commit = self.gather(dirty, entry_bytes);
        for (entry, payload) in entries {
            commit.frame.push(entry, payload.len(), [&payload[..]]);
        }
        let is_seal = commit.frame.is_empty();
        while let Err(error) = journal.reserve(&commit.frame, |ahead| self.can_spare(ahead)).await {
            self.outlast(error).await?;
        }
        self.note_journal_bytes(journal.allocated_bytes());
        journal.write(commit.frame).await.map_err(|error| self.fail(error))?;
        join(commit.direct).await?;
        if self.shared.failure.initialized() {
            return Err(Stopped);
        }

        if is_seal || self.commits.count.get().is_multiple_of(WITNESS_COMMITS) {
            journal.tell_witness().await.map_err(|error| self.fail(error))?;
        }

        for (slot, append) in &commit.appends {
            self.reveal(slot, append);
        }
        self.note_commit(commit.weight, entry_bytes as u64, ends_checkpoint);
        self.commits.count.update(|count| count + 1);
        if is_seal {
            self.commits.sealed.set(self.commits.count.get());
        } else {
            self.link().commit_times.record(started.elapsed());
            self.commits.unsealed.notify_one();
        }
        self.commits.in_flight.take().into_iter().flatten().for_each(|waiter| waiter());
        Ok(())
    }

    /// Decides, for each segment that has grown, whether its bytes go straight to its file or into the frame.
    fn gather(self: &Rc<Self>, dirty: Vec<Rc<Slot>>, entry_bytes: usize) -> Commit {
        let (mut appends, mut direct, mut ranges, mut weight) = (Vec::new(), Vec::new(), Vec::new(), 0);
        for slot in dirty.iter().filter(|slot| !slot.deleted.get()) {
            slot.dirty.set(false);
            for (summary, open) in
                slot.log.borrow_mut().open_segments().filter(|(summary, open)| open.framed < summary.size)
            {
                let (id, blocks_end) = (summary.id(slot.id), block_floor(summary.size));
                let mut from = std::mem::replace(&mut open.framed, summary.size);
                // A commit never waits for a file to be created, opened or extended.
                if blocks_end >= from + self.shared.settings.tuning.direct_bytes
                    && open.allocated >= Some(blocks_end)
                    && direct.len() < DIRECT_SEGMENTS_MAX
                    && let Some(file) = self.caches.files.get(&(id, Access::Direct))
                {
                    direct.push(spawn_local(self.clone().write_direct(slot.clone(), file, id.base, blocks_end)));
                    // Checking these bytes after a crash is cheaper than rewriting journalled ones.
                    weight += (blocks_end - from) / 4;
                    from = blocks_end;
                }
                ranges.push(from..summary.size);
                appends.push((
                    slot.clone(),
                    Append { log: slot.id, base: id.base, size: summary.size, end_offset: summary.end },
                ));
            }
            // A roll with nothing after it still leaves a segment to close.
            self.write_in_background_if_due(slot);
        }

        let append_bytes: usize =
            ranges.iter().map(|range| ENTRY_HEAD_BYTES + (range.end - range.start) as usize).sum();
        let mut frame = FrameBuilder::with_capacity(append_bytes + entry_bytes);
        for ((slot, append), range) in appends.iter().zip(ranges) {
            let mut log = slot.log.borrow_mut();
            let (_, open) = log.open_at(append.base).expect("it was open a moment ago");
            frame.push(Entry::Append(*append), (range.end - range.start) as usize, open.tail.parts(range));
        }
        for slot in dirty.iter().filter(|slot| !slot.deleted.get()) {
            if let Some(note) = slot.log.borrow_mut().unjournalled.take().map(|note| note.encode()) {
                frame.push(Entry::Note(slot.id), note.len(), [&note[..]]);
            }
        }
        Commit { weight: weight + frame.size(), frame, appends, direct }
    }

    fn reveal(self: &Rc<Self>, slot: &Rc<Slot>, append: &Append) {
        let mut log = slot.log.borrow_mut();
        let stable = log.stable();
        log.bounds.end = append.end_offset;
        let is_stabler = log.stable() > stable;
        let (_, open) = log.open_at(append.base).expect("a segment stays open until it is committed");
        let grown = append.size - std::mem::replace(&mut open.committed, append.size);
        drop(log);
        slot.tell_watches(grown, |isolation| is_stabler || isolation == Isolation::Uncommitted);
        self.write_in_background_if_due(slot);
    }

    async fn end_lingering(self: Rc<Self>) {
        loop {
            self.commits.lingering.notified().await;
            tokio::time::sleep(LINGER).await;
            if !self.commits.next.borrow().waiters.is_empty() {
                self.commits.force();
            }
        }
    }

    async fn seal_when_idle(self: Rc<Self>) {
        loop {
            self.commits.unsealed.notified().await;
            let before = self.commits.count.get();
            tokio::time::sleep(SEAL_AFTER).await;
            let idle = before == self.commits.count.get() && self.commits.in_flight.borrow().is_none();
            if (idle && before != self.commits.sealed.get()) || self.commits.next.borrow().has_work() {
                self.commits.force();
            }
        }
    }
}
