//! The handle's calls for transactions. [`crate::txn`] has the rules.

use std::sync::Arc;
use std::time::Duration;

use super::{Appended, Engine, Pending};
use crate::Stopped;
use crate::batch::Valid;
use crate::group::{self, Answer, Commit, Name};
use crate::log::{AppendError, LogId, ProducerState};
use crate::shard::{ReadError, group_log, transaction_log};
use crate::txn::{Action, Description, Joining, Marker, Owner, Participant, Refusal};

impl Engine {
    /// Gives the caller the transactional id: aborts whatever was open, and fences whoever had it.
    /// A client that wants a new epoch for itself names its `current` one.
    pub async fn init_transactions(
        &self,
        id: Name,
        timeout: Duration,
        current: Option<Owner>,
    ) -> Result<Owner, Refusal> {
        self.decide(id, Action::Init { timeout, current }).await
    }

    pub async fn add_to_transaction(
        &self,
        id: Name,
        owner: Owner,
        participants: Vec<Participant>,
    ) -> Result<(), Refusal> {
        self.decide(id, Action::Join { owner, participants, joining: Joining::Add }).await.map(drop)
    }

    /// Like [`Self::append`], for batches that `owner` has marked as transactional.
    pub async fn append_in_transaction(
        &self,
        id: Name,
        owner: Owner,
        joining: Joining,
        batches: Vec<(LogId, Valid)>,
    ) -> Result<Pending<Result<Appended, AppendError>>, Refusal> {
        for (log, _) in &batches {
            self.keep_pace(*log).await;
        }
        let participants = batches.iter().map(|(log, _)| Participant::Log(*log)).collect();
        let engine = self.clone();
        let append = async move { engine.post_appends(batches, Some((owner, joining))).await };
        Ok(self.transact(id, Action::Join { owner, participants, joining }, append).await?.1)
    }

    /// Stores offsets that take effect if the transaction commits.
    pub async fn commit_in_transaction(
        &self,
        id: Name,
        owner: Owner,
        joining: Joining,
        group: Name,
        commit: Commit,
    ) -> Result<Answer, Refusal> {
        let (engine, participants) = (self.clone(), vec![Participant::Group(group.clone())]);
        let stage = async move {
            let log = group_log(&group);
            (engine.ask_coordinator(log, group::Request::Group(group, group::Action::Stage(owner, commit))).await,)
        };
        let (_, (answer,)) = self.transact(id, Action::Join { owner, participants, joining }, stage).await?;
        answer.await.map_err(|_| Refusal::Stopped)
    }

    /// Returns once the outcome is durable, and any later read sees it. With `renews`, the owner gets a new epoch.
    /// Before a commit, wait for the answer to each of the transaction's writes.
    pub async fn end_transaction(&self, id: Name, marker: Marker, renews: bool) -> Result<Owner, Refusal> {
        self.decide(id, Action::End { marker, renews }).await
    }

    /// Aborts `owner`'s open transaction as a timeout would.
    pub async fn terminate_transaction(&self, id: Name, owner: Owner) -> Result<(), Refusal> {
        self.decide(id, Action::Terminate(owner)).await.map(drop)
    }

    /// Those of `ids` that exist, or all that do, in order.
    pub async fn describe_transactions(&self, ids: Option<Arc<[Name]>>) -> Result<Vec<Description>, Stopped> {
        let mut found = self.on_all(async move |shard| shard.describe_transactions(ids.as_deref())).await?.concat();
        found.sort_unstable_by(|a, b| a.id.cmp(&b.id));
        Ok(found)
    }

    /// The producers that each log remembers.
    pub async fn producers(&self, logs: Vec<LogId>) -> Result<Vec<Result<Vec<ProducerState>, ReadError>>, Stopped> {
        self.ask(logs, |log| *log, async |shard, logs| logs.into_iter().map(|log| shard.producers(log)).collect()).await
    }

    async fn decide(&self, id: Name, action: Action) -> Result<Owner, Refusal> {
        Ok(self.transact(id, action, async {}).await?.0)
    }

    async fn transact<T: Send + 'static>(
        &self,
        id: Name,
        action: Action,
        follow_up: impl Future<Output = T> + Send + 'static,
    ) -> Result<(Owner, T), Refusal> {
        let (engine, index) = (self.clone(), self.owner(transaction_log(&id)));
        self.on(index, async move |shard| shard.transact(&engine, id, action, follow_up).await).await?
    }
}
