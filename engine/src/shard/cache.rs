//! A shard's bounded caches: open files, closed segments' indexes, and written pages that readers may still want.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::hash::Hash;
use std::rc::{Rc, Weak};

use rustc_hash::FxHashMap;
use rustix::process::{Resource, getrlimit};

use super::{Shard, Slot};
use crate::Settings;
use crate::disk::{self, Access, File};
use crate::log::{Index, SegmentId};

const INDEXES_MAX: usize = 128;

/// When it is full, it drops the quarter that has gone unused longest.
pub(super) struct Recent<K, V> {
    entries: RefCell<FxHashMap<K, (u64, V)>>,
    uses: Cell<u64>,
    capacity: usize,
}

impl<K: Eq + Hash, V: Clone> Recent<K, V> {
    fn new(capacity: usize) -> Self {
        Self { entries: RefCell::default(), uses: Cell::new(0), capacity }
    }

    pub fn get(&self, key: &K) -> Option<V> {
        let mut entries = self.entries.borrow_mut();
        let (used, value) = entries.get_mut(key)?;
        *used = self.uses.replace(self.uses.get() + 1);
        Some(value.clone())
    }

    pub fn insert(&self, key: K, value: V) {
        let mut entries = self.entries.borrow_mut();
        if entries.len() >= self.capacity {
            let mut uses: Vec<_> = entries.values().map(|(used, _)| *used).collect();
            let stale = *uses.select_nth_unstable(self.capacity / 4).1;
            entries.retain(|_, (used, _)| *used > stale);
        }
        entries.insert(key, (self.uses.replace(self.uses.get() + 1), value));
    }

    pub fn remove(&self, key: &K) -> Option<V> {
        self.entries.borrow_mut().remove(key).map(|(_, value)| value)
    }
}

/// Pages of a segment that one write has finished with.
struct Written {
    slot: Weak<Slot>,
    base: u64,
    end: u64,
    bytes: u64,
}

pub(super) struct Caches {
    /// Open segments are opened for direct I/O, and closed ones for reading.
    pub files: Recent<(SegmentId, Access), File>,
    pub indexes: Recent<SegmentId, Rc<Index>>,
    /// Replies may keep files open only while fewer than this are, since slow readers keep them past the cache.
    pub lending_files_max: usize,
    written: RefCell<VecDeque<Written>>,
    written_bytes: Cell<u64>,
}

impl Caches {
    pub fn new(settings: &Settings) -> Self {
        // Most descriptors are left for connections.
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) as usize;
        let files = Recent::new((descriptors / 4 / settings.cores.len()).clamp(8, 8192));
        let (indexes, lending_files_max) = (Recent::new(INDEXES_MAX), descriptors / 16);
        Self { files, indexes, lending_files_max, written: RefCell::default(), written_bytes: Cell::new(0) }
    }

    /// Returns the files, because closing the last descriptor of a removed file can block.
    pub fn forget(&self, segment: SegmentId) -> [Option<File>; 2] {
        self.indexes.remove(&segment);
        [Access::Read, Access::Direct].map(|access| self.files.remove(&(segment, access)))
    }
}

impl Shard {
    pub(super) async fn file(&self, segment: SegmentId, access: Access) -> disk::Result<File> {
        if let Some(file) = self.caches.files.get(&(segment, access)) {
            return Ok(file);
        }
        let path = self.shared.directory.segment(segment);
        let file = self.disk.run(move |volume| volume.open(&path, access)).await?;
        // A descriptor must not outlive its segment here, or the space would never be freed.
        if self.slot(segment.log).is_some_and(|slot| slot.log.borrow().has(segment)) {
            self.caches.files.insert((segment, access), file.clone());
        }
        Ok(file)
    }

    /// Called when `bytes` of a segment, up to `end`, have been written. They stay in memory only if the log has
    /// readers; otherwise the next append reuses their pages while the processor's cache still has them.
    pub(super) fn retire_pages(&self, slot: &Rc<Slot>, base: u64, end: u64, bytes: u64) {
        let release = |slot: &Slot, base, end| {
            if let Some((_, open)) = slot.log.borrow_mut().open_at(base) {
                open.release(end);
            }
        };
        if !slot.readers.borrow().are_about(self.shared.clock.steady()) {
            return release(slot, base, end);
        }
        let (mut written, total) = (self.caches.written.borrow_mut(), &self.caches.written_bytes);
        // An entry with no pages of its own still takes room in the list.
        let bytes = bytes.max(disk::BLOCK);
        written.push_back(Written { slot: Rc::downgrade(slot), base, end, bytes });
        total.set(total.get() + bytes);
        while let Some(oldest) = written.pop_front_if(|_| total.get() > self.shared.settings.cache_bytes()) {
            total.set(total.get() - oldest.bytes);
            if let Some(slot) = oldest.slot.upgrade() {
                release(&slot, oldest.base, oldest.end);
            }
        }
    }
}
