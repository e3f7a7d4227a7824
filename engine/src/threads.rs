//! Runs each shard on a thread of its own, pinned to a core.

use std::rc::Rc;
use std::sync::Arc;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use tokio::sync::oneshot;
use tokio::task::LocalSet;

use crate::disk::{Disk, Ring, Threads, Volume};
use crate::shard::{Mailbox, Shard, Shared};
use crate::{Error, Io};

/// Threads for each shard's blocking calls. They start when needed and end when idle.
const BLOCKING_THREADS_MAX: usize = 24;

/// The cores that the process may run on, and no more of them than its CPU quota pays for.
pub fn usable_cores() -> Vec<usize> {
    let allowed = sched_getaffinity(None).expect("a thread can read its own affinity");
    let quota = std::thread::available_parallelism().map_or(usize::MAX, usize::from);
    (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).take(quota).collect()
}

/// Returns once the shard is taking mail. The receiver then closes when the thread has let go of everything.
pub(crate) async fn spawn(
    index: usize,
    shared: Arc<Shared>,
    volume: Volume,
    mailbox: Mailbox,
) -> Result<oneshot::Receiver<()>, Error> {
    let core = shared.settings.cores[index];
    let refused = move |cause: std::io::Error| Error::Thread { core, cause: cause.to_string() };
    let ((ready, started), (alive, ended)) = (oneshot::channel(), oneshot::channel::<()>());
    let body = move || {
        let _alive = alive;
        let runtime = match pinned_runtime(core, &shared.settings.cores) {
            Ok(runtime) => runtime,
            Err(cause) => return drop(ready.send(Err(refused(cause)))),
        };
        LocalSet::new().block_on(&runtime, async {
            match choose_disk(shared.settings.io, volume, index == 0) {
                Ok(disk) => {
                    let _ = ready.send(Ok(()));
                    Shard::run(index, shared, disk, mailbox).await;
                }
                Err(error) => drop(ready.send(Err(error))),
            }
        });
    };
    std::thread::Builder::new().name(format!("shard-{index}")).spawn(body).map_err(refused)?;
    started.await.expect("a shard reports on its start").map(|()| ended)
}

fn pinned_runtime(core: usize, all: &[usize]) -> std::io::Result<tokio::runtime::Runtime> {
    let set_of = |cores: &[usize]| {
        let mut set = CpuSet::new();
        cores.iter().filter(|&&core| core < CpuSet::MAX_CPU).for_each(|&core| set.set(core));
        set
    };
    sched_setaffinity(None, &set_of(&[core]))?;
    let everywhere = set_of(all);
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        // Look for finished I/O on every turn, however busy the tasks are.
        .event_interval(1)
        .thread_name("blocking")
        .max_blocking_threads(BLOCKING_THREADS_MAX)
        // They would otherwise inherit the pin, and queue behind the shard while another core is idle.
        .on_thread_start(move || {
            let _ = sched_setaffinity(None, &everywhere);
        })
        .build()
}

fn choose_disk(io: Io, volume: Volume, speaks: bool) -> Result<Rc<dyn Disk>, Error> {
    if io != Io::Threads {
        match Ring::start(volume.clone()) {
            Ok(ring) => return Ok(Rc::new(ring)),
            Err(cause) if io == Io::Ring => return Err(Error::NoRing(cause.to_string())),
            Err(cause) if speaks => tracing::warn!("io_uring is not available ({cause}); using threads, as durably"),
            Err(_) => {}
        }
    }
    Ok(Rc::new(Threads(volume)))
}
