//! The handle through which any thread uses the engine: starting and stopping it, and what it says of itself.

mod browse;
mod feeds;
mod groups;
mod logs;
mod mail;
mod queues;
mod send_back;
mod transactions;
mod users;

use std::rc::Rc;
use std::sync::{Arc, Mutex};

use tokio::sync::{Semaphore, oneshot};

pub use self::browse::{Browsed, Browsing};
pub use self::logs::Appended;
pub use self::mail::Pending;
pub use self::send_back::SentBack;
use crate::catalog::{CATALOG_LOG, Catalog, Change, Topic, TopicError};
use crate::clock::Clock;
use crate::disk::sim::Machine;
use crate::disk::{File, Os, Volume};
use crate::latency::Latencies;
use crate::shard::{Mail, Shard, Shared, Usage};
use crate::{Error, Settings, Stopped, threads};

#[derive(Clone)]
pub struct Engine(Arc<Inner>);

struct Inner {
    shared: Arc<Shared>,
    /// One large batch is expanded at a time, which bounds the memory that it takes.
    expanding: Arc<Semaphore>,
    threads: Mutex<Vec<oneshot::Receiver<()>>>,
    lock: Mutex<Option<File>>,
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
        let outcome = self.on(self.owner(CATALOG_LOG), move |shard| shard.recover_all(engine)).await?;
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
        self.on(self.owner(CATALOG_LOG), move |shard| shard.change_topics(engine, changes, dry_run)).await?
    }

    /// An id that no producer has had before.
    pub async fn new_producer_id(&self) -> Result<i64, Stopped> {
        self.on(self.owner(CATALOG_LOG), |shard| shard.new_producer_id()).await?
    }

    /// Runs a task on a shard's thread, where it must never block. It is dropped when the engine stops.
    pub async fn spawn_on<F: Future<Output = ()> + 'static>(
        &self,
        shard: usize,
        task: impl FnOnce() -> F + Send + 'static,
    ) {
        self.post(shard, move |_| drop(tokio::task::spawn_local(task()))).await;
    }
}
