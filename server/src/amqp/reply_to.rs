//! Direct reply-to: a reply goes straight to the channel that asked, through no queue, at most once.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use millrun_engine::message::Message;
use millrun_engine::queue::{ConsumerId, Delivery, Event, Place, Sink};

use super::fault::lossy;
use super::pressure::weight;

pub const REPLY_TO: &[u8] = b"amq.rabbitmq.reply-to";
/// Replies are dropped while a requester has left this much of them unread.
const WAITING_BYTES_MAX: usize = 16 << 20;

pub fn is_reply_address(name: &[u8]) -> bool {
    name.strip_prefix(REPLY_TO).is_some_and(|rest| rest.starts_with(b"."))
}

struct Requester {
    vhost: Arc<str>,
    consumer: ConsumerId,
    sink: Sink,
    waiting_bytes: Arc<AtomicUsize>,
}

/// Every channel that awaits replies, by address.
#[derive(Clone, Default)]
pub struct Requesters(Arc<Mutex<HashMap<Vec<u8>, Requester>>>);

/// Replies come for as long as it lives.
pub struct ReplyAddress {
    pub name: Vec<u8>,
    requesters: Requesters,
    waiting_bytes: Arc<AtomicUsize>,
}

impl Requesters {
    fn lock(&self) -> MutexGuard<'_, HashMap<Vec<u8>, Requester>> {
        self.0.lock().expect("a panic stops the process")
    }

    pub fn register(&self, vhost: Arc<str>, consumer: ConsumerId, sink: Sink) -> ReplyAddress {
        let name = format!("{}.{}", lossy(REPLY_TO), uuid::Uuid::new_v4().simple()).into_bytes();
        let waiting_bytes = Arc::<AtomicUsize>::default();
        self.lock().insert(name.clone(), Requester { vhost, consumer, sink, waiting_bytes: waiting_bytes.clone() });
        ReplyAddress { name, requesters: self.clone(), waiting_bytes }
    }

    pub fn has(&self, vhost: &str, address: &[u8]) -> bool {
        self.lock().get(address).is_some_and(|requester| *requester.vhost == *vhost)
    }

    /// Sends a message to the address that is its routing key.
    pub fn send(&self, vhost: &str, reply: &Message) {
        // Copied, so that while it waits it does not keep all of a read's buffer.
        let message = Message::copy_of(reply.parts());
        if let Some(requester) = self.lock().get(reply.parts().routing_key)
            && *requester.vhost == *vhost
            && requester.waiting_bytes.load(Ordering::Relaxed) < WAITING_BYTES_MAX
        {
            requester.waiting_bytes.fetch_add(weight(1, message.size()), Ordering::Relaxed);
            let delivery = Delivery { place: Place { level: 0, offset: 0 }, redelivered: false, message };
            let _ = requester.sink.send(Event::Deliveries(requester.consumer, vec![delivery]));
        }
    }
}

impl ReplyAddress {
    pub fn delivered(&self, messages: usize, bytes: usize) {
        self.waiting_bytes.fetch_sub(weight(messages, bytes), Ordering::Relaxed);
    }
}

impl Drop for ReplyAddress {
    fn drop(&mut self) {
        self.requesters.lock().remove(&self.name);
    }
}
