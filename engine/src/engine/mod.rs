//! The handle through which any thread uses the engine. Each call sends one message to each shard that it involves.

mod browse;
mod feeds;
mod queues;
mod send_back;
mod transactions;
mod users;

use std::rc::Rc;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use tokio::sync::{Semaphore, oneshot};

pub use self::browse::{Browsed, Browsing};
pub use self::send_back::SentBack;
use crate::batch::{self, Invalid, Malformed, Owner, Rules, Valid};
use crate::catalog::{CATALOG_LOG, Catalog, Change, GROUP_LOGS, Topic, TopicError};
use crate::clock::Clock;
use crate::disk::sim::Machine;
use crate::disk::{File, Os, Volume};
use crate::group::{Answer, Request};
use crate::latency::Latencies;
use crate::log::{AppendError, Bounds, Isolation, LogId};
use crate::shard::{Fetched, Located, Mail, ReadError, Seek, Shard, Shared, Status, Usage, Want, Watch, group_log};
use crate::txn::Joining;
use crate::{Error, Settings, Stopped, threads};

/// A batch that expands past this, or a larger one that must be recompressed, is checked off the shard.
const INLINE_EXPANDED_BYTES: usize = 4 << 20;
const INLINE_RECOMPRESSED_BYTES: usize = 16 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Appended {
    pub offset: u64,
    /// The log's first offset.
    pub start: u64,
}

#[derive(Clone)]
pub struct Engine(Arc<Inner>);

struct Inner {
    shared: Arc<Shared>,
    /// One large batch is expanded at a time, which bounds the memory that it takes.
    expanding: Arc<Semaphore>,
    threads: Mutex<Vec<oneshot::Receiver<()>>>,
    lock: Mutex<Option<File>>,
}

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
    /// Starts a pinned thread for each shard, and returns once recovery is done.
    pub async fn start(mut settings: Settings) -> Result<Self, Error> {
        settings.directory = std::path::absolute(&settings.directory).unwrap_or(settings.directory);
        let (shared, mailboxes) = Shared::new(settings, Clock::system(), uuid::Uuid::new_v4().as_u128());
        let (engine, volume) = (Self::new(&shared), Volume::new(Os::default()));
        let start = async {
            for (index, mailbox) in mailboxes.into_iter().enumerate() {
                let thread = threads::spawn(index, shared.clone(), volume.clone(), mailbox).await?;
                engine.0.threads.lock().expect("a panic stops the process").push(thread);
            }
            engine.recover().await
        };
        if let Err(error) = start.await {
            engine.halt().await;
            return Err(error);
        }
        Ok(engine)
    }

    /// Runs every shard on the current `LocalSet`, on a simulated machine. With the runtime's time paused, all that
    /// happens follows from the seeds. Dropping the `LocalSet` is a crash.
    pub async fn simulate(settings: Settings, machine: &Machine, clock: Clock, seed: u64) -> Result<Self, Error> {
        let (shared, mailboxes) = Shared::new(settings, clock, seed.into());
        for (index, mailbox) in mailboxes.into_iter().enumerate() {
            tokio::task::spawn_local(Shard::run(index, shared.clone(), Rc::new(machine.disk()), mailbox));
        }
        let engine = Self::new(&shared);
        engine.recover().await.map(|()| engine)
    }

    fn new(shared: &Arc<Shared>) -> Self {
        let (threads, lock) = Default::default();
        Self(Arc::new(Inner { shared: shared.clone(), expanding: Arc::new(Semaphore::new(1)), threads, lock }))
    }

    async fn recover(&self) -> Result<(), Error> {
        let engine = self.clone();
        let outcome = self.on(self.0.shared.owner(CATALOG_LOG), move |shard| shard.recover_all(engine)).await?;
        let lock = outcome.map_err(|error| self.0.shared.failure.get().cloned().unwrap_or(error))?;
        *self.0.lock.lock().expect("a panic stops the process") = Some(lock);
        Ok(())
    }

    /// Commits what is pending, seals the journals, ends the shards and unlocks the directory.
    pub async fn stop(&self) -> Result<(), Error> {
        let _ = self.on_all(|shard| async move { shard.seal().await }).await;
        self.halt().await;
        self.0.shared.failure.get().cloned().map_or(Ok(()), Err)
    }

    async fn halt(&self) {
        for link in &self.0.shared.links {
            let _ = link.mailbox.send(Mail::Stop).await;
        }
        let threads = std::mem::take(&mut *self.0.threads.lock().expect("a panic stops the process"));
        for thread in threads {
            let _ = thread.await;
        }
        self.0.lock.lock().expect("a panic stops the process").take();
    }

    /// Resolves if a write or sync fails. The engine acknowledges nothing after that, and should be stopped.
    pub async fn failed(&self) -> Error {
        self.0.shared.failure.wait().await.clone()
    }

    pub fn settings(&self) -> &Settings {
        &self.0.shared.settings
    }

    pub fn clock(&self) -> &Clock {
        &self.0.shared.clock
    }

    pub fn shards(&self) -> usize {
        self.0.shared.links.len()
    }

    /// The name of the disk in use: `io_uring` or `threads`.
    pub fn io(&self) -> &'static str {
        self.0.shared.io.get().expect("a shard has started")
    }

    pub fn usage(&self) -> Usage {
        self.0.shared.usage()
    }

    /// How long each shard's commits have taken to become durable, since the start.
    pub fn commit_latencies(&self) -> Vec<Latencies> {
        self.0.shared.links.iter().map(|link| Latencies::from_iter([&link.commit_times])).collect()
    }

    pub fn catalog(&self) -> Arc<Catalog> {
        self.0.shared.catalog()
    }

    /// Makes each change that is valid, durably. A dry run only says what would happen.
    pub async fn change_topics(
        &self,
        changes: Vec<Change>,
        dry_run: bool,
    ) -> Result<Vec<Result<Arc<Topic>, TopicError>>, Stopped> {
        let engine = self.clone();
        self.on(self.0.shared.owner(CATALOG_LOG), move |shard| shard.change_topics(engine, changes, dry_run)).await?
    }

    /// An id that no producer has had before.
    pub async fn new_producer_id(&self) -> Result<i64, Stopped> {
        self.on(self.0.shared.owner(CATALOG_LOG), |shard| shard.new_producer_id()).await?
    }

    /// Checks a producer's batch against a topic's rules: here if that is quick, and otherwise on another thread.
    pub async fn validate(&self, mut rules: Rules, bytes: &Bytes) -> Result<Valid, Invalid> {
        rules.expanded_size_max = rules.expanded_size_max.min(self.settings().expanded_bytes());
        let codec = batch::Header::parse(bytes)?.codec();
        if codec != Ok(batch::Codec::None) {
            // A request may hold thousands of these.
            tokio::task::consume_budget().await;
        }
        let recompresses = rules.recompress.is_some_and(|(target, _)| Ok(target) != codec);
        if !recompresses || bytes.len() <= INLINE_RECOMPRESSED_BYTES {
            let expanded_size_max = if recompresses { INLINE_RECOMPRESSED_BYTES } else { INLINE_EXPANDED_BYTES };
            match batch::validate(bytes, &Rules { expanded_size_max, ..rules.clone() }) {
                Err(Invalid::Malformed(Malformed::Expands(_))) => {}
                outcome => return outcome,
            }
        }
        let elsewhere = |rules: Rules, permit| {
            let bytes = bytes.clone();
            let job = tokio::task::spawn_blocking(move || (batch::validate(&bytes, &rules), permit).0);
            async { job.await.unwrap_or(Err(Invalid::Shape("the broker is stopping"))) }
        };
        if recompresses {
            match elsewhere(Rules { expanded_size_max: INLINE_EXPANDED_BYTES, ..rules.clone() }, None).await {
                Err(Invalid::Malformed(Malformed::Expands(_))) => {}
                outcome => return outcome,
            }
        }
        elsewhere(rules, self.0.expanding.clone().acquire_owned().await.ok()).await
    }

    /// Returns once the batches are in their shards' mailboxes, behind those of earlier calls.
    /// Their answers come when they are durable.
    pub async fn append(&self, batches: Vec<(LogId, Valid)>) -> Pending<Result<Appended, AppendError>> {
        for (log, _) in &batches {
            self.keep_pace(*log).await;
        }
        self.post_appends(batches, None).await
    }

    async fn post_appends(
        &self,
        batches: Vec<(LogId, Valid)>,
        transaction: Option<(Owner, Joining)>,
    ) -> Pending<Result<Appended, AppendError>> {
        let work = move |shard: &Rc<Shard>, batches: Vec<(LogId, Valid)>, reply: oneshot::Sender<_>| {
            let outcomes = shard.append_many(batches, transaction);
            shard.after_commit(move || drop(reply.send(outcomes)));
        };
        self.scatter(batches, |(log, _)| *log, work).await
    }

    /// Waits while the disk is behind at a log's shard.
    async fn keep_pace(&self, log: LogId) {
        let link = &self.0.shared.links[self.0.shared.owner(log)];
        while link.throttled.load(Ordering::Acquire) {
            let lifted = link.unthrottled.notified();
            if link.throttled.load(Ordering::Acquire) {
                lifted.await;
            }
        }
    }

    /// Reads durable records, about `max_bytes` of them in all: each shard gives its first batch whole.
    /// `watch` is told of whatever is committed to these logs afterwards, for as long as it lives.
    pub async fn read(
        &self,
        wants: Vec<Want>,
        max_bytes: u64,
        watch: Option<Arc<Watch>>,
    ) -> Result<Vec<Result<Fetched, ReadError>>, Stopped> {
        let all = wants.len() as u64;
        let work = move |shard: Rc<Shard>, wants: Vec<Want>| async move {
            let share = max_bytes.saturating_mul(wants.len() as u64) / all;
            shard.read_many(wants, share, watch).await
        };
        self.ask(wants, |want| want.log, work).await
    }

    pub async fn status(&self, logs: Vec<LogId>) -> Result<Vec<Result<Status, ReadError>>, Stopped> {
        let work = async |shard: Rc<Shard>, logs: Vec<LogId>| logs.into_iter().map(|log| shard.status(log)).collect();
        self.ask(logs, |log| *log, work).await
    }

    /// Finds a record in each log, or that there is none.
    pub async fn seek(&self, seeks: Vec<(LogId, Seek)>) -> Result<Vec<Result<Option<Located>, ReadError>>, Stopped> {
        self.seek_within(seeks, Isolation::Uncommitted).await
    }

    /// The same, among the records that a reader with this isolation may have.
    pub async fn seek_within(
        &self,
        seeks: Vec<(LogId, Seek)>,
        isolation: Isolation,
    ) -> Result<Vec<Result<Option<Located>, ReadError>>, Stopped> {
        let work = move |shard: Rc<Shard>, seeks: Vec<(LogId, Seek)>| async move {
            let mut found = Vec::with_capacity(seeks.len());
            for (log, seek) in seeks {
                found.push(shard.seek_within(log, seek, isolation).await);
            }
            found
        };
        self.ask(seeks, |(log, _)| *log, work).await
    }

    /// Durably deletes each log's records below an offset, or all of them.
    pub async fn trim(&self, trims: Vec<(LogId, Option<u64>)>) -> Result<Vec<Result<Bounds, ReadError>>, Stopped> {
        let work = |shard: &Rc<Shard>, trims: Vec<(LogId, Option<u64>)>, reply: oneshot::Sender<_>| {
            let outcomes = trims.into_iter().map(|(log, offset)| shard.trim(log, offset)).collect();
            shard.after_commit(move || drop(reply.send(outcomes)));
        };
        self.scatter(trims, |(log, _)| *log, work).await.wait().await
    }

    /// Asks the coordinator of the request's group. The answer comes once all that it tells of is durable.
    pub async fn ask_group(&self, request: Request) -> Result<Answer, Stopped> {
        let log = group_log(request.group().expect("the request is about one group"));
        self.ask_coordinator(log, request).await.await.map_err(|_| Stopped)
    }

    /// Asks every coordinator.
    pub async fn ask_all_groups(&self, request: Request) -> Result<Vec<Answer>, Stopped> {
        let (mut asked, mut answers) = (Vec::new(), Vec::new());
        for log in GROUP_LOGS {
            asked.push(self.ask_coordinator(LogId(log), request.clone()).await);
        }
        for answer in asked {
            answers.push(answer.await.map_err(|_| Stopped)?);
        }
        Ok(answers)
    }

    async fn ask_coordinator(&self, log: LogId, request: Request) -> oneshot::Receiver<Answer> {
        let (asker, answer) = oneshot::channel();
        self.post(self.0.shared.owner(log), move |shard| shard.ask_coordinator(log, request, asker)).await;
        answer
    }

    /// Runs a task on a shard's thread, where it must never block. It is dropped when the engine stops.
    pub async fn spawn_on<F: Future<Output = ()> + 'static>(
        &self,
        shard: usize,
        task: impl FnOnce() -> F + Send + 'static,
    ) {
        self.post(shard, move |_| drop(tokio::task::spawn_local(task()))).await;
    }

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

    pub(crate) async fn on_all<T: Send + 'static, F: Future<Output = T> + 'static>(
        &self,
        work: impl FnOnce(Rc<Shard>) -> F + Clone + Send + 'static,
    ) -> Result<(), Stopped> {
        let mut begun = Vec::new();
        for shard in 0..self.shards() {
            begun.push(self.begin(shard, work.clone()).await);
        }
        for outcome in begun {
            outcome.await?;
        }
        Ok(())
    }

    async fn ask<I: Send + 'static, T: Send + 'static, F: Future<Output = Vec<T>> + 'static>(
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
    async fn scatter<I: Send + 'static, T: Send + 'static>(
        &self,
        items: Vec<I>,
        log_of: fn(&I) -> LogId,
        work: impl FnOnce(&Rc<Shard>, Vec<I>, oneshot::Sender<Vec<T>>) + Clone + Send + 'static,
    ) -> Pending<T> {
        let owners: Vec<_> = items.iter().map(|item| self.0.shared.owner(log_of(item))).collect();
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
