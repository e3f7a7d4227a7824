//! The blocking layer: what a file system must offer, and wrappers that put the path into every error.

use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;

use super::{Buffer, DiskError, Durability, Result};

pub(super) const READ: &str = "read";
pub(super) const WRITE: &str = "write";
pub(super) const SYNC: &str = "sync";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Access {
    /// Through the page cache.
    Read,
    /// Through the page cache; creates the file if it is missing.
    Write,
    /// Reads and writes whole blocks around the page cache; creates the file if it is missing.
    Direct,
}

pub trait FileSystem: Send + Sync {
    fn open(&self, path: &Path, access: Access) -> io::Result<Box<dyn Handle>>;
    fn make_dir(&self, path: &Path) -> io::Result<()>;
    /// Makes the creations, renames and removals in a directory durable.
    fn sync_dir(&self, path: &Path) -> io::Result<()>;
    fn list(&self, path: &Path) -> io::Result<Vec<String>>;
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;
    fn remove(&self, path: &Path) -> io::Result<()>;
    /// Removes a file, and returns it open if nothing else can reach it any more. Closing that frees its space.
    fn detach(&self, path: &Path) -> io::Result<Option<Box<dyn Handle>>> {
        self.remove(path).map(|()| None)
    }
    /// Removes an empty directory.
    fn remove_dir(&self, path: &Path) -> io::Result<()>;
    fn space(&self, path: &Path) -> io::Result<Space>;
}

pub trait Handle: Send + Sync {
    /// Appends to `buffer` until it has `length` bytes or the file ends. `position` is that of its first byte.
    fn read(&self, position: u64, length: usize, buffer: &mut Buffer) -> io::Result<()>;
    fn write(&self, position: u64, pieces: &[Bytes], durability: Durability) -> io::Result<()>;
    /// Makes completed writes and the length durable.
    fn sync(&self) -> io::Result<()>;
    fn length(&self) -> io::Result<u64>;
    fn set_length(&self, length: u64) -> io::Result<()>;
    /// Reserves space for `range`, which reads as zeros where it is new.
    fn allocate(&self, range: Range<u64>) -> io::Result<()>;
    /// A range that nobody will change, resident in memory. It ends early if the file does.
    fn map(&self, range: Range<u64>) -> io::Result<Bytes>;
    /// False if another process holds the lock.
    fn try_lock(&self) -> io::Result<bool>;
    fn descriptor(&self) -> Option<BorrowedFd<'_>>;
}

#[derive(Clone, Copy, Debug)]
pub struct Space {
    pub total_bytes: u64,
    pub free_bytes: u64,
}

#[derive(Clone)]
pub struct Volume(Arc<dyn FileSystem>, Arc<Tally>);

/// Each open file holds a clone, which counts them.
type Tally = Arc<()>;

impl Volume {
    pub fn new(file_system: impl FileSystem + 'static) -> Self {
        Self(Arc::new(file_system), Arc::default())
    }

    pub fn open_files(&self) -> usize {
        Tally::strong_count(&self.1) - 1
    }

    pub fn open(&self, path: &Path, access: Access) -> Result<File> {
        let handle = self.0.open(path, access).map_err(DiskError::at(path, "open"))?;
        Ok(self.file(path, handle))
    }

    fn file(&self, path: &Path, handle: Box<dyn Handle>) -> File {
        File(Arc::new((path.to_owned(), handle, Tally::clone(&self.1))))
    }

    /// Makes sure that a directory exists, durably, along with those above it.
    pub fn make_dir(&self, path: &Path) -> Result<()> {
        let Some(parent) = path.parent() else { return Ok(()) };
        match self.0.make_dir(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                self.make_dir(parent)?;
                self.make_dir(path)
            }
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(DiskError::at(path, "create")(error)),
            // Whoever made it may have died before syncing.
            _ => self.sync_dir(parent),
        }
    }

    pub fn sync_dir(&self, path: &Path) -> Result<()> {
        // Opening the directory takes a descriptor, and running out of those says nothing about the data.
        let action = |error: &io::Error| match error.raw_os_error() {
            Some(libc::EMFILE | libc::ENFILE) => "open",
            _ => SYNC,
        };
        self.0.sync_dir(path).map_err(|error| DiskError::at(path, action(&error))(error))
    }

    /// The names in a directory, sorted; none if it does not exist.
    pub fn list(&self, path: &Path) -> Result<Vec<String>> {
        let mut names = or_absent(self.0.list(path)).map_err(DiskError::at(path, "list"))?;
        names.sort_unstable();
        Ok(names)
    }

    pub fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        self.0.rename(from, to).map_err(DiskError::at(from, "rename"))
    }

    /// Succeeds if the file is already gone.
    pub fn remove(&self, path: &Path) -> Result<()> {
        or_absent(self.0.remove(path)).map_err(DiskError::at(path, "remove"))
    }

    /// See [`FileSystem::detach`]. Succeeds if the file is already gone.
    pub fn detach(&self, path: &Path) -> Result<Option<File>> {
        let handle = or_absent(self.0.detach(path)).map_err(DiskError::at(path, "remove"))?;
        Ok(handle.map(|handle| self.file(path, handle)))
    }

    /// Removes a directory of files, if it exists.
    pub fn remove_dir(&self, path: &Path) -> Result<()> {
        self.list(path)?.iter().try_for_each(|name| self.remove(&path.join(name)))?;
        or_absent(self.0.remove_dir(path)).map_err(DiskError::at(path, "remove"))
    }

    pub fn space(&self, path: &Path) -> Result<Space> {
        self.0.space(path).map_err(DiskError::at(path, "measure the free space"))
    }

    /// The whole of a small file.
    pub fn read(&self, path: &Path) -> Result<Buffer> {
        let file = self.open(path, Access::Read)?;
        file.read(0..file.length()?)
    }

    /// Replaces the contents of a file, neither atomically nor durably.
    pub fn write(&self, path: &Path, contents: Bytes) -> Result<File> {
        let file = self.open(path, Access::Write)?;
        file.set_length(0)?;
        file.write(0, &[contents], Durability::Cached)?;
        Ok(file)
    }
}

fn or_absent<T: Default>(outcome: io::Result<T>) -> io::Result<T> {
    outcome.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(T::default()) } else { Err(error) })
}

/// An open file. Clones share it, so it stays open for as long as any operation or reply needs it.
#[derive(Clone)]
pub struct File(Arc<(PathBuf, Box<dyn Handle>, Tally)>);

impl File {
    pub fn path(&self) -> &Path {
        &self.0.0
    }

    /// `range`, or as much of it as the file has.
    pub fn read(&self, range: Range<u64>) -> Result<Buffer> {
        let length = (range.end - range.start) as usize;
        let mut buffer = Buffer::with_capacity(length);
        self.read_into(range.start, length, &mut buffer)?;
        Ok(buffer)
    }

    pub(super) fn read_into(&self, position: u64, length: usize, buffer: &mut Buffer) -> Result<()> {
        self.call(READ, |handle| handle.read(position, length, buffer))
    }

    pub fn write(&self, position: u64, pieces: &[Bytes], durability: Durability) -> Result<()> {
        self.call(WRITE, |handle| handle.write(position, pieces, durability))
    }

    pub fn sync(&self) -> Result<()> {
        self.call(SYNC, |handle| handle.sync())
    }

    pub fn length(&self) -> Result<u64> {
        self.call("measure", |handle| handle.length())
    }

    pub fn set_length(&self, length: u64) -> Result<()> {
        self.call("resize", |handle| handle.set_length(length))
    }

    pub fn allocate(&self, range: Range<u64>) -> Result<()> {
        self.call("allocate space", |handle| handle.allocate(range))
    }

    /// See [`Handle::map`].
    pub fn map(&self, range: Range<u64>) -> Result<Bytes> {
        self.call(READ, |handle| handle.map(range))
    }

    pub fn try_lock(&self) -> Result<bool> {
        self.call("lock", |handle| handle.try_lock())
    }

    /// `None` on a simulated volume.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.0.1.descriptor()
    }

    fn call<T>(&self, action: &'static str, call: impl FnOnce(&dyn Handle) -> io::Result<T>) -> Result<T> {
        call(&*self.0.1).map_err(DiskError::at(self.path(), action))
    }
}

impl std::fmt::Debug for File {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.path().fmt(f)
    }
}
