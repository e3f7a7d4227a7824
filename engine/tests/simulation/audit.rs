//! After a restart: compares the engine with the model, and settles what was in doubt.

use std::collections::BTreeSet;
use std::time::Duration;

use millrun_engine::batch::{Rules, batches, validate};
use millrun_engine::group::{Action, Answer, Request, TopicKey};
use millrun_engine::log::{Bounds, Isolation, LogId, SegmentId};
use millrun_engine::{Error, ReadError, Seek, Want};
use uuid::Uuid;

use crate::Verdict;
use crate::life::Life;
use crate::model::Sent;
use crate::work::text;

/// Begins the verdict when the engine itself has reported damage.
pub const REPORTED: &str = "reported: ";

fn describe(error: ReadError) -> String {
    let reported = matches!(error, ReadError::Offline | ReadError::Failed(Error::Damaged(_)));
    format!("{}{error}", if reported { REPORTED } else { "" })
}

pub async fn everything(life: &Life) -> Verdict {
    if life.model.borrow().transactions.is_some() {
        return crate::transactions::audit(life).await.map(drop);
    }
    topics(life)?;
    crate::queues::audit(life).await?;
    let mut damage = Ok(());
    for topic in life.engine.catalog().topics() {
        for (index, &log) in topic.logs.iter().enumerate() {
            committed_offset(life, topic.id, index as i32, log).await?;
            match partition(life, log).await {
                // The other partitions must still be right.
                Err(fault) if fault.starts_with(REPORTED) => damage = Err(fault),
                verdict => verdict.map_err(|fault| format!("log {log}: {fault}"))?,
            }
        }
    }
    damage
}

fn topics(life: &Life) -> Verdict {
    let (catalog, mut model) = (life.engine.catalog(), life.model.borrow_mut());
    model.topics.retain(|&id, topic| !std::mem::take(&mut topic.maybe_deleted) || catalog.topic_by_id(id).is_some());
    if let Some((_, lost)) = model.topics.iter().find(|(id, _)| catalog.topic_by_id(**id).is_none()) {
        return Err(format!("topic {} is lost", lost.name));
    }
    let maybe_created = std::mem::take(&mut model.maybe_created);
    for topic in catalog.topics() {
        match (model.topics.contains_key(&topic.id), maybe_created.contains(&*topic.name)) {
            (true, _) => {}
            (false, true) => model.add_topic(topic)?,
            (false, false) => return Err(format!("topic {} came from nowhere", topic.name)),
        }
    }
    Ok(())
}

async fn committed_offset(life: &Life, topic: Uuid, index: i32, log: LogId) -> Verdict {
    let fetch = Action::FetchOffsets { caller: None, topics: Some(vec![(TopicKey::Id(topic), vec![index])]) };
    let answer = life.engine.ask_group(Request::Group(format!("group-{log}").into(), fetch)).await.map_err(text)?;
    let Answer::Offsets(topics) = answer else { return Err(format!("fetching an offset got {answer:?}")) };
    let found = topics[0].partitions[0].1.as_ref().map_or(-1, |committed| committed.offset);
    let mut model = life.model.borrow_mut();
    let (confirmed, asked) = std::mem::replace(&mut model.partition(log).unwrap().committed, (found, found));
    if (confirmed..=asked).contains(&found) {
        Ok(())
    } else {
        Err(format!("log {log}: committed {confirmed}, found {found}"))
    }
}

async fn partition(life: &Life, log: LogId) -> Verdict {
    let (bounds, stored) = read_all(life, log).await?;
    {
        let mut model = life.model.borrow_mut();
        let partition = model.partition(log).unwrap();
        for batch in &stored {
            partition.place(|sent| sent.is(&batch.batch()), batch.offset.unwrap())?;
        }
        let is_stored = |sent: &Sent| stored.iter().any(|batch| batch.offset == sent.offset);
        if let Some(lost) = partition.batches.iter().find(|sent| sent.end() > Some(bounds.start) && !is_stored(sent)) {
            return Err(format!("the acknowledged batch at {} is lost", lost.offset.unwrap()));
        }
        if bounds.end < partition.end() || bounds.start < partition.start.0 {
            return Err(format!("{bounds:?} has moved back"));
        }
        let size: usize = stored.iter().map(|batch| batch.bytes.len()).sum();
        if bounds.start > partition.start.1 && partition.retention_bytes.is_none_or(|kept| (size as u64) < kept / 4) {
            return Err(format!("nothing asked for the start to move to {}", bounds.start));
        }
        // The start that retention reached may not be durable yet, so the batches below it stay in the model.
        partition.batches.retain(|sent| sent.offset.is_some() || bounds.start > partition.start.0);
        (partition.start.1, partition.sequence) = (partition.start.1.max(bounds.start), 0);
    }
    lookups_by_time(life, log, bounds, &stored).await?;
    repeats_are_not_stored(life, log, &stored).await
}

async fn read_all(life: &Life, log: LogId) -> Verdict<(Bounds, Vec<Sent>)> {
    let mut bounds = life.engine.status(vec![log]).await.map_err(text)?.remove(0).map_err(describe)?.bounds;
    let (mut offset, mut stored) = (bounds.start, Vec::new());
    while offset < bounds.end {
        let want = Want { log, offset, max_bytes: 20_000, isolation: Isolation::Uncommitted };
        let bytes = match life.engine.read(vec![want], 1 << 20, None).await.map_err(text)?.remove(0) {
            // Retention is at work.
            Err(ReadError::OutOfRange(now)) if offset < now.start => {
                (bounds, offset, stored) = (now, now.start, Vec::new());
                continue;
            }
            outcome => outcome.map_err(describe)?.into_bytes(),
        };
        if bytes.is_empty() {
            return Err(format!("offset {offset} of {bounds:?} cannot be read"));
        }
        for batch in batches(&bytes) {
            let batch = batch.map_err(text)?;
            if !(batch.header.base_offset()..batch.header.end_offset()).contains(&offset) {
                return Err(format!("a read skipped offset {offset}"));
            }
            offset = batch.header.end_offset();
            stored.push(Sent { bytes: bytes.slice_ref(batch.bytes()), offset: Some(batch.header.base_offset()) });
        }
    }
    Ok((bounds, stored))
}

async fn lookups_by_time(life: &Life, log: LogId, bounds: Bounds, stored: &[Sent]) -> Verdict {
    let (mut times, mut scratch) = (Vec::new(), Vec::new());
    for batch in stored {
        let records = batch.batch().records(&mut scratch).unwrap().map(Result::unwrap);
        times.extend(
            records.map(|record| (record.offset, record.timestamp)).filter(|(offset, _)| *offset >= bounds.start),
        );
    }
    let (Some(&(_, middle)), Some(newest)) = (times.get(times.len() / 2), times.iter().map(|(_, time)| *time).max())
    else {
        return Ok(());
    };
    for (seek, time) in [(Seek::Time(middle), middle), (Seek::Newest, newest)] {
        let found = life.engine.seek(vec![(log, seek)], Isolation::Uncommitted).await.map_err(text)?.remove(0);
        let found = found.map_err(describe)?;
        let (found, expected) =
            (found.map(|at| (at.offset, at.timestamp)), times.iter().copied().find(|(_, at)| *at >= time));
        if found != expected
            && life.engine.status(vec![log]).await.map_err(text)?.remove(0).map_err(describe)?.bounds == bounds
        {
            return Err(format!("{seek:?} found {found:?}, not {expected:?}"));
        }
    }
    Ok(())
}

async fn repeats_are_not_stored(life: &Life, log: LogId, stored: &[Sent]) -> Verdict {
    for batch in stored.iter().rev().take(5).filter(|batch| batch.batch().header.producer().is_some()) {
        let mut bytes = batch.bytes.to_vec();
        bytes[..8].fill(0);
        let pending = life.engine.append(vec![(log, validate(&bytes.into(), &Rules::default()).unwrap())]).await;
        let offset = pending.wait().await.map_err(text)?.remove(0).map_err(text)?.offset;
        if Some(offset) != batch.offset {
            return Err(format!("the batch at {:?} was stored again at {offset}", batch.offset));
        }
    }
    Ok(())
}

/// What crashes interrupted is finished in the end: no deleted topic, trimmed segment or old journal stays on disk.
pub async fn no_stray_files(life: &Life) -> Verdict {
    tokio::time::sleep(Duration::from_secs(2)).await;
    let live: BTreeSet<_> = life.engine.catalog().topics().flat_map(|topic| topic.logs.clone()).collect();
    let files = life.machine.files();
    if files.iter().filter(|(path, _)| path.starts_with("/data/journal")).count() != 3 * life.engine.shards() {
        return Err("an old journal is still there".into());
    }
    let segments = files.iter().filter(|(path, _)| path.extension().is_some_and(|extension| extension == "log"));
    let segments = segments.filter_map(|(path, _)| {
        let log = LogId(path.parent()?.file_name()?.to_str()?.parse().ok()?);
        SegmentId::from_file_name(log, path.file_name()?.to_str()?)
            .filter(|_| life.engine.catalog().used_logs().contains(&log.0))
    });
    let segments: Vec<_> = segments.collect();
    for segment in &segments {
        if !live.contains(&segment.log) {
            return Err(format!("{segment:?} belongs to a deleted topic"));
        }
        let start =
            life.engine.status(vec![segment.log]).await.map_err(text)?.remove(0).map_err(describe)?.bounds.start;
        if segments.iter().any(|next| next.log == segment.log && (segment.base + 1..=start).contains(&next.base)) {
            return Err(format!("{segment:?} lies below the start, {start}"));
        }
    }
    Ok(())
}
