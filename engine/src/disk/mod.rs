//! Storage, in two layers.
//!
//! A [`Volume`] is a file system with blocking calls: the real one, or a simulated one that can lose power.
//! A [`Disk`] is how a shard reaches a volume without blocking: through io_uring, through threads, or after a
//! seeded delay. Nothing is durable until it has been synced, and no operation is ordered against another in flight.

mod buffer;
mod file;
mod os;
mod ring;
pub mod sim;
mod threads;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::oneshot;

pub use buffer::Buffer;
pub use file::{Access, File, FileSystem, Handle, Space, Volume};
pub use os::Os;
pub use ring::Ring;
pub use threads::Threads;

/// The unit of direct I/O, and the most that a torn write is assumed to damage beyond the bytes it was given.
pub const BLOCK: u64 = 4096;

pub fn block_floor(position: u64) -> u64 {
    position - position % BLOCK
}

pub fn block_ceil(position: u64) -> u64 {
    position.next_multiple_of(BLOCK)
}

/// There is no `From<io::Error>`, so `?` cannot drop the path on the way up.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}: could not {action}: {cause}", path.display())]
pub struct DiskError {
    pub path: PathBuf,
    pub action: &'static str,
    pub cause: Arc<io::Error>,
}

impl DiskError {
    fn at(path: &Path, action: &'static str) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self { path: path.to_owned(), action, cause: Arc::new(cause) }
    }

    pub fn is_not_found(&self) -> bool {
        self.cause.kind() == io::ErrorKind::NotFound
    }

    /// Whether the call only asked for space or a descriptor that was not there, so that asking again is safe.
    /// After a failed write or sync, on the other hand, nobody knows what the file holds.
    pub fn is_shortage(&self) -> bool {
        let scarce = self.is_out_of_space() || matches!(self.cause.raw_os_error(), Some(libc::EMFILE | libc::ENFILE));
        scarce && !matches!(self.action, file::WRITE | file::SYNC)
    }

    pub fn is_out_of_space(&self) -> bool {
        matches!(self.cause.raw_os_error(), Some(libc::ENOSPC | libc::EDQUOT))
    }
}

pub type Result<T> = std::result::Result<T, DiskError>;

/// Whether a write must be on stable storage when it completes. That vouches for its own bytes alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Durability {
    Cached,
    Stable,
}

/// An operation on the data path. It owns its memory until it completes.
pub enum Transfer {
    /// Fills `buffer` up to `length` bytes, or to the end of the file.
    Read {
        position: u64,
        length: usize,
        buffer: Buffer,
    },
    Write {
        position: u64,
        pieces: Vec<Bytes>,
        durability: Durability,
    },
    Sync,
}

/// Receives the finished transfer, and with it a read's buffer.
pub type Completion = oneshot::Sender<Result<Transfer>>;

pub trait Disk {
    fn name(&self) -> &'static str;

    fn volume(&self) -> &Volume;

    /// Runs `job` where it may block.
    fn spawn(&self, job: Box<dyn FnOnce() + Send>);

    fn submit(&self, file: File, mut transfer: Transfer, done: Completion) {
        self.spawn(Box::new(move || {
            let outcome = match &mut transfer {
                Transfer::Read { position, length, buffer } => file.read_into(*position, *length, buffer),
                Transfer::Write { position, pieces, durability } => file.write(*position, pieces, *durability),
                Transfer::Sync => file.sync(),
            };
            let _ = done.send(outcome.map(|()| transfer));
        }));
    }
}

/// Each call starts at once, whether or not its future is polled, and runs on if the future is dropped.
impl dyn Disk {
    pub fn run<T, F>(&self, job: F) -> impl Future<Output = T> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&Volume) -> T + Send + 'static,
    {
        let (done, outcome) = oneshot::channel();
        let volume = self.volume().clone();
        self.spawn(Box::new(move || drop(done.send(job(&volume)))));
        settled(outcome)
    }

    pub fn read(
        &self,
        file: &File,
        position: u64,
        length: usize,
        buffer: Buffer,
    ) -> impl Future<Output = Result<Buffer>> + use<> {
        let outcome = self.transfer(file, Transfer::Read { position, length, buffer });
        async {
            let Transfer::Read { buffer, .. } = outcome.await? else { unreachable!("a read completes as a read") };
            Ok(buffer)
        }
    }

    pub fn write(
        &self,
        file: &File,
        position: u64,
        pieces: Vec<Bytes>,
        durability: Durability,
    ) -> impl Future<Output = Result<()>> + use<> {
        let outcome = self.transfer(file, Transfer::Write { position, pieces, durability });
        async { outcome.await.map(drop) }
    }

    pub fn sync(&self, file: &File) -> impl Future<Output = Result<()>> + use<> {
        let outcome = self.transfer(file, Transfer::Sync);
        async { outcome.await.map(drop) }
    }

    fn transfer(&self, file: &File, transfer: Transfer) -> impl Future<Output = Result<Transfer>> + use<> {
        let (done, outcome) = oneshot::channel();
        self.submit(file.clone(), transfer, done);
        settled(outcome)
    }
}

/// A job is dropped unanswered only when its runtime is going away, and the waiting task goes with it.
async fn settled<T>(outcome: oneshot::Receiver<T>) -> T {
    match outcome.await {
        Ok(value) => value,
        Err(_) => std::future::pending().await,
    }
}
