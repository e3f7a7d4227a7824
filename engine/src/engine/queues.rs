//! The handle's calls for exchanges and queues.

use std::sync::Arc;

use tokio::sync::oneshot;

use super::Engine;
use crate::Stopped;
use crate::catalog::CATALOG_LOG;
use crate::queue::{self, Command, Confirms, Consignment, Publication, Reply};
use crate::routing::{Change, Queue, QueueId, QueueKind, Refusal};
use crate::shard::Input;

impl Engine {
    /// Makes a change durably, and returns the queue that it declared, if it did.
    pub async fn change_topology(&self, change: Change) -> Result<Result<Option<Arc<Queue>>, Refusal>, Stopped> {
        let engine = self.clone();
        self.on(self.owner(CATALOG_LOG), move |shard| shard.change_topology(engine, change)).await?
    }

    /// Makes all of the changes, in order and in one durable step, or none. Then it gives the first `refusals_max`
    /// that were refused, each with its index.
    pub async fn change_topology_wholly(
        &self,
        changes: Vec<Change>,
        dry_run: bool,
        refusals_max: usize,
    ) -> Result<Vec<(usize, Refusal)>, Stopped> {
        let (engine, owner) = (self.clone(), self.owner(CATALOG_LOG));
        self.on(owner, move |shard| shard.change_topology_wholly(engine, changes, dry_run, refusals_max)).await?
    }

    pub fn shard_of(&self, queue: QueueId) -> usize {
        self.owner(queue.log(0))
    }

    /// Returns once the command is in its shard's mailbox, behind earlier calls.
    pub async fn tell_queue(&self, queue: QueueId, command: Command) {
        self.post(self.shard_of(queue), move |shard| shard.tell_queue(queue, Input::Command(command))).await;
    }

    /// The same for many, in one message to each shard.
    pub async fn tell_queues(&self, mut commands: Vec<(QueueId, Command)>) {
        while let Some(shard) = commands.first().map(|&(queue, _)| self.shard_of(queue)) {
            let its = Vec::from_iter(commands.extract_if(.., |&mut (queue, _)| self.shard_of(queue) == shard));
            self.post(shard, move |shard| {
                its.into_iter().for_each(|(queue, command)| shard.tell_queue(queue, Input::Command(command)));
            })
            .await;
        }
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

    /// A queue's status. Asking does not count as using it.
    pub async fn inspect_queue(
        &self,
        queue: QueueId,
        with_oldest: bool,
    ) -> Result<Result<queue::Status, queue::Refusal>, Stopped> {
        self.ask_queue(queue, |reply| Command::Inspect { is_use: false, with_oldest, reply }).await
    }

    /// Returns once the messages are in their shards' mailboxes, behind earlier calls.
    pub async fn publish(&self, publication: Publication) -> Confirms {
        let (messages, mut confirms) = (Arc::new(publication.messages), Confirms { shards: Vec::new(), streams: None });
        let mut shares: Vec<Vec<_>> = (0..self.shards()).map(|_| Vec::new()).collect();
        let (mut batches, mut indexes) = (Vec::new(), Vec::new());
        for (queue, share) in publication.shares {
            if share.queue.kind != QueueKind::Stream {
                self.keep_pace(queue.log(0)).await;
                shares[self.shard_of(queue)].push(share);
            } else if let Some(topic) = self.catalog().stream_topic(&share.queue) {
                for (log, batch, its_indexes) in share.topic_batches(&messages, topic, self.clock().wall()) {
                    batches.push((log, batch));
                    indexes.push(its_indexes);
                }
            }
        }
        for (shard, shares) in shares.into_iter().enumerate().filter(|(_, shares)| !shares.is_empty()) {
            let ((reply, refused), is_unhurried) = (oneshot::channel(), publication.is_unhurried);
            let consignment = Consignment { messages: messages.clone(), shares, is_unhurried, reply };
            self.post(shard, move |shard| shard.take_consignment(consignment)).await;
            confirms.shards.push(refused);
        }
        if !batches.is_empty() {
            confirms.streams = Some((self.append(batches).await, indexes));
        }
        confirms
    }
}
