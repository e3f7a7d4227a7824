//! A shard: one thread's logs, journal and disk. Only its own tasks touch them, so the data path takes no locks.
//!
//! Other threads reach it through its mailbox. It is given its disk and clock, so a simulation can run several
//! shards on one thread.

mod background;
mod cache;
mod catalog;
mod checkpoint;
mod commit;
mod compaction;
mod gather;
mod groups;
mod lookup;
mod markers;
mod queues;
mod read;
mod recover;
mod removal;
mod space;
mod spare;
mod state;
mod transactions;
mod upkeep;
mod write;

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock, RwLock, Weak};

use rustc_hash::FxHashMap;
use siphasher::sip::SipHasher24;
use tokio::sync::{Mutex, Notify, Semaphore, SetOnce, mpsc};

pub use groups::group_log;
pub use lookup::{Located, Seek, Status};
pub(crate) use queues::Input;
pub use read::{Chunk, Fetched, ReadError, Want, Watch};
pub use space::Usage;
pub use state::decode_records;
pub(crate) use transactions::transaction_log;

use crate::catalog::Catalog;
use crate::clock::Clock;
use crate::directory::Directory;
use crate::disk::Disk;
use crate::journal::Remains;
use crate::log::{Isolation, Log, LogId};
use crate::{Error, Settings};

const MAILBOX_MESSAGES: usize = 1024;
/// Files that a shard opens, syncs or removes at once outside commits, which leaves threads for those.
const BACKGROUND_FILES: usize = 16;
const READ_FILES: usize = 32;

type Job = Box<dyn FnOnce(&Rc<Shard>) + Send>;

pub(crate) enum Mail {
    Job(Job),
    Stop,
}

pub(crate) type Mailbox = mpsc::Receiver<Mail>;

/// What every thread can see of one shard.
pub(crate) struct Link {
    pub mailbox: mpsc::Sender<Mail>,
    /// Set while producers must wait for the disk.
    pub throttled: AtomicBool,
    pub unthrottled: Notify,
    pub usage: space::Gauges,
    pub commit_times: crate::latency::Histogram,
}

/// What all shards have in common.
pub(crate) struct Shared {
    pub settings: Settings,
    pub directory: Directory,
    pub spare: spare::Spare,
    pub clock: Clock,
    seed: u128,
    pub links: Vec<Link>,
    pub catalog: RwLock<Arc<Catalog>>,
    pub users_changed: tokio::sync::watch::Sender<()>,
    pub io: OnceLock<&'static str>,
    /// The first write or sync that failed. Nothing is acknowledged after it.
    pub failure: SetOnce<Error>,
}

impl Shared {
    pub fn new(settings: Settings, clock: Clock, seed: u128) -> (Arc<Self>, Vec<Mailbox>) {
        let link = |_| {
            let (mailbox, inbox) = mpsc::channel(MAILBOX_MESSAGES);
            let (throttled, unthrottled, usage, commit_times) = Default::default();
            (Link { mailbox, throttled, unthrottled, usage, commit_times }, inbox)
        };
        let (links, mailboxes) = settings.cores.iter().map(link).unzip();
        let catalog = RwLock::new(Arc::new(Catalog::new(uuid::Uuid::nil(), settings.topics.clone())));
        let directory = Directory::new(&settings.directory);
        let (spare, io, failure) = (spare::Spare::new(&directory), OnceLock::new(), SetOnce::new());
        let users_changed = Default::default();
        let shared = Self { settings, directory, spare, clock, seed, links, catalog, users_changed, io, failure };
        (Arc::new(shared), mailboxes)
    }

    /// Worked out, never stored, so the number of shards may change from one run to the next.
    pub fn owner(&self, log: LogId) -> usize {
        (log.family() % self.links.len() as u64) as usize
    }

    /// A random number for one purpose. Ids that clients see tell nothing of the secrets drawn from the same seed.
    pub fn draw(&self, purpose: &str, index: u64) -> u64 {
        SipHasher24::new_with_key(&self.seed.to_le_bytes()).hash(&[purpose.as_bytes(), &index.to_le_bytes()].concat())
    }

    pub fn catalog(&self) -> Arc<Catalog> {
        self.catalog.read().expect("a panic stops the process").clone()
    }

    pub fn publish(&self, catalog: Catalog) {
        *self.catalog.write().expect("a panic stops the process") = Arc::new(catalog);
    }
}

/// A log, with what its shard needs to look after it.
pub(crate) struct Slot {
    id: LogId,
    log: RefCell<Log>,
    /// What the journal had of a log that could not be recovered. It is carried forward untouched, for repair.
    damaged: Option<Remains>,
    deleted: Cell<bool>,
    /// Whether it is listed for the next commit.
    dirty: Cell<bool>,
    write_queued: Cell<bool>,
    /// Held for each change to its files.
    turn: Mutex<()>,
    /// Held from taking an image to journalling it, so that images stay in order.
    saving: Mutex<()>,
    compaction: compaction::Compaction,
    readers: RefCell<read::Readers>,
    watches: RefCell<Vec<(Weak<Watch>, Isolation)>>,
}

impl Slot {
    fn new(log: Log, damaged: Option<Remains>) -> Rc<Self> {
        let (deleted, dirty, write_queued, turn, saving, readers, watches) = Default::default();
        Rc::new(Self {
            id: log.id,
            log: RefCell::new(log),
            damaged,
            deleted,
            dirty,
            write_queued,
            turn,
            saving,
            compaction: compaction::Compaction::default(),
            readers,
            watches,
        })
    }
}

pub(crate) struct Shard {
    index: usize,
    shared: Arc<Shared>,
    pub disk: Rc<dyn Disk>,
    logs: RefCell<FxHashMap<LogId, Rc<Slot>>>,
    commits: commit::Commits,
    caches: cache::Caches,
    space: space::Allowance,
    background: Semaphore,
    reading: Semaphore,
    /// Held while a file is being removed.
    removing: Mutex<()>,
    /// The most that the reads under way may come back with.
    gathering_bytes: Cell<u64>,
    coordinators: RefCell<Vec<Rc<groups::Host>>>,
    transactions: RefCell<Vec<Rc<transactions::Host>>>,
    queues: queues::Queues,
    /// Only the owner of the catalog's log has this.
    catalog_writer: Mutex<Option<catalog::Writer>>,
}

impl Shard {
    /// Takes mail until told to stop. It needs a `LocalSet`, whose end is also the end of the shard's other tasks.
    pub async fn run(index: usize, shared: Arc<Shared>, disk: Rc<dyn Disk>, mut mailbox: Mailbox) {
        shared.io.get_or_init(|| disk.name());
        let shard = Rc::new(Self {
            caches: cache::Caches::new(&shared.settings),
            index,
            shared,
            disk,
            logs: RefCell::default(),
            commits: commit::Commits::default(),
            space: space::Allowance::default(),
            background: Semaphore::new(background::PERMITS as usize),
            reading: Semaphore::new(READ_FILES),
            removing: Mutex::default(),
            gathering_bytes: Cell::new(0),
            coordinators: RefCell::default(),
            transactions: RefCell::default(),
            queues: queues::Queues::default(),
            catalog_writer: Mutex::default(),
        });
        while let Some(Mail::Job(job)) = mailbox.recv().await {
            job(&shard);
        }
    }

    fn link(&self) -> &Link {
        &self.shared.links[self.index]
    }

    fn slot(&self, log: LogId) -> Option<Rc<Slot>> {
        self.logs.borrow().get(&log).cloned()
    }

    fn slots(&self) -> Vec<Rc<Slot>> {
        self.logs.borrow().values().cloned().collect()
    }

    fn owns(&self, log: LogId) -> bool {
        self.shared.owner(log) == self.index
    }

    /// Gives up for good. A failed write or sync is never retried: the kernel may have dropped the data and
    /// would report success the second time.
    fn fail(&self, error: impl Into<Error>) -> crate::Stopped {
        let _ = self.shared.failure.set(error.into());
        self.commits.wake();
        crate::Stopped
    }
}

/// Runs `work` on each item, at most `width` at a time, and stops at the first error.
async fn in_parallel<T: 'static, E: 'static, F>(
    items: Vec<T>,
    width: usize,
    work: impl Fn(T) -> F + 'static,
) -> Result<(), E>
where
    F: Future<Output = Result<(), E>>,
{
    let workers = width.min(items.len());
    let shared = Rc::new((RefCell::new(items.into_iter()), work));
    let worker = |_| {
        let shared = shared.clone();
        tokio::task::spawn_local(async move {
            let next = || shared.0.borrow_mut().next();
            while let Some(item) = next() {
                shared.1(item).await?;
                tokio::task::consume_budget().await;
            }
            Ok(())
        })
    };
    join((0..workers).map(worker).collect()).await
}

async fn join<E>(tasks: Vec<tokio::task::JoinHandle<Result<(), E>>>) -> Result<(), E> {
    for task in tasks {
        task.await.expect("a task ends only with its shard")?;
    }
    Ok(())
}
