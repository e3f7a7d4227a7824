//! Our ring driver beside `tokio-uring`: one 4 KiB direct write at a time, on an idle thread and beside a busy task.
//!
//! `tokio-uring` submits only when its thread parks, so a busy shard would stall its own disk. The busy task
//! therefore rests for a moment every 20 ms, or that case would never finish.

use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant};

use criterion::{Criterion, criterion_group, criterion_main};
use millrun_engine::disk::{Access, Buffer, Disk, Durability, Os, Ring, Threads, Volume};
use tokio::task::{LocalSet, spawn_local, yield_now};

fn block() -> bytes::Bytes {
    let mut buffer = Buffer::with_capacity(4096);
    buffer.extend_from_slice(&[1; 4096]);
    buffer.freeze()
}

async fn timed(writes: u64, busy: bool, write: impl AsyncFn()) -> Duration {
    let spin = async {
        loop {
            let rest_at = Instant::now() + Duration::from_millis(20);
            while Instant::now() < rest_at {
                yield_now().await;
            }
            tokio::time::sleep(Duration::from_micros(1)).await;
        }
    };
    let (neighbour, start) = (busy.then(|| spawn_local(spin)), Instant::now());
    for _ in 0..writes {
        write().await;
    }
    neighbour.inspect(|task: &tokio::task::JoinHandle<()>| task.abort());
    start.elapsed()
}

fn ours(path: &Path, writes: u64, busy: bool, disk: fn(Volume) -> Rc<dyn Disk>) -> Duration {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().event_interval(1).build().unwrap();
    LocalSet::new().block_on(&runtime, async {
        let (disk, block) = (disk(Volume::new(Os::default())), block());
        let file = disk.volume().open(path, Access::Direct).unwrap();
        timed(writes, busy, async || disk.write(&file, 0, vec![block.clone()], Durability::Cached).await.unwrap()).await
    })
}

fn theirs(path: &Path, writes: u64, busy: bool) -> Duration {
    let file = std::fs::File::options().write(true).custom_flags(libc::O_DIRECT).open(path).unwrap();
    tokio_uring::start(async {
        let (file, block) = (tokio_uring::fs::File::from_std(file), block());
        timed(writes, busy, async || assert_eq!(file.write_at(block.clone(), 0).submit().await.0.unwrap(), 4096)).await
    })
}

fn drivers(criterion: &mut Criterion) {
    let file = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let mut group = criterion.benchmark_group("ring");
    group.sample_size(10);
    for (name, busy) in [("idle", false), ("busy", true)] {
        let path = file.path();
        group.bench_function(format!("{name}/millrun"), |b| {
            b.iter_custom(|n| ours(path, n, busy, |volume| Rc::new(Ring::start(volume).unwrap())))
        });
        group.bench_function(format!("{name}/threads"), |b| {
            b.iter_custom(|n| ours(path, n, busy, |volume| Rc::new(Threads(volume))))
        });
        group.bench_function(format!("{name}/tokio-uring"), |b| b.iter_custom(|n| theirs(path, n, busy)));
    }
}

criterion_group!(benches, drivers);
criterion_main!(benches);
