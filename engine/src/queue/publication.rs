//! Messages on their way to queues: routed where they were received, and then sent in one piece to each shard.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tokio::sync::oneshot;

use crate::batch::{Builder, Valid};
use crate::catalog::Topic;
use crate::log::{AppendError, LogId};
use crate::message::{Message, Properties, without_bcc};
use crate::routing::{Queue, QueueId, QueueKind, Refusal, Vhost};
use crate::{Appended, Pending, Stopped};

/// Messages are gathered into batches of about this size.
pub(crate) const BATCH_BYTES: usize = 128 << 10;
/// A share starts with room for a cache line of them.
const SHARE_MESSAGES: usize = 8;

/// What one queue gets of a publication.
pub(crate) struct Share {
    pub queue: Arc<Queue>,
    /// Each message's index, and its level in this queue.
    pub messages: Vec<(u32, u8)>,
    /// Whether the answer must wait for stable storage.
    pub is_durable: bool,
}

/// What the queues of one shard get of a publication.
pub(crate) struct Consignment {
    pub messages: Arc<Vec<Message>>,
    pub shares: Vec<Share>,
    pub is_unhurried: bool,
    /// For the indexes that some queue refused.
    pub reply: oneshot::Sender<Vec<u32>>,
}

#[derive(Default)]
pub struct Publication {
    pub(crate) messages: Vec<Message>,
    pub(crate) shares: FxHashMap<QueueId, Share>,
    bytes: usize,
    /// Whether its sender goes on without the answer, which may then come a millisecond or two later for fewer syncs.
    pub is_unhurried: bool,
}

impl Publication {
    /// Routes a message, which takes the next index. False if no queue wants it.
    pub fn add(&mut self, vhost: &Vhost, message: Message, properties: &Properties<'_>) -> Result<bool, Refusal> {
        let mut queues = Vec::new();
        vhost.route(message.parts(), properties, &mut queues)?;
        self.add_to(&queues, without_bcc(&message, properties).unwrap_or(message), properties);
        Ok(!queues.is_empty())
    }

    pub(crate) fn add_to(&mut self, queues: &[&Arc<Queue>], message: Message, properties: &Properties<'_>) {
        for &queue in queues {
            let fresh =
                || Share { queue: queue.clone(), messages: Vec::with_capacity(SHARE_MESSAGES), is_durable: false };
            let share = self.shares.entry(queue.id).or_insert_with(fresh);
            share.messages.push((self.messages.len() as u32, queue.rules.level(properties.priority)));
            let outlives_restart = queue.durable && queue.owner.is_none();
            share.is_durable |= outlives_restart && (properties.is_persistent() || queue.kind != QueueKind::Classic);
        }
        self.bytes += message.size();
        self.messages.push(message);
    }

    pub fn len(&self) -> usize {
        self.messages.len()
    }

    pub fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    /// The queue that its messages go to, if there is just one.
    pub fn only_queue(&self) -> Option<QueueId> {
        self.shares.keys().next().copied().filter(|_| self.shares.len() == 1)
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Share {
    /// A stream's share as batches for the partitions of its topic, each with the indexes of its messages.
    pub fn topic_batches(&self, messages: &[Message], topic: &Topic, now_ms: i64) -> Vec<(LogId, Valid, Vec<u32>)> {
        let (mut batches, mut open) = (Vec::new(), BTreeMap::<LogId, (Builder, Vec<u32>)>::new());
        for &(index, _) in &self.messages {
            let message = &messages[index as usize];
            let log = match topic.logs[..] {
                [only] => only,
                _ => topic.log_for(message.parts().record_key(&message.properties())),
            };
            let (builder, indexes) = open.entry(log).or_default();
            if builder.size() >= BATCH_BYTES {
                batches.push((log, builder.finish_valid(), std::mem::take(indexes)));
            }
            message.parts().push_to_topic(builder, None, now_ms);
            indexes.push(index);
        }
        batches.extend(open.into_iter().map(|(log, (mut builder, indexes))| (log, builder.finish_valid(), indexes)));
        batches
    }
}

type Appends = Pending<Result<Appended, AppendError>>;

/// The answers that queues owe a publication.
pub struct Confirms {
    /// Each has the indexes that a shard's queues refused.
    pub(crate) shards: Vec<oneshot::Receiver<Vec<u32>>>,
    pub(crate) streams: Option<(Appends, Vec<Vec<u32>>)>,
}

impl Confirms {
    /// Resolves once all is durable that must be, with the indexes, in order, of the messages that some queue refused.
    pub async fn wait(self) -> Result<Vec<u32>, Stopped> {
        let mut refused = Vec::new();
        for shard in self.shards {
            refused.extend(shard.await.map_err(|_| Stopped)?);
        }
        if let Some((pending, indexes)) = self.streams {
            let failed = pending.wait().await?.into_iter().zip(indexes).filter(|(outcome, _)| outcome.is_err());
            refused.extend(failed.flat_map(|(_, indexes)| indexes));
        }
        refused.sort_unstable();
        refused.dedup();
        Ok(refused)
    }
}
