//! Reads, writes and syncs through io_uring. Everything else goes to threads, as the kernel would send it anyway.
//!
//! One task drives the ring. It submits on the same turn of the event loop that queued the work, so a busy shard
//! does not delay its own disk, and it learns of completions through the runtime's poll of the ring's descriptor.

use std::collections::VecDeque;
use std::io;
use std::os::fd::AsRawFd;

use bytes::Buf;
use io_uring::{IoUring, opcode, squeue, types};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::mpsc;

use super::os::PIECES_MAX;
use super::{BLOCK, Completion, Disk, DiskError, Durability, File, Threads, Transfer, Volume, file};

/// Transfers in flight. More wait their turn, so neither of the ring's queues can overflow.
const DEPTH: usize = 256;

pub struct Ring {
    threads: Threads,
    // Unbounded, because each caller waits for its own transfer.
    queue: mpsc::UnboundedSender<Job>,
}

impl Ring {
    /// Starts the driver on the current `LocalSet`. Fails where io_uring is forbidden or too old.
    pub fn start(volume: Volume) -> io::Result<Self> {
        let ring = IoUring::new(DEPTH as u32)?;
        let mut probe = io_uring::Probe::new();
        ring.submitter().register_probe(&mut probe)?;
        if ![opcode::Read::CODE, opcode::Writev::CODE, opcode::Fsync::CODE].iter().all(|&op| probe.is_supported(op)) {
            return Err(io::ErrorKind::Unsupported.into());
        }
        // SAFETY: a ring owns its descriptor and never replaces it.
        let ring = unsafe { AsyncFd::register_with_interest(ring, Interest::READABLE) }?;
        let (queue, jobs) = mpsc::unbounded_channel();
        let driver = Driver {
            ring,
            slots: (0..DEPTH).map(|_| None).collect(),
            free: (0..DEPTH).collect(),
            waiting: VecDeque::new(),
        };
        tokio::task::spawn_local(driver.run(jobs));
        Ok(Self { threads: Threads(volume), queue })
    }
}

impl Disk for Ring {
    fn name(&self) -> &'static str {
        "io_uring"
    }

    fn volume(&self) -> &Volume {
        self.threads.volume()
    }

    fn spawn(&self, job: Box<dyn FnOnce() + Send>) {
        self.threads.spawn(job);
    }

    fn submit(&self, file: File, transfer: Transfer, done: Completion) {
        // The driver is gone only when the runtime is shutting down.
        let _ = self.queue.send(Job { file, transfer, done, vectors: Vec::new() });
    }
}

/// Everything that the kernel may touch is on the heap and owned here, so a job may move while it is in flight.
struct Job {
    file: File,
    transfer: Transfer,
    done: Completion,
    vectors: Vec<libc::iovec>,
}

impl Job {
    /// The entry for what is left to do.
    fn entry(&mut self) -> squeue::Entry {
        let fd = types::Fd(self.file.descriptor().expect("a ring serves the real file system").as_raw_fd());
        match &mut self.transfer {
            Transfer::Read { position, length, buffer } => {
                let (filled, wanted) = (buffer.len(), (*length - buffer.len()).min(1 << 30));
                let target = buffer.spare()[..wanted].as_mut_ptr().cast();
                opcode::Read::new(fd, target, wanted as u32).offset(*position + filled as u64).build()
            }
            Transfer::Write { position, pieces, durability } => {
                self.vectors = (pieces.iter().take(PIECES_MAX))
                    .map(|piece| libc::iovec { iov_base: piece.as_ptr().cast_mut().cast(), iov_len: piece.len() })
                    .collect();
                let flags = if *durability == Durability::Stable { libc::RWF_DSYNC } else { 0 };
                let write = opcode::Writev::new(fd, self.vectors.as_ptr(), self.vectors.len() as u32);
                write.offset(*position).rw_flags(flags).build()
            }
            Transfer::Sync => opcode::Fsync::new(fd).flags(types::FsyncFlags::DATASYNC).build(),
        }
    }

    /// Takes in the kernel's result. True if nothing is left to do.
    fn advance(&mut self, result: i32) -> io::Result<bool> {
        let mut count = usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result))?;
        match &mut self.transfer {
            Transfer::Read { length, buffer, .. } => {
                // SAFETY: the kernel has filled that many of the spare bytes that `entry` gave it.
                unsafe { buffer.advance(count) };
                Ok(buffer.len() == *length || count == 0 || !(count as u64).is_multiple_of(BLOCK))
            }
            Transfer::Write { position, pieces, .. } => {
                let stuck = count == 0;
                *position += count as u64;
                pieces.retain_mut(|piece| {
                    let written = count.min(piece.len());
                    piece.advance(written);
                    count -= written;
                    !piece.is_empty()
                });
                if stuck && !pieces.is_empty() { Err(io::ErrorKind::WriteZero.into()) } else { Ok(pieces.is_empty()) }
            }
            Transfer::Sync => Ok(true),
        }
    }

    fn finish(self, outcome: io::Result<()>) {
        let action = match self.transfer {
            Transfer::Read { .. } => file::READ,
            Transfer::Write { .. } => file::WRITE,
            Transfer::Sync => file::SYNC,
        };
        let _ = self.done.send(outcome.map(|()| self.transfer).map_err(DiskError::at(self.file.path(), action)));
    }
}

struct Driver {
    ring: AsyncFd<IoUring>,
    slots: Vec<Option<Job>>,
    free: Vec<usize>,
    waiting: VecDeque<Job>,
}

impl Driver {
    async fn run(mut self, mut jobs: mpsc::UnboundedReceiver<Job>) {
        loop {
            tokio::select! {
                biased;
                ready = self.ring.readable() => match ready {
                    Ok(mut ready) => ready.clear_ready(),
                    Err(_) => return,
                },
                job = jobs.recv() => match job {
                    Some(job) => self.waiting.push_back(job),
                    None => return,
                },
            }
            self.waiting.extend(std::iter::from_fn(|| jobs.try_recv().ok()));
            self.reap();
            while let Err(error) = self.submit() {
                let passing = matches!(error.raw_os_error(), Some(libc::EINTR | libc::EAGAIN | libc::EBUSY));
                assert!(passing, "io_uring refused a submission: {error}");
                tokio::task::yield_now().await;
                self.reap();
            }
        }
    }

    fn submit(&mut self) -> io::Result<()> {
        let ring = self.ring.get_mut();
        while let Some(&slot) = self.free.last()
            && let Some(job) = self.waiting.pop_front()
        {
            self.free.pop();
            let entry = self.slots[slot].insert(job).entry().user_data(slot as u64);
            // SAFETY: the slot keeps the descriptor, buffers and vectors alive until the completion is reaped,
            // and dropping the driver waits for that.
            unsafe { ring.submission().push(&entry) }.expect("the queue has an entry for each slot");
        }
        while !ring.submission().is_empty() {
            ring.submit()?;
        }
        Ok(())
    }

    fn reap(&mut self) {
        for completion in self.ring.get_mut().completion() {
            let slot = completion.user_data() as usize;
            let mut job = self.slots[slot].take().expect("a completion has a job");
            self.free.push(slot);
            match job.advance(completion.result()) {
                Ok(false) => self.waiting.push_front(job),
                outcome => job.finish(outcome.map(drop)),
            }
        }
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        while self.free.len() < DEPTH {
            // An interrupted wait is simply repeated.
            let _ = self.ring.get_ref().submit_and_wait(1);
            self.reap();
        }
    }
}
