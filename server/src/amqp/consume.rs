//! Consumers and `basic.get`: numbers each delivery, frames it, and gives its queue credit for more.

use std::sync::Arc;

use millrun_engine::access::Action;
use millrun_engine::message::{Parts, Table, Value};
use millrun_engine::queue::{CREDIT_BYTES, Command, ConsumerId, Delivery, Event, Place, Subscription};
use millrun_engine::routing::{Queue, QueueId, QueueKind};

use super::channel::Channel;
use super::codec::Method;
use super::connection::Connection;
use super::fault::{Fault, NOT_ALLOWED, NOT_IMPLEMENTED, Outcome, PRECONDITION_FAILED, lossy};
use super::reply_to::REPLY_TO;
use super::session::{Session, fresh_name, title};
use super::unsettled::Held;

/// Credit goes back in pieces this large, which leaves the queue most of it to go on with.
const CREDIT_STEP_BYTES: u64 = CREDIT_BYTES / 4;

pub struct Consumer {
    tag: Arc<[u8]>,
    /// None for the consumer of direct replies.
    queue: Option<QueueId>,
    /// None if it does not acknowledge.
    timeout_ms: Option<i64>,
    uncredited_bytes: u64,
    is_cancelled: bool,
}

impl Channel {
    /// Gives the consumer's tag.
    pub async fn consume(
        &mut self,
        session: &mut Session,
        queue: &[u8],
        tag: &[u8],
        acknowledges: bool,
        exclusive: bool,
        arguments: &Table,
    ) -> Outcome<Arc<[u8]>> {
        if self.consumer_tags.contains_key(tag) {
            return NOT_ALLOWED.refuse(format_args!("attempt to reuse consumer tag '{}'", lossy(tag)));
        }
        let tag: Arc<[u8]> = if tag.is_empty() { fresh_name("amq.ctag-").as_bytes().into() } else { tag.into() };
        let used_up = || NOT_ALLOWED.fault("this channel has started too many consumers");
        self.consumers_made = self.consumers_made.checked_add(1).ok_or_else(used_up)?;
        let (id, sink) = (ConsumerId { holder: self.holder, number: self.consumers_made }, session.sink.clone());

        let (queue, timeout_ms) = if queue == REPLY_TO {
            if self.reply_address.is_some() {
                return PRECONDITION_FAILED.refuse("reply consumer already set");
            } else if acknowledges {
                return PRECONDITION_FAILED.refuse("reply consumer cannot acknowledge");
            }
            self.reply_address = Some(session.broker.requesters.register(session.terms.vhost.clone(), id, sink));
            (None, None)
        } else {
            let queue = session.queue(Action::Read, &self.queue_name(queue)?)?;
            let priority = integer(&queue, arguments, "x-priority")?.unwrap_or(0);
            let own_timeout = integer(&queue, arguments, "x-consumer-timeout")?;
            let timeout_ms = acknowledges.then_some(timeout_ms(session, &queue, own_timeout)?);
            let is_stream = queue.kind == QueueKind::Stream;
            let from = is_stream.then(|| self.stream_view(session, &queue, acknowledges, arguments)).transpose()?;
            let (prefetch, shared_prefetch) = (self.prefetch, self.shared_prefetch.clone());
            let wish = Subscription { id, sink, acknowledges, exclusive, priority, prefetch, shared_prefetch, from };
            self.queues.insert(session.engine(), queue.id);
            session.ask(&queue, |reply| Command::Consume(wish, reply)).await?;
            (Some(queue.id), timeout_ms)
        };
        let consumer = Consumer { tag: tag.clone(), queue, timeout_ms, uncredited_bytes: 0, is_cancelled: false };
        self.consumers.insert(id.number, consumer);
        self.consumer_tags.insert(tag.clone(), id.number);
        Ok(tag)
    }

    pub async fn get(&mut self, session: &mut Session, queue: &[u8], acknowledges: bool) -> Outcome {
        let queue = session.queue(Action::Read, &self.queue_name(queue)?)?;
        if queue.kind == QueueKind::Stream {
            return Err(not_for_streams("basic.get", &queue));
        }
        let holder = acknowledges.then_some(self.holder);
        if acknowledges {
            self.queues.insert(session.engine(), queue.id);
        }
        let Some((delivery, left)) = session.ask(&queue, |reply| Command::Get(holder, reply)).await? else {
            session.out.method(self.number, Method::BasicGetEmpty);
            return Ok(());
        };
        self.delivered += 1;
        if acknowledges {
            let timeout_ms = timeout_ms(session, &queue, None)?;
            self.hold(session, queue.id, std::iter::once(delivery.place), false, timeout_ms);
        }
        let (Parts { exchange, routing_key, .. }, redelivered) = (delivery.message.parts(), delivery.redelivered);
        let (delivery_tag, messages) = (self.delivered, left.try_into().unwrap_or(u32::MAX));
        session
            .out
            .method(self.number, Method::BasicGetOk { delivery_tag, redelivered, exchange, routing_key, messages });
        session.out.content(self.number, &delivery.message);
        Ok(())
    }

    /// Notes that the latest deliveries await acknowledgement.
    fn hold(
        &mut self,
        session: &mut Session,
        queue: QueueId,
        places: impl ExactSizeIterator<Item = Place>,
        was_pushed: bool,
        timeout_ms: i64,
    ) {
        let (first, sent_ms) = (self.delivered + 1 - places.len() as u64, session.now_ms);
        for (tag, place) in (first..).zip(places) {
            self.unsettled.push(Held { tag, queue, place, was_pushed, sent_ms, timeout_ms });
        }
        self.due_ms = self.due_ms.min(sent_ms.saturating_add(timeout_ms));
        session.wake_in(timeout_ms);
    }

    fn deliver(&mut self, session: &mut Session, id: ConsumerId, deliveries: &[Delivery]) {
        let Some(consumer) = self.consumers.get_mut(&id.number) else { return };
        let (consumer_tag, mut bytes) = (&*consumer.tag, 0);
        session.out.reserve(deliveries.iter().map(|delivery| &delivery.message));
        for &Delivery { redelivered, ref message, .. } in deliveries {
            self.delivered += 1;
            let (Parts { exchange, routing_key, .. }, delivery_tag) = (message.parts(), self.delivered);
            let method = Method::BasicDeliver { consumer_tag, delivery_tag, redelivered, exchange, routing_key };
            session.out.method(self.number, method);
            session.out.content(self.number, message);
            bytes += message.size();
        }
        let Some(queue) = consumer.queue else {
            return self.reply_address.iter().for_each(|address| address.delivered(deliveries.len(), bytes));
        };
        session.affinity.note(deliveries.len(), Some(session.broker.engine.shard_of(queue)));
        consumer.uncredited_bytes += bytes as u64;
        if consumer.uncredited_bytes >= CREDIT_STEP_BYTES {
            session.commands.push((queue, Command::Credit(id, std::mem::take(&mut consumer.uncredited_bytes))));
        }
        if let Some(timeout_ms) = consumer.timeout_ms {
            self.hold(session, queue, deliveries.iter().map(|delivery| delivery.place), true, timeout_ms);
        }
    }

    /// Has each queue look again at whether it may deliver.
    pub fn wake_consumers(&mut self, session: &mut Session) {
        for (&number, consumer) in &mut self.consumers {
            let (id, bytes) = (ConsumerId { holder: self.holder, number }, &mut consumer.uncredited_bytes);
            session.commands.extend(consumer.queue.map(|queue| (queue, Command::Credit(id, std::mem::take(bytes)))));
        }
    }

    fn end_consumer(&mut self, session: &mut Session, number: u32) {
        let Some(consumer) = self.consumers.remove(&number) else { return };
        self.consumer_tags.remove(&consumer.tag);
        if consumer.queue.is_none() {
            self.reply_address = None;
        }
        if !consumer.is_cancelled && session.terms.hears_of_cancels {
            session.out.method(self.number, Method::BasicCancel { consumer_tag: &consumer.tag, no_wait: true });
        }
    }
}

impl Connection {
    /// What is meant for a channel that has closed is dropped: its queues have taken those messages back.
    pub fn take_event(&mut self, event: Event) {
        let (Event::Deliveries(id, _) | Event::Ended(id)) = event;
        match (self.channel_of(id.holder), event) {
            (Some((channel, session)), Event::Deliveries(_, deliveries)) => channel.deliver(session, id, &deliveries),
            (Some((channel, session)), Event::Ended(_)) => channel.end_consumer(session, id.number),
            (None, _) => {}
        }
    }

    /// Deliveries that were on their way come before `basic.cancel-ok`, and none after it.
    pub async fn cancel(&mut self, number: u16, consumer_tag: &[u8], no_wait: bool) {
        let channel = self.channels.get_mut(&number).expect("the channel is open");
        if let Some(&consumer) = channel.consumer_tags.get(consumer_tag) {
            let id = ConsumerId { holder: channel.holder, number: consumer };
            let cancelled = channel.consumers.get_mut(&consumer).expect("a tag names a consumer");
            cancelled.is_cancelled = true;
            match cancelled.queue {
                Some(queue) => self.session.engine().tell_queue(queue, Command::Cancel(id)).await,
                None => channel.end_consumer(&mut self.session, consumer),
            }
            while self.channels[&number].consumers.contains_key(&consumer) {
                let event = self.session.events.recv().await.expect("the session holds a sink");
                self.take_event(event);
            }
        }
        self.channels[&number].answer(&mut self.session, no_wait, Method::BasicCancelOk { consumer_tag });
    }
}

/// How long a delivery may stay unacknowledged. A timeout of 0 is none.
fn timeout_ms(session: &Session, queue: &Queue, own: Option<i64>) -> Outcome<i64> {
    let usual =
        || queue.rules.consumer_timeout_ms.map_or(session.broker.settings.consumer_timeout.as_millis(), u128::from);
    match own.unwrap_or_else(|| usual().try_into().unwrap_or(i64::MAX)) {
        0 => Ok(i64::MAX),
        ms @ ..0 => Err(invalid(queue, "x-consumer-timeout", format!("{{value_negative,{ms}}}"))),
        ms => Ok(ms),
    }
}

pub fn integer(queue: &Queue, arguments: &Table, name: &str) -> Outcome<Option<i64>> {
    let mistyped = |value: &Value| invalid(queue, name, format!("\"expected integer, got {}\"", value.kind().1));
    arguments.get(name).map(|value| value.as_integer().ok_or_else(|| mistyped(value))).transpose()
}

pub fn invalid(queue: &Queue, argument: &str, fault: String) -> Fault {
    PRECONDITION_FAILED.fault(format_args!("invalid arg '{argument}' for {}: {fault}", title(queue)))
}

pub fn not_for_streams(what: &str, queue: &Queue) -> Fault {
    NOT_IMPLEMENTED.fault(format_args!("{what} not supported by stream queues {}", title(queue)))
}
