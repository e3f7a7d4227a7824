//! What a shard does at each tick, and deleting: retention, trimming, and files that a crash left behind.
//!
//! A file is removed only after a durable record says that it is no longer needed.

use std::rc::Rc;

use bytes::Bytes;
use tokio::task::spawn_local;

use super::{ReadError, Shard, Slot};
use crate::journal::Entry;
use crate::log::{Bounds, LogId, SegmentId};

impl Shard {
    pub(super) fn start_upkeep(self: &Rc<Self>) {
        let shard = self.clone();
        spawn_local(async move {
            let mut ticks = tokio::time::interval(shard.shared.settings.tuning.tick);
            ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
            loop {
                tokio::select! {
                    biased;
                    _ = ticks.tick() => shard.tend(),
                    () = shard.space.running_low.notified() => {}
                }
                shard.measure_space().await.unwrap_or_else(|error| shard.report_shortage(&error));
            }
        });
        let shard = self.clone();
        spawn_local(async move {
            shard.clone().sweep().await;
            shard.keep_compacting().await;
        });
    }

    fn tend(self: &Rc<Self>) {
        let (now_ms, idle_ms) = (self.shared.clock.wall(), self.shared.settings.tuning.idle.as_millis() as i64);
        for slot in self.logs.borrow().values() {
            if slot.log.borrow().must_roll(now_ms) {
                slot.log.borrow_mut().roll();
                self.enlist(slot);
            }
            let log = slot.log.borrow();
            let (start, retained_from) = (log.bounds.start, log.retained_from(now_ms));
            let is_idle = now_ms - log.active().last_append_ms > idle_ms;
            let wastes_space = log.is_preallocated() && (is_idle || self.is_short_of_space());
            drop(log);
            if retained_from > start {
                self.trim_slot(slot, retained_from);
            } else if wastes_space && !slot.write_queued.replace(true) {
                let (shard, slot) = (self.clone(), slot.clone());
                spawn_local(async move {
                    if let Err(error) = shard.deallocate(&slot).await {
                        shard.report_shortage(&error);
                    }
                    slot.write_queued.set(false);
                });
            }
        }
        self.tend_queues();
        self.checkpoint_if_stale();
    }

    /// Deletes the records below `offset`, or all of them, as of the next commit.
    pub fn trim(self: &Rc<Self>, log: LogId, offset: Option<u64>) -> Result<Bounds, ReadError> {
        let slot = self.readable(log)?;
        let bounds = slot.log.borrow().bounds;
        let offset = offset.unwrap_or(bounds.end);
        if offset > bounds.end {
            return Err(ReadError::OutOfRange(bounds));
        }
        self.trim_slot(&slot, offset);
        Ok(slot.log.borrow().bounds)
    }

    pub(super) fn trim_slot(self: &Rc<Self>, slot: &Rc<Slot>, offset: u64) {
        if offset <= slot.log.borrow().bounds.start {
            return;
        }
        let dropped: Vec<_> = slot.log.borrow_mut().trim(offset).iter().map(|segment| segment.summary).collect();
        self.commits.add(Entry::Start { log: slot.id, offset }, Bytes::new());
        if !dropped.is_empty() {
            let (shard, slot) = (self.clone(), slot.clone());
            spawn_local(async move { shard.remove_segments(&slot, dropped).await });
        }
    }

    /// Finishes the removals that the last run did not, and removes segments that it never committed to.
    async fn sweep(self: Rc<Self>) {
        // As the catalog stood at start-up: a log made since may not have reached this shard yet.
        let (used, directory) = (self.shared.catalog().used_logs(), self.shared.directory.clone());
        let logs = self.disk.run(move |volume| directory.list_logs(volume)).await.unwrap_or_default();
        for log in logs.into_iter().filter(|&log| self.owns(log)) {
            let path = self.shared.directory.log(log);
            match self.slot(log) {
                Some(slot) if slot.damaged.is_none() => {
                    self.sweep_log(&slot).await;
                    if let Err(error) = self.deallocate_leftover(&slot).await {
                        tracing::warn!("{error}; the next start will try again");
                    }
                }
                None if used.contains(&log.family())
                    && !log.queue().is_some_and(|(queue, _)| self.hosts_queue(queue)) =>
                {
                    self.note_removal(self.disk.run(move |volume| volume.remove_dir(&path)).await)
                }
                _ => {}
            }
        }
    }

    async fn sweep_log(&self, slot: &Slot) {
        let path = self.shared.directory.log(slot.id);
        let names = self.disk.run(move |volume| volume.list(&path)).await.unwrap_or_default();
        let is_stray = |segment: &SegmentId| !slot.log.borrow().has(*segment);
        let strays: Vec<_> =
            names.iter().filter_map(|name| SegmentId::from_file_name(slot.id, name)).filter(is_stray).collect();
        // Some may have been trimmed only just now.
        if strays.is_empty() || self.seal().await.is_err() {
            return;
        }
        // The log may yet roll to one of these offsets, so look again, and keep the turn until they are gone.
        let _turn = slot.turn.lock().await;
        let directory = &self.shared.directory;
        let paths: Vec<_> = strays
            .into_iter()
            .filter(is_stray)
            .flat_map(|segment| [directory.index(segment), directory.segment(segment)])
            .collect();
        self.note_removal(self.disk.run(move |volume| paths.iter().try_for_each(|path| volume.remove(path))).await);
    }
}
