//! Paces the writes that no commit waits for.
//!
//! A commit queues on the disk behind whatever is being written, and logs that fill evenly all fall due together.
//! So the background has about twice a commit's bytes under way: enough to keep up, and little when commits are small.

use tokio::sync::SemaphorePermit;

use super::{BACKGROUND_FILES, Shard, Slot};
use crate::disk::Access;

/// What work on a file takes at least, unless it is only a write to one that is open. That may take just one.
const FILE_PERMITS: u64 = 16;
pub(super) const PERMITS: u64 = FILE_PERMITS * BACKGROUND_FILES as u64;
/// Beyond this many in a commit, logs are written in smaller pieces.
const BUSY_LOGS: u64 = 64;

impl Shard {
    /// How much a log gathers before it is written. With many, all would otherwise be left for the checkpoint, which
    /// would then hold producers up.
    pub(super) fn write_behind_bytes(&self) -> u64 {
        let most = self.shared.settings.tuning.write_bytes;
        (BUSY_LOGS * most / self.commits.taken_logs.get().max(1)).clamp(most / 8, most)
    }

    pub(super) async fn admit_file_work(&self) -> SemaphorePermit<'_> {
        self.admit(FILE_PERMITS).await
    }

    pub(super) async fn admit_write(&self, slot: &Slot) -> SemaphorePermit<'_> {
        // Commits are small then only because producers are being held back.
        if self.is_checkpoint_urgent() {
            return self.admit_file_work().await;
        }
        self.admit(self.permits_to_write(slot)).await
    }

    fn permits_to_write(&self, slot: &Slot) -> u64 {
        let (mut log, under_way_max) = (slot.log.borrow_mut(), 2 * self.commits.taken_bytes.get());
        let bytes: u64 = log.open_segments().map(|(_, open)| open.committed.saturating_sub(open.written)).sum();
        let is_plain_write = log.open_segments().count() == 1
            && self.caches.files.get(&(log.active().id(slot.id), Access::Direct)).is_some();
        let share = PERMITS * bytes / under_way_max.max(self.shared.settings.tuning.write_bytes);
        share.clamp(if is_plain_write { 1 } else { FILE_PERMITS }, PERMITS)
    }

    async fn admit(&self, permits: u64) -> SemaphorePermit<'_> {
        self.background.acquire_many(permits as u32).await.expect("it is never closed")
    }
}
