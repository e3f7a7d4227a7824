//! A simulated machine: a file system that loses whatever was not synced, and a disk that reorders.
//!
//! All its choices come from one seed. On a power cut, each unsynced sector, length and directory entry survives or
//! not on its own, and a sector that was being written may hold garbage.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use bytes::Bytes;

use super::{Access, BLOCK, Buffer, Disk, Durability, FileSystem, Handle, Space, Volume};

const SECTOR: usize = 512;

/// What goes wrong, besides power cuts.
#[derive(Clone, Debug, Default)]
pub struct Faults {
    /// The call that the power fails before, counted in calls that change something.
    pub cut_at_step: Option<u64>,
    /// The first write or sync from this step on fails, having done some of its work.
    pub error_at_step: Option<u64>,
    /// The size of the device, if it can fill up.
    pub capacity_bytes: Option<u64>,
    /// Syncs of the paths for which this is true do nothing: how a test shows that it would notice one missing.
    pub ignore_sync: Option<fn(&Path) -> bool>,
}

#[derive(Clone)]
pub struct Machine(Arc<Mutex<State>>);

struct State {
    dice: fastrand::Rng,
    faults: Faults,
    steps: u64,
    /// Calls from before a restart must not reach the disk after it.
    boot: u64,
    names: BTreeMap<PathBuf, Node>,
    stable_names: BTreeMap<PathBuf, Node>,
    /// Each is atomic: a rename is a removal and an insertion together.
    unsynced_names: Vec<Vec<(PathBuf, Option<Node>)>>,
}

#[derive(Clone)]
enum Node {
    Directory,
    File(Arc<Mutex<Inode>>),
}

#[derive(Default)]
struct Inode {
    bytes: Vec<u8>,
    stable_bytes: Vec<u8>,
    unsynced: Vec<Change>,
}

enum Change {
    Write(usize, Vec<u8>),
    Length(usize),
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic ends the simulation")
}

fn put(bytes: &mut Vec<u8>, position: usize, new: &[u8]) {
    bytes.resize(bytes.len().max(position + new.len()), 0);
    bytes[position..][..new.len()].copy_from_slice(new);
}

fn relink(names: &mut BTreeMap<PathBuf, Node>, change: &[(PathBuf, Option<Node>)]) {
    for (path, node) in change {
        match node {
            Some(node) => names.insert(path.clone(), node.clone()),
            None => names.remove(path),
        };
    }
}

impl Inode {
    fn change(&mut self, change: Change) {
        change.apply(&mut self.bytes);
        self.unsynced.push(change);
    }

    /// Lets each unsynced change reach the platter or not.
    fn gamble(&mut self, dice: &mut fastrand::Rng) {
        for change in self.unsynced.drain(..) {
            match (dice.u8(..3), change) {
                (0, change) => change.apply(&mut self.stable_bytes),
                (1, Change::Write(position, mut bytes)) => {
                    for (index, sector) in bytes.chunks_mut(SECTOR).enumerate() {
                        match dice.u8(..8) {
                            0 => continue,
                            1 => dice.fill(sector),
                            _ => {}
                        }
                        put(&mut self.stable_bytes, position + index * SECTOR, sector);
                    }
                }
                _ => {}
            }
        }
    }
}

impl Change {
    fn apply(&self, bytes: &mut Vec<u8>) {
        match self {
            Self::Write(position, new) => put(bytes, *position, new),
            Self::Length(length) => bytes.resize(*length, 0),
        }
    }
}

impl State {
    fn is_off(&self) -> bool {
        self.faults.cut_at_step.is_some_and(|step| self.steps >= step)
    }

    fn fails_now(&mut self) -> bool {
        let steps = self.steps;
        self.faults.error_at_step.take_if(|step| steps >= *step).is_some()
    }

    fn ignores_sync(&self, path: &Path) -> bool {
        self.faults.ignore_sync.is_some_and(|ignore| ignore(path))
    }

    fn link(&mut self, change: Vec<(PathBuf, Option<Node>)>) {
        relink(&mut self.names, &change);
        self.unsynced_names.push(change);
    }

    fn find(&self, path: &Path) -> io::Result<&Node> {
        self.names.get(path).ok_or(io::ErrorKind::NotFound.into())
    }

    fn files(&self) -> impl Iterator<Item = (&PathBuf, &Arc<Mutex<Inode>>)> {
        self.names
            .iter()
            .filter_map(|(path, node)| if let Node::File(inode) = node { Some((path, inode)) } else { None })
    }

    fn space(&self) -> Space {
        let total_bytes = self.faults.capacity_bytes.unwrap_or(1 << 40);
        let used: usize = self.files().map(|(_, inode)| lock(inode).bytes.len()).sum();
        Space { total_bytes, free_bytes: total_bytes.saturating_sub(used as u64) }
    }

    fn check_room(&self, inode: &Mutex<Inode>, end: u64) -> io::Result<()> {
        let growth = end.saturating_sub(lock(inode).bytes.len() as u64);
        let full = growth > 0 && self.faults.capacity_bytes.is_some() && growth > self.space().free_bytes;
        if full { Err(io::Error::from_raw_os_error(libc::ENOSPC)) } else { Ok(()) }
    }
}

impl Machine {
    /// A machine with an empty root directory.
    pub fn new(seed: u64) -> Self {
        let names = BTreeMap::from([(PathBuf::from("/"), Node::Directory)]);
        let (dice, faults) = (fastrand::Rng::with_seed(seed), Faults::default());
        let state =
            State { dice, faults, steps: 0, boot: 0, stable_names: names.clone(), names, unsynced_names: vec![] };
        Self(Arc::new(Mutex::new(state)))
    }

    /// The file system, until the next restart.
    pub fn volume(&self) -> Volume {
        Volume::new(Mount { machine: self.clone(), boot: lock(&self.0).boot })
    }

    /// A disk for one shard. It needs a `LocalSet`, on a runtime whose time is paused.
    pub fn disk(&self) -> SimDisk {
        SimDisk { volume: self.volume(), machine: self.clone() }
    }

    pub fn set_faults(&self, edit: impl FnOnce(&mut Faults)) {
        edit(&mut lock(&self.0).faults);
    }

    pub fn is_off(&self) -> bool {
        lock(&self.0).is_off()
    }

    /// Whether the failure that [`Faults::error_at_step`] asks for is still to come.
    pub fn error_is_pending(&self) -> bool {
        lock(&self.0).faults.error_at_step.is_some()
    }

    /// How many calls have changed something since the last restart.
    pub fn steps(&self) -> u64 {
        lock(&self.0).steps
    }

    /// Restarts the process alone, as after `kill -9`: what it wrote can be read, but is no more durable than it was.
    pub fn restart_process(&self) {
        let state = &mut *lock(&self.0);
        (state.faults.cut_at_step, state.faults.error_at_step) = (None, None);
        (state.steps, state.boot) = (0, state.boot + 1);
    }

    /// Restarts the machine after a loss of power.
    pub fn restart(&self) {
        self.restart_process();
        let State { dice, names, stable_names, unsynced_names, .. } = &mut *lock(&self.0);
        for change in unsynced_names.drain(..).filter(|_| dice.bool()) {
            relink(stable_names, &change);
        }
        names.clear();
        // Parents sort first, so this drops everything beneath a directory that was lost.
        for (path, node) in std::mem::take(stable_names) {
            if path.parent().is_none_or(|parent| names.contains_key(parent)) {
                if let Node::File(inode) = &node {
                    let inode = &mut *lock(inode);
                    inode.gamble(dice);
                    inode.bytes.clone_from(&inode.stable_bytes);
                }
                names.insert(path, node);
            }
        }
        stable_names.clone_from(names);
    }

    /// Every file, with its length.
    pub fn files(&self) -> Vec<(PathBuf, u64)> {
        lock(&self.0).files().map(|(path, inode)| (path.clone(), lock(inode).bytes.len() as u64)).collect()
    }

    /// Rots one bit of a file, in memory and on the platter.
    pub fn flip_bit(&self, path: &Path, position: u64, bit: u8) {
        let state = lock(&self.0);
        let Some(Node::File(inode)) = state.names.get(path) else { panic!("{} is not a file", path.display()) };
        let inode = &mut *lock(inode);
        for bytes in [&mut inode.bytes, &mut inode.stable_bytes] {
            if let Some(byte) = bytes.get_mut(position as usize) {
                *byte ^= 1 << bit;
            }
        }
    }
}

#[derive(Clone)]
struct Mount {
    machine: Machine,
    boot: u64,
}

impl Mount {
    fn powered(&self) -> io::Result<MutexGuard<'_, State>> {
        let state = lock(&self.machine.0);
        if state.is_off() || state.boot != self.boot { Err(io::Error::other("the power is off")) } else { Ok(state) }
    }

    fn step(&self) -> io::Result<MutexGuard<'_, State>> {
        let mut state = self.powered()?;
        state.steps += 1;
        Ok(state)
    }

    fn create(&self, path: &Path, node: Node) -> io::Result<()> {
        let mut state = self.step()?;
        state.find(path.parent().ok_or(io::ErrorKind::AlreadyExists)?)?;
        if state.names.contains_key(path) {
            return Err(io::ErrorKind::AlreadyExists.into());
        }
        state.link(vec![(path.to_owned(), Some(node))]);
        Ok(())
    }
}

impl FileSystem for Mount {
    fn open(&self, path: &Path, access: Access) -> io::Result<Box<dyn Handle>> {
        if access != Access::Read && self.powered()?.find(path).is_err() {
            self.create(path, Node::File(Arc::default()))?;
        }
        let Node::File(inode) = self.powered()?.find(path)?.clone() else {
            return Err(io::ErrorKind::IsADirectory.into());
        };
        Ok(Box::new(Open { mount: self.clone(), path: path.to_owned(), inode, access }))
    }

    fn make_dir(&self, path: &Path) -> io::Result<()> {
        self.create(path, Node::Directory)
    }

    fn sync_dir(&self, path: &Path) -> io::Result<()> {
        let state = &mut *self.step()?;
        state.find(path)?;
        if !state.ignores_sync(path) {
            for change in state.unsynced_names.extract_if(.., |change| change[0].0.parent() == Some(path)) {
                relink(&mut state.stable_names, &change);
            }
        }
        Ok(())
    }

    fn list(&self, path: &Path) -> io::Result<Vec<String>> {
        let state = self.powered()?;
        state.find(path)?;
        let children = state.names.keys().filter(|child| child.parent() == Some(path));
        Ok(children.filter_map(|child| Some(child.file_name()?.to_str()?.to_owned())).collect())
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let mut state = self.step()?;
        let node = state.find(from)?.clone();
        state.link(vec![(to.to_owned(), Some(node)), (from.to_owned(), None)]);
        Ok(())
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        let mut state = self.step()?;
        state.find(path)?;
        state.link(vec![(path.to_owned(), None)]);
        Ok(())
    }

    fn remove_dir(&self, path: &Path) -> io::Result<()> {
        if self.list(path)?.is_empty() { self.remove(path) } else { Err(io::ErrorKind::DirectoryNotEmpty.into()) }
    }

    fn space(&self, _: &Path) -> io::Result<Space> {
        Ok(self.powered()?.space())
    }
}

struct Open {
    mount: Mount,
    path: PathBuf,
    inode: Arc<Mutex<Inode>>,
    access: Access,
}

impl Open {
    fn check_alignment(&self, numbers: impl IntoIterator<Item = usize>) {
        let aligned = numbers.into_iter().all(|number| number.is_multiple_of(BLOCK as usize));
        assert!(aligned || self.access != Access::Direct, "unaligned direct I/O on {}", self.path.display());
    }

    fn slice(&self, range: Range<u64>) -> io::Result<Vec<u8>> {
        drop(self.mount.powered()?);
        let bytes = &lock(&self.inode).bytes;
        Ok(bytes[bytes.len().min(range.start as usize)..bytes.len().min(range.end as usize)].to_vec())
    }
}

impl Handle for Open {
    fn read(&self, position: u64, length: usize, buffer: &mut Buffer) -> io::Result<()> {
        self.check_alignment([position as usize, length]);
        assert!(length <= buffer.capacity(), "a read needs room");
        buffer.extend_from_slice(&self.slice(position + buffer.len() as u64..position + length as u64)?);
        Ok(())
    }

    fn write(&self, position: u64, pieces: &[Bytes], durability: Durability) -> io::Result<()> {
        let extents = pieces.iter().flat_map(|piece| [piece.as_ptr() as usize, piece.len()]);
        self.check_alignment(extents.chain([position as usize]));
        let mut bytes = pieces.concat();
        let mut state = self.mount.step()?;
        state.check_room(&self.inode, position + bytes.len() as u64)?;
        let fails = state.fails_now();
        if fails {
            bytes.truncate(state.dice.usize(..=bytes.len()));
        }
        drop(state);
        let (position, length) = (position as usize, bytes.len());
        lock(&self.inode).change(Change::Write(position, bytes));
        if fails {
            return Err(io::Error::from_raw_os_error(libc::EIO));
        }
        if durability == Durability::Stable && !self.mount.step()?.ignores_sync(&self.path) {
            // Only this write becomes durable, with the length that it needs. Earlier writes stay at risk.
            let Inode { stable_bytes, unsynced, .. } = &mut *lock(&self.inode);
            let change = unsynced.pop().expect("the write has just been noted");
            for earlier in unsynced.extract_if(.., |earlier| match earlier {
                Change::Write(at, bytes) => *at < position + length && position < *at + bytes.len(),
                Change::Length(_) => true,
            }) {
                earlier.apply(stable_bytes);
            }
            change.apply(stable_bytes);
        }
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        let mut state = self.mount.step()?;
        let inode = &mut *lock(&self.inode);
        if state.fails_now() {
            // As on Linux, a later sync would succeed without the lost changes.
            inode.gamble(&mut state.dice);
            inode.bytes.clone_from(&inode.stable_bytes);
            return Err(io::Error::from_raw_os_error(libc::EIO));
        }
        if !state.ignores_sync(&self.path) {
            inode.unsynced.drain(..).for_each(|change| change.apply(&mut inode.stable_bytes));
        }
        Ok(())
    }

    fn length(&self) -> io::Result<u64> {
        drop(self.mount.powered()?);
        Ok(lock(&self.inode).bytes.len() as u64)
    }

    fn set_length(&self, length: u64) -> io::Result<()> {
        drop(self.mount.step()?);
        lock(&self.inode).change(Change::Length(length as usize));
        Ok(())
    }

    fn allocate(&self, range: Range<u64>) -> io::Result<()> {
        self.mount.powered()?.check_room(&self.inode, range.end)?;
        self.set_length(range.end.max(self.length()?))
    }

    fn map(&self, range: Range<u64>) -> io::Result<Bytes> {
        Ok(self.slice(range)?.into())
    }

    fn try_lock(&self) -> io::Result<bool> {
        Ok(true)
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}

/// Runs each job on the shard's own thread after a delay of its own, so completions come in any order.
pub struct SimDisk {
    machine: Machine,
    volume: Volume,
}

impl Disk for SimDisk {
    fn name(&self) -> &'static str {
        "simulated"
    }

    fn volume(&self) -> &Volume {
        &self.volume
    }

    fn spawn(&self, job: Box<dyn FnOnce() + Send>) {
        let dice = &mut lock(&self.machine.0).dice;
        let longest = if dice.u8(..20) == 0 { 60 } else { 4 };
        let delay = Duration::from_millis(dice.u64(..longest));
        tokio::task::spawn_local(async move {
            tokio::time::sleep(delay).await;
            job();
        });
    }
}
