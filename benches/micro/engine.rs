//! One durable commit, and one read of the tail, on the real disk and without a socket.

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use millrun_engine::batch::Builder;
use millrun_engine::catalog::Change;
use millrun_engine::log::Isolation;
use millrun_engine::{Engine, Settings, Want};

fn commits(criterion: &mut Criterion) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let mut settings = Settings::new(directory.path());
    settings.cores.truncate(1);
    let engine = runtime.block_on(Engine::start(settings)).unwrap();
    let change = |change| runtime.block_on(engine.change_topics(vec![change], false)).unwrap().remove(0).unwrap();

    let mut group = criterion.benchmark_group("engine");
    for (partitions, bytes) in [(1, 100), (256, 1 << 10), (16, 16 << 10), (16, 256 << 10)] {
        let overrides =
            [("retention.bytes", "0"), ("segment.bytes", "67108864")].map(|(name, value)| (name.into(), value.into()));
        let topic =
            change(Change::Create { name: "bench".into(), partitions: Some(partitions), overrides: overrides.into() });
        let mut builder = Builder::default();
        builder.push(engine.clock().wall(), None, Some(&vec![1; bytes]), &[]);
        let batch = builder.finish_valid();
        let commit = async || {
            engine.append(topic.logs.iter().map(|&log| (log, batch.clone())).collect()).await.wait().await.unwrap()
        };

        group.throughput(Throughput::Bytes(u64::from(partitions) * bytes as u64));
        group.bench_function(format!("commit/{partitions}x{bytes}"), |b| b.iter(|| runtime.block_on(commit())));

        let wants = |offset| {
            topic
                .logs
                .iter()
                .map(|&log| Want { log, offset, max_bytes: 0, isolation: Isolation::Uncommitted })
                .collect()
        };
        let read = |offset| runtime.block_on(engine.read(wants(offset), u64::MAX, None)).unwrap();
        // Pages stay in memory only for logs that have readers.
        read(0);
        let last = runtime.block_on(commit()).remove(0).unwrap().offset;
        group.bench_function(format!("read-tail/{partitions}x{bytes}"), |b| b.iter(|| read(last)));
        change(Change::Delete { id: topic.id });
    }
    runtime.block_on(engine.stop()).unwrap();
}

criterion_group!(benches, commits);
criterion_main!(benches);
