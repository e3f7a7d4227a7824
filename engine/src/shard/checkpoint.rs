//! Checkpoints, which bound the journal, and with it memory and the time to restart.
//!
//! A checkpoint moves the journal to its other file, and then, a few logs at a time, syncs each log's segments and
//! journals its image. When all images are durable the first file is free. Commits go on throughout; if they fill
//! the new file before the checkpoint ends, producers wait.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::atomic::Ordering;

use super::{BACKGROUND_FILES, Shard, Slot, in_parallel};
use crate::Stopped;
use crate::disk::{BLOCK, block_floor};
use crate::journal::{Entry, Writer};

/// Beyond this, images wait for a later commit, so that no frame is as large as all of a shard's state.
const IMAGES_BYTES_MAX: usize = 1 << 20;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Phase {
    /// A run begins with a checkpoint.
    #[default]
    Starting,
    Saving,
    /// Every image is in the next commit or an earlier one.
    Saved,
    Idle,
}

#[derive(Default)]
pub(super) struct Checkpoints {
    phase: Cell<Phase>,
    /// What has been committed since the last one began.
    weight: Cell<u64>,
    began_ms: Cell<i64>,
    /// Whether anything has been appended since then.
    outdated: Cell<bool>,
    wanted: Cell<bool>,
}

impl Shard {
    /// Called before each commit. True if this commit ends a checkpoint.
    pub(super) fn advance_checkpoint(self: &Rc<Self>, journal: &mut Writer) -> bool {
        let state = &self.commits.checkpoints;
        match state.phase.get() {
            Phase::Idle if state.wanted.take() || self.is_journal_full() => {
                journal.switch();
                state.phase.set(Phase::Saving);
                state.weight.set(0);
                state.outdated.set(false);
                state.began_ms.set(self.shared.clock.steady());
                tokio::task::spawn_local(self.clone().checkpoint());
                false
            }
            Phase::Starting | Phase::Idle | Phase::Saving => false,
            Phase::Saved => {
                journal.retire_other();
                true
            }
        }
    }

    pub(super) fn note_commit(&self, weight: u64, entry_bytes: u64, ends_checkpoint: bool) {
        let state = &self.commits.checkpoints;
        // Compaction's images fill the journal too. A checkpoint's own do not count, or each could cause the next.
        let extra = if state.phase.get() == Phase::Idle { entry_bytes } else { 0 };
        state.weight.update(|total| total + weight + extra);
        if weight > BLOCK {
            state.outdated.set(true);
        }
        if ends_checkpoint {
            state.phase.set(Phase::Idle);
        }
        self.throttle();
    }

    /// So that a shard gone quiet gives back its memory, and restarts quickly.
    pub(super) fn checkpoint_if_stale(&self) {
        let state = &self.commits.checkpoints;
        let age_ms = self.shared.clock.steady() - state.began_ms.get();
        if state.outdated.get() && age_ms > self.shared.settings.tuning.idle.as_millis() as i64 {
            state.wanted.set(true);
            self.commits.force();
        }
    }

    fn is_journal_full(&self) -> bool {
        self.commits.checkpoints.weight.get() >= self.journal_bytes_max()
    }

    fn journal_bytes_max(&self) -> u64 {
        let settings = &self.shared.settings;
        // On a full disk the journal has to stay inside the reserve. It never shrinks, so it must not crowd a small one.
        let least = settings.tuning.reserve_bytes / 8;
        let cap = if self.is_short_of_space() { least } else { least.max(self.share_of_disk() / 64) };
        settings.checkpoint_bytes().min(cap)
    }

    /// Whether clients have to wait for the checkpoint that is under way.
    pub(super) fn is_checkpoint_urgent(&self) -> bool {
        match self.commits.checkpoints.phase.get() {
            Phase::Starting => true,
            Phase::Saving | Phase::Saved => self.is_journal_full(),
            Phase::Idle => false,
        }
    }

    /// Holds producers back while the disk is behind, and lets them go when it is not.
    pub(super) fn throttle(&self) {
        let behind = self.is_checkpoint_urgent() || self.commits.waiting_bytes.get() >= self.journal_bytes_max() / 4;
        // There is no sense in waiting for a refusal.
        let throttled = behind && !self.is_out_of_space() && !self.shared.failure.initialized();
        if self.link().throttled.swap(throttled, Ordering::AcqRel) && !throttled {
            self.link().unthrottled.notify_waiters();
        }
    }

    /// Returns once every log's image is durable.
    pub(super) async fn checkpoint(self: Rc<Self>) -> Result<(), Stopped> {
        let shard = self.clone();
        in_parallel(self.slots(), BACKGROUND_FILES, move |slot| shard.clone().save(slot)).await?;
        self.commits.checkpoints.phase.set(Phase::Saved);
        self.commits.force();
        self.committed().await
    }

    /// Puts a log's image into the next commit, once its files bear it out.
    pub(super) async fn save(self: Rc<Self>, slot: Rc<Slot>) -> Result<(), Stopped> {
        if let Some(remains) = &slot.damaged {
            remains.entries(slot.id).for_each(|(entry, payload)| self.commits.add(entry, payload));
            return Ok(());
        }
        if self.commits.entry_bytes() >= IMAGES_BYTES_MAX {
            self.committed().await?;
        }
        let _saving = slot.saving.lock().await;
        let (image, active, commits_first) = {
            let mut log = slot.log.borrow_mut();
            log.producers.expire(self.shared.clock.wall());
            if log.next_offset() == 0 {
                return Ok(());
            }
            (log.image().encode(), *log.active(), log.open_segments().count() > 1 || log.is_nearly_settled())
        };
        // A segment is closed or dropped only once all of it is durable.
        if commits_first {
            self.committed().await?;
        }
        // The image may still name what goes here, but the note that it is settled is in the same frame or an earlier one.
        if slot.id.queue().is_some() {
            self.drop_settled(&slot, true);
        }
        self.write_log(&slot, Some((active.base, block_floor(active.size)))).await?;
        if !slot.deleted.get() {
            self.commits.add(Entry::Image(slot.id), image);
        }
        Ok(())
    }
}
