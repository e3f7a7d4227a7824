//! A channel's state, and the methods on it that are not gathered.

use std::collections::HashMap;
use std::sync::Arc;

use millrun_engine::message::Table;
use millrun_engine::queue::{Command, Holder, SharedPrefetch, Verdict};
use rustc_hash::FxHashMap;

use super::codec::Method;
use super::consume::Consumer;
use super::fault::{COMMAND_INVALID, NOT_IMPLEMENTED, Outcome, PRECONDITION_FAILED};
use super::publish::Partial;
use super::reply_to::ReplyAddress;
use super::session::{QueueSet, Session, fresh_id};
use super::tx::Transaction;
use super::unsettled::{Held, Unsettled};

pub struct Channel {
    pub number: u16,
    /// Tells it from earlier channels of its number.
    pub holder: Holder,
    pub last_queue: Option<Arc<str>>,

    pub partial: Option<Partial>,
    /// In confirm mode, how many messages it has published.
    pub published: Option<u64>,
    pub tx: Option<Box<Transaction>>,
    pub reply_address: Option<ReplyAddress>,

    pub consumers: FxHashMap<u32, Consumer>,
    pub consumer_tags: HashMap<Arc<[u8]>, u32>,
    pub consumers_made: u32,
    /// Each queue that may think of it as a holder.
    pub queues: QueueSet,
    /// The tag of its last delivery.
    pub delivered: u64,
    pub unsettled: Unsettled,
    /// No acknowledgement is overdue before this.
    pub due_ms: i64,

    /// For each consumer that it starts from now on.
    pub prefetch: u16,
    pub shared_prefetch: Arc<SharedPrefetch>,
    pub has_shared_prefetch: bool,
    /// Settled, and not yet given back to the shared prefetch.
    pub freed: u32,
}

impl Channel {
    pub fn new(number: u16) -> Self {
        Self {
            number,
            holder: Holder(fresh_id() << u16::BITS | u64::from(number)),
            last_queue: None,
            partial: None,
            published: None,
            tx: None,
            reply_address: None,
            consumers: FxHashMap::default(),
            consumer_tags: HashMap::new(),
            consumers_made: 0,
            queues: QueueSet::default(),
            delivered: 0,
            unsettled: Unsettled::default(),
            due_ms: i64::MAX,
            prefetch: 0,
            shared_prefetch: Arc::default(),
            has_shared_prefetch: false,
            freed: 0,
        }
    }

    pub fn number_of(holder: Holder) -> u16 {
        holder.0 as u16
    }

    pub fn answer(&self, session: &mut Session, no_wait: bool, method: Method<'_>) {
        if !no_wait {
            session.out.method(self.number, method);
        }
    }

    pub async fn call(&mut self, session: &mut Session, method: Method<'_>) -> Outcome {
        let answer = match method {
            Method::BasicConsume { queue, consumer_tag, no_ack, exclusive, no_wait, arguments, no_local: _ } => {
                let arguments = Table::decode_entries(arguments)?;
                let tag = self.consume(session, queue, consumer_tag, !no_ack, exclusive, &arguments).await?;
                self.answer(session, no_wait, Method::BasicConsumeOk { consumer_tag: &tag });
                None
            }
            Method::BasicGet { queue, no_ack } => return self.get(session, queue, !no_ack).await,
            Method::BasicQos { prefetch_size: 0, prefetch_count, global } => {
                self.set_prefetch(session, prefetch_count, global);
                Some(Method::BasicQosOk)
            }
            Method::BasicQos { prefetch_size, .. } => {
                return NOT_IMPLEMENTED.refuse(format_args!("prefetch_size!=0 ({prefetch_size})"));
            }
            Method::BasicRecover { requeue } => {
                self.recover(session, requeue).map(|()| Some(Method::BasicRecoverOk))?
            }
            Method::BasicRecoverAsync { requeue } => return self.recover(session, requeue),
            // A client may answer the broker's `basic.cancel`.
            Method::BasicCancelOk { .. } | Method::ChannelCloseOk => None,
            Method::ChannelFlow { active: true } => Some(Method::ChannelFlowOk { active: true }),
            Method::ChannelFlow { active: false } => return NOT_IMPLEMENTED.refuse("active=false"),
            Method::AccessRequest { .. } => Some(Method::AccessRequestOk { ticket: 1 }),
            Method::ConfirmSelect { .. } if self.tx.is_some() => {
                return PRECONDITION_FAILED.refuse("cannot switch from tx to confirm mode");
            }
            Method::ConfirmSelect { no_wait } => {
                self.published.get_or_insert(0);
                (!no_wait).then_some(Method::ConfirmSelectOk)
            }
            Method::TxSelect => self.select_tx().map(|()| Some(Method::TxSelectOk))?,
            Method::TxCommit => self.commit(session).await.map(|()| Some(Method::TxCommitOk))?,
            Method::TxRollback => self.roll_back(session).map(|()| Some(Method::TxRollbackOk))?,
            _ => match method.id().0 {
                EXCHANGE_CLASS => return self.call_exchange(session, method).await,
                QUEUE_CLASS => return self.call_queue(session, method).await,
                _ => return refuse_method(method),
            },
        };
        answer.into_iter().for_each(|answer| session.out.method(self.number, answer));
        Ok(())
    }

    fn set_prefetch(&mut self, session: &mut Session, count: u16, global: bool) {
        if !global {
            return self.prefetch = count;
        }
        self.shared_prefetch.set_limit(count);
        self.has_shared_prefetch = count > 0;
        self.wake_consumers(session);
    }

    fn recover(&mut self, session: &mut Session, requeue: bool) -> Outcome {
        if !requeue {
            return NOT_IMPLEMENTED.refuse("requeue=false");
        }
        self.settle(session, 0, true, Verdict::Requeue);
        Ok(())
    }

    /// Fails if an acknowledgement is overdue, and otherwise sees that it is asked again in time.
    pub fn check_timeout(&mut self, session: &mut Session) -> Outcome {
        if self.due_ms <= session.now_ms {
            let first = self.unsettled.iter().min_by_key(|held| held.due_ms());
            if let Some(Held { timeout_ms, .. }) = first.filter(|held| held.due_ms() <= session.now_ms) {
                return PRECONDITION_FAILED.refuse(format_args!(
                    "delivery acknowledgement on channel {} timed out. Timeout value used: {timeout_ms} ms. \
                     This timeout value can be configured with --consumer-timeout or x-consumer-timeout",
                    self.number
                ));
            }
            self.due_ms = first.map_or(i64::MAX, Held::due_ms);
        }
        session.wake_in(self.due_ms - session.now_ms);
        Ok(())
    }

    /// Returns once its consumers have ended and its messages are back in their queues.
    pub async fn release(mut self, session: &mut Session) {
        let unfinished = self.partial.map_or(0, |partial| partial.bytes.len());
        session.pressure.release(unfinished + self.tx.map_or(0, |tx| tx.held_bytes));
        let _ = session.ask_all(self.queues.take(), |reply| Command::Release(self.holder, reply)).await;
    }
}

const EXCHANGE_CLASS: u16 = 40;
const QUEUE_CLASS: u16 = 50;

/// For a method that a client has no business sending on a channel.
pub fn refuse_method<T>(method: Method<'_>) -> Outcome<T> {
    COMMAND_INVALID.refuse(format_args!("unimplemented method {}", method.name()))
}
