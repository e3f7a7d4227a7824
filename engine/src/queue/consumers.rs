//! A queue's consumers, and whose turn it is.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::{CREDIT_BYTES, ConsumerId, Delivery, Event, Refusal, Subscription};

pub(crate) struct Consumer {
    pub subscription: Subscription,
    /// Orders consumers by when they came.
    arrival: u64,
    pub unacknowledged: u32,
    pub sent_bytes: u64,
    is_in_line: bool,
    /// Claims that its channel's count does not have yet. Shards would contend for it at each delivery.
    uncounted: u32,
    outbox: Vec<Delivery>,
}

impl Consumer {
    pub fn new(subscription: Subscription, arrival: u64) -> Self {
        Self {
            subscription,
            arrival,
            unacknowledged: 0,
            sent_bytes: 0,
            is_in_line: false,
            uncounted: 0,
            outbox: Vec::new(),
        }
    }

    pub fn has_room(&self) -> bool {
        let Subscription { acknowledges, prefetch, shared_prefetch, .. } = &self.subscription;
        let within_prefetch =
            || (*prefetch == 0 || self.unacknowledged < u32::from(*prefetch)) && shared_prefetch.has_room();
        self.sent_bytes < CREDIT_BYTES && (!acknowledges || within_prefetch())
    }

    /// Claims the room for one delivery, which another queue may have taken meanwhile.
    pub fn claim(&mut self) -> bool {
        let Subscription { acknowledges, shared_prefetch, .. } = &self.subscription;
        let is_limited = *acknowledges && shared_prefetch.is_limited();
        let claimed = self.has_room() && (!is_limited || shared_prefetch.take());
        if claimed && *acknowledges {
            self.unacknowledged += 1;
            self.uncounted += u32::from(!is_limited);
        }
        claimed
    }

    pub fn push(&mut self, delivery: Delivery) {
        self.sent_bytes += delivery.message.size() as u64;
        self.outbox.push(delivery);
    }

    /// A sink that has closed needs no handling here: its holder's release is on the way.
    pub fn flush(&mut self) {
        if !self.outbox.is_empty() {
            self.subscription.shared_prefetch.add(std::mem::take(&mut self.uncounted));
            let _ =
                self.subscription.sink.send(Event::Deliveries(self.subscription.id, std::mem::take(&mut self.outbox)));
        }
    }

    pub fn end(mut self) {
        self.flush();
        let _ = self.subscription.sink.send(Event::Ended(self.subscription.id));
    }
}

#[derive(Default)]
pub(super) struct Consumers {
    all: FxHashMap<ConsumerId, Consumer>,
    /// Those that may have room: by falling priority, and in turn within a priority.
    line: VecDeque<(i64, ConsumerId)>,
    /// The only one that is served, on a queue with a single active consumer.
    active: Option<ConsumerId>,
    pub arrivals: u64,
    unflushed: Vec<ConsumerId>,
}

impl Consumers {
    pub fn len(&self) -> usize {
        self.all.len()
    }

    pub fn add(&mut self, subscription: Subscription, single_active: bool) -> Result<(), Refusal> {
        // An exclusive consumer is alone, so looking at any one will do.
        if self.all.values().next().is_some_and(|other| other.subscription.exclusive || subscription.exclusive) {
            return Err(Refusal::ExclusiveUse);
        }
        let id = subscription.id;
        self.arrivals += 1;
        self.all.insert(id, Consumer::new(subscription, self.arrivals));
        if single_active {
            self.active.get_or_insert(id);
        }
        self.update(id, |_| {});
        Ok(())
    }

    /// Takes away those that `goes` picks.
    pub fn remove(&mut self, goes: impl Fn(ConsumerId) -> bool) -> Vec<Consumer> {
        let gone = self.all.extract_if(|&id, _| goes(id)).map(|(_, consumer)| consumer).collect();
        self.line.retain(|&(_, id)| !goes(id));
        if self.active.is_some_and(goes) {
            let next =
                self.all.values().max_by_key(|next| (next.subscription.priority, std::cmp::Reverse(next.arrival)));
            self.active = next.map(|next| next.subscription.id);
            self.active.into_iter().for_each(|id| self.update(id, |_| {}));
        }
        gone
    }

    /// Changes a consumer, if it is still here, and puts it in line if it is not.
    pub fn update(&mut self, id: ConsumerId, change: impl FnOnce(&mut Consumer)) {
        let Some(consumer) = self.all.get_mut(&id) else { return };
        change(consumer);
        if self.active.is_none_or(|active| active == id) && !std::mem::replace(&mut consumer.is_in_line, true) {
            let priority = consumer.subscription.priority;
            self.line.insert(self.line.partition_point(|&(other, _)| other >= priority), (priority, id));
        }
    }

    /// Whether any consumer has room. With `claim`, that one must then be given a delivery.
    pub fn find_room(&mut self, claim: bool) -> bool {
        while let Some(&(_, id)) = self.line.front() {
            let consumer = self.all.get_mut(&id).expect("the line has only consumers that are here");
            if if claim { consumer.claim() } else { consumer.has_room() } {
                return true;
            }
            consumer.is_in_line = false;
            self.line.pop_front();
        }
        false
    }

    /// Gives a delivery to the consumer that has claimed it. Returns that consumer if it is to acknowledge.
    pub fn deliver(&mut self, delivery: Delivery) -> Option<ConsumerId> {
        let (priority, id) = self.line.pop_front().expect("a consumer has claimed it");
        self.line.insert(self.line.partition_point(|&(other, _)| other >= priority), (priority, id));
        let consumer = self.all.get_mut(&id).expect("the line has only consumers that are here");
        if consumer.outbox.is_empty() {
            self.unflushed.push(id);
        }
        consumer.push(delivery);
        consumer.subscription.acknowledges.then_some(id)
    }

    pub fn flush(&mut self) {
        for id in self.unflushed.drain(..) {
            self.all.get_mut(&id).into_iter().for_each(Consumer::flush);
        }
    }
}
