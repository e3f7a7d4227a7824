//! Removes the files of segments and logs that a durable record has let go of.
//!
//! Freeing a gigabyte at once can hold up every write to the disk for half a second, above all where the file system
//! discards. So a shard removes one file at a time, cuts it down in steps, and leaves the disk alone in between.

use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::task::spawn_local;
use tokio::time::Instant;

use super::{Shard, Slot};
use crate::Stopped;
use crate::disk::{self, File};
use crate::log::{LogId, SegmentId, Summary};

const STEP_BYTES: u64 = 4 << 20;
/// A smaller file is not worth a pause.
const PACED_BYTES_MIN: u64 = 1 << 20;
/// A removal that has been waiting this long goes at full speed, so that removing always keeps up with writing.
const PATIENCE: Duration = Duration::from_secs(5);

impl Shard {
    /// Removes the files of segments that the log no longer has, once the record of that is durable.
    pub(super) async fn remove_segments(&self, slot: &Slot, segments: Vec<Summary>) -> Result<(), Stopped> {
        // The record is proven first. If its frame could still be taken for a torn one, recovery would miss the files.
        self.seal().await?;
        // Taking the turn waits out any write to them, and none can start afterwards. Removing a large file is slow,
        // so it happens outside the turn, where no commit waits for it.
        drop(slot.turn.lock().await);
        self.remove_files(segments.iter().map(|summary| (summary.id(slot.id), summary.size)).collect()).await;
        Ok(())
    }

    /// Each comes with its size, which counts as used until it has gone.
    pub(super) async fn remove_files(&self, segments: Vec<(SegmentId, u64)>) {
        let doomed_bytes = &self.link().usage.doomed_bytes;
        doomed_bytes.fetch_add(segments.iter().map(|(_, size)| size).sum(), Relaxed);
        let (hurry_at, _removing) = (Instant::now() + PATIENCE, self.removing.lock().await);
        for (segment, size) in segments {
            let (cached, directory) = (self.caches.forget(segment), self.shared.directory.clone());
            let job = self.disk.run(move |volume| {
                drop(cached);
                volume.remove(&directory.index(segment))?;
                let file = volume.detach(&directory.segment(segment))?;
                Ok(file.and_then(|file| Some((file.length().ok().filter(|&bytes| bytes >= PACED_BYTES_MIN)?, file))))
            });
            let outcome = match job.await {
                Ok(Some((length, file))) => self.free_gradually(file, length, hurry_at).await,
                outcome => outcome.map(drop),
            };
            doomed_bytes.fetch_sub(size, Relaxed);
            self.note_removal(outcome);
        }
    }

    async fn free_gradually(&self, file: File, mut length: u64, hurry_at: Instant) -> disk::Result<()> {
        while length > 0 {
            let (began, file) = (Instant::now(), file.clone());
            let hurries = began >= hurry_at || self.is_short_of_space();
            length = if hurries { 0 } else { length.saturating_sub(STEP_BYTES) };
            self.disk.run(move |_| file.set_length(length)).await?;
            if !hurries {
                // The shards together then take at most half of the disk's time.
                tokio::time::sleep(began.elapsed() * self.shared.links.len() as u32).await;
            }
        }
        Ok(())
    }

    /// Drops a log whose topic's deletion is durable.
    pub(super) fn delete_log(self: &Rc<Self>, log: LogId) {
        let Some(slot) = self.logs.borrow_mut().remove(&log) else { return };
        slot.deleted.set(true);
        slot.tell_watches(u64::MAX, |_| true);
        let shard = self.clone();
        spawn_local(async move {
            let _drafting = slot.compaction.drafting.lock().await;
            drop(slot.turn.lock().await);
            let segments = slot.log.borrow().segments.iter().map(|at| (at.summary.id(log), at.summary.size)).collect();
            shard.remove_files(segments).await;
            let (_permit, path) = (shard.admit_file_work().await, shard.shared.directory.log(log));
            shard.note_removal(shard.disk.run(move |volume| volume.remove_dir(&path)).await);
        });
    }

    pub(super) fn note_removal(&self, outcome: disk::Result<()>) {
        match outcome {
            Ok(()) => self.space.running_low.notify_one(),
            Err(error) => tracing::warn!("{error}; the next start will try again"),
        }
    }
}
