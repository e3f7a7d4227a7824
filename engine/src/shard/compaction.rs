//! Runs compaction: one log at a time, the dirtiest first, in short jobs off the shard.
//!
//! A new segment is made durable, takes the place of its sources in the log, and is named by an image; only when that
//! is proven do the sources go. After a crash at any step the log has one or the other, and the sweep removes the rest.

use std::cell::Cell;
use std::ops::{ControlFlow, Range};
use std::rc::Rc;
use std::sync::Arc;

use tokio::sync::Mutex;

use super::{Shard, Slot};
use crate::disk::{DiskError, Volume};
use crate::log::compact::{Draft, Keys, Plan, Scan, Sieve, Sifting, Visitor};
use crate::log::{Mark, SegmentId, Summary};
use crate::{Error, Stopped};

#[derive(Default)]
pub(super) struct Compaction {
    /// Held while a draft may have a file in the log's directory.
    pub drafting: Mutex<()>,
    retry_ms: Cell<i64>,
    /// It may hide values that later tombstones delete, so the log is left alone for as long as it has this segment.
    damaged: Cell<Option<SegmentId>>,
}

/// Why a step was given up.
enum Setback {
    /// Retention or a trim took a source away.
    Overtaken,
    NoRoom,
    Damaged(SegmentId, Error),
    Failed(Error),
    /// The log was deleted or is no longer to be compacted, or the engine is stopping.
    Ended,
}

impl From<Stopped> for Setback {
    fn from(_: Stopped) -> Self {
        Self::Ended
    }
}

impl From<DiskError> for Setback {
    fn from(error: DiskError) -> Self {
        Self::Failed(error.into())
    }
}

impl Shard {
    /// Must not start before the sweep has ended, which would take a draft for a stray.
    pub(super) async fn keep_compacting(self: Rc<Self>) {
        while !self.shared.failure.initialized() {
            let rate = |slot: Rc<Slot>| Some((self.plan(&slot)?.dirty_ratio, slot));
            let mut due: Vec<_> = self.slots().into_iter().filter_map(rate).collect();
            due.sort_by(|(a, _), (b, _)| b.total_cmp(a));
            if due.is_empty() {
                tokio::time::sleep(self.shared.settings.tuning.tick).await;
            }
            for (_, slot) in due {
                let Some(plan) = self.plan(&slot) else { continue };
                if let Err(setback) = self.compact(&slot, plan).await {
                    self.note_setback(&slot, setback);
                }
            }
        }
    }

    fn plan(&self, slot: &Slot) -> Option<Plan> {
        let (log, state) = (slot.log.borrow(), &slot.compaction);
        let plan = log.plan_compaction(self.shared.clock.wall())?;
        let is_damaged = state.damaged.get().is_some_and(|segment| log.has(segment));
        (!slot.deleted.get() && !is_damaged && self.shared.clock.steady() >= state.retry_ms.get()).then_some(plan)
    }

    fn note_setback(&self, slot: &Slot, setback: Setback) {
        let cause = match setback {
            Setback::Overtaken | Setback::Ended => return,
            Setback::Damaged(segment, error) => {
                slot.compaction.damaged.set(Some(segment));
                return tracing::error!("{error} Until then, this partition is not compacted.");
            }
            Setback::NoRoom => format!("{}: no room for a new segment", self.shared.directory.log(slot.id).display()),
            Setback::Failed(error) => error.to_string(),
        };
        tracing::warn!("{cause}; compaction will try again");
        slot.compaction.retry_ms.set(self.shared.clock.steady() + self.shared.settings.tuning.idle.as_millis() as i64);
    }

    async fn compact(self: &Rc<Self>, slot: &Rc<Slot>, plan: Plan) -> Result<(), Setback> {
        let sieve = Arc::new(Sieve { keys: self.note_keys(slot, plan.dirty).await?, expired: plan.expired });
        let (reach, outcome) =
            (sieve.reach(), self.rewrite_all(slot, sieve.reach(), Some(Sifting::new(sieve.clone()))).await);
        if outcome.is_ok() {
            slot.log.borrow_mut().finish_pass(&sieve, self.shared.clock.wall());
        }
        // Unmapping a large table takes a while.
        self.disk.run(move |_| drop(sieve)).await;
        outcome?;
        self.clone().save(slot.clone()).await?;
        // Only now is it known which segments came out small.
        self.rewrite_all(slot, reach, None).await
    }

    async fn note_keys(&self, slot: &Slot, dirty: Range<u64>) -> Result<Keys, Setback> {
        let secret = [self.shared.draw("keys", slot.id.0), self.shared.draw("more keys", slot.id.0)];
        let (offsets, bytes_max) = (dirty.clone(), self.shared.settings.compaction_keys_bytes());
        let aborts = slot.log.borrow().transactions.aborts(0..dirty.end);
        let mut keys = self.disk.run(move |_| Keys::new(offsets, bytes_max, secret, aborts)).await;
        while keys.noted().end < dirty.end {
            let offset = keys.noted().end;
            let segment = slot.log.borrow().closed_from(offset).next().copied();
            let segment = segment.filter(|segment| segment.base <= offset).ok_or(Setback::Overtaken)?;
            let from = self.with_index(slot, &segment, |index| index.around(&segment, offset).0).await;
            let flow;
            (keys, flow) = self.scan(slot, &segment, from.unwrap_or(segment.start_mark()), keys).await?;
            if flow.is_break() {
                break;
            }
        }
        Ok(keys)
    }

    /// Sifts the segments that overlap `offsets`, and merges the small ones.
    async fn rewrite_all(
        self: &Rc<Self>,
        slot: &Rc<Slot>,
        mut offsets: Range<u64>,
        mut sifting: Option<Sifting>,
    ) -> Result<(), Setback> {
        let mut outcome = Ok(());
        loop {
            // One segment at a time needs the least room.
            let bytes_max = if self.is_short_of_space() { 0 } else { slot.log.borrow().config.segment_bytes };
            let sources = slot.log.borrow().run_from(offsets.start, offsets.end, bytes_max);
            let Some(last) = sources.last() else { return outcome };
            match self.rewrite(slot, &sources, sifting.clone()).await {
                Ok(onward) => sifting = onward,
                Err(Setback::Overtaken) => continue,
                // A later segment may shrink enough to fit, and so make room for this one.
                Err(Setback::NoRoom) => {
                    sifting.iter_mut().for_each(Sifting::pass_over);
                    outcome = Err(Setback::NoRoom);
                }
                Err(setback) => return Err(setback),
            }
            offsets.start = last.end;
        }
    }

    /// Returns the sifting as it stands after these segments.
    async fn rewrite(
        self: &Rc<Self>,
        slot: &Rc<Slot>,
        sources: &[Summary],
        sifting: Option<Sifting>,
    ) -> Result<Option<Sifting>, Setback> {
        if let [only] = sources {
            let Some(survey) = sifting.clone() else { return Ok(None) };
            if let (onward, ControlFlow::Continue(())) = self.scan(slot, only, only.start_mark(), survey).await? {
                return Ok(Some(onward));
            }
        }
        let draft = Draft::new(self.shared.directory.clone(), slot.id, sources, sifting);
        let (id, drafting) = (draft.id(), slot.compaction.drafting.lock().await);
        let outcome = self.write_draft(slot, sources, draft).await.and_then(|(Draft { mut sifting, .. }, summary)| {
            let dropped =
                sifting.as_mut().map(|sifting| std::mem::take(&mut sifting.dropped_aborts)).unwrap_or_default();
            slot.log.borrow_mut().replace(sources, summary, &dropped).then_some(sifting).ok_or(Setback::Overtaken)
        });
        if outcome.is_err() {
            self.remove_files(vec![(id, 0)]).await;
        }
        self.link().usage.set_draft_bytes(0);
        drop(drafting);
        let onward = outcome?;
        self.clone().save(slot.clone()).await?;
        self.remove_segments(slot, sources.to_vec()).await?;
        Ok(onward)
    }

    async fn write_draft(
        &self,
        slot: &Slot,
        sources: &[Summary],
        mut draft: Draft,
    ) -> Result<(Draft, Summary), Setback> {
        for source in sources {
            let mut scan = self.start_scan(slot, source, source.start_mark());
            while scan.outcome().is_none() {
                (scan, draft) = self.advance(slot, source, scan, draft).await?;
                if draft.pending_bytes() >= self.shared.settings.tuning.compaction_slice_bytes {
                    (draft, ()) = self.store(draft, Draft::flush).await?;
                }
            }
        }
        self.store(draft, Draft::finish).await
    }

    async fn store<T: Send + 'static>(
        &self,
        mut draft: Draft,
        write: fn(&mut Draft, &Volume) -> Result<T, DiskError>,
    ) -> Result<(Draft, T), Setback> {
        if !self.claim_for_draft(draft.size(), draft.pending_bytes()).await? {
            return Err(Setback::NoRoom);
        }
        Ok(self.disk.run(move |volume| write(&mut draft, volume).map(|value| (draft, value))).await?)
    }

    fn start_scan(&self, slot: &Slot, segment: &Summary, from: Mark) -> Scan {
        Scan::new(self.shared.directory.segment(segment.id(slot.id)), from, segment.end_mark())
    }

    /// Also says whether the visitor broke off.
    async fn scan<V: Visitor>(
        &self,
        slot: &Slot,
        segment: &Summary,
        from: Mark,
        mut visitor: V,
    ) -> Result<(V, ControlFlow<()>), Setback> {
        let mut scan = self.start_scan(slot, segment, from);
        loop {
            (scan, visitor) = self.advance(slot, segment, scan, visitor).await?;
            if let Some(flow) = scan.outcome() {
                return Ok((visitor, flow));
            }
        }
    }

    async fn advance<V: Visitor>(
        &self,
        slot: &Slot,
        segment: &Summary,
        mut scan: Scan,
        mut visitor: V,
    ) -> Result<(Scan, V), Setback> {
        let (id, bytes) = (segment.id(slot.id), self.shared.settings.tuning.compaction_slice_bytes);
        let job = self.disk.run(move |volume| scan.advance(volume, bytes, &mut visitor).map(|()| (scan, visitor)));
        let outcome = job.await;
        let log = slot.log.borrow();
        match outcome {
            _ if slot.deleted.get() || !log.config.compacts || self.shared.failure.initialized() => Err(Setback::Ended),
            _ if !log.has(id) => Err(Setback::Overtaken),
            Err(error @ Error::Damaged(_)) => Err(Setback::Damaged(id, error)),
            outcome => outcome.map_err(Setback::Failed),
        }
    }
}
