//! What can be wrong with a data directory. Each message names the place and the remedy.

use std::ops::Range;
use std::path::PathBuf;

use crate::disk::DiskError;

/// Acknowledged bytes that are no longer what was written.
#[derive(Clone, Debug, thiserror::Error)]
#[error(
    "{}: {cause} at byte {position}, within offsets {} to {}",
    path.display(), offsets.start, offsets.end.saturating_sub(1)
)]
pub struct Damage {
    pub path: PathBuf,
    pub position: u64,
    /// From the first offset that cannot be read to the end of the segment.
    pub offsets: Range<u64>,
    pub cause: String,
}

pub(crate) const REMEDY: &str =
    "Nothing was changed. Inspect it with `millrun dump --verify`, then restore a backup or run `millrun repair`.";

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Disk(#[from] DiskError),

    #[error("{0}. {REMEDY}")]
    Damaged(#[from] Damage),

    #[error("{}: commit {sequence} is damaged or missing at byte {position}, inside data already synced. {REMEDY}", path.display())]
    Journal { path: PathBuf, position: u64, sequence: u64 },

    #[error("{}: {what}. {REMEDY}", path.display())]
    Unreadable { path: PathBuf, what: &'static str },

    #[error("{}: in use by process {pid}. Stop that broker, or choose another --data-dir.", path.display())]
    Locked { path: PathBuf, pid: String },

    #[error("{}: has format {found}, but this build reads format {known}. Use the build that wrote it, or a later one.", path.display())]
    Format { path: PathBuf, found: u32, known: u32 },

    #[error("{}: is not empty, and has no Millrun manifest. Choose another --data-dir; if it was Millrun's, run `millrun repair`.", path.display())]
    Foreign { path: PathBuf },

    #[error("could not start a shard on core {core}: {cause}. Check --cores.")]
    Thread { core: usize, cause: String },

    #[error("io_uring is not available: {0}. Leave out --io to fall back to threads.")]
    NoRing(String),

    #[error(transparent)]
    Stopped(#[from] Stopped),
}

/// The engine has stopped or failed. What was asked of it may or may not have been done.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the broker is stopping")]
pub struct Stopped;
