//! Moves bytes from memory into segment files: directly within a commit, and in the background after one.
//!
//! A file gets whole blocks, in order, and each block once, so a torn write can only touch bytes that the journal
//! still has or that nobody was promised. The last block is padded when the segment closes, and then trimmed.

use std::rc::Rc;
use std::time::Duration;

use super::{Shard, Slot};
use crate::Stopped;
use crate::disk::{self, Access, BLOCK, Buffer, DiskError, Durability, File, block_ceil, block_floor};
use crate::log::{Open, SegmentId, Source, Summary};

const SHORTAGE_PAUSE: Duration = Duration::from_millis(200);

impl Slot {
    /// `None` if the segment has closed or gone.
    fn with_open<T>(&self, base: u64, look: impl FnOnce(&Summary, &mut Open) -> T) -> Option<T> {
        let mut log = self.log.borrow_mut();
        log.open_at(base).filter(|_| !self.deleted.get()).map(|(summary, open)| look(summary, open))
    }
}

impl Shard {
    /// A commit's part in a segment: makes the bytes below `end` durable there.
    pub(super) async fn write_direct(
        self: Rc<Self>,
        slot: Rc<Slot>,
        file: File,
        base: u64,
        end: u64,
    ) -> Result<(), Stopped> {
        let _turn = slot.turn.lock().await;
        self.write_blocks(&slot, &file, base, end, true).await.map_err(|error| self.fail(error))
    }

    pub(super) fn write_in_background_if_due(self: &Rc<Self>, slot: &Rc<Slot>) {
        let tuning = &self.shared.settings.tuning;
        let is_due = || {
            let mut log = slot.log.borrow_mut();
            let (active, size_max, unsettled_bytes) = (log.active().base, log.config.segment_bytes, log.ledger.bytes);
            let (summary, open) = log.open_segments().next().expect("the active segment is open");
            // A shallow queue's segments will most likely be settled before a checkpoint asks for them.
            if slot.id.queue().is_some() && open.allocated.is_none() && unsettled_bytes < 16 * tuning.write_bytes {
                return false;
            }
            let waiting = block_floor(open.committed).saturating_sub(open.written);
            let wants_room = summary.size >= tuning.direct_bytes
                && self.allocation_wanted(summary.size, size_max, open.allocated).is_some();
            if summary.base == active {
                waiting >= self.write_behind_bytes() || wants_room
            } else {
                open.committed == summary.size
            }
        };
        if !slot.write_queued.get() && !slot.deleted.get() && is_due() {
            slot.write_queued.set(true);
            let (shard, slot) = (self.clone(), slot.clone());
            tokio::task::spawn_local(async move {
                if shard.write_log(&slot, None).await.is_ok() {
                    slot.write_queued.set(false);
                    shard.write_in_background_if_due(&slot);
                }
            });
        }
    }

    /// Writes what is committed, and closes the segments that are complete.
    /// With `sync`, a base offset and a position, it also makes that much of that segment durable.
    pub(super) async fn write_log(&self, slot: &Rc<Slot>, sync: Option<(u64, u64)>) -> Result<(), Stopped> {
        while let Err(error) = self.try_write_log(slot, sync).await {
            self.outlast(error).await?;
        }
        Ok(())
    }

    /// Waits a little for space or descriptors, which is safe because the journal has the data. Other errors are final.
    pub(super) async fn outlast(&self, error: DiskError) -> Result<(), Stopped> {
        if !error.is_shortage() || self.shared.failure.initialized() {
            return Err(self.fail(error));
        }
        if !(error.is_out_of_space() && self.draw_on_spare().await) {
            self.report_shortage(&error);
            tokio::time::sleep(SHORTAGE_PAUSE).await;
        }
        Ok(())
    }

    async fn try_write_log(&self, slot: &Rc<Slot>, sync: Option<(u64, u64)>) -> disk::Result<()> {
        let _permits = self.admit_write(slot).await;
        let _turn = slot.turn.lock().await;
        let bases: Vec<_> = slot.log.borrow_mut().open_segments().map(|(summary, _)| summary.base).collect();
        let (size_max, mut may_close) = (slot.log.borrow().config.segment_bytes, true);
        for &base in &bases {
            let must_sync = sync.filter(|(synced_base, _)| *synced_base == base).map(|(_, position)| position);
            let plan = slot.with_open(base, |summary, open| {
                let closes = may_close && Some(&base) != bases.last() && open.committed == summary.size;
                let end = block_floor(open.committed).max(must_sync.unwrap_or(0));
                let allocation = match closes {
                    true => Some(block_ceil(summary.size)).filter(|&end| open.allocated < Some(end)),
                    false => self.allocation_wanted(summary.size, size_max, open.allocated),
                };
                // With nothing to write, an idle log stays without a file or a descriptor.
                let is_needed = closes
                    || end > open.written
                    || must_sync > Some(open.synced)
                    || (sync.is_none() && allocation.is_some());
                (summary.id(slot.id), closes, end, allocation, is_needed)
            });
            let Some((id, closes, end, allocation, is_needed)) = plan else { continue };
            may_close = closes;
            if !is_needed {
                self.retire_pages(slot, base, end, 0);
                continue;
            }
            let file = self.prepare(slot, id, allocation).await?;
            if closes {
                self.close(slot, &file, id).await?;
            } else {
                self.write_blocks(slot, &file, base, end, must_sync.is_some()).await?;
            }
        }
        Ok(())
    }

    /// The length that a segment's file should grow to, if any. It starts at nothing and grows with use, up to the
    /// most that the segment can hold. Each step costs a trip to another thread, so a small file takes large ones.
    fn allocation_wanted(&self, size: u64, size_max: u64, allocated: Option<u64>) -> Option<u64> {
        let needed = block_floor(size);
        let ahead = block_floor((3 * size).min(self.shared.settings.tuning.preallocate_bytes_max));
        let ahead = if self.can_spare(ahead) { ahead } else { 0 };
        let most = block_ceil(size_max).max(needed);
        (allocated.unwrap_or(0) < most.min(needed + ahead.min(needed) / 2)).then_some(most.min(needed + ahead))
    }

    /// Opens a segment's file for writing, and extends it to `allocation`.
    async fn prepare(&self, slot: &Slot, id: SegmentId, allocation: Option<u64>) -> disk::Result<File> {
        let (allocated, written) =
            slot.with_open(id.base, |_, open| (open.allocated, open.written)).unwrap_or_default();
        let directory = self.shared.directory.log(id.log);
        if allocated.is_none() {
            let directory = directory.clone();
            self.disk.run(move |volume| volume.make_dir(&directory)).await?;
        }
        let file = self.file(id, Access::Direct).await?;
        if allocated.is_some() && allocation.is_none() {
            return Ok(file);
        }
        let (target, from) = (file.clone(), allocated.unwrap_or(written));
        let to = allocation.unwrap_or(0).max(from);
        self.charge_space(to - from);
        let job = self.disk.run(move |volume| {
            if allocated.is_none() {
                // Whatever an earlier run left past this point must be gone for good before anything is written
                // there, or after a torn write it could pass for the new data.
                if target.length()? != written {
                    target.set_length(written)?;
                }
                target.sync()?;
                volume.sync_dir(&directory)?;
            }
            if to > from { target.allocate(from..to) } else { Ok(()) }
        });
        job.await?;
        slot.with_open(id.base, |_, open| open.allocated = Some(to));
        Ok(file)
    }

    async fn write_blocks(&self, slot: &Rc<Slot>, file: &File, base: u64, end: u64, sync: bool) -> disk::Result<()> {
        let plan = slot
            .with_open(base, |_, open| (open.written, open.synced, open.tail.cut(open.written..end.max(open.written))));
        let Some((written, synced, pieces)) = plan else { return Ok(()) };
        let end = end.max(written);
        let in_one = sync && synced == written;
        if end > written {
            self.disk
                .write(file, written, pieces, if in_one { Durability::Stable } else { Durability::Cached })
                .await?;
        }
        if sync && !in_one {
            self.disk.sync(file).await?;
        }
        slot.with_open(base, |_, open| (open.written, open.synced) = (end, if sync { end } else { synced }));
        self.retire_pages(slot, base, end, end - written);
        Ok(())
    }

    async fn close(&self, slot: &Slot, file: &File, id: SegmentId) -> disk::Result<()> {
        let plan = slot.with_open(id.base, |summary, open| {
            let mut pieces = open.tail.cut(open.written..block_floor(summary.size));
            let mut last = Buffer::with_capacity(BLOCK as usize);
            open.tail.parts(block_floor(summary.size)..summary.size).for_each(|part| last.extend_from_slice(part));
            last.pad();
            pieces.push(last.freeze());
            (open.written, summary.size, pieces, open.index.encode(summary))
        });
        let Some((written, size, pieces, index)) = plan else { return Ok(()) };
        self.disk.write(file, written, pieces, Durability::Cached).await?;
        let (file, index_path) = (file.clone(), self.shared.directory.index(id));
        let job = self.disk.run(move |volume| {
            file.set_length(size)?;
            file.sync()?;
            // An index that is missing or torn is rebuilt when it is needed.
            let _ = volume.write(&index_path, index);
            Ok(())
        });
        job.await?;
        slot.log.borrow_mut().close(id.base);
        self.caches.forget(id);
        Ok(())
    }

    /// Gives back the space that an earlier run gave to an active segment which this run has not written to.
    pub(super) async fn deallocate_leftover(&self, slot: &Slot) -> disk::Result<()> {
        let _turn = slot.turn.lock().await;
        let id = slot.log.borrow().active().id(slot.id);
        let untouched = slot.with_open(id.base, |_, open| open.allocated.is_none().then_some(open.written));
        let (Some(written), path) = (untouched.flatten(), self.shared.directory.segment(id)) else { return Ok(()) };
        let job = self.disk.run(move |volume| match Source::open(volume, &path)?.file {
            Some(file) if file.length()? > written => volume.open(&path, Access::Write)?.set_length(written),
            _ => Ok(()),
        });
        job.await
    }

    /// Gives back the space that an active segment has been given ahead of its data.
    pub(super) async fn deallocate(&self, slot: &Slot) -> disk::Result<()> {
        let _turn = slot.turn.lock().await;
        let id = slot.log.borrow().active().id(slot.id);
        // A commit may already have decided on a direct write to the blocks that it has framed.
        let shrink = |_: &Summary, open: &mut Open| {
            let needed = block_floor(open.framed).max(open.written);
            open.allocated.as_mut().filter(|allocated| **allocated > needed).map(|allocated| {
                *allocated = needed;
                needed
            })
        };
        let Some(length) = slot.with_open(id.base, shrink).flatten() else { return Ok(()) };
        let file = self.file(id, Access::Direct).await?;
        self.disk.run(move |_| file.set_length(length)).await
    }
}
