//! How the handle reaches the shards. A call sends one message to each shard that it involves, and a shard takes its
//! messages in order.

use std::rc::Rc;

use futures_util::future::try_join_all;
use tokio::sync::oneshot;

use super::Engine;
use crate::Stopped;
use crate::log::LogId;
use crate::shard::{Mail, Shard};

/// Answers that shards are working on.
pub struct Pending<T> {
    /// The shard that has each item, in the order that they were given.
    owners: Vec<usize>,
    replies: Vec<Option<oneshot::Receiver<Vec<T>>>>,
}

impl<T> Default for Pending<T> {
    fn default() -> Self {
        Self { owners: Vec::new(), replies: Vec::new() }
    }
}

impl<T> Pending<T> {
    /// One answer for each item, in order.
    pub async fn wait(self) -> Result<Vec<T>, Stopped> {
        let mut answers = Vec::with_capacity(self.replies.len());
        for reply in self.replies {
            let answer = match reply {
                Some(reply) => reply.await.map_err(|_| Stopped)?,
                None => Vec::new(),
            };
            if answer.len() == self.owners.len() {
                return Ok(answer);
            }
            answers.push(answer.into_iter());
        }
        Ok(self.owners.iter().map(|&owner| answers[owner].next().expect("a shard answers every item")).collect())
    }
}

impl Engine {
    pub(crate) fn owner(&self, log: LogId) -> usize {
        self.0.shared.owner(log)
    }

    /// If the shard has stopped, the job is dropped, and with it whatever would have carried its answer.
    pub(crate) async fn post(&self, shard: usize, job: impl FnOnce(&Rc<Shard>) + Send + 'static) {
        let _ = self.0.shared.links[shard].mailbox.send(Mail::Job(Box::new(job))).await;
    }

    /// Starts `work` on a shard, and returns the future of its outcome.
    pub(crate) async fn begin<T, F, W>(
        &self,
        shard: usize,
        work: W,
    ) -> impl Future<Output = Result<T, Stopped>> + use<T, F, W>
    where
        T: Send + 'static,
        F: Future<Output = T> + 'static,
        W: FnOnce(Rc<Shard>) -> F + Send + 'static,
    {
        let (reply, outcome) = oneshot::channel();
        self.post(shard, move |shard| answer(work(shard.clone()), reply)).await;
        async { outcome.await.map_err(|_| Stopped) }
    }

    pub(crate) async fn on<T: Send + 'static, F: Future<Output = T> + 'static>(
        &self,
        shard: usize,
        work: impl FnOnce(Rc<Shard>) -> F + Send + 'static,
    ) -> Result<T, Stopped> {
        self.begin(shard, work).await.await
    }

    /// Runs `work` on every shard at once, and gives the outcomes in order of shard.
    pub(crate) async fn on_all<T: Send + 'static, F: Future<Output = T> + 'static>(
        &self,
        work: impl FnOnce(Rc<Shard>) -> F + Clone + Send + 'static,
    ) -> Result<Vec<T>, Stopped> {
        let mut begun = Vec::new();
        for shard in 0..self.shards() {
            begun.push(self.begin(shard, work.clone()).await);
        }
        try_join_all(begun).await
    }

    pub(super) async fn ask<I: Send + 'static, T: Send + 'static, F: Future<Output = Vec<T>> + 'static>(
        &self,
        items: Vec<I>,
        log_of: fn(&I) -> LogId,
        work: impl FnOnce(Rc<Shard>, Vec<I>) -> F + Clone + Send + 'static,
    ) -> Result<Vec<T>, Stopped> {
        self.scatter(items, log_of, move |shard, items, reply| answer(work(shard.clone(), items), reply))
            .await
            .wait()
            .await
    }

    /// Sends each shard the items whose logs it owns.
    pub(super) async fn scatter<I: Send + 'static, T: Send + 'static>(
        &self,
        items: Vec<I>,
        log_of: fn(&I) -> LogId,
        work: impl FnOnce(&Rc<Shard>, Vec<I>, oneshot::Sender<Vec<T>>) + Clone + Send + 'static,
    ) -> Pending<T> {
        let owners: Vec<_> = items.iter().map(|item| self.owner(log_of(item))).collect();
        let mut shares: Vec<Vec<I>> = (0..self.shards()).map(|_| Vec::new()).collect();
        items.into_iter().zip(&owners).for_each(|(item, &owner)| shares[owner].push(item));
        let mut replies = Vec::with_capacity(shares.len());
        for (shard, share) in shares.into_iter().enumerate() {
            if share.is_empty() {
                replies.push(None);
                continue;
            }
            let ((reply, answers), work) = (oneshot::channel(), work.clone());
            self.post(shard, move |shard| work(shard, share, reply)).await;
            replies.push(Some(answers));
        }
        Pending { owners, replies }
    }
}

fn answer<T: 'static>(work: impl Future<Output = T> + 'static, reply: oneshot::Sender<T>) {
    tokio::task::spawn_local(async move { drop(reply.send(work.await)) });
}
