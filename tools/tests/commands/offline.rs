//! `millrun dump` and `millrun repair`, run as a user runs them.

use std::fs;
use std::path::{Path, PathBuf};

use millrun_engine::batch::{Builder, Codec, Rules, validate};
use millrun_engine::catalog::Change;
use millrun_engine::{Engine, Settings};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{self, Outcome};

const BATCHES: u64 = 40;

fn batch(number: u64, codec: Codec) -> Vec<u8> {
    let (mut builder, mut bytes) = (Builder::default(), Vec::new());
    let noise: String = std::iter::repeat_with(fastrand::alphanumeric).take(4000).collect();
    builder.push(2000 * number as i64, None, Some(noise.as_bytes()), &[]);
    builder.push(2000 * number as i64 + 1000, Some(b"\xff\x1b"), None, &[(b"h", Some(b"v"))]);
    builder.finish(codec, None, &mut bytes);
    bytes
}

async fn start(root: &Path) -> Engine {
    let mut settings = Settings::new(root);
    settings.cores.truncate(1);
    Engine::start(settings).await.unwrap()
}

/// A directory whose topic has closed segments, and an end that only the journal has.
async fn filled() -> (TempDir, Engine) {
    let root = tempfile::tempdir().unwrap();
    let engine = start(root.path()).await;
    let overrides = [("segment.bytes".into(), "1048576".into()), ("retention.ms".into(), "-1".into())].into();
    let create = Change::Create { name: "logs".into(), partitions: Some(2), overrides };
    let log = engine.change_topics(vec![create], false).await.unwrap().remove(0).unwrap().logs[0];
    let valid = |bytes: Vec<u8>| (log, validate(&bytes.into(), &Rules::default()).unwrap());
    let mut batches: Vec<_> =
        (0..BATCHES).map(|number| valid(batch(number, Codec::ALL[number as usize % 5]))).collect();
    let mut large = Builder::default();
    large.push(99_000, None, Some(&[b'x'; 1_000_000]), &[]);
    batches.push((log, large.finish_valid()));
    assert!(engine.append(batches).await.wait().await.unwrap().iter().all(Result::is_ok));
    (root, engine)
}

/// The same after a restart, which has closed the first segment. Returns that segment too.
async fn settled() -> (TempDir, PathBuf) {
    let (root, engine) = filled().await;
    engine.stop().await.unwrap();
    start(root.path()).await.stop().await.unwrap();
    let segment = root.path().join("logs/100/00000000000000000000.log");
    (root, segment)
}

impl Outcome {
    /// The output, whatever the status.
    fn printed(&self) -> &str {
        str::from_utf8(&self.out).unwrap()
    }

    fn all(&self, kind: &str) -> Vec<Value> {
        let rows = self.printed().lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        rows.filter(|row| row["kind"] == kind).collect()
    }

    fn offsets(&self) -> Vec<u64> {
        self.all("record").iter().map(|record| record["offset"].as_u64().unwrap()).collect()
    }
}

fn millrun(command: &str, path: &Path, flags: &str) -> Outcome {
    Outcome::of(harness::millrun(&format!("{command} {flags}")).arg(path), b"")
}

fn contents(path: &Path) -> Vec<(PathBuf, Vec<u8>)> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| contents(&entry.unwrap().path())).collect(),
        Err(_) => vec![(path.to_owned(), fs::read(path).unwrap())],
    }
}

#[tokio::test]
async fn dump_shows_every_record_losslessly_and_changes_nothing() {
    let (root, engine) = filled().await;
    assert!(millrun("dump", root.path(), "").err.contains("a broker is running"));
    assert!(millrun("repair", root.path(), "--yes").err.contains("in use by process"));
    engine.stop().await.unwrap();
    let before = contents(root.path());

    let ran = millrun("dump", root.path(), "--topic logs --partition 0 --records --verify --json");
    assert_eq!((ran.status, ran.offsets()), (0, (0..=2 * BATCHES).collect()), "{}", ran.err);
    let codecs: Vec<_> = ran.all("batch").iter().map(|batch| batch["codec"].clone()).take(5).collect();
    assert_eq!(codecs, Codec::ALL.map(Codec::name));
    let record = &ran.all("record")[1];
    let expected = [json!({"base64": "/xs="}), json!(null), json!([["h", "v"]])];
    assert_eq!(["key", "value", "headers"].map(|field| record[field].clone()), expected);
    assert!(
        millrun("dump", root.path(), "--records --until 2")
            .text()
            .contains(r#"key="\xff\x1b" header="h":"v" value=null"#)
    );
    assert_eq!(millrun("dump", root.path(), "--topic other").status, 1);
    assert_eq!(millrun("repair", root.path(), "").text(), "Nothing is damaged.\n");

    let journal = millrun("dump", &root.path().join("journal/1-0-a.journal"), "--json");
    assert_eq!((journal.status, &journal.all("append").last().unwrap()["end_offset"]), (0, &json!(2 * BATCHES + 1)));
    let without_lock = |files: Vec<(PathBuf, _)>| files.into_iter().filter(|(path, _)| !path.ends_with("lock"));
    assert!(without_lock(before).eq(without_lock(contents(root.path()))));
}

#[tokio::test]
async fn points_choose_records_of_a_partition_or_a_segment() {
    let (_root, segment) = settled().await;
    let offsets = |path: &Path, points| millrun("dump", path, &format!("--records --json {points}")).offsets();
    let partition = segment.parent().unwrap();
    assert_eq!(offsets(partition, "--from 3 --until 6"), [3, 4, 5]);
    assert_eq!(offsets(partition, "--from end-2"), [79, 80]);
    assert_eq!(offsets(&segment, "--from end-2"), [78, 79]);
    assert_eq!(offsets(partition, "--from 1970-01-01T00:00:03Z --until 1970-01-01T00:00:05Z"), [3, 4]);
    assert_eq!(millrun("dump", &segment.with_extension("index"), "--json").all("index")[0]["end"], 80);
}

#[test]
fn kafkas_segments_may_have_gaps_epochs_and_trailing_zeros() {
    let (root, mut bytes) = (tempfile::tempdir().unwrap(), Vec::new());
    for (offset, epoch) in [(5u64, 0i32), (20, 3), (30, 4)] {
        let mut batch = batch(offset, Codec::Lz4);
        batch[..8].copy_from_slice(&offset.to_be_bytes());
        batch[12..16].copy_from_slice(&epoch.to_be_bytes());
        bytes.extend(batch);
    }
    let (middle, path) = (bytes.len() / 2, root.path().join("00000000000000000000.log"));
    bytes.resize(3 << 20, 0);
    fs::write(&path, &bytes).unwrap();
    let ran = millrun("dump", root.path(), "--records --verify --json");
    assert_eq!((ran.status, ran.offsets()), (0, vec![5, 6, 20, 21, 30, 31]));

    bytes[middle] ^= 1;
    fs::write(&path, &bytes).unwrap();
    let ran = millrun("dump", &path, "--records --json");
    assert_eq!((ran.status, ran.offsets(), ran.all("fault").len()), (4, vec![5, 6, 30, 31], 1));
}

#[tokio::test]
async fn damage_is_named_and_then_repaired_when_asked() {
    let (root, segment) = settled().await;
    let third = millrun("dump", &segment, "--json").all("batch")[2]["position"].as_u64().unwrap();
    let mut bytes = fs::read(&segment).unwrap();
    bytes[third as usize + 100] ^= 4;
    fs::write(&segment, &bytes).unwrap();

    let ran = millrun("dump", root.path(), "--verify");
    assert_eq!(ran.status, 4);
    assert!(
        ran.printed().contains(&format!("{}, byte {third}, offsets 4 to 5: checksum mismatch", segment.display())),
        "{}",
        ran.printed()
    );
    let unasked = millrun("repair", root.path(), "");
    assert_eq!((unasked.status, unasked.printed().contains("4-5"), segment.exists()), (2, true, true));

    assert_eq!(millrun("repair", root.path(), "--yes").status, 0);
    assert_eq!(fs::read(root.path().join("damaged/3/logs/100/00000000000000000000.log")).unwrap(), bytes);
    start(root.path()).await.stop().await.unwrap();
    let ran = millrun("dump", root.path(), "--verify --records --json");
    assert_eq!((ran.status, ran.offsets()), (0, (0..4).chain(6..=2 * BATCHES).collect()));
}
