//! The receiving end of feeds: lets parcels into queues and streams, each record once, and keeps the receipts.
//!
//! A receipt is journalled in the same commit as its messages. Those are not delivered before that commit: a crash
//! would otherwise bring one again that a worker has seen, with nothing to flag it.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use super::{Host, Input};
use crate::batch::Builder;
use crate::log::{AppendError, Ledger, LogId};
use crate::queue::{BATCH_BYTES, Fed, Load, Parcel, Refusal, Source};
use crate::shard::{Shard, Slot};

fn repeats(slot: Option<Rc<Slot>>, load: &Load) -> BTreeSet<u64> {
    slot.map(|slot| slot.log.borrow().ledger.fed.repeats(load.source, load.span())).unwrap_or_default()
}

/// For a queue or stream that has been deleted. The records are routed again, since another may have taken its place.
fn reroute(parcel: Parcel) {
    parcel.load.attempt.end("a queue has just been deleted");
}

impl Host {
    pub(super) fn turn_away(&self, parcel: Parcel, why: Refusal) {
        match why {
            Refusal::NotFound => reroute(parcel),
            why => drop(parcel.load.attempt.end(format!("queue {}: {why}", self.state.borrow().queue.name))),
        }
    }

    /// Has the loads of the parcels in line know that the queue is full. The first may have moved on since it last said so.
    fn hold_up(&self, has_moved: bool) {
        let (queue, mut parcels) = (&self.state.borrow().queue, self.parcels.borrow_mut());
        let tell = |parcel: &mut Parcel| {
            parcel.is_held_up = true;
            parcel.load.set_waiting(queue, parcel.entries.front().map(|entry| entry.0));
        };
        parcels.iter_mut().rev().take_while(|parcel| !parcel.is_held_up).for_each(tell);
        parcels.front_mut().filter(|_| has_moved).map(tell);
    }
}

impl Shard {
    pub fn take_parcel(self: &Rc<Self>, log: LogId, parcel: Parcel) {
        let Some((queue, _)) = log.queue() else { return self.append_parcel(log, parcel) };
        let Some(host) = self.host(queue) else { return reroute(parcel) };
        if let Some(why) = host.closed.get() {
            return host.turn_away(parcel, why);
        }
        host.parcels.borrow_mut().push_back(parcel);
        self.tell_queue(queue, Input::Look);
    }

    /// Lets in as much of the first parcel in line as fits. False if there is nothing more to do until there is room.
    pub(super) fn admit_parcel(self: &Rc<Self>, host: &Rc<Host>, now_ms: i64) -> bool {
        let Some(mut parcel) = host.parcels.borrow_mut().pop_front() else { return false };
        let load = parcel.load.clone();
        if self.is_out_of_space() {
            load.attempt.end(AppendError::Full.to_string());
        }
        if load.attempt.is_over() {
            return true;
        }
        if !std::mem::replace(&mut parcel.is_sifted, true) {
            let seen = host.slots.borrow().iter().flat_map(|(_, slot)| repeats(Some(slot.clone()), &load)).collect();
            sift(&mut parcel, &seen);
        }
        let message = |&(index, _): &(u32, u8)| &load.messages[index as usize];
        let count = host.state.borrow().room_for(parcel.entries.iter().map(|entry| message(entry).parts().body.len()));
        let mut admitted: Vec<_> = parcel.entries.drain(..count).collect();
        admitted.sort_by_key(|&(_, level)| level);
        for run in admitted.chunk_by(|a, b| a.1 == b.1) {
            let level = run[0].1;
            self.append_messages(host, level, run.iter().map(message), now_ms);
            let slot = host.slot(level).expect("a level with messages has a log");
            let end = self.note_receipt(&slot, load.source, run.iter().map(|entry| load.offsets[entry.0 as usize]));
            host.state.borrow_mut().withhold(level, end - run.len() as u64..end);
            let (shard, host) = (self.clone(), host.clone());
            self.after_commit(move || {
                host.state.borrow_mut().let_through(level, end);
                shard.tell_queue(host.id, Input::Look);
            });
        }
        if !parcel.entries.is_empty() {
            host.parcels.borrow_mut().push_front(parcel);
            host.hold_up(count > 0);
            return count > 0;
        }
        if parcel.is_held_up {
            load.set_waiting(&host.state.borrow().queue, None);
        }
        self.after_commit(move || drop(parcel.reply.send(())));
        true
    }

    /// The same for a partition of a stream, which is never full.
    fn append_parcel(&self, log: LogId, mut parcel: Parcel) {
        let (load, now_ms) = (parcel.load.clone(), self.shared.clock.wall());
        let Some(slot) = self.slot(log) else { return reroute(parcel) };
        sift(&mut parcel, &repeats(Some(slot.clone()), &load));
        while !parcel.entries.is_empty() {
            if load.attempt.is_over() {
                return;
            }
            let (mut batch, mut offsets) = (Builder::default(), Vec::new());
            while let Some((index, _)) = parcel.entries.pop_front_if(|_| batch.size() < BATCH_BYTES) {
                let trail = load.trails.get(&index).map(Vec::as_slice);
                load.messages[index as usize].parts().push_to_topic(&mut batch, trail, now_ms);
                offsets.push(load.offsets[index as usize]);
            }
            if let Err(error) = self.append_many(vec![(log, batch.finish_valid())], None).remove(0) {
                return drop(load.attempt.end(format!("a stream takes nothing: {error}")));
            }
            self.note_receipt(&slot, load.source, offsets.into_iter());
        }
        self.after_commit(move || drop(parcel.reply.send(())));
    }

    /// For records that have just been appended. Returns the log's end.
    fn note_receipt(&self, slot: &Slot, source: Source, offsets: impl Iterator<Item = u64>) -> u64 {
        let mut log = slot.log.borrow_mut();
        let end = log.next_offset();
        log.note(&Ledger::of_feeds(Fed::receipt(source, offsets, end)));
        self.queues.receipted.borrow_mut().insert(slot.id);
        end
    }

    /// Called at each tick: frees the parcels that their feeds have given up on.
    pub(super) fn drop_stale_parcels(self: &Rc<Self>, host: &Host) {
        let before = host.parcels.borrow().len();
        host.parcels.borrow_mut().retain(|parcel| !parcel.load.attempt.is_over());
        if host.parcels.borrow().len() < before {
            self.tell_queue(host.id, Input::Look);
        }
    }

    /// At each tick, drops the receipts that their feeds have durably passed. So a log has only those of a moment.
    pub(super) async fn keep_forgetting_receipts(self: Rc<Self>) -> Result<(), crate::Stopped> {
        let has_some = |slot: &Rc<Slot>| slot.log.borrow().ledger.fed.sources().next().is_some();
        self.queues.receipted.borrow_mut().extend(self.slots().into_iter().filter(has_some).map(|slot| slot.id));
        loop {
            tokio::time::sleep(self.shared.settings.tuning.tick).await;
            let slots: Vec<_> = self.queues.receipted.borrow().iter().filter_map(|&log| self.slot(log)).collect();
            let sources_of = |slot: &Rc<Slot>| Vec::from_iter(slot.log.borrow().ledger.fed.sources());
            let sources = Vec::from_iter(BTreeSet::from_iter(slots.iter().flat_map(sources_of)));
            let floors = self.engine().feed_floors(sources.clone()).await?;
            let floors = BTreeMap::from_iter(sources.into_iter().zip(floors));
            for slot in &slots {
                for source in sources_of(slot) {
                    slot.log.borrow_mut().ledger.fed.forget(source, floors.get(&source).copied().unwrap_or(0));
                }
                tokio::task::consume_budget().await;
            }
            self.queues.receipted.borrow_mut().retain(|&log| self.slot(log).as_ref().is_some_and(has_some));
        }
    }
}

fn sift(parcel: &mut Parcel, repeats: &BTreeSet<u64>) {
    if !repeats.is_empty() {
        parcel.entries.retain(|entry| !repeats.contains(&parcel.load.offsets[entry.0 as usize]));
    }
}
