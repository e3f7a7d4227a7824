//! Space held in a file of no content, for when something else fills the disk.
//!
//! Deleting takes a commit, and starting takes a checkpoint, so without this a full disk would have no way out.
//! Nothing depends on the file's bytes or on its durability. These calls block.

use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard};

use crate::directory::Directory;
use crate::disk::{self, Access, Volume};

pub(crate) struct Spare {
    path: PathBuf,
    bytes: AtomicU64,
    turn: Mutex<()>,
}

impl Spare {
    pub fn new(directory: &Directory) -> Self {
        Self { path: directory.root().join("spare"), bytes: AtomicU64::new(0), turn: Mutex::new(()) }
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    fn turn(&self) -> MutexGuard<'_, ()> {
        self.turn.lock().expect("a panic stops the process")
    }

    /// Hands the last run's spare to recovery.
    pub fn clear(&self, volume: &Volume) -> disk::Result<()> {
        volume.remove(&self.path)
    }

    /// Grows towards `target`, by at most `room`.
    pub fn fill(&self, volume: &Volume, target: u64, room: u64) -> disk::Result<()> {
        let (_turn, held) = (self.turn(), self.bytes());
        let wanted = target.min(held.saturating_add(room));
        if wanted <= held {
            return Ok(());
        }
        let file = volume.open(&self.path, Access::Write)?;
        let outcome = file.allocate(held..wanted);
        self.bytes.store(file.length()?, Relaxed);
        outcome
    }

    /// Frees up to `bytes`. False if there were none left.
    pub fn release(&self, volume: &Volume, bytes: u64) -> disk::Result<bool> {
        let (_turn, held) = (self.turn(), self.bytes());
        if held > 0 {
            volume.open(&self.path, Access::Write)?.set_length(held.saturating_sub(bytes))?;
            self.bytes.store(held.saturating_sub(bytes), Relaxed);
        }
        Ok(held > 0)
    }
}
