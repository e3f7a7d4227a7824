//! Refuses producers before the disk is full, so that everything else still has room to work.
//!
//! Each shard spends from an allowance, which is its share of what was free at the last look, and looks again when
//! half of it is gone.

use std::cell::Cell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use tokio::sync::Notify;

use super::{Shard, Shared};
use crate::disk::{DiskError, Space, Volume};
use crate::log::AppendError;

/// What one shard tells the others.
#[derive(Default)]
pub(crate) struct Gauges {
    journal_bytes: AtomicU64,
    segment_bytes: AtomicU64,
    /// The segment that compaction is writing.
    draft_bytes: AtomicU64,
    /// Segments that wait to be removed.
    pub doomed_bytes: AtomicU64,
    /// Acknowledged bytes whose segments have no space for them yet.
    owed_bytes: AtomicU64,
    free_bytes: AtomicU64,
    allowed_bytes: AtomicU64,
}

impl Gauges {
    pub fn set_draft_bytes(&self, bytes: u64) {
        self.draft_bytes.store(bytes, Relaxed);
    }
}

/// The data directory's use of its disk, as of the last look.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    pub used_bytes: u64,
    pub free_bytes: u64,
    /// Whether producers are being refused.
    pub is_full: bool,
}

impl Shared {
    fn total(&self, gauge: impl Fn(&Gauges) -> &AtomicU64) -> u64 {
        self.links.iter().map(|link| gauge(&link.usage).load(Relaxed)).sum()
    }

    fn under_cap(&self) -> u64 {
        self.settings.disk_bytes.map_or(u64::MAX, |cap| cap.saturating_sub(self.usage().used_bytes))
    }

    /// Tops up the spare, and measures what is left. It blocks.
    fn look_at_disk(&self, volume: &Volume) -> Result<Space, DiskError> {
        let (space, before) = (volume.space(self.directory.root())?, self.spare.bytes());
        let reserve = self.settings.tuning.reserve_bytes * self.links.len() as u64;
        // Whatever a restart must write, to segments and to new journals, is in the journals now.
        let target = self.total(|usage| &usage.journal_bytes) + reserve / 2;
        let kept = reserve / 8 + self.total(|usage| &usage.owed_bytes);
        match self.spare.fill(volume, target, space.free_bytes.min(self.under_cap()).saturating_sub(kept)) {
            // A quota does not show in the free space.
            Err(error) if error.is_out_of_space() => Ok(Space { free_bytes: 0, ..space }),
            Ok(()) if self.spare.bytes() == before => Ok(space),
            // After any other failure the next look tries again.
            _ => volume.space(self.directory.root()),
        }
    }

    pub fn usage(&self) -> Usage {
        Usage {
            used_bytes: self.total(|usage| &usage.journal_bytes)
                + self.total(|usage| &usage.segment_bytes)
                + self.total(|usage| &usage.draft_bytes)
                + self.total(|usage| &usage.doomed_bytes)
                + self.spare.bytes(),
            free_bytes: self.links[0].usage.free_bytes.load(Relaxed),
            is_full: self.total(|usage| &usage.allowed_bytes) == 0,
        }
    }
}

#[derive(Default)]
pub(super) struct Allowance {
    granted: Cell<u64>,
    left: Cell<u64>,
    /// The size of the disk, or the limit on its use.
    disk_bytes: Cell<u64>,
    pub running_low: Notify,
    was_full: Cell<bool>,
    reported_ms: Cell<Option<i64>>,
}

impl Shard {
    pub(super) fn spend_space(&self, bytes: u64) -> Result<(), AppendError> {
        if self.is_out_of_space() {
            return Err(AppendError::Full);
        }
        // A byte may need room in the journal as well as in its segment.
        self.charge_space(2 * bytes);
        Ok(())
    }

    pub(super) fn charge_space(&self, bytes: u64) {
        let (before, half) = (self.space.left.get(), self.space.granted.get() / 2);
        self.space.left.set(before.saturating_sub(bytes));
        if before > half && self.space.left.get() <= half {
            self.space.running_low.notify_one();
        }
    }

    pub(super) fn note_journal_bytes(&self, bytes: u64) {
        if self.link().usage.journal_bytes.swap(bytes, Relaxed) != bytes {
            self.space.running_low.notify_one();
        }
    }

    /// For when the disk turns out to be full after all: refuses producers, and frees some of the spare, a little
    /// at a time in case whatever filled the disk wants more. False if none is left.
    pub(super) async fn draw_on_spare(&self) -> bool {
        self.space.granted.set(0);
        self.space.left.set(0);
        self.throttle();
        let shared = self.shared.clone();
        let job = self.disk.run(move |volume| shared.spare.release(volume, shared.settings.tuning.reserve_bytes / 32));
        job.await.unwrap_or(false)
    }

    pub(super) fn share_of_disk(&self) -> u64 {
        self.space.disk_bytes.get() / self.shared.links.len() as u64
    }

    pub(super) fn is_out_of_space(&self) -> bool {
        self.space.left.get() == 0
    }

    pub(super) fn is_short_of_space(&self) -> bool {
        self.space.granted.get() < self.shared.settings.tuning.reserve_bytes
    }

    /// Whether that much can go to preallocation without bringing a refusal noticeably closer.
    pub(super) fn can_spare(&self, bytes: u64) -> bool {
        !self.is_short_of_space() && self.space.left.get() / 8 > bytes
    }

    /// Whether compaction may write `more`, which brings its draft to `size`. It may use half of the reserve, since
    /// it gives back more than it takes.
    pub(super) async fn claim_for_draft(&self, size: u64, more: u64) -> Result<bool, DiskError> {
        let (shared, root) = (&self.shared, self.shared.directory.root().to_owned());
        let free = self.disk.run(move |volume| volume.space(&root)).await?.free_bytes;
        let reserve = shared.settings.tuning.reserve_bytes * shared.links.len() as u64;
        let fits = free.min(shared.under_cap()) >= more + reserve / 2 + shared.total(|usage| &usage.owed_bytes);
        if fits {
            self.link().usage.set_draft_bytes(size);
            self.charge_space(more);
        }
        Ok(fits)
    }

    pub(super) async fn measure_space(&self) -> Result<(), DiskError> {
        let (mut allocated, mut owed) = (0, 0);
        for slot in self.logs.borrow().values() {
            for segment in &slot.log.borrow().segments {
                let size = segment.summary.size;
                let has = segment.open.as_ref().map_or(size, |open| open.allocated.unwrap_or(open.written));
                (allocated, owed) = (allocated + has, owed + size.saturating_sub(has));
            }
        }
        let (shared, usage, left_before) = (&self.shared, &self.link().usage, self.space.left.get());
        usage.segment_bytes.store(allocated, Relaxed);
        usage.owed_bytes.store(owed, Relaxed);
        let looker = shared.clone();
        let Space { total_bytes, free_bytes: free } = self.disk.run(move |volume| looker.look_at_disk(volume)).await?;
        self.space.disk_bytes.set(total_bytes.min(shared.settings.disk_bytes.unwrap_or(u64::MAX)));

        let shards = shared.links.len() as u64;
        let under_cap = shared.under_cap();
        let held_back = shared.settings.tuning.reserve_bytes * shards + shared.total(|usage| &usage.owed_bytes);
        let room = free.min(under_cap).saturating_sub(held_back);
        let granted = (room / shards).saturating_sub(left_before.saturating_sub(self.space.left.get()));
        self.space.granted.set(granted);
        self.space.left.set(granted);
        usage.free_bytes.store(free, Relaxed);
        usage.allowed_bytes.store(granted, Relaxed);
        self.throttle();

        if self.space.was_full.replace(room == 0) != (room == 0) && self.index == 0 {
            let root = shared.directory.root().display();
            match (room, free < under_cap) {
                (0, true) => tracing::warn!("{root}: the disk is nearly full; refusing producers until there is space"),
                (0, false) => tracing::warn!("{root}: at the --disk limit; refusing producers until there is space"),
                _ => tracing::info!("{root}: there is space again; accepting producers"),
            }
        }
        Ok(())
    }

    pub(super) fn report_shortage(&self, error: &DiskError) {
        const QUIET_MS: i64 = 60_000;
        let now_ms = self.shared.clock.steady();
        if self.space.reported_ms.get().is_none_or(|last| now_ms - last > QUIET_MS) {
            self.space.reported_ms.set(Some(now_ms));
            tracing::warn!("{error}; trying again");
        }
    }
}
