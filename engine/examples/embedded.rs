//! The engine as a durable log inside a program. Each run appends its arguments and prints all that the log holds:
//! `cargo run -p millrun-engine --example embedded -- /var/tmp/notes first second`

use std::error::Error;
use std::path::Path;

use millrun_engine::batch::{Builder, batches};
use millrun_engine::catalog::Change;
use millrun_engine::log::{Isolation, LogId};
use millrun_engine::{Engine, Settings, Want};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const TOPIC: &str = "notes";
const READ_BYTES: u64 = 1 << 20;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let directory = arguments.next().ok_or("usage: embedded DIRECTORY [NOTE...]")?;
    for (offset, note) in append_and_replay(directory.as_ref(), &Vec::from_iter(arguments)).await? {
        println!("{offset} {note}");
    }
    Ok(())
}

async fn append_and_replay(directory: &Path, notes: &[String]) -> Result<Vec<(u64, String)>> {
    let mut settings = Settings { memory_bytes: 64 << 20, ..Settings::new(directory) };
    settings.cores.truncate(1);
    let engine = Engine::start(settings).await?;
    let log = open(&engine).await?;
    append(&engine, log, notes).await?;
    let all = replay(&engine, log).await?;
    engine.stop().await?;
    Ok(all)
}

/// A topic has a log for each partition. Unless told otherwise, it keeps records for a week.
async fn open(engine: &Engine) -> Result<LogId> {
    if let Some(topic) = engine.catalog().topic(TOPIC) {
        return Ok(topic.logs[0]);
    }
    let overrides = [("retention.ms".into(), "-1".into())].into();
    let create = Change::Create { name: TOPIC.into(), partitions: Some(1), overrides };
    Ok(engine.change_topics(vec![create], false).await?.remove(0)?.logs[0])
}

/// The notes are one batch, which a crash keeps or loses whole. When this returns, it is on stable storage.
async fn append(engine: &Engine, log: LogId, notes: &[String]) -> Result<()> {
    let mut batch = Builder::default();
    for note in notes {
        batch.push(engine.clock().wall(), None, Some(note.as_bytes()), &[]);
    }
    if !batch.is_empty() {
        let pending = engine.append(vec![(log, batch.finish_valid())]).await;
        pending.wait().await?.remove(0)?;
    }
    Ok(())
}

async fn replay(engine: &Engine, log: LogId) -> Result<Vec<(u64, String)>> {
    let bounds = engine.status(vec![log]).await?.remove(0)?.bounds;
    let (mut offset, mut notes, mut scratch) = (bounds.start, Vec::new(), Vec::new());
    while offset < bounds.end {
        let want = Want { log, offset, max_bytes: READ_BYTES, isolation: Isolation::Uncommitted };
        let bytes = engine.read(vec![want], READ_BYTES, None).await?.remove(0)?.into_bytes();
        for batch in batches(&bytes) {
            let batch = batch?;
            for record in batch.records(&mut scratch)? {
                let record = record?;
                notes.push((record.offset, String::from_utf8_lossy(record.value.unwrap_or_default()).into()));
            }
            offset = batch.header.end_offset();
        }
    }
    Ok(notes)
}

#[tokio::test]
async fn a_second_run_finds_the_notes_of_the_first() -> Result<()> {
    let directory = tempfile::tempdir()?;
    append_and_replay(directory.path(), &["a".into(), "b".into()]).await?;
    let all = append_and_replay(directory.path(), &["c".into()]).await?;
    assert_eq!(all, [(0, "a".into()), (1, "b".into()), (2, "c".into())]);
    Ok(())
}
