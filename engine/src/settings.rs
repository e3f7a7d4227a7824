//! What an engine is started with.

use std::path::PathBuf;
use std::time::Duration;

use crate::catalog::TopicPolicy;
use crate::{group, txn};

/// How shards reach the disk.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Io {
    /// io_uring where the kernel allows it, and otherwise threads.
    #[default]
    Auto,
    Ring,
    Threads,
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub directory: PathBuf,
    /// Each gets a shard, pinned to it.
    pub cores: Vec<usize>,
    pub io: Io,
    /// For buffers and caches. The engine keeps within two thirds of it, and leaves the rest for requests and replies.
    pub memory_bytes: u64,
    /// Producers are refused when the directory would grow past this.
    pub disk_bytes: Option<u64>,
    pub topics: TopicPolicy,
    pub groups: group::Settings,
    pub transactions: txn::Settings,
    pub tuning: Tuning,
    /// Does nothing of its own accord: no retention, compaction, expiry or delivery. For changing only the catalog.
    pub is_passive: bool,
}

impl Settings {
    /// One shard for each core that the process may use.
    pub fn new(directory: impl Into<PathBuf>) -> Self {
        Self {
            directory: directory.into(),
            cores: crate::threads::usable_cores(),
            io: Io::Auto,
            memory_bytes: 1 << 30,
            disk_bytes: None,
            topics: TopicPolicy::default(),
            groups: group::Settings::default(),
            transactions: txn::Settings::default(),
            tuning: Tuning::default(),
            is_passive: false,
        }
    }

    /// How much a shard journals between checkpoints. Bytes that wait for their segment are in memory too, in pages
    /// that may be half empty, so this bounds memory as well as the time to restart.
    pub(crate) fn checkpoint_bytes(&self) -> u64 {
        self.tuning.checkpoint_bytes_max.min(self.memory_bytes / 6 / self.cores.len() as u64)
    }

    /// The size of the table in which a shard notes keys while it compacts a log.
    pub(crate) fn compaction_keys_bytes(&self) -> u64 {
        self.tuning.compaction_keys_bytes_max.min(self.memory_bytes / 16 / self.cores.len() as u64)
    }

    /// How much a shard's reads may gather at once.
    pub(crate) fn gathering_bytes(&self) -> u64 {
        self.memory_bytes / 16 / self.cores.len() as u64
    }

    /// How much a shard's feeds may have on the way to their queues.
    pub(crate) fn feed_bytes(&self) -> usize {
        (self.memory_bytes / 32 / self.cores.len() as u64) as usize
    }

    /// The most that a producer's batch may expand to.
    pub(crate) fn expanded_bytes(&self) -> usize {
        (self.memory_bytes / 8) as usize
    }

    /// How much a shard keeps in memory for readers after it has been written.
    pub(crate) fn cache_bytes(&self) -> u64 {
        self.tuning.cache_bytes_max.min(self.memory_bytes / 8 / self.cores.len() as u64)
    }
}

/// Thresholds that change speed and never results. A simulation shrinks them, to reach every path with little data.
#[derive(Clone, Debug)]
pub struct Tuning {
    /// A segment with this much in one commit is written directly, and not through the journal.
    pub direct_bytes: u64,
    /// Journalled bytes go on to their segment once it has this many waiting.
    pub write_bytes: u64,
    /// The most that a segment's file is extended ahead of its data.
    pub preallocate_bytes_max: u64,
    pub checkpoint_bytes_max: u64,
    pub cache_bytes_max: u64,
    pub compaction_keys_bytes_max: u64,
    /// How much compaction reads or writes in one job.
    pub compaction_slice_bytes: u64,
    /// An internal log is not compacted while it is smaller than this.
    pub snapshot_bytes: u64,
    /// Producers are refused when no more than this is free for each shard.
    pub reserve_bytes: u64,
    /// How long before a quiet shard checkpoints, and a quiet segment gives back its preallocated space.
    pub idle: Duration,
    /// How often retention and free space are looked at.
    pub tick: Duration,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            direct_bytes: 64 << 10,
            write_bytes: 1 << 20,
            preallocate_bytes_max: 32 << 20,
            checkpoint_bytes_max: 128 << 20,
            cache_bytes_max: 256 << 20,
            compaction_keys_bytes_max: 1 << 30,
            compaction_slice_bytes: 4 << 20,
            snapshot_bytes: 2 << 20,
            reserve_bytes: 32 << 20,
            idle: Duration::from_secs(30),
            tick: Duration::from_secs(1),
        }
    }
}
