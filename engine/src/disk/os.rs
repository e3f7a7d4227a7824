//! The real file system. Files and directories are private to their owner.

use std::fs;
use std::io::{self, IoSlice};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::RwLock;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use memmap2::{Advice, MmapOptions};
use rustix::fs::FallocateFlags;
use rustix::io::{Errno, ReadWriteFlags};

use super::{Access, BLOCK, Buffer, Durability, FileSystem, Handle, Space};

/// The kernel's limit on the pieces of one call.
pub(super) const PIECES_MAX: usize = libc::UIO_MAXIOV as usize;

#[derive(Default)]
pub struct Os {
    direct_refused: AtomicBool,
    /// Read while opening. An open that has found a name and not yet finished is a holder that the kernel cannot see.
    names: RwLock<()>,
}

/// Whether no other descriptor or mapping, in any process, has the file: only then does the kernel grant a write lease.
fn is_only_holder(file: &fs::File) -> bool {
    const F_SETSIG: libc::c_int = 10;
    // SAFETY: these commands take an integer, and the descriptor is open.
    let succeeds = |command, argument: libc::c_int| unsafe { libc::fcntl(file.as_raw_fd(), command, argument) } == 0;
    // Whoever broke the lease would otherwise raise SIGIO, which ends the process. SIGURG is ignored.
    succeeds(F_SETSIG, libc::SIGURG)
        && succeeds(libc::F_SETLEASE, libc::F_WRLCK)
        && succeeds(libc::F_SETLEASE, libc::F_UNLCK)
}

impl FileSystem for Os {
    fn open(&self, path: &Path, access: Access) -> io::Result<Box<dyn Handle>> {
        let _opening = self.names.read();
        let mut options = fs::File::options();
        options.read(true).write(access != Access::Read).create(access != Access::Read).mode(0o600);
        if access == Access::Direct && !self.direct_refused.load(Ordering::Relaxed) {
            match options.clone().custom_flags(libc::O_DIRECT).open(path) {
                Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {
                    if !self.direct_refused.swap(true, Ordering::Relaxed) {
                        tracing::warn!("this file system refuses O_DIRECT; writing through the page cache, as durably");
                    }
                }
                outcome => return Ok(Box::new(outcome?)),
            }
        }
        Ok(Box::new(options.open(path)?))
    }

    fn make_dir(&self, path: &Path) -> io::Result<()> {
        fs::DirBuilder::new().mode(0o700).create(path)
    }

    fn sync_dir(&self, path: &Path) -> io::Result<()> {
        fs::File::open(path)?.sync_all()
    }

    fn list(&self, path: &Path) -> io::Result<Vec<String>> {
        fs::read_dir(path)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        fs::remove_file(path)
    }

    fn detach(&self, path: &Path) -> io::Result<Option<Box<dyn Handle>>> {
        let file = fs::File::options().write(true).open(path);
        fs::remove_file(path)?;
        drop(self.names.write());
        // A backup may have a hard link to it.
        let is_ours = |file: &fs::File| file.metadata().is_ok_and(|found| found.nlink() == 0) && is_only_holder(file);
        Ok(file.ok().filter(is_ours).map(|file| Box::new(file) as _))
    }

    fn remove_dir(&self, path: &Path) -> io::Result<()> {
        fs::remove_dir(path)
    }

    fn space(&self, path: &Path) -> io::Result<Space> {
        let found = rustix::fs::statvfs(path)?;
        // Some, such as ramfs, have no size. That does not make them full.
        if found.f_blocks == 0 {
            return Ok(Space { total_bytes: i64::MAX as u64, free_bytes: i64::MAX as u64 });
        }
        Ok(Space { total_bytes: found.f_blocks * found.f_frsize, free_bytes: found.f_bavail * found.f_frsize })
    }
}

impl Handle for fs::File {
    fn read(&self, position: u64, length: usize, buffer: &mut Buffer) -> io::Result<()> {
        while buffer.len() < length {
            let (from, wanted) = (position + buffer.len() as u64, length - buffer.len());
            let count = match rustix::io::pread(self, &mut buffer.spare()[..wanted], from) {
                Ok((filled, _)) => filled.len(),
                Err(Errno::INTR) => continue,
                Err(error) => return Err(error.into()),
            };
            // SAFETY: the call has just filled that many bytes.
            unsafe { buffer.advance(count) };
            // A direct read cannot go on from the middle of a block, and only the file's end stops it there.
            if count == 0 || (count < wanted && !(from + count as u64).is_multiple_of(BLOCK)) {
                break;
            }
        }
        Ok(())
    }

    fn write(&self, mut position: u64, pieces: &[Bytes], durability: Durability) -> io::Result<()> {
        let flags = if durability == Durability::Stable { ReadWriteFlags::DSYNC } else { ReadWriteFlags::empty() };
        let mut slices: Vec<_> =
            pieces.iter().filter(|piece| !piece.is_empty()).map(|piece| IoSlice::new(piece)).collect();
        let mut rest = &mut slices[..];
        while !rest.is_empty() {
            let now = &rest[..rest.len().min(PIECES_MAX)];
            let count = rustix::io::retry_on_intr(|| rustix::io::pwritev2(self, now, position, flags))?;
            if count == 0 {
                return Err(io::ErrorKind::WriteZero.into());
            }
            IoSlice::advance_slices(&mut rest, count);
            position += count as u64;
        }
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_data()
    }

    fn length(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn set_length(&self, length: u64) -> io::Result<()> {
        self.set_len(length)
    }

    fn allocate(&self, range: Range<u64>) -> io::Result<()> {
        let reserve = || rustix::fs::fallocate(self, FallocateFlags::empty(), range.start, range.end - range.start);
        match rustix::io::retry_on_intr(reserve) {
            // Such a file system finds its space as it writes.
            Err(Errno::OPNOTSUPP) => Ok(()),
            outcome => Ok(outcome?),
        }
    }

    fn map(&self, range: Range<u64>) -> io::Result<Bytes> {
        let length = range.end.min(self.length()?).saturating_sub(range.start) as usize;
        if length == 0 {
            return Ok(Bytes::new());
        }
        // SAFETY: callers map only what the engine never changes again, in a directory that it has locked.
        let mapping = unsafe { MmapOptions::new().offset(range.start).len(length).map(self)? };
        // Touching a page that cannot be read raises a signal; populating it returns an error.
        match mapping.advise(Advice::PopulateRead) {
            Ok(()) => Ok(Bytes::from_owner(mapping)),
            // Before Linux 5.14 there is no such advice. Elsewhere this recovers the real cause.
            Err(_) => {
                let mut buffer = Buffer::with_capacity(length);
                Handle::read(self, range.start, length, &mut buffer)?;
                Ok(buffer.freeze())
            }
        }
    }

    fn try_lock(&self) -> io::Result<bool> {
        match fs::File::try_lock(self) {
            Ok(()) => Ok(true),
            Err(fs::TryLockError::WouldBlock) => Ok(false),
            Err(fs::TryLockError::Error(error)) => Err(error),
        }
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.as_fd())
    }
}
