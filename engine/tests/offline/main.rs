//! Repair on a simulated machine: seeded damage to each kind of file, and power cuts while it is mended.

#[path = "../common/mod.rs"]
mod common;
mod queues;

use std::collections::BTreeMap;
use std::path::PathBuf;

use millrun_engine::batch::{Builder, Codec, Rules, batches, validate};
use millrun_engine::catalog::Change;
use millrun_engine::clock::Clock;
use millrun_engine::directory::Directory;
use millrun_engine::disk::Access;
use millrun_engine::disk::sim::Machine;
use millrun_engine::group::{Action, Caller, Commit, NewOffset, Request, TopicKey};
use millrun_engine::log::{Isolation, LogId};
use millrun_engine::offline::{Fault, Repair, Survey};
use millrun_engine::{Engine, Settings, Want};

use crate::common::{EPOCH_MS, bounds, create, pass_seconds, simulate};

/// Each batch has one record.
type Records = BTreeMap<(LogId, u64), Vec<u8>>;

struct Case {
    seed: u64,
    dice: fastrand::Rng,
    machine: Machine,
    directory: Directory,
    logs: Vec<LogId>,
    acknowledged: Records,
    producer: i64,
}

async fn append(engine: &Engine, log: LogId, value: &[u8]) -> u64 {
    let (mut builder, mut bytes) = (Builder::default(), Vec::new());
    builder.push(EPOCH_MS, None, Some(value), &[]);
    builder.finish(Codec::None, None, &mut bytes);
    let batch = validate(&bytes.into(), &Rules::default()).unwrap();
    engine.append(vec![(log, batch)]).await.wait().await.unwrap().remove(0).unwrap().offset
}

async fn read_all(engine: &Engine) -> Records {
    let mut found = Records::new();
    for &log in engine.catalog().topics().flat_map(|topic| &topic.logs) {
        let bounds = bounds(engine, log).await;
        let mut offset = bounds.start;
        while offset < bounds.end {
            let want = Want { log, offset, max_bytes: 1 << 20, isolation: Isolation::Uncommitted };
            let bytes = engine.read(vec![want], 1 << 20, None).await.unwrap().remove(0).unwrap().into_bytes();
            for batch in batches(&bytes).map(Result::unwrap) {
                for record in batch.records(&mut Vec::new()).unwrap().map(Result::unwrap) {
                    found.insert((log, record.offset), record.value.unwrap().to_vec());
                }
                offset = batch.header.end_offset();
            }
        }
    }
    found
}

impl Case {
    fn empty(seed: u64) -> Self {
        let (dice, machine, directory) = (fastrand::Rng::with_seed(seed), Machine::new(seed), Directory::new("/data"));
        Self { seed, dice, machine, directory, logs: Vec::new(), acknowledged: Records::new(), producer: 0 }
    }

    /// Two runs of a broker, so that some of everything is in files and some only in the journal.
    fn new(seed: u64) -> Self {
        let mut case = Self::empty(seed);
        for (run, topics) in [(0, 0..3), (1, 3..4)] {
            case.live(async |case, engine| {
                for topic in topics {
                    // Long records, repeated, take the internal logs past their first block and so into files.
                    let name = format!("{topic}{}", "t".repeat(240));
                    let create = create(&name, 1, &[("internal.segment.bytes", "20000")]);
                    let topic = engine.change_topics(vec![create], false).await.unwrap().remove(0).unwrap();
                    for _ in 0..6 {
                        let same = Change::Configure { id: topic.id, replace: false, edits: Vec::new() };
                        engine.change_topics(vec![same], false).await.unwrap().remove(0).unwrap();
                    }
                    let offset = NewOffset {
                        partition: 0,
                        offset: run,
                        leader_epoch: -1,
                        metadata: Some("m".repeat(3000).into()),
                    };
                    let topics = vec![(TopicKey::Id(topic.id), vec![offset])];
                    let commit =
                        Commit { caller: Caller::outsider(), knows_member_epochs: true, retention: None, topics };
                    engine.ask_group(Request::Group("group".into(), Action::Commit(commit))).await.unwrap();
                    case.logs.push(topic.logs[0]);
                }
                case.producer = engine.new_producer_id().await.unwrap();
                for _ in 0..30 {
                    let (log, most) =
                        (*case.dice.choice(&case.logs).unwrap(), case.dice.choice([100, 12_000]).unwrap());
                    let mut value = vec![0; case.dice.usize(1..most)];
                    case.dice.fill(&mut value);
                    case.acknowledged.insert((log, append(engine, log, &value).await), value);
                }
            });
        }
        case
    }

    fn live<T>(&mut self, body: impl AsyncFnOnce(&mut Self, &Engine) -> T) -> T {
        let mut settings = Settings::new(self.directory.root());
        settings.cores = (0..self.dice.usize(1..=2)).collect();
        (settings.tuning.direct_bytes, settings.tuning.write_bytes) = (4096, 4096);
        settings.tuning.checkpoint_bytes_max = self.dice.choice([64 << 10, 1 << 20]).unwrap();
        let outcome = simulate(async {
            let engine =
                Engine::simulate(settings, &self.machine, Clock::starting_at(EPOCH_MS), self.dice.u64(..)).await;
            let engine = engine.unwrap();
            let outcome = body(self, &engine).await;
            // Long enough for the sweep.
            pass_seconds(1).await;
            engine.stop().await.unwrap();
            outcome
        });
        self.machine.restart();
        outcome
    }

    /// One of the files whose path has this in it, with the length of what was written to it.
    fn any_file(&mut self, part: &str, extension: &str) -> (PathBuf, u64) {
        let written = |(path, _): (PathBuf, u64)| {
            let length = self.machine.volume().read(&path).unwrap().iter().rposition(|&byte| byte != 0)?;
            Some((path, length as u64))
        };
        let is_wanted = |path: &str| path.contains(part) && path.ends_with(extension);
        let files = self.machine.files().into_iter().filter(|(path, _)| is_wanted(path.to_str().unwrap()));
        let files: Vec<_> = files.filter_map(written).collect();
        self.dice.choice(files).unwrap()
    }

    fn flip(&mut self, part: &str, extension: &str) -> PathBuf {
        let (path, length) = self.any_file(part, extension);
        // Headers are a small part of a file, and the most interesting.
        let position = self.dice.u64(..length);
        let position =
            if self.dice.bool() { position } else { (position / 4096 * 4096 + self.dice.u64(..61)).min(length) };
        self.machine.flip_bit(&path, position, self.dice.u8(..8));
        path
    }

    fn remove(&mut self, part: &str, extension: &str) -> PathBuf {
        let (path, _) = self.any_file(part, extension);
        self.machine.volume().remove(&path).unwrap();
        self.machine.volume().sync_dir(path.parent().unwrap()).unwrap();
        path
    }

    fn examine(&mut self) -> Result<Repair, millrun_engine::Error> {
        Repair::examine(&self.machine.volume(), &self.directory, EPOCH_MS, self.dice.u64(..))
    }

    fn repair_through_power_cuts(&mut self, faults: &[Fault]) {
        let before = self.directory.read_manifest(&self.machine.volume()).ok();
        let mut cuts = 0;
        while !faults.is_empty() && self.directory.read_manifest(&self.machine.volume()).ok() == before {
            cuts += 1;
            self.machine.set_faults(|faults| faults.cut_at_step = Some(self.dice.u64(..40 * cuts)));
            let _ = self.examine().and_then(Repair::apply);
            if self.dice.bool() { self.machine.restart() } else { self.machine.restart_process() }
        }
    }

    /// The repair's plan must have owned up to a lost record.
    fn assert_was_told(
        &self,
        (log, offset): (LogId, u64),
        faults: &[Fault],
        skips: &BTreeMap<LogId, u64>,
        survey: &Survey,
    ) {
        let mut here = faults.iter().filter(|fault| fault.path.starts_with(self.directory.log(log)));
        let is_named = here.any(|fault| fault.offsets.as_ref().is_some_and(|offsets| offsets.contains(&offset)));
        let is_unknowable = skips.contains_key(&log) || !survey.logs().any(|known| known == log);
        assert!(is_named || is_unknowable, "{log} lost {offset} without a word: {faults:?}");
    }

    fn assert_is_healthy(&mut self) {
        // Indexes are not synced, so the power cut that ended the last run may have torn one.
        let left = self.examine().unwrap().faults;
        assert!(left.iter().all(|fault| fault.path.extension().is_some_and(|kind| kind == "index")), "{left:?}");
    }

    /// Repairs through power cuts, checks what must hold after any repair, and returns how many records were lost.
    fn repair(&mut self) -> usize {
        let Repair { faults, skips, survey, .. } = self.examine().unwrap();
        self.repair_through_power_cuts(&faults);
        let found = self.live(async |case, engine| {
            let found = read_all(engine).await;
            for &log in engine.catalog().topics().flat_map(|topic| &topic.logs) {
                let offset = append(engine, log, b"new").await;
                assert!(!case.acknowledged.contains_key(&(log, offset)), "an offset was reused");
                assert!(case.acknowledged.range((log, offset)..(log, u64::MAX)).next().is_none());
            }
            assert!(engine.new_producer_id().await.unwrap() > case.producer);
            assert!(case.logs.iter().all(|log| engine.catalog().used_logs().contains(&log.0)));
            found
        });
        assert!(
            found.iter().all(|(place, value)| self.acknowledged.get(place) == Some(value)),
            "a record was invented"
        );
        let lost: Vec<_> = self.acknowledged.keys().filter(|place| !found.contains_key(place)).collect();
        lost.iter().for_each(|&&place| self.assert_was_told(place, &faults, &skips, &survey));
        let lost = lost.len();
        self.assert_is_healthy();
        lost
    }
}

impl Drop for Case {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the seed was {}", self.seed);
        }
    }
}

fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("MILLRUN_SEEDS").map_or(6, |count| count.parse().unwrap())
}

fn cases() -> impl Iterator<Item = Case> {
    seeds().map(Case::new)
}

#[test]
fn a_survey_finds_what_a_restart_serves_and_writes_nothing() {
    for mut case in cases() {
        let files = case.machine.files();
        let survey = Survey::take(&case.machine.volume(), &case.directory, EPOCH_MS).unwrap();
        let ends = case.logs.iter().map(|&log| survey.log(log).unwrap().bounds.end);
        assert_eq!((ends.sum::<u64>(), &survey.faults[..]), (case.acknowledged.len() as u64, &[][..]));
        assert_eq!((case.machine.files(), case.repair()), (files, 0));
    }
}

#[test]
fn a_flipped_bit_in_a_segment_costs_one_batch_and_the_file_is_kept() {
    for mut case in cases() {
        let path = case.flip(&format!("logs/10{}/", case.seed % 3), ".log");
        let damaged = case.machine.volume().read(&path).unwrap().to_vec();
        let lost = case.repair();
        let is_kept = |other: &PathBuf| {
            other.starts_with("/data/damaged") && other.ends_with(path.strip_prefix("/data").unwrap())
        };
        let kept = case.machine.files().into_iter().find(|(other, _)| is_kept(other));
        // The journal has a copy of the newest bytes.
        assert!(lost == 0 || lost == 1 && case.machine.volume().read(&kept.unwrap().0).unwrap()[..] == damaged[..]);
    }
}

#[test]
fn a_missing_or_short_segment_costs_only_its_own_batches() {
    for mut case in cases() {
        if case.dice.bool() {
            case.remove("logs/101/", ".log");
        } else {
            let (path, length) = case.any_file("logs/100", ".log");
            let file = case.machine.volume().open(&path, Access::Write).unwrap();
            file.set_length(case.dice.choice([length + 1, length / 2]).unwrap()).and_then(|()| file.sync()).unwrap();
        }
        assert!(case.repair() < case.acknowledged.len() / 3);
    }
}

#[test]
fn a_flipped_bit_in_the_journal_costs_little_and_no_offset_is_reused() {
    for mut case in cases() {
        case.flip("journal/", "");
        // A frame with every image has the last block of every log.
        let lost = case.repair();
        assert!(lost < case.acknowledged.len() / 3, "{lost}");
    }
}

#[test]
fn without_a_journal_file_the_segments_are_kept_and_no_offset_is_reused() {
    for mut case in cases() {
        case.remove("journal/", "");
        assert!(case.repair() < case.acknowledged.len() * 2 / 3);
    }
}

#[test]
fn a_lost_manifest_or_index_costs_no_record() {
    for mut case in cases() {
        let path = match case.seed % 3 {
            0 => case.remove("manifest", ""),
            1 => case.flip("manifest", ""),
            _ => case.flip("logs/", ".index"),
        };
        let Repair { faults, skips, .. } = case.examine().unwrap();
        assert!(faults.iter().any(|fault| fault.path == path));
        assert_eq!((skips.len(), case.repair()), (0, 0));
    }
}

#[test]
fn damage_to_the_catalog_or_a_group_log_costs_no_record() {
    for mut case in cases() {
        let group = format!("logs/{}/", millrun_engine::group_log("group"));
        match case.seed % 3 {
            0 => case.remove("logs/0/", ".log"),
            1 => case.flip("logs/0/", ".log"),
            _ => case.flip(&group, ".log"),
        };
        assert_eq!(case.repair(), 0);
    }
}

#[test]
fn a_log_that_the_catalog_does_not_know_becomes_a_topic() {
    let mut case = Case::new(0);
    let (volume, (path, _)) = (case.machine.volume(), case.any_file("logs/100/", "00000.log"));
    let (stray, bytes) = (case.directory.log(LogId(500)), volume.read(&path).unwrap().freeze());
    volume.make_dir(&stray).unwrap();
    volume.write(&stray.join(path.file_name().unwrap()), bytes).unwrap();
    case.examine().unwrap().apply().unwrap();
    case.machine.restart();
    case.live(async |case, engine| {
        assert_eq!(engine.catalog().topic("recovered-500").unwrap().logs, [LogId(500)]);
        assert_eq!(read_all(engine).await[&(LogId(500), 0)], case.acknowledged[&(LogId(100), 0)]);
    });
}

#[test]
fn a_flipped_bit_costs_one_batch_even_where_a_wrong_length_lands_on_another() {
    use millrun_engine::offline::{Found, Layout, Patched, Scan};

    let batch = |offset: u64| {
        let (mut builder, mut bytes) = (Builder::default(), Vec::new());
        builder.push(0, None, Some(&[7; 186]), &[]);
        builder.finish(Codec::None, None, &mut bytes);
        bytes[..8].copy_from_slice(&offset.to_be_bytes());
        assert_eq!(bytes.len(), 256);
        bytes
    };
    let file: Vec<_> = (0..6).flat_map(batch).collect();
    let (volume, path) = (Machine::new(0).volume(), PathBuf::from("/log"));
    let end = millrun_engine::log::Mark { offset: 6, position: file.len() as u64 };
    for bit in 256 * 8..(256 + 61) * 8 {
        let mut flipped = file.clone();
        flipped[bit / 8] ^= 1 << (bit % 8);
        let bytes = Patched::open(&volume, &path, &[(0, flipped.into())]).unwrap();
        let (mut scan, mut kept) = (Scan::new(&path, bytes, Layout::Gapless { base: 0, end }), Vec::new());
        while let Some(found) = scan.step().unwrap() {
            if let Found::Batch(_, batch) = found {
                kept.push(batch.header.base_offset());
            }
        }
        assert_eq!(kept, [0, 2, 3, 4, 5], "bit {bit}");
    }
}
