//! The handle's calls for exchanges and queues.

use std::sync::Arc;

use tokio::sync::oneshot;

use super::Engine;
use crate::Stopped;
use crate::catalog::CATALOG_LOG;
use crate::queue::{self, Command, Confirms, Publication, Reply};
use crate::routing::{Change, Queue, QueueId, QueueKind, Refusal};
use crate::shard::Input;

impl Engine {
    /// Makes a change durably, and returns the queue that it declared, if it did.
    pub async fn change_topology(&self, change: Change) -> Result<Result<Option<Arc<Queue>>, Refusal>, Stopped> {
        let engine = self.clone();
        self.on(self.0.shared.owner(CATALOG_LOG), move |shard| shard.change_topology(engine, change)).await?
    }

    /// Makes all of the changes, in order and in one durable step, or none. Then it gives the first `refusals_max`
    /// that were refused, each with its index.
    pub async fn change_topology_wholly(
        &self,
        changes: Vec<Change>,
        dry_run: bool,
        refusals_max: usize,
    ) -> Result<Vec<(usize, Refusal)>, Stopped> {
        let (engine, owner) = (self.clone(), self.0.shared.owner(CATALOG_LOG));
        self.on(owner, move |shard| shard.change_topology_wholly(engine, changes, dry_run, refusals_max)).await?
    }

    /// Returns once the command is in its shard's mailbox, behind earlier calls.
    pub async fn tell_queue(&self, queue: QueueId, command: Command) {
        self.post(self.0.shared.owner(queue.log(0)), move |shard| shard.tell_queue(queue, Input::Command(command)))
            .await;
    }

    pub async fn ask_queue<T>(
        &self,
        queue: QueueId,
        command: impl FnOnce(Reply<T>) -> Command,
    ) -> Result<Result<T, queue::Refusal>, Stopped> {
        let (reply, answer) = oneshot::channel();
        self.tell_queue(queue, command(reply)).await;
        answer.await.map_err(|_| Stopped)
    }

    /// Returns once the messages are in their shards' mailboxes, behind earlier calls.
    pub async fn publish(&self, publication: Publication) -> Confirms {
        let (messages, mut confirms) = (Arc::new(publication.messages), Confirms { queues: Vec::new(), streams: None });
        let mut inputs: Vec<Vec<_>> = (0..self.shards()).map(|_| Vec::new()).collect();
        let (mut batches, mut indexes) = (Vec::new(), Vec::new());
        for (queue, share) in publication.shares {
            if share.queue.kind != QueueKind::Stream {
                self.keep_pace(queue.log(0)).await;
                let (reply, refused) = oneshot::channel();
                inputs[self.0.shared.owner(queue.log(0))].push((queue, Input::Publish(messages.clone(), share, reply)));
                confirms.queues.push(refused);
            } else if let Some(topic) = self.catalog().stream_topic(&share.queue) {
                for (log, batch, its_indexes) in share.topic_batches(&messages, topic, self.clock().wall()) {
                    batches.push((log, batch));
                    indexes.push(its_indexes);
                }
            }
        }
        for (shard, inputs) in inputs.into_iter().enumerate().filter(|(_, inputs)| !inputs.is_empty()) {
            self.post(shard, move |shard| inputs.into_iter().for_each(|(queue, input)| shard.tell_queue(queue, input)))
                .await;
        }
        if !batches.is_empty() {
            confirms.streams = Some((self.append(batches).await, indexes));
        }
        confirms
    }
}
