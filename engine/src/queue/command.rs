//! What can be asked of a queue, and what it sends back. Commands to one queue take effect in the order given.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use tokio::sync::{mpsc, oneshot};

use super::StreamView;
use crate::message::Message;

/// A queue sends a consumer this many bytes, plus one message, beyond those that [`Command::Credit`] has given back.
pub const CREDIT_BYTES: u64 = 512 << 10;

/// Where a message is in its queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Place {
    pub level: u8,
    pub offset: u64,
}

impl Place {
    /// Orders places by falling priority, and then by age.
    pub(crate) fn turn(self) -> (std::cmp::Reverse<u8>, u64) {
        (std::cmp::Reverse(self.level), self.offset)
    }
}

/// Whoever holds unacknowledged messages: an AMQP channel. The caller makes it unique within the run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Holder(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ConsumerId {
    pub holder: Holder,
    /// Never reused by the holder.
    pub number: u32,
}

#[derive(Clone, Debug)]
pub struct Delivery {
    pub place: Place,
    pub redelivered: bool,
    /// With `x-delivery-count` added, where the queue counts deliveries.
    pub message: Message,
}

#[derive(Debug)]
pub enum Event {
    Deliveries(ConsumerId, Vec<Delivery>),
    /// The last event for a consumer: it was cancelled, or its queue was deleted or cannot be read.
    /// An auto-delete queue that this leaves unused is already gone.
    Ended(ConsumerId),
}

/// Credit bounds what waits in it.
pub type Sink = mpsc::UnboundedSender<Event>;

/// A limit on the unacknowledged messages of several consumers together, which may be on different shards.
/// Queues take from it; the holder gives back, and then sends a `Credit` to each consumer to wake its queue.
#[derive(Debug, Default)]
pub struct SharedPrefetch {
    limit: AtomicU32,
    used: AtomicU32,
}

impl SharedPrefetch {
    /// 0 is no limit.
    pub fn set_limit(&self, limit: u16) {
        self.limit.store(limit.into(), Ordering::SeqCst);
    }

    /// One for each delivery to a consumer that acknowledges, once it is settled or discarded.
    pub fn give_back(&self, count: u32) {
        self.used.fetch_sub(count, Ordering::SeqCst);
    }

    pub(super) fn has_room(&self) -> bool {
        !self.is_limited() || self.fits(self.used.load(Ordering::SeqCst))
    }

    pub(super) fn is_limited(&self) -> bool {
        self.limit.load(Ordering::SeqCst) > 0
    }

    /// Counts deliveries that were made while there was no limit.
    pub(super) fn add(&self, count: u32) {
        self.used.fetch_add(count, Ordering::SeqCst);
    }

    pub(super) fn take(&self) -> bool {
        self.used.fetch_update(Ordering::SeqCst, Ordering::SeqCst, |used| self.fits(used).then_some(used + 1)).is_ok()
    }

    fn fits(&self, used: u32) -> bool {
        let limit = self.limit.load(Ordering::SeqCst);
        limit == 0 || used < limit
    }
}

#[derive(Debug)]
pub struct Subscription {
    pub id: ConsumerId,
    pub sink: Sink,
    /// Without acknowledgements a message is settled as it is sent, and prefetch does not apply.
    pub acknowledges: bool,
    pub exclusive: bool,
    pub priority: i64,
    /// 0 is no limit.
    pub prefetch: u16,
    pub shared_prefetch: Arc<SharedPrefetch>,
    /// What to read, if the queue is a stream. By default, every message from the next on.
    pub from: Option<StreamView>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Ack,
    /// Back to its place in the queue.
    Requeue,
    /// The same, without counting towards a delivery limit.
    Restore,
    /// To the dead-letter exchange, if there is one.
    Reject,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("a stream does not support that")]
    IsStream,
    #[error("there is no such queue")]
    NotFound,
    #[error("the queue is in exclusive use")]
    ExclusiveUse,
    #[error("the queue is in use")]
    InUse,
    #[error("the queue is not empty")]
    NotEmpty,
    #[error("the queue is damaged and needs `millrun repair`")]
    Damaged,
    #[error("the queue cannot be read; the broker's log says why")]
    Unavailable,
}

/// Dropped unanswered if the engine stops.
pub type Reply<T> = oneshot::Sender<Result<T, Refusal>>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Status {
    pub ready: u64,
    pub unacknowledged: u64,
    /// Of the bodies of both kinds.
    pub bytes: u64,
    pub consumers: u32,
    /// Totals since the broker started, for rates.
    pub entered: u64,
    pub left: u64,
    /// When the oldest ready message came. Only looked up if it was asked for.
    pub oldest_ms: Option<i64>,
}

#[derive(Debug)]
pub enum Command {
    /// The reply is sent before the first delivery.
    Consume(Subscription, Reply<()>),
    /// Answered by [`Event::Ended`], if the consumer is still there. Its messages stay with the holder.
    Cancel(ConsumerId),
    /// The consumer has sent on this many bytes, by [`Message::size`].
    Credit(ConsumerId, u64),
    /// The next message, and how many are left. With a holder it must be acknowledged.
    Get(Option<Holder>, Reply<Option<(Delivery, u64)>>),
    /// Places that the holder does not hold are ignored.
    Settle(Holder, Vec<Place>, Verdict),
    /// The holder is gone: ends its consumers without a word, and requeues its messages.
    Release(Holder, Reply<()>),
    /// Answered once all that the queue has been told so far is durable.
    Sync(Reply<()>),
    /// `is_use` counts it as a use of a queue that expires, as a redeclaration is.
    Inspect {
        is_use: bool,
        with_oldest: bool,
        reply: Reply<Status>,
    },
    /// The places of ready messages, by falling priority and then in order. Answered once they can be read.
    Survey {
        from: Option<Place>,
        count: usize,
        reply: Reply<Vec<Place>>,
    },
    /// Both answer, durably, with the number of ready messages that went.
    Purge(Reply<u64>),
    Delete {
        if_unused: bool,
        if_empty: bool,
        reply: Reply<u64>,
    },
}
