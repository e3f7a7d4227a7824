//! Retention, damage, a full disk and the bounds on reads, through the real engine on a simulated machine.

mod common;

use std::path::{Path, PathBuf};
use std::time::Duration;

use millrun_engine::batch::{Builder, batches};
use millrun_engine::catalog::Change;
use millrun_engine::clock::Clock;
use millrun_engine::disk::sim::Machine;
use millrun_engine::disk::{Access, Os, Volume};
use millrun_engine::log::{AppendError, Isolation, LogId};
use millrun_engine::{Engine, Error, ReadError, Settings, Stopped, Tuning, Want, routing};

use crate::common::{EPOCH_MS, bounds, bytes_of, create, pass_seconds, simulate};

const VALUE_BYTES: usize = 10_000;
/// Ten batches fit in one of these segments.
const SMALL_SEGMENTS: (&str, &str) = ("internal.segment.bytes", "105000");

/// A running engine with one topic, of two partitions.
struct Run {
    engine: Engine,
    machine: Machine,
    logs: Vec<LogId>,
}

/// Runs an engine until `life` ends, and then kills it. `configs` count when the topic is first made.
fn run<T>(machine: &Machine, configs: &[(&str, &str)], life: impl AsyncFnOnce(Run) -> T) -> T {
    let tuning = Tuning { reserve_bytes: 512 << 10, checkpoint_bytes_max: 4 << 20, ..Tuning::default() };
    let settings = Settings { cores: vec![0], memory_bytes: 32 << 20, tuning, ..Settings::new("/data") };
    let life = async {
        let engine = Engine::simulate(settings, machine, Clock::starting_at(EPOCH_MS), 1).await.unwrap();
        if engine.catalog().used_logs().is_empty() {
            engine.change_topics(vec![create("t", 2, configs)], false).await.unwrap().remove(0).unwrap();
        }
        let logs = engine.catalog().used_logs().map(LogId).collect();
        life(Run { engine, machine: machine.clone(), logs }).await
    };
    let outcome =
        simulate(async { tokio::time::timeout(Duration::from_secs(3600), life).await.expect("the engine hung") });
    machine.restart_process();
    outcome
}

/// Something else takes every byte that is free.
fn fill_disk(machine: &Machine) {
    let used = bytes_of(machine, "");
    machine.set_faults(|faults| faults.capacity_bytes = Some(used));
}

fn first_file(extension: &str) -> PathBuf {
    Path::new("/data/logs/100/00000000000000000000").with_extension(extension)
}

impl Run {
    /// Sends batches of one record, each in a commit of its own.
    async fn send(&self, partition: usize, count: usize) -> Result<(), AppendError> {
        for _ in 0..count {
            let mut batch = Builder::default();
            batch.push(self.engine.clock().wall(), None, Some(&[7; VALUE_BYTES]), &[]);
            let pending = self.engine.append(vec![(self.logs[partition], batch.finish_valid())]).await;
            pending.wait().await.unwrap().remove(0)?;
        }
        Ok(())
    }

    /// The base offsets of the batches in one read.
    async fn read(&self, partition: usize, offset: u64, max_bytes: u64) -> Result<Vec<u64>, ReadError> {
        let want = Want { log: self.logs[partition], offset, max_bytes, isolation: Isolation::Uncommitted };
        let bytes = self.engine.read(vec![want], max_bytes, None).await.unwrap().remove(0)?.into_bytes();
        Ok(batches(&bytes).map(|batch| batch.unwrap().header.base_offset()).collect())
    }

    async fn offsets(&self, partition: usize) -> std::ops::Range<u64> {
        let bounds = bounds(&self.engine, self.logs[partition]).await;
        bounds.start..bounds.end
    }
}

/// Each partition has two closed segments, and half of a third.
fn filled() -> Machine {
    let machine = Machine::new(1);
    run(&machine, &[SMALL_SEGMENTS], async |run| {
        run.send(0, 25).await.and(run.send(1, 25).await).unwrap();
        pass_seconds(40).await;
    });
    machine
}

#[test]
fn an_idle_partition_is_emptied_by_time_and_keeps_its_offsets() {
    let machine = Machine::new(1);
    run(&machine, &[SMALL_SEGMENTS, ("retention.ms", "60000")], async |run| {
        run.send(0, 25).await.unwrap();
        pass_seconds(50).await;
        assert_eq!(run.offsets(0).await, 0..25);
        pass_seconds(20).await;
        assert_eq!(bytes_of(&run.machine, ".log"), 0);
    });
    run(&machine, &[], async |run| {
        run.send(0, 1).await.unwrap();
        assert_eq!(run.offsets(0).await, 25..26);
    });
}

#[test]
fn retention_by_size_takes_whole_segments_and_leaves_at_least_the_limit() {
    run(&Machine::new(1), &[SMALL_SEGMENTS, ("retention.bytes", "200000")], async |run| {
        run.send(0, 55).await.unwrap();
        pass_seconds(40).await;
        assert_eq!(run.offsets(0).await, 30..55);
        assert!((200_000..300_000).contains(&bytes_of(&run.machine, ".log")));
        assert!(matches!(run.read(0, 29, 1).await, Err(ReadError::OutOfRange(_))));
    });
}

#[test]
fn a_missing_or_damaged_index_is_rebuilt() {
    let harms: [fn(&Machine, &Path); 2] =
        [|machine, path| machine.volume().remove(path).unwrap(), |machine, path| machine.flip_bit(path, 12, 0)];
    for harm in harms {
        let (machine, path) = (filled(), first_file("index"));
        let index_after_reading = async |run: Run| {
            assert_eq!(run.read(0, 7, 1).await.unwrap(), [7]);
            let file = run.machine.volume().read(&path).unwrap();
            file.to_vec()
        };
        let sound = run(&machine, &[], index_after_reading);
        machine.volume().write(&path, sound.clone().into()).unwrap();
        harm(&machine, &path);
        assert_eq!(run(&machine, &[], index_after_reading), sound);
    }
}

#[test]
fn damage_is_named_and_spares_everything_else() {
    let machine = filled();
    machine.flip_bit(&first_file("log"), 35_000, 3);
    run(&machine, &[], async |run| {
        assert_eq!(run.read(0, 0, 1 << 20).await.unwrap(), [0, 1, 2]);
        let Err(ReadError::Failed(Error::Damaged(damage))) = run.read(0, 3, 1 << 20).await else { panic!("served") };
        assert_eq!((&damage.path, &damage.offsets), (&first_file("log"), &(3..10)));
        assert_eq!(damage.position, 3 * run.machine.volume().read(&damage.path).unwrap().len() as u64 / 10);
        assert_eq!(run.read(0, 10, 1).await.unwrap(), [10]);
        assert_eq!(run.read(1, 0, 1 << 20).await.unwrap(), Vec::from_iter(0..10));
        run.send(1, 1).await.unwrap();
    });
}

#[test]
fn space_that_an_earlier_run_preallocated_is_given_back() {
    let machine = Machine::new(1);
    run(&machine, &[], async |run| run.send(0, 250).await.unwrap());
    run(&machine, &[], async |run| {
        pass_seconds(5).await;
        assert!((2_500_000..2_520_000).contains(&bytes_of(&run.machine, ".log")));
    });
    run(&machine, &[], async |run| assert_eq!(run.read(0, 249, 1).await.unwrap(), [249]));
}

#[test]
fn deleting_frees_a_disk_that_something_else_has_filled() {
    run(&Machine::new(1), &[SMALL_SEGMENTS], async |run| {
        run.send(0, 300).await.unwrap();
        pass_seconds(2).await;
        fill_disk(&run.machine);
        pass_seconds(2).await;
        assert_eq!(run.send(0, 1).await, Err(AppendError::Full));
        // More commits than the journal has room for.
        for _ in 0..100 {
            let id = run.engine.catalog().topic("t").unwrap().id;
            let configure = Change::Configure { id, replace: false, edits: Vec::new() };
            run.engine.change_topics(vec![configure], false).await.unwrap().remove(0).unwrap();
        }
        assert_eq!(run.read(0, 299, 1).await.unwrap(), [299]);
        run.engine.trim(vec![(run.logs[0], None)]).await.unwrap().remove(0).unwrap();
        pass_seconds(5).await;
        run.send(0, 1).await.unwrap();
    });
}

#[test]
fn it_starts_on_a_disk_without_one_free_byte() {
    let machine = Machine::new(1);
    // Too little for either partition to have been written to its segment, so start-up has to.
    run(&machine, &[], async |run| {
        run.send(0, 90).await.and(run.send(1, 12).await).unwrap();
        pass_seconds(2).await;
    });
    fill_disk(&machine);
    run(&machine, &[], async |run| {
        assert_eq!((run.offsets(0).await, run.offsets(1).await), (0..90, 0..12));
        assert_eq!(run.read(1, 11, 1).await.unwrap(), [11]);
    });
}

#[test]
fn many_reads_at_once_share_a_bounded_memory() {
    run(&Machine::new(1), &[], async |run| {
        run.send(0, 150).await.unwrap();
        pass_seconds(40).await;
        let mut reads = tokio::task::JoinSet::new();
        for _ in 0..50 {
            let (engine, want) = (
                run.engine.clone(),
                Want { log: run.logs[0], offset: 0, max_bytes: 1 << 20, isolation: Isolation::Uncommitted },
            );
            reads.spawn_local(async move { engine.read(vec![want], 1 << 20, None).await.unwrap().remove(0).unwrap() });
        }
        let sizes: Vec<_> = reads.join_all().await.iter().map(|fetched| fetched.size()).collect();
        assert!(!sizes.contains(&0) && sizes.iter().sum::<u64>() < 8 << 20, "{sizes:?}");
    });
}

#[test]
fn a_segment_that_ends_before_it_starts_is_a_contradiction() {
    use millrun_engine::journal::{Append, Piece, Remains};

    let log = LogId(100);
    let piece = |base, end_offset| Piece {
        append: Append { log, base, size: 1, end_offset },
        bytes: vec![0].into(),
        proven: true,
    };
    let outline = |pieces| millrun_engine::log::Outline::new(log, &Remains { pieces, ..Remains::default() }, true);
    assert!(outline(vec![piece(0, 5), piece(5, 6)]).is_some());
    assert!(outline(vec![piece(0, 5), piece(5, 0)]).is_none());
}

#[test]
fn a_removed_file_is_cut_down_only_if_nothing_else_can_read_it() {
    let (directory, volume) = (tempfile::tempdir().unwrap(), Volume::new(Os::default()));
    let [alone, open, mapped, linked] = ["alone", "open", "mapped", "linked"].map(|name| directory.path().join(name));
    [&alone, &open, &mapped, &linked].into_iter().for_each(|path| std::fs::write(path, "bytes").unwrap());
    let _open = std::fs::File::open(&open).unwrap();
    let _mapping = volume.open(&mapped, Access::Read).unwrap().map(0..5).unwrap();
    std::fs::hard_link(&linked, directory.path().join("backup")).unwrap();

    let is_handed_over = [alone, open, mapped, linked].map(|path| volume.detach(&path).unwrap().is_some());
    assert_eq!(is_handed_over, [true, false, false, false]);
    assert_eq!(volume.list(directory.path()).unwrap(), ["backup"]);
}

#[test]
fn a_change_that_could_not_be_stored_is_not_answered_when_it_is_repeated() {
    run(&Machine::new(1), &[], async |run| {
        pass_seconds(2).await;
        let step = run.machine.steps();
        run.machine.set_faults(|faults| faults.error_at_step = Some(step));
        for _ in 0..2 {
            let outcome = run.engine.change_topology(routing::Change::CreateVhost("new".into())).await;
            assert_eq!(outcome.err(), Some(Stopped));
        }
    });
}

#[test]
fn a_torn_direct_write_does_not_replace_the_last_block_of_an_image() {
    use millrun_engine::directory::Directory;
    use millrun_engine::journal::{Append, Piece, Remains};
    use millrun_engine::log::{Image, Outline};

    // One small batch is in the image. The last commit wrote a large one directly, and the block that they share.
    let (log, mut image, mut bytes) = (LogId(100), Image::default(), Vec::new());
    for (offset, size) in [(0_u64, 1000), (1, 10_000)] {
        let (mut builder, start) = (Builder::default(), bytes.len());
        builder.push(EPOCH_MS, None, Some(&vec![7; size]), &[]);
        builder.finish(Default::default(), None, &mut bytes);
        bytes[start..][..8].copy_from_slice(&offset.to_be_bytes());
    }
    let first = batches(&bytes).next().unwrap().unwrap();
    image.active.add(&first.header, &mut image.index, EPOCH_MS);
    image.remainder = first.bytes().to_vec().into();
    let append = Append { log, base: 0, size: bytes.len() as u64, end_offset: 2 };
    let pieces = vec![Piece { append, bytes: bytes[8192..].to_vec().into(), proven: false }];
    let remains = Remains { image: Some(image.encode()), pieces, ..Remains::default() };

    let root = tempfile::tempdir().unwrap();
    let directory = Directory::new(root.path());
    std::fs::create_dir_all(directory.log(log)).unwrap();
    let recover = |stored: &[u8]| {
        std::fs::write(directory.segment(image.active.id(log)), stored).unwrap();
        let volume = Volume::new(Os::default());
        let segment = Outline::recover(&volume, &directory, log, &remains, EPOCH_MS).unwrap().unfinished.remove(0);
        segment.source(&volume, &directory, log).unwrap().read(0..segment.summary.size).unwrap()
    };
    assert!(recover(&bytes[..8192]) == bytes);
    assert!(recover(&[&[0; 512], &bytes[512..8192]].concat()) == first.bytes());
}
