//! Compaction, through the real engine on a simulated machine. `MILLRUN_SEEDS` sets how many seeds the last test tries.

mod common;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use millrun_engine::batch::{Builder, Codec, Rules, batches, validate};
use millrun_engine::catalog::{Change, Edit};
use millrun_engine::clock::Clock;
use millrun_engine::disk::sim::Machine;
use millrun_engine::log::{AppendError, Bounds, Isolation, LogId};
use millrun_engine::{Engine, Settings, Tuning, Want};

use crate::common::{EPOCH_MS, bounds, bytes_of, create, pass_seconds, simulate};

const ROLLS: (&str, &str) = ("max.compaction.lag.ms", "1000");

/// A key and a value.
type Pair = (Option<Vec<u8>>, Option<Vec<u8>>);

fn put(key: usize, value: impl Into<Vec<u8>>) -> Pair {
    (Some(key.to_string().into()), Some(value.into()))
}

fn tombstone(key: usize) -> Pair {
    (put(key, "").0, None)
}

fn settings() -> Settings {
    let tuning = Tuning {
        compaction_slice_bytes: 1500,
        direct_bytes: 4096,
        checkpoint_bytes_max: 128 << 10,
        reserve_bytes: 512 << 10,
        idle: Duration::from_secs(5),
        ..Tuning::default()
    };
    Settings { cores: vec![0], tuning, ..Settings::new("/data") }
}

/// A topic of one partition.
struct Topic {
    engine: Engine,
    machine: Machine,
    id: uuid::Uuid,
    log: LogId,
}

impl Topic {
    async fn new(configs: &[(&str, &str)]) -> Self {
        Self::open(&Machine::new(1), settings(), EPOCH_MS, configs).await.unwrap()
    }

    /// `None` if the power fails first.
    async fn open(machine: &Machine, settings: Settings, now_ms: i64, configs: &[(&str, &str)]) -> Option<Self> {
        let engine = Engine::simulate(settings, machine, Clock::starting_at(now_ms), now_ms as u64).await.ok()?;
        let usual = [("cleanup.policy", "compact"), ("internal.segment.bytes", "10000")];
        engine.change_topics(vec![create("t", 1, usual.iter().chain(configs))], false).await.ok()?;
        let (id, log) = engine.catalog().topics().next().map(|topic| (topic.id, topic.logs[0])).unwrap();
        Some(Self { engine, machine: machine.clone(), id, log })
    }

    async fn configure(&self, name: &str, value: &str) {
        let edits = vec![(name.into(), Edit::Set(value.into()))];
        let change = Change::Configure { id: self.id, replace: false, edits };
        self.engine.change_topics(vec![change], false).await.unwrap().remove(0).unwrap();
    }

    async fn try_send(&self, pairs: &[Pair], codec: Codec) -> Option<Result<u64, AppendError>> {
        let (mut builder, mut bytes) = (Builder::default(), Vec::new());
        for (key, value) in pairs {
            builder.push(self.engine.clock().wall(), key.as_deref(), value.as_deref(), &[]);
        }
        builder.finish(codec, None, &mut bytes);
        let batch = validate(&bytes.into(), &Rules::default()).unwrap();
        let outcome = self.engine.append(vec![(self.log, batch)]).await.wait().await.ok()?.remove(0);
        Some(outcome.map(|appended| appended.offset))
    }

    async fn send(&self, pairs: &[Pair]) {
        self.try_send(pairs, Codec::None).await.unwrap().unwrap();
    }

    /// Nine of these fill a segment.
    async fn send_large(&self, keys: impl IntoIterator<Item = usize>) {
        for key in keys {
            self.send(&[put(key, [b'v'; 1000])]).await;
        }
    }

    async fn bounds(&self) -> Bounds {
        bounds(&self.engine, self.log).await
    }

    /// Reads as a client does, going on from the end of the last batch. `None` if a read fails.
    async fn read_from(&self, mut offset: u64, max_bytes: u64) -> Option<Vec<(u64, Pair)>> {
        let (mut found, mut scratch, end) = (Vec::new(), Vec::new(), self.bounds().await.end);
        while offset < end {
            let want = Want { log: self.log, offset, max_bytes, isolation: Isolation::Uncommitted };
            let bytes = self.engine.read(vec![want], max_bytes, None).await.ok()?.remove(0).ok()?.into_bytes();
            let asked = offset;
            for batch in batches(&bytes).map(Result::unwrap) {
                batch.verify().unwrap();
                let records = batch.records(&mut scratch).unwrap().map(Result::unwrap);
                found.extend(
                    records
                        .filter(|record| record.offset >= asked)
                        .map(|record| (record.offset, (record.key.map(Vec::from), record.value.map(Vec::from)))),
                );
                offset = batch.header.end_offset();
            }
            assert!(offset > asked, "a reader is stuck at {asked}");
        }
        Some(found)
    }

    async fn offsets(&self) -> Vec<u64> {
        let found = self.read_from(self.bounds().await.start, 1 << 20).await.unwrap();
        found.into_iter().map(|(offset, _)| offset).collect()
    }

    fn files(&self, extension: &str) -> Vec<PathBuf> {
        let paths = self.machine.files().into_iter().map(|(path, _)| path);
        let directory = format!("/data/logs/{}", self.log);
        paths.filter(|path| path.starts_with(&directory) && path.to_str().unwrap().ends_with(extension)).collect()
    }
}

#[test]
fn the_last_value_of_each_key_stays_and_small_segments_become_one() {
    simulate(async {
        let topic = Topic::new(&[ROLLS]).await;
        topic.send_large((0..60).map(|n| n % 3)).await;
        pass_seconds(5).await;
        assert_eq!(topic.offsets().await, [57, 58, 59]);
        assert_eq!(topic.bounds().await, Bounds { start: 0, end: 60 });
        assert_eq!(topic.files(".log").len(), 1);
    });
}

#[test]
fn segments_that_would_not_change_are_not_rewritten_and_an_idle_log_costs_no_writes() {
    simulate(async {
        let topic = Topic::new(&[]).await;
        topic.send_large(0..30).await;
        pass_seconds(20).await;
        assert_eq!(topic.files(".1.log"), [] as [PathBuf; 0]);
        let steps = topic.machine.steps();
        pass_seconds(100).await;
        assert_eq!((topic.machine.steps(), topic.offsets().await.len()), (steps, 30));
    });
}

#[test]
fn a_tombstone_outlives_its_value_by_delete_retention_even_across_a_restart() {
    let (machine, configs) = (Machine::new(1), [ROLLS, ("delete.retention.ms", "60000")]);
    simulate(async {
        let topic = Topic::open(&machine, settings(), EPOCH_MS, &configs).await.unwrap();
        topic.send(&[put(1, "a"), put(2, "b"), tombstone(2)]).await;
        pass_seconds(5).await;
        assert_eq!(topic.offsets().await, [0, 2]);
    });
    machine.restart();
    simulate(async {
        let topic = Topic::open(&machine, settings(), EPOCH_MS + 55_000, &configs).await.unwrap();
        pass_seconds(4).await;
        assert_eq!(topic.offsets().await, [0, 2]);
        pass_seconds(10).await;
        assert_eq!(topic.offsets().await, [0]);
    });
}

#[test]
fn records_younger_than_the_least_lag_stay() {
    simulate(async {
        let topic = Topic::new(&[("min.compaction.lag.ms", "30000")]).await;
        topic.send_large([7; 19]).await;
        pass_seconds(25).await;
        assert_eq!(topic.offsets().await.len(), 19);
        pass_seconds(10).await;
        assert_eq!(topic.offsets().await, [17, 18]);
    });
}

#[test]
fn a_log_waits_until_it_is_dirty_enough_or_the_greatest_lag_has_passed() {
    simulate(async {
        let topic = Topic::new(&[("max.compaction.lag.ms", "60000"), ("min.cleanable.dirty.ratio", "1")]).await;
        topic.send_large(0..36).await;
        topic.send_large([99]).await;
        topic.configure("min.cleanable.dirty.ratio", "0.5").await;
        pass_seconds(5).await;
        topic.send_large([99; 9]).await;
        pass_seconds(40).await;
        assert_eq!(topic.offsets().await.len(), 46);
        pass_seconds(30).await;
        assert_eq!(topic.offsets().await.len(), 37);
    });
}

#[test]
fn a_topic_switched_to_compact_loses_its_keyless_records() {
    simulate(async {
        let topic = Topic::new(&[("cleanup.policy", "delete"), ROLLS]).await;
        topic.send(&[put(1, "a"), (None, Some("b".into())), put(1, "c"), (None, None)]).await;
        pass_seconds(5).await;
        assert_eq!(topic.offsets().await, [0, 1, 2, 3]);
        topic.configure("cleanup.policy", "compact").await;
        pass_seconds(5).await;
        assert_eq!(topic.offsets().await, [2]);
    });
}

#[test]
fn retention_takes_a_compacted_log_only_if_its_policy_says_so() {
    simulate(async {
        let topic = Topic::new(&[ROLLS, ("retention.ms", "10000")]).await;
        topic.send_large([1, 1, 2]).await;
        pass_seconds(20).await;
        assert_eq!(topic.offsets().await, [1, 2]);
        topic.configure("cleanup.policy", "compact,delete").await;
        pass_seconds(5).await;
        assert_eq!((topic.bounds().await, topic.files("").len()), (Bounds { start: 3, end: 3 }, 0));
    });
}

#[test]
fn a_damaged_segment_is_left_as_it_is_until_it_is_deleted() {
    simulate(async {
        let topic = Topic::new(&[("cleanup.policy", "delete"), ROLLS]).await;
        topic.send_large([1; 20]).await;
        pass_seconds(2).await;
        let first = topic.files(".log").remove(0);
        topic.machine.flip_bit(&first, 5000, 0);
        topic.configure("cleanup.policy", "compact").await;
        pass_seconds(20).await;
        assert_eq!((&topic.files(".log")[0], topic.files(".1.log").len()), (&first, 0));
        topic.engine.trim(vec![(topic.log, Some(9))]).await.unwrap();
        pass_seconds(5).await;
        assert_eq!(topic.offsets().await, [19]);
    });
}

#[test]
fn a_failed_write_costs_one_attempt_and_leaves_no_file() {
    simulate(async {
        let topic = Topic::new(&[("min.compaction.lag.ms", "20000")]).await;
        topic.send_large([1; 10]).await;
        pass_seconds(18).await;
        let (files, step) = (topic.files(""), topic.machine.steps());
        topic.machine.set_faults(|faults| faults.error_at_step = Some(step));
        pass_seconds(5).await;
        assert!(topic.machine.steps() > step);
        assert_eq!((topic.files(""), topic.offsets().await.len()), (files, 10));
        pass_seconds(10).await;
        assert_eq!(topic.offsets().await, [8, 9]);
        topic.engine.stop().await.unwrap();
    });
}

#[test]
fn compaction_frees_a_disk_that_refuses_producers() {
    simulate(async {
        let topic = Topic::new(&[("cleanup.policy", "delete")]).await;
        topic.send_large([1; 100]).await;
        pass_seconds(20).await;
        let used = bytes_of(&topic.machine, "");
        topic.machine.set_faults(|faults| faults.capacity_bytes = Some(used + settings().tuning.reserve_bytes - 1));
        pass_seconds(2).await;
        assert_eq!(topic.try_send(&[put(1, "a")], Codec::None).await, Some(Err(AppendError::Full)));
        topic.configure("cleanup.policy", "compact").await;
        pass_seconds(20).await;
        topic.send(&[put(1, "a")]).await;
        assert_eq!(topic.offsets().await, [98, 99, 100]);
    });
}

#[test]
fn a_topic_deleted_while_it_is_compacted_leaves_no_file() {
    for delay_ms in (0..1500).step_by(50) {
        simulate(async {
            let topic = Topic::new(&[("cleanup.policy", "delete")]).await;
            topic.send_large((0..40).map(|n| n / 2)).await;
            topic.configure("cleanup.policy", "compact").await;
            tokio::time::sleep(Duration::from_millis(delay_ms)).await;
            topic.engine.change_topics(vec![Change::Delete { id: topic.id }], false).await.unwrap();
            pass_seconds(3).await;
            assert_eq!(topic.files(""), [] as [PathBuf; 0]);
        });
    }
}

/// Every record that was sent, by offset. The last batch may be unanswered.
#[derive(Default)]
struct Model {
    records: Vec<Pair>,
    acknowledged: usize,
}

impl Model {
    fn last_values(records: impl Iterator<Item = (u64, Pair)>) -> Vec<(u64, Pair)> {
        let by_key: BTreeMap<_, _> = records.map(|record| (record.1.0.clone(), record)).collect();
        let mut last: Vec<_> = by_key.into_values().filter(|(_, (_, value))| value.is_some()).collect();
        last.sort();
        last
    }

    /// Returns what a reader from `offset` finds, which must come to the same as if nothing had been compacted.
    async fn check(&self, topic: &Topic, offset: u64, max_bytes: u64) -> Option<Vec<(u64, Pair)>> {
        let found = topic.read_from(offset, max_bytes).await?;
        assert!(found.is_sorted_by(|a, b| a.0 < b.0), "reordered");
        assert!(found.iter().all(|(offset, pair)| self.records[*offset as usize] == *pair), "invented");
        let sent = (0..).zip(self.records.iter().cloned()).skip(offset as usize);
        assert_eq!(Self::last_values(found.iter().cloned()), Self::last_values(sent), "lost or brought back");
        Some(found)
    }

    async fn resume(&mut self, topic: &Topic) -> Option<()> {
        let Bounds { start, end } = topic.bounds().await;
        assert!([self.acknowledged, self.records.len()].contains(&(end as usize)));
        self.records.truncate(end as usize);
        self.acknowledged = end as usize;
        self.check(topic, start, 1 << 20).await.map(drop)
    }

    async fn act(&mut self, topic: &Topic, dice: &mut fastrand::Rng) -> Option<()> {
        let Bounds { start, end } = topic.bounds().await;
        match dice.u8(..40) {
            0 => drop(topic.engine.trim(vec![(topic.log, Some(dice.u64(start..=start.midpoint(end))))]).await.ok()?),
            1..4 => drop(self.check(topic, dice.u64(start..=end), dice.u64(..3000)).await?),
            4..10 => tokio::time::sleep(Duration::from_millis(dice.u64(..900))).await,
            _ => {
                for _ in 0..dice.usize(1..8) {
                    let (key, value) = (dice.usize(..25), vec![dice.u8(..); dice.usize(..700)]);
                    self.records.push(if dice.u8(..5) == 0 { tombstone(key) } else { put(key, value) });
                }
                let codec = dice.choice(Codec::ALL).unwrap();
                assert_eq!(topic.try_send(&self.records[self.acknowledged..], codec).await?, Ok(end));
                self.acknowledged = self.records.len();
            }
        }
        Some(())
    }
}

fn survive_power_cuts(seed: u64) {
    let (machine, mut dice, mut model) = (Machine::new(seed), fastrand::Rng::with_seed(seed), Model::default());
    let mut settings = settings();
    settings.tuning.compaction_keys_bytes_max = dice.choice([100, 400, 1 << 20]).unwrap();
    // No reader below takes as long as a tombstone stays.
    let configs = [ROLLS, ("delete.retention.ms", "4000"), ("internal.segment.bytes", "6000")];
    for life in 0..5 {
        machine.set_faults(|faults| faults.cut_at_step = Some(dice.u64(..500)));
        simulate(async {
            let topic = Topic::open(&machine, settings.clone(), EPOCH_MS + life * 100_000, &configs).await?;
            model.resume(&topic).await?;
            for _ in 0..50 {
                model.act(&topic, &mut dice).await?;
            }
            Some(())
        });
        if dice.u8(..4) == 0 { machine.restart_process() } else { machine.restart() }
    }
    simulate(async {
        let topic = Topic::open(&machine, settings, EPOCH_MS + 1_000_000, &configs).await.unwrap();
        model.resume(&topic).await.unwrap();
        pass_seconds(100).await;
        let Bounds { start, end } = topic.bounds().await;
        for offset in start..=end {
            let found = model.check(&topic, offset, dice.u64(..20_000)).await.unwrap();
            assert_eq!(found, Model::last_values(found.iter().cloned()), "not all compacted");
        }
        let stored: u64 =
            machine.files().iter().filter(|file| topic.files(".log").contains(&file.0)).map(|file| file.1).sum();
        assert_eq!(stored, topic.engine.status(vec![topic.log]).await.unwrap().remove(0).unwrap().size_bytes);
    });
}

#[test]
fn the_last_value_of_each_key_survives_power_cuts_at_any_step() {
    for seed in 0..std::env::var("MILLRUN_SEEDS").map_or(10, |seeds| seeds.parse().unwrap()) {
        assert!(std::panic::catch_unwind(|| survive_power_cuts(seed)).is_ok(), "seed {seed} failed");
    }
}
