//! A queue's logs: appending its messages, reading them back, and deleting them once they are settled.
//!
//! A queue that keeps up has small segments, which are settled and dropped while they are still only in memory and in
//! the journal. Any segment goes when all of it is settled, so a stuck message pins only its own.

use std::rc::Rc;

use bytes::Bytes;

use super::Host;
use crate::Error;
use crate::batch::{Builder, Records, Valid, batches};
use crate::catalog::TopicConfig;
use crate::log::{Isolation, Log, Segment};
use crate::message::{Message, Parts};
use crate::queue::{BATCH_BYTES, Place, Refusal, Stored};
use crate::shard::{ReadError, Seek, Shard, Slot};

/// The most that a queue keeps in memory ahead of its consumers.
const AHEAD_BYTES_MAX: usize = 8 << 20;
const RETRY_PAUSE: std::time::Duration = std::time::Duration::from_millis(200);

impl Host {
    pub(super) fn adopt(&self, level: u8, slot: Rc<Slot>) {
        let log = slot.log.borrow();
        self.state.borrow_mut().restore_level(level, &log.ledger, log.next_offset());
        if slot.damaged.is_some() {
            self.closed.set(Some(Refusal::Damaged));
        }
        self.slots.borrow_mut().push((level, slot.clone()));
    }

    pub(super) fn slot(&self, level: u8) -> Option<Rc<Slot>> {
        self.slots.borrow().iter().find(|(other, _)| *other == level).map(|(_, slot)| slot.clone())
    }
}

/// Appends `records`, which lie in `bytes`, to `out`.
fn unpack(bytes: &Bytes, records: Records<'_>, out: &mut Vec<Stored>) {
    out.extend(records.map_while(Result::ok).map(|record| {
        let message = Message::within(bytes, Parts::of_record(&record));
        Stored { offset: record.offset, entered_ms: record.timestamp, message }
    }));
}

impl Shard {
    pub(super) fn append_messages<'a>(
        self: &Rc<Self>,
        host: &Host,
        level: u8,
        messages: impl Iterator<Item = &'a Message> + Clone,
        now_ms: i64,
    ) {
        let slot = host.slot(level).unwrap_or_else(|| {
            let slot = Slot::new(Log::empty(host.id.log(level), TopicConfig::internal()), None);
            self.logs.borrow_mut().insert(slot.id, slot.clone());
            host.slots.borrow_mut().push((level, slot.clone()));
            slot
        });
        let mut messages = messages.peekable();
        while messages.peek().is_some() {
            // Measured first, because the batch's buffer is what loaded messages will keep alive.
            let (mut count, mut size) = (0, 0);
            for message in messages.clone() {
                (count, size) = (count + 1, size + message.size() + 32);
                if size >= BATCH_BYTES {
                    break;
                }
            }
            let (mut builder, mut body_bytes) = (Builder::with_capacity(size), 0);
            for parts in messages.by_ref().take(count).map(Message::parts) {
                parts.push_to_queue(&mut builder, now_ms);
                body_bytes += parts.body.len() as u64;
            }
            let mut batch = builder.finish_valid();
            let offset = self.append_to_queue(&slot, batch.clone(), body_bytes, now_ms);

            let mut state = host.state.borrow_mut();
            let has_room = state.has_consumers()
                && state.memory() < AHEAD_BYTES_MAX
                && self.queues.memory.get() < self.queue_memory_max() / 2;
            if state.grow(level, count as u64, body_bytes) && (has_room || state.memory() == 0) {
                let mut stored = Vec::with_capacity(count);
                batch.header.place(offset);
                unpack(&batch.body, batch.plain_records(), &mut stored);
                state.load(level, offset..offset + count as u64, stored);
            }
        }
    }

    fn append_to_queue(self: &Rc<Self>, slot: &Rc<Slot>, batch: Valid, body_bytes: u64, now_ms: i64) -> u64 {
        let (mut log, size) = (slot.log.borrow_mut(), batch.header.size() as u64);
        let least = self.shared.settings.tuning.write_bytes;
        // A segment that is nearly all settled ends early. Its memory is then soon reused, and no checkpoint writes it.
        if log.active().size >= (2 * log.ledger.bytes).clamp(least, 64 * least) || log.is_nearly_settled() {
            log.roll();
        }
        let offset = log.push(batch, now_ms).base_offset();
        let note = log.ledger.next_note(log.ledger.bytes + body_bytes);
        log.note(&note);
        drop(log);
        // Publishers are held back when the disk is full, rather than refused, and dead letters must still move.
        self.charge_space(2 * size);
        self.enlist_lazily(slot, size);
        offset
    }

    /// Has the next commit store what a queue has settled. Nobody waits for it: at worst a message comes again.
    pub(super) fn record_changes(self: &Rc<Self>, host: &Host) {
        let changes = &mut host.state.borrow_mut().changes;
        if changes.settled.is_empty() && changes.returns.is_empty() {
            return;
        }
        for (level, slot) in host.slots.borrow().iter() {
            let settled = || changes.settled.iter().filter(|(other, ..)| other == level);
            let mut log = slot.log.borrow_mut();
            let mut note =
                log.ledger.next_note(log.ledger.bytes.saturating_sub(settled().map(|(.., bytes)| bytes).sum()));
            let returns = changes.returns.iter().filter(|(place, _)| place.level == *level);
            note.returns.extend(returns.map(|(place, returns)| (place.offset, *returns)));
            settled().for_each(|(_, offsets, _)| note.settle(offsets.clone()));
            if settled().next().is_some() || !note.returns.is_empty() {
                log.note(&note);
                drop(log);
                self.enlist_lazily(slot, 0);
                self.drop_settled(slot, false);
            }
        }
        changes.settled.clear();
        changes.returns.clear();
    }

    /// Deletes the segments that are wholly settled.
    pub fn drop_settled(self: &Rc<Self>, slot: &Rc<Slot>, active_too: bool) {
        let dropped = slot.log.borrow_mut().drop_settled(active_too);
        let is_writing = slot.turn.try_lock().is_err();
        let has_file = |segment: &&Segment| {
            is_writing || segment.open.as_ref().is_none_or(|open| open.allocated.is_some() || open.written > 0)
        };
        let files: Vec<_> = dropped.iter().filter(has_file).map(|segment| segment.summary).collect();
        if !files.is_empty() {
            let (shard, slot) = (self.clone(), slot.clone());
            tokio::task::spawn_local(async move { shard.remove_segments(&slot, files).await });
        }
    }

    /// Reads a message, and those after it, into its queue's memory. The queue is closed if that can never be done.
    pub(super) async fn load_place(&self, host: &Host, place: Place) {
        let slot = host.slot(place.level).expect("a level with messages has a log");
        slot.readers.borrow_mut().note_read(self.shared.clock.steady());
        let read = async {
            if place.offset >= slot.log.borrow().bounds.end {
                self.committed().await.map_err(Error::from)?;
            }
            self.read(
                &slot,
                place.offset,
                if host.state.borrow().reads_ahead(place) { self.read_ahead_bytes() as u64 } else { 0 },
                Isolation::Uncommitted,
            )
            .await
        };
        let fetched = match read.await {
            _ if host.closed.get().is_some() => return,
            Ok(fetched) => fetched,
            Err(ReadError::Failed(Error::Disk(error))) if error.is_shortage() => {
                return tokio::time::sleep(RETRY_PAUSE).await;
            }
            Err(ReadError::Failed(Error::Stopped(_) | Error::Disk(_))) => {
                return self.close_queue(host, Refusal::Unavailable);
            }
            Err(_) => return self.close_queue(host, Refusal::Damaged),
        };
        // Copied out of any mapping, so that messages which wait for a slow consumer keep no file alive.
        let bytes = Bytes::from(fetched.chunks.iter().map(|chunk| &chunk.bytes[..]).collect::<Vec<_>>().concat());
        let (mut stored, mut scratch, mut end) = (Vec::new(), Vec::new(), place.offset);
        for batch in batches(&bytes).map_while(Result::ok) {
            batch.records(&mut scratch).into_iter().for_each(|records| unpack(&bytes, records, &mut stored));
            end = batch.header.end_offset();
        }
        let mut state = host.state.borrow_mut();
        state.load(place.level, place.offset..end, stored);
        if state.find(place).is_err() && state.changes.settled.is_empty() {
            drop(state);
            tracing::error!("log {}: the message at offset {} is not there", slot.id, place.offset);
            self.close_queue(host, Refusal::Damaged);
        }
    }

    pub(super) async fn oldest_ms(&self, host: &Host) -> Option<i64> {
        let (heads, mut oldest): (Vec<_>, _) = (host.state.borrow().heads().collect(), None);
        for head in heads {
            let known = host.state.borrow().find(head).map(|stored| stored.entered_ms).ok();
            let entered_ms = match known {
                Some(entered_ms) => Some(entered_ms),
                None => self
                    .seek(host.id.log(head.level), Seek::Offset(head.offset), Isolation::Uncommitted)
                    .await
                    .ok()
                    .flatten()
                    .map(|at| at.timestamp),
            };
            oldest = oldest.into_iter().chain(entered_ms).min();
        }
        oldest
    }
}
