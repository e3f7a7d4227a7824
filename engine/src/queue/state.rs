//! One queue, as a state machine with no I/O and no clock.
//!
//! Its owner changes it, and then calls [`State::advance`] until that asks for nothing more. A message is ready, held
//! by whoever must acknowledge it, doomed to be dead-lettered, or settled. Only the last needs storing: after a
//! restart the other three are all ready.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::consumers::{Consumer, Consumers};
use super::level::{Level, Stored};
use super::{ConsumerId, Delivery, Holder, Place, Refusal, Reply, Status, Subscription, Verdict};
use crate::log::Ledger;
use crate::message::{Message, Properties, Reason, Value};
use crate::routing::{Overflow, Queue, QueueId, QueueKind};

/// Dead letters in memory, waiting to be moved.
const LETTER_BYTES_MAX: usize = 1 << 20;
/// Past this many more that wait by reference, the queue stops until they have gone.
const DOOMED_MAX: usize = 100_000;

struct Held {
    holder: Holder,
    /// `None` after a get.
    consumer: Option<u32>,
    body_bytes: u32,
}

/// A message on its way to the dead-letter exchange. It stays in this queue's log until it is safely there.
pub(crate) struct Letter {
    /// `None` for one that was refused entry.
    pub place: Option<Place>,
    pub reason: Reason,
    pub message: Message,
    /// The queues that need not be offered it again.
    pub taken_by: Vec<QueueId>,
}

/// What the owner must store.
#[derive(Default)]
pub(crate) struct Changes {
    /// A level, some of its offsets, and the bytes of their bodies.
    pub settled: Vec<(u8, Range<u64>, u64)>,
    pub returns: Vec<(Place, u32)>,
}

impl Changes {
    fn settle(&mut self, level: u8, offsets: Range<u64>, bytes: u64) {
        match self.settled.last_mut() {
            Some((last_level, last, total)) if (*last_level, last.end) == (level, offsets.start) => {
                (last.end, *total) = (offsets.end, *total + bytes);
            }
            _ => self.settled.push((level, offsets, bytes)),
        }
    }
}

/// A get that waits only for its message to be read.
type Getter = (Option<Holder>, Reply<Option<(Delivery, u64)>>);

pub(crate) struct State {
    pub queue: Arc<Queue>,
    levels: BTreeMap<u8, Level>,
    consumers: Consumers,
    getter: Option<Getter>,
    held: FxHashMap<Place, Held>,
    held_bytes: u64,
    doomed: VecDeque<(Place, Reason, u32)>,
    letters: Vec<Letter>,
    letter_bytes: usize,
    /// Urgent messages handed out since the last normal one.
    urgent_run: u8,
    used_ms: i64,
    entered: u64,
    left: u64,
    pub changes: Changes,
}

impl State {
    pub fn new(queue: Arc<Queue>, now_ms: i64) -> Self {
        let (levels, consumers, getter, held, doomed, letters, changes) = Default::default();
        let (held_bytes, letter_bytes, entered, left) = Default::default();
        Self {
            queue,
            levels,
            consumers,
            getter,
            held,
            held_bytes,
            doomed,
            letters,
            letter_bytes,
            urgent_run: 0,
            used_ms: now_ms,
            entered,
            left,
            changes,
        }
    }

    pub fn restore_level(&mut self, level: u8, ledger: &Ledger, end: u64) {
        self.levels.insert(level, Level::restore(ledger, end));
    }

    pub fn redefine(&mut self, queue: Arc<Queue>) {
        self.queue = queue;
        self.levels.values_mut().for_each(|level| level.head_expires_ms = None);
    }

    pub fn status(&self) -> Status {
        let (ready, ready_bytes) = self.ready();
        let (unacknowledged, consumers) = (self.held.len() as u64, self.consumers.len() as u32);
        Status {
            ready,
            unacknowledged,
            bytes: ready_bytes + self.held_bytes,
            consumers,
            entered: self.entered,
            left: self.left,
            oldest_ms: None,
        }
    }

    fn ready(&self) -> (u64, u64) {
        self.levels.values().fold((0, 0), |(count, bytes), level| (count + level.ready, bytes + level.ready_bytes))
    }

    /// The first ready message of each level.
    pub fn heads(&self) -> impl Iterator<Item = Place> {
        self.levels.iter().filter_map(|(&level, ready)| Some(Place { level, offset: ready.head()? }))
    }

    /// The ready messages from `from` on, by falling priority and then in order.
    pub fn ready_from(&self, from: Option<Place>) -> impl Iterator<Item = Place> {
        let from = from.unwrap_or(Place { level: u8::MAX, offset: 0 });
        self.levels.range(..=from.level).rev().flat_map(move |(&level, ready)| {
            let start = if level == from.level { from.offset } else { 0 };
            ready.ready_from(start).map(move |offset| Place { level, offset })
        })
    }

    /// The message whose turn it is. A quorum queue lets a normal one through after every two urgent ones.
    fn next(&self) -> Option<Place> {
        if self.queue.rules.two_levels && self.urgent_run >= 2 { self.heads().next() } else { self.heads().last() }
    }

    pub fn note_use(&mut self, now_ms: i64) {
        self.used_ms = now_ms;
    }

    /// How many of these bodies, from the first, may enter now.
    pub fn admits(&self, body_bytes: impl ExactSizeIterator<Item = usize>) -> usize {
        if self.queue.rules.overflow == Overflow::DropHead { body_bytes.len() } else { self.room_for(body_bytes) }
    }

    /// How many of them fit without pushing another out.
    pub fn room_for(&self, body_bytes: impl Iterator<Item = usize>) -> usize {
        let (mut count, mut bytes) = self.ready();
        let fits = |size: &usize| {
            (count, bytes) = (count + 1, bytes + *size as u64);
            !self.exceeds_limit(count, bytes)
        };
        body_bytes.take_while(fits).count()
    }

    fn exceeds_limit(&self, count: u64, bytes: u64) -> bool {
        self.queue.rules.max_length.is_some_and(|max| count > max)
            || self.queue.rules.max_length_bytes.is_some_and(|max| bytes > max)
    }

    /// Notes a message that was not admitted. Its publisher is told, so its dead letter is no more than a courtesy.
    pub fn refuse(&mut self, message: &Message) {
        let rules = &self.queue.rules;
        if rules.overflow == Overflow::RejectPublishDeadLetter
            && rules.dead_letter.is_some()
            && self.letter_bytes < 16 * LETTER_BYTES_MAX
        {
            self.post(None, Reason::MaxLength, message);
        }
    }

    /// Notes messages appended to a level's log. True if they would follow on from those in memory.
    pub fn grow(&mut self, level: u8, count: u64, body_bytes: u64) -> bool {
        let level = self.levels.entry(level).or_default();
        let follows = level.is_caught_up();
        level.grow(count, body_bytes);
        self.entered += count;
        follows
    }

    /// Keeps messages that have just been appended, and any after them, from consumers.
    pub fn withhold(&mut self, level: u8, offsets: Range<u64>) {
        self.level(level).withhold(offsets);
    }

    pub fn let_through(&mut self, level: u8, until: u64) {
        self.level(level).let_through(until);
    }

    /// Takes in all the messages that a level's log has in `offsets`.
    pub fn load(&mut self, level: u8, offsets: Range<u64>, messages: Vec<Stored>) {
        if let Some(missing) = self.level(level).load(offsets, messages) {
            self.changes.settle(level, missing, 0);
        }
    }

    pub fn has_consumers(&self) -> bool {
        self.consumers.len() > 0
    }

    /// Whether the messages after `place` will be wanted soon after it.
    pub fn reads_ahead(&self, place: Place) -> bool {
        self.has_consumers() && self.levels[&place.level].is_fresh(place.offset)
    }

    pub fn memory(&self) -> usize {
        self.levels.values().map(|level| level.memory).sum()
    }

    pub fn unload(&mut self) {
        self.levels.values_mut().for_each(Level::unload);
        self.held.shrink_to(2 * self.held.len());
    }

    pub fn subscribe(&mut self, subscription: Subscription) -> Result<(), Refusal> {
        self.consumers.add(subscription, self.queue.rules.single_active_consumer)
    }

    pub fn credit(&mut self, id: ConsumerId, bytes: u64) {
        self.consumers.update(id, |consumer| consumer.sent_bytes = consumer.sent_bytes.saturating_sub(bytes));
    }

    pub fn unsubscribe(&mut self, goes: impl Fn(ConsumerId) -> bool, now_ms: i64) -> Vec<Consumer> {
        let gone = self.consumers.remove(goes);
        if !gone.is_empty() {
            self.note_use(now_ms);
        }
        gone
    }

    pub fn get(&mut self, getter: Getter, now_ms: i64) {
        self.getter = Some(getter);
        self.note_use(now_ms);
    }

    /// Answers a get whose message cannot be read.
    pub fn abandon_get(&mut self, refusal: Refusal) {
        self.getter.take().into_iter().for_each(|(_, reply)| drop(reply.send(Err(refusal))));
    }

    pub fn release(&mut self, holder: Holder, now_ms: i64) {
        self.unsubscribe(|id| id.holder == holder, now_ms);
        let mut places: Vec<_> =
            self.held.iter().filter(|(_, held)| held.holder == holder).map(|(&place, _)| place).collect();
        places.sort_unstable();
        self.settle(holder, &places, Verdict::Requeue);
    }

    pub fn settle(&mut self, holder: Holder, places: &[Place], verdict: Verdict) {
        for &place in places {
            let std::collections::hash_map::Entry::Occupied(entry) = self.held.entry(place) else { continue };
            if entry.get().holder != holder {
                continue;
            }
            let Held { consumer, body_bytes, .. } = entry.remove();
            self.held_bytes -= u64::from(body_bytes);
            if let Some(number) = consumer {
                self.consumers.update(ConsumerId { holder, number }, |consumer| consumer.unacknowledged -= 1);
            }
            match verdict {
                Verdict::Ack => self.finish(place, body_bytes.into()),
                Verdict::Reject => self.doom(place, Reason::Rejected, body_bytes),
                Verdict::Requeue if self.count_return(place) => self.doom(place, Reason::DeliveryLimit, body_bytes),
                Verdict::Requeue | Verdict::Restore => {
                    self.level(place.level).give_back(place.offset, body_bytes.into())
                }
            }
        }
    }

    /// True if the message has now come back too often.
    fn count_return(&mut self, place: Place) -> bool {
        if self.queue.kind != QueueKind::Quorum {
            return false;
        }
        let returns = self.level(place.level).returns.entry(place.offset).or_default();
        *returns = returns.saturating_add(1);
        let returns = *returns;
        self.changes.returns.push((place, returns));
        self.queue.rules.delivery_limit.is_some_and(|limit| returns > limit)
    }

    /// Settles a message for good.
    pub fn finish(&mut self, place: Place, body_bytes: u64) {
        if self.queue.kind == QueueKind::Quorum {
            self.level(place.level).returns.remove(&place.offset);
        }
        self.changes.settle(place.level, place.offset..place.offset + 1, body_bytes);
        self.left += 1;
    }

    /// Returns how many went.
    pub fn purge(&mut self) -> u64 {
        let (count, _) = self.ready();
        for (&number, level) in &mut self.levels {
            let mut bytes = level.ready_bytes;
            level.purge().for_each(|offsets| self.changes.settle(number, offsets, std::mem::take(&mut bytes)));
        }
        self.left += count;
        count
    }

    fn doom(&mut self, place: Place, reason: Reason, body_bytes: u32) {
        match self.queue.rules.dead_letter {
            Some(_) => self.doomed.push_back((place, reason, body_bytes)),
            None => self.finish(place, body_bytes.into()),
        }
    }

    fn doom_head(&mut self, level: u8, reason: Reason) {
        let stored = self.level(level).take_head();
        let place = Place { level, offset: stored.offset };
        if self.queue.rules.dead_letter.is_some() && self.doomed.is_empty() && self.letter_bytes < LETTER_BYTES_MAX {
            self.post(Some(place), reason, &stored.message);
        } else {
            self.doom(place, reason, stored.body_bytes() as u32);
        }
    }

    /// Copies the message, since a letter may wait long and must not keep its whole batch in memory.
    fn post(&mut self, place: Option<Place>, reason: Reason, message: &Message) {
        self.letter_bytes += message.size() + size_of::<Letter>();
        self.letters.push(Letter { place, reason, message: Message::copy_of(message.parts()), taken_by: Vec::new() });
    }

    pub fn has_letters(&self) -> bool {
        !self.letters.is_empty()
    }

    /// The owner calls [`Self::finish`] for each once it has been moved.
    pub fn take_letters(&mut self) -> Vec<Letter> {
        self.letter_bytes = 0;
        std::mem::take(&mut self.letters)
    }

    /// Does all that can be done, and sends consumers what they got. Returns a message that must be loaded to go on.
    pub fn advance(&mut self, now_ms: i64) -> Option<Place> {
        let needed = self.try_advance(now_ms).err();
        self.consumers.flush();
        needed
    }

    fn try_advance(&mut self, now_ms: i64) -> Result<(), Place> {
        while let Some(&(place, reason, _)) = self.doomed.front().filter(|_| self.letter_bytes < LETTER_BYTES_MAX) {
            let message = self.find(place)?.message.clone();
            self.doomed.pop_front();
            self.post(Some(place), reason, &message);
        }
        while self.doomed.len() < DOOMED_MAX
            && let Some(head) = self.next()
        {
            let expires_ms = self.head_expires_ms(head)?;
            // A time to live of 0 is met by a delivery in the very moment that the message came.
            if expires_ms >= now_ms && (self.getter.is_some() || self.consumers.find_room(false)) {
                self.find(head)?;
                self.hand_out(head);
            } else if expires_ms <= now_ms {
                self.find(head)?;
                self.doom_head(head.level, Reason::Expired);
            } else if self.queue.rules.overflow == Overflow::DropHead
                && self.exceeds_limit(self.ready().0, self.ready().1)
            {
                self.find(head)?;
                self.doom_head(head.level, Reason::MaxLength);
            } else {
                break;
            }
        }
        self.getter.take().into_iter().for_each(|(_, reply)| drop(reply.send(Ok(None))));
        Ok(())
    }

    fn hand_out(&mut self, place: Place) {
        let getter = self.getter.take();
        if getter.is_none() && !self.consumers.find_room(true) {
            return;
        }
        self.urgent_run = if place.level > 0 { self.urgent_run.saturating_add(1) } else { 0 };
        let level = self.level(place.level);
        let (redelivered, returns) = (level.is_seen(place.offset), level.returns.get(&place.offset).copied());
        let stored = level.take_head();
        let body_bytes = stored.body_bytes();
        let message = match returns {
            Some(returns) => stored.message.with_header("x-delivery-count", Value::I64(returns.into())),
            None => stored.message,
        };
        let delivery = Delivery { place, redelivered, message };
        let holder = match getter {
            Some((holder, reply)) => {
                let is_heard = reply.send(Ok(Some((delivery, self.ready().0)))).is_ok();
                if !is_heard {
                    return self.level(place.level).give_back(place.offset, body_bytes);
                }
                holder.map(|holder| (holder, None))
            }
            None => self.consumers.deliver(delivery).map(|id| (id.holder, Some(id.number))),
        };
        match holder {
            Some((holder, consumer)) => {
                self.held.insert(place, Held { holder, consumer, body_bytes: body_bytes as u32 });
                self.held_bytes += body_bytes;
            }
            None => self.finish(place, body_bytes),
        }
    }

    fn head_expires_ms(&mut self, head: Place) -> Result<i64, Place> {
        if let Some(known) = self.levels[&head.level].head_expires_ms {
            return Ok(known);
        }
        let stored = self.find(head)?;
        let own = Properties::parse(stored.message.parts().properties)
            .ok()
            .and_then(|properties| properties.expiration_ms().ok()?);
        let ttl_ms = own.into_iter().chain(self.queue.rules.message_ttl_ms).min();
        let expires_ms = ttl_ms.map_or(i64::MAX, |ttl_ms| stored.entered_ms.saturating_add_unsigned(ttl_ms));
        self.level(head.level).head_expires_ms = Some(expires_ms);
        Ok(expires_ms)
    }

    /// When [`Self::advance`] or [`Self::is_abandoned`] next has news. As in RabbitMQ, only the first message counts.
    pub fn deadline_ms(&self) -> Option<i64> {
        let head = self.next().filter(|_| self.doomed.len() < DOOMED_MAX);
        let expiry = head.and_then(|head| self.levels[&head.level].head_expires_ms).filter(|&ms| ms < i64::MAX);
        expiry.into_iter().chain(self.unused_until_ms()).min()
    }

    /// Whether the queue should delete itself.
    pub fn is_abandoned(&self, now_ms: i64) -> bool {
        let is_deserted = self.queue.auto_delete && self.consumers.len() == 0 && self.consumers.arrivals > 0;
        is_deserted || self.unused_until_ms().is_some_and(|deadline| deadline <= now_ms)
    }

    fn unused_until_ms(&self) -> Option<i64> {
        let expires_ms = self.queue.rules.expires_ms.filter(|_| self.consumers.len() == 0)?;
        Some(self.used_ms.saturating_add_unsigned(expires_ms))
    }

    pub fn find(&self, place: Place) -> Result<&Stored, Place> {
        self.levels[&place.level].find(place.offset).ok_or(place)
    }

    fn level(&mut self, level: u8) -> &mut Level {
        self.levels.get_mut(&level).expect("a place is in a level that exists")
    }
}
