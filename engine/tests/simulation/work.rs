//! Clients at work, all at once: producing, reading, trimming, committing, and deleting and re-creating topics.

use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;
use millrun_engine::batch::{Builder, Codec, Producer, Rules, batches, validate};
use millrun_engine::catalog::{Change, Overrides};
use millrun_engine::group::{Action, Answer, Caller, Commit, NewOffset, Request, TopicKey};
use millrun_engine::log::{AppendError, Isolation, LogId};
use millrun_engine::{ReadError, Want};
use tokio::task::JoinSet;

use crate::common::bytes_of;
use crate::life::Life;
use crate::model::Sent;
use crate::{Verdict, queues};

const ACTIONS: usize = 50;
const NAMES: [&str; 2] = ["first", "second"];

pub fn text(error: impl ToString) -> String {
    error.to_string()
}

pub async fn run(life: &Life, mut dice: Rng, squeeze: bool, has_queues: bool) -> Verdict {
    if life.model.borrow().transactions.is_some() {
        return crate::transactions::run(life, dice).await;
    }
    if has_queues {
        queues::declare(life).await?;
    }
    for name in NAMES {
        if life.engine.catalog().topic(name).is_none() {
            create(life.clone(), name, dice.fork()).await?;
        }
    }
    let id = life.engine.new_producer_id().await.map_err(text)?;
    if !life.model.borrow_mut().producer_ids.insert(id) {
        return Err(format!("producer id {id} was given out twice"));
    }
    // A refusal would leave a gap in the sequences that follow it.
    let producer = (!squeeze).then_some(id);

    let (mut tasks, mut recreated) = (JoinSet::new(), false);
    for action in 0..ACTIONS {
        if squeeze {
            squeeze_disk(life, action, &mut dice);
        }
        let (client, own_dice) = (life.clone(), dice.fork());
        let Some(log) = any_log(life, &mut dice) else { break };
        match dice.u8(..40) {
            0 if !std::mem::replace(&mut recreated, true) => drop(tasks.spawn_local(recreate(client, own_dice))),
            0..3 => drop(tasks.spawn_local(trim(client, log, own_dice))),
            3..8 => drop(tasks.spawn_local(commit(client, log))),
            8..12 | 30..38 if has_queues => drop(tasks.spawn_local(queues::consume(client, own_dice))),
            14..30 if has_queues => drop(tasks.spawn_local(queues::publish(client, own_dice))),
            8..16 => drop(tasks.spawn_local(read(client, log, own_dice))),
            _ => {
                // A full disk may hold producers back until there is room, which this very loop has to make.
                let _ =
                    tokio::time::timeout(Duration::from_secs(5), produce(client, producer, own_dice, &mut tasks)).await;
            }
        }
        let longest = dice.choice([1, 4, 4, 20, 120]).unwrap();
        tokio::time::sleep(Duration::from_millis(dice.u64(..longest))).await;
        if life.machine.is_off() {
            break;
        }
    }
    hear_out(life, tasks).await
}

/// Nearly fills the disk at one action, and gives it room again at a later one.
pub fn squeeze_disk(life: &Life, action: usize, dice: &mut Rng) {
    if action % 25 == 10 {
        let used = bytes_of(&life.machine, "");
        life.machine.set_faults(|faults| faults.capacity_bytes = (action == 10).then(|| used + dice.u64(..600 << 10)));
    }
}

pub async fn hear_out(life: &Life, tasks: JoinSet<Verdict>) -> Verdict {
    life.machine.set_faults(|faults| faults.capacity_bytes = None);
    // Every answer counts, so none may be left unheard; and a wrong one outranks an outage.
    let faults = tasks.join_all().await.into_iter().filter_map(Result::err);
    faults.min_by_key(|fault| crate::life::is_outage(fault)).map_or(Ok(()), Err)
}

fn any_log(life: &Life, dice: &mut Rng) -> Option<LogId> {
    let model = life.model.borrow();
    dice.choice(
        model.topics.values().flat_map(|topic| &topic.partitions).map(|partition| partition.log).collect::<Vec<_>>(),
    )
}

async fn create(life: Life, name: &str, mut dice: Rng) -> Verdict {
    let segment_bytes = dice.choice([24 << 10, 64 << 10, 1 << 20]).unwrap();
    let retention_bytes = dice.choice([-1, -1, 30 << 10]).unwrap();
    let configs = [("internal.segment.bytes", segment_bytes), ("retention.bytes", retention_bytes)];
    let overrides: Overrides = configs.into_iter().map(|(name, value)| (name.into(), value.to_string())).collect();
    life.model.borrow_mut().maybe_created.insert(name.into());
    let change = Change::Create { name: name.into(), partitions: Some(dice.u32(1..=3)), overrides };
    let topic = life.engine.change_topics(vec![change], false).await.map_err(text)?.remove(0).map_err(text)?;
    life.model.borrow_mut().maybe_created.remove(name);
    life.model.borrow_mut().add_topic(&topic)
}

async fn recreate(life: Life, mut dice: Rng) -> Verdict {
    let name = dice.choice(NAMES).unwrap();
    let id = life.engine.catalog().topic(name).unwrap().id;
    life.model.borrow_mut().topics.get_mut(&id).unwrap().maybe_deleted = true;
    life.engine.change_topics(vec![Change::Delete { id }], false).await.map_err(text)?.remove(0).map_err(text)?;
    life.model.borrow_mut().topics.remove(&id);
    create(life, name, dice).await
}

/// Sends one request for a few partitions, and leaves a task to hear the answer.
async fn produce(life: Life, producer: Option<i64>, mut dice: Rng, tasks: &mut JoinSet<Verdict>) {
    let mut sent = Vec::new();
    for _ in 0..dice.usize(1..=3) {
        let log = any_log(&life, &mut dice).unwrap();
        let mut model = life.model.borrow_mut();
        let (partition, mut builder, mut bytes) = (model.partition(log).unwrap(), Builder::default(), Vec::new());
        for _ in 0..dice.usize(1..=3) {
            let longest = dice.choice([20, 1500, 7000]).unwrap();
            let value = vec![dice.choice([0, 0xa5]).unwrap(); dice.usize(..longest)];
            builder.push(life.now_ms + dice.i64(0..1000), Some(&dice.u64(..).to_le_bytes()), Some(&value), &[]);
        }
        let (sequence, count) = (partition.sequence, builder.count() as i32);
        builder.finish(Codec::None, producer.map(|id| Producer { id, epoch: 0, sequence }), &mut bytes);
        let bytes = Bytes::from(bytes);
        partition.sequence += count;
        partition.batches.push(Sent { bytes: bytes.clone(), offset: None });
        sent.push((log, bytes));
    }
    let pending = life
        .engine
        .append(sent.iter().map(|(log, bytes)| (*log, validate(bytes, &Rules::default()).unwrap())).collect())
        .await;
    tasks.spawn_local(async move {
        for ((log, bytes), outcome) in sent.into_iter().zip(pending.wait().await.map_err(text)?) {
            let mut model = life.model.borrow_mut();
            let is_doomed = model.is_doomed(log);
            model.acknowledged += u64::from(outcome.is_ok());
            let Some(partition) = model.partition(log) else { continue };
            match outcome {
                Ok(appended) => partition.place(|sent| sent.bytes == bytes, appended.offset)?,
                Err(AppendError::Unknown) if is_doomed => {}
                Err(AppendError::Full) if producer.is_none() => partition.batches.retain(|sent| sent.bytes != bytes),
                Err(error) => return Err(format!("log {log}: {error}")),
            }
        }
        Ok(())
    });
}

/// Whatever a reader sees has been promised, as surely as by an acknowledgement.
async fn read(life: Life, log: LogId, mut dice: Rng) -> Verdict {
    let Some(end) = life.model.borrow_mut().partition(log).map(|partition| partition.end()) else { return Ok(()) };
    let offset = if dice.bool() { end } else { dice.u64(..=end) };
    let want =
        Want { log, offset, max_bytes: dice.choice([0, 5000, 1 << 20]).unwrap(), isolation: Isolation::Uncommitted };
    let outcome = life.engine.read(vec![want], 1 << 20, None).await.map_err(text)?.remove(0);
    let mut model = life.model.borrow_mut();
    let is_doomed = model.is_doomed(log);
    let Some(partition) = model.partition(log) else { return Ok(()) };
    let bytes = match outcome {
        Ok(fetched) => fetched.into_bytes(),
        Err(ReadError::OutOfRange(bounds)) if offset < bounds.start => return Ok(()),
        Err(ReadError::Unknown) if is_doomed => return Ok(()),
        Err(error) => return Err(format!("log {log}, reading {offset}: {error}")),
    };
    let mut next = offset;
    for batch in batches(&bytes) {
        let batch = batch.map_err(text)?;
        if !(batch.header.base_offset()..batch.header.end_offset()).contains(&next) {
            return Err(format!("log {log}: a read skipped offset {next}"));
        }
        partition.place(|sent| sent.is(&batch), batch.header.base_offset())?;
        next = batch.header.end_offset();
    }
    if next == offset && offset < end {
        Err(format!("log {log}: acknowledged offset {offset} cannot be read"))
    } else {
        Ok(())
    }
}

async fn trim(life: Life, log: LogId, mut dice: Rng) -> Verdict {
    let asked = life.model.borrow_mut().partition(log).map(|partition| {
        let offset = if dice.bool() { partition.end() } else { dice.u64(..=partition.end()) };
        partition.start.1 = partition.start.1.max(offset);
        offset
    });
    let Some(offset) = asked else { return Ok(()) };
    let outcome = life.engine.trim(vec![(log, Some(offset))]).await.map_err(text)?.remove(0);
    let mut model = life.model.borrow_mut();
    match outcome {
        Ok(_) => {
            model.partition(log).into_iter().for_each(|partition| partition.start.0 = partition.start.0.max(offset))
        }
        Err(_) if model.is_doomed(log) => {}
        Err(error) => return Err(format!("log {log}, trimming to {offset}: {error}")),
    }
    Ok(())
}

/// Each partition has a group of its own, so that they spread over the coordinators.
async fn commit(life: Life, log: LogId) -> Verdict {
    let asked = life.model.borrow_mut().topics.iter_mut().find_map(|(&id, topic)| {
        let (index, partition) = topic.partitions.iter_mut().enumerate().find(|(_, partition)| partition.log == log)?;
        partition.committed.1 += 1;
        Some((id, index as i32, partition.committed.1))
    });
    let Some((topic, partition, offset)) = asked else { return Ok(()) };
    let topics = vec![(TopicKey::Id(topic), vec![NewOffset { partition, offset, leader_epoch: -1, metadata: None }])];
    let commit = Commit { caller: Caller::outsider(), knows_member_epochs: true, retention: None, topics };
    let answer = life
        .engine
        .ask_group(Request::Group(format!("group-{log}").into(), Action::Commit(commit)))
        .await
        .map_err(text)?;
    let mut model = life.model.borrow_mut();
    if answer == Answer::Outcomes(vec![Ok(())]) {
        model
            .partition(log)
            .into_iter()
            .for_each(|partition| partition.committed.0 = partition.committed.0.max(offset));
    } else if !model.is_doomed(log) {
        return Err(format!("log {log}: a commit got {answer:?}"));
    }
    Ok(())
}
