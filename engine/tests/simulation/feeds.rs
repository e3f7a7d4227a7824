//! Feeds under the same faults: each record enters each queue that it matches exactly once.
//!
//! A message's place in its queue never changes, so a record that is seen in two places has entered twice. Meanwhile
//! queues fill up, are purged or deleted, the topic grows, and a key moves between two queues.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;
use millrun_engine::Want;
use millrun_engine::batch::{Builder, Codec, Rules, batches, validate};
use millrun_engine::catalog::{self, Overrides};
use millrun_engine::log::Isolation;
use millrun_engine::message::{Table, Value};
use millrun_engine::queue::{Command, Holder, Place, Verdict as Settling};
use millrun_engine::routing::{Binding, Change, Declaration, Destination, ExchangeKind, ExchangeRecord};
use tokio::task::JoinSet;

use crate::Verdict;
use crate::life::Life;
use crate::queues::{ask, id};
use crate::work::{hear_out, squeeze_disk, text};

const TOPIC: &str = "orders";
const STREAM: &str = "copy";
const KEYS: [&str; 3] = ["a.x", "a.y", "b.x"];
/// The exchange `moving` always sends `MOVING_KEY` to one of these, or both.
const SIDES: [&str; 2] = ["left", "right"];
const MOVING_KEY: &str = "a.x";
const QUEUES: [&str; 5] = ["ranked", "small", "purged", SIDES[0], SIDES[1]];
/// Holds up the exchange `steady` until it is deleted.
const DOOMED: &str = "doomed";
/// Of the exchange `steady`.
const BINDINGS: [(&str, &str); 4] = [("ranked", "#"), ("small", "a.#"), ("purged", "b.#"), (STREAM, "#")];

#[derive(Default)]
pub struct Model {
    /// Each record's key, by serial number.
    keys: Vec<&'static str>,
    confirmed: BTreeSet<usize>,
    places: BTreeMap<(&'static str, usize), Place>,
    /// Records below this serial number may have been purged.
    purged: usize,
}

async fn change(life: &Life, change: Change) -> Verdict {
    life.engine.change_topology(change).await.map_err(text)?.map(drop).map_err(text)
}

async fn change_topic(life: &Life, change: catalog::Change) -> Verdict {
    life.engine.change_topics(vec![change], false).await.map_err(text)?.remove(0).map(drop).map_err(text)
}

async fn bind(life: &Life, exchange: &str, queue: &str, key: &'static str, bound: bool) -> Verdict {
    let (source, destination) = (exchange.into(), Destination::Queue(queue.into()));
    let binding = Binding { source, destination, key: key.into(), arguments: Table::default() };
    let (vhost, connection) = ("/".into(), None);
    change(
        life,
        if bound { Change::Bind { vhost, binding, connection } } else { Change::Unbind { vhost, binding, connection } },
    )
    .await
}

/// The topic comes last, so that no record is routed before every binding is there.
async fn declare(life: &Life, dice: &mut Rng) -> Verdict {
    if life.engine.catalog().topic(TOPIC).is_some() {
        return Ok(());
    }
    for name in QUEUES.into_iter().chain([STREAM]) {
        let argument = match name {
            "ranked" => ("x-max-priority", Value::I64(2)),
            "small" | "left" => ("x-max-length", Value::I64(8)),
            STREAM => ("x-queue-type", Value::text("stream")),
            _ => ("x-queue-type", Value::text("quorum")),
        };
        let (vhost, arguments) = ("/".into(), Table::from_iter([argument]));
        let declaration = Declaration { vhost, name: name.into(), durable: true, arguments, ..Declaration::default() };
        change(life, Change::DeclareQueue(declaration)).await?;
    }
    for name in ["steady", "moving"] {
        let (vhost, name, kind) = ("/".into(), name.into(), ExchangeKind::Topic);
        let arguments = Table::from_iter([("x-source-topic", Value::text(TOPIC))]);
        let exchange =
            ExchangeRecord { vhost, name, kind, durable: true, auto_delete: false, internal: false, arguments };
        change(life, Change::DeclareExchange(exchange)).await?;
    }
    for (queue, key) in BINDINGS {
        bind(life, "steady", queue, key, true).await?;
    }
    bind(life, "moving", SIDES[0], MOVING_KEY, true).await?;
    let (name, partitions) = (TOPIC.into(), Some(dice.u32(1..=2)));
    change_topic(life, catalog::Change::Create { name, partitions, overrides: Overrides::default() }).await
}

pub async fn run(life: &Life, mut dice: Rng, squeeze: bool) -> Verdict {
    declare(life, &mut dice).await?;
    let mut tasks = JoinSet::new();
    tasks.spawn_local(rearrange(life.clone(), dice.fork()));
    tasks.spawn_local(obstruct(life.clone(), dice.fork()));
    for action in 0..50 {
        if squeeze {
            squeeze_disk(life, action, &mut dice);
        }
        let (client, own_dice) = (life.clone(), dice.fork());
        match dice.u8(..20) {
            0 => drop(tasks.spawn_local(purge(client))),
            1..9 => drop(tasks.spawn_local(produce(client, own_dice))),
            _ => drop(tasks.spawn_local(consume(client, own_dice))),
        }
        let longest = dice.choice([1, 4, 4, 20, 120]).unwrap();
        tokio::time::sleep(Duration::from_millis(dice.u64(..longest))).await;
        if life.machine.is_off() {
            break;
        }
    }
    hear_out(life, tasks).await
}

async fn rearrange(life: Life, mut dice: Rng) -> Verdict {
    for _ in 0..6 {
        let (topic, side) = (life.engine.catalog().topic(TOPIC).unwrap().clone(), dice.usize(..2));
        bind(&life, "moving", SIDES[side], MOVING_KEY, true).await?;
        bind(&life, "moving", SIDES[1 - side], MOVING_KEY, false).await?;
        if dice.u8(..10) == 0 {
            change_topic(&life, catalog::Change::Grow { id: topic.id, partitions: topic.logs.len() as u32 + 1 })
                .await?;
        }
        tokio::time::sleep(Duration::from_millis(dice.u64(..100))).await;
    }
    Ok(())
}

async fn obstruct(life: Life, mut dice: Rng) -> Verdict {
    let (vhost, arguments) = ("/".into(), Table::from_iter([("x-max-length", Value::I64(1))]));
    let declaration = Declaration { vhost, name: DOOMED.into(), durable: true, arguments, ..Declaration::default() };
    change(&life, Change::DeclareQueue(declaration)).await?;
    bind(&life, "steady", DOOMED, "#", true).await?;
    tokio::time::sleep(Duration::from_millis(dice.u64(..200))).await;
    delete_doomed(&life).await
}

async fn delete_doomed(life: &Life) -> Verdict {
    let Some(queue) = id(life, DOOMED) else { return Ok(()) };
    change(life, Change::DeleteQueue(queue)).await
}

async fn produce(life: Life, mut dice: Rng) -> Verdict {
    let (mut builder, mut bytes, first) = (Builder::default(), Vec::new(), life.model.borrow().feeds.keys.len());
    let serials = first..first + dice.usize(1..8);
    for serial in serials.clone() {
        let (key, mut value) = (dice.choice(KEYS).unwrap(), (serial as u64).to_le_bytes().to_vec());
        let longest = dice.choice([10, 2000, 9000]).unwrap();
        value.resize(8 + dice.usize(..longest), 0xa5);
        builder.push(life.now_ms, Some(key.as_bytes()), Some(&value), &[(b"priority", Some(&[dice.u8(b'0'..b'3')]))]);
        life.model.borrow_mut().feeds.keys.push(key);
    }
    builder.finish(dice.choice([Codec::None, Codec::None, Codec::Lz4]).unwrap(), None, &mut bytes);
    let log = *dice.choice(&life.engine.catalog().topic(TOPIC).unwrap().logs).unwrap();
    let batch = validate(&Bytes::from(bytes), &Rules::default()).unwrap();
    if life.engine.append(vec![(log, batch)]).await.wait().await.map_err(text)?[0].is_ok() {
        let mut model = life.model.borrow_mut();
        model.feeds.confirmed.extend(serials);
        model.acknowledged += 1;
    }
    Ok(())
}

async fn purge(life: Life) -> Verdict {
    let outcome = ask(&life, "purged", Command::Purge).await;
    let model = &mut life.model.borrow_mut().feeds;
    model.purged = model.keys.len();
    outcome.map(drop)
}

fn serial(body: &[u8]) -> usize {
    u64::from_le_bytes(*body.first_chunk().unwrap()) as usize
}

/// Takes the next message, if there is one.
async fn take(life: &Life, queue: &'static str, holder: Holder, verdict: Settling) -> Verdict<bool> {
    let Some((delivery, _)) = ask(life, queue, |reply| Command::Get(Some(holder), reply)).await? else {
        return Ok(false);
    };
    let serial = serial(delivery.message.parts().body);
    let earlier = life.model.borrow_mut().feeds.places.insert((queue, serial), delivery.place);
    if earlier.is_some_and(|place| place != delivery.place || !delivery.redelivered) {
        return Err(format!("{queue}: record {serial} entered twice, or came again without the flag"));
    }
    life.engine.tell_queue(id(life, queue).unwrap(), Command::Settle(holder, vec![delivery.place], verdict)).await;
    Ok(true)
}

async fn consume(life: Life, mut dice: Rng) -> Verdict {
    let (queue, holder) = (dice.choice(QUEUES).unwrap(), Holder(dice.u64(1..)));
    for _ in 0..dice.usize(1..20) {
        let verdict = if queue == "ranked" && dice.bool() { Settling::Requeue } else { Settling::Ack };
        take(&life, queue, holder, verdict).await?;
    }
    Ok(())
}

/// The serial numbers in each partition.
async fn read(life: &Life, topic: &str) -> Verdict<Vec<Vec<usize>>> {
    let mut partitions = Vec::new();
    for &log in &life.engine.catalog().topic(topic).unwrap().logs {
        let mut serials = Vec::new();
        loop {
            let want = Want { log, offset: serials.len() as u64, max_bytes: 1 << 20, isolation: Isolation::Committed };
            let fetched = life.engine.read(vec![want], 1 << 20, None).await.map_err(text)?.remove(0).map_err(text)?;
            let (has_more, bytes) = (fetched.has_more, fetched.into_bytes());
            for batch in batches(&bytes).map(Result::unwrap) {
                let mut scratch = Vec::new();
                serials
                    .extend(batch.records(&mut scratch).unwrap().map(|record| serial(record.unwrap().value.unwrap())));
            }
            if !has_more {
                break;
            }
        }
        partitions.push(serials);
    }
    Ok(partitions)
}

/// Lets the feeds finish, and compares the queues with the topic.
pub async fn audit(life: &Life) -> Verdict {
    if life.engine.catalog().topic(TOPIC).is_none() {
        return Ok(());
    }
    delete_doomed(life).await?;
    let (partitions, mut is_done) = (read(life, TOPIC).await?, false);
    while !is_done {
        let feeds = life.engine.feeds().await.map_err(text)?;
        let mut places = feeds.iter().flat_map(|feed| &feed.partitions);
        is_done = places.all(|at| at.position.offset == partitions[at.partition as usize].len() as u64);
        for queue in QUEUES {
            while take(life, queue, Holder(0), Settling::Ack).await? {}
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    let copied = read(life, STREAM).await?.concat();
    let (model, stored) = (&life.model.borrow().feeds, BTreeSet::from_iter(partitions.concat()));
    if !stored.is_superset(&model.confirmed) || copied.len() != stored.len() || stored != BTreeSet::from_iter(copied) {
        return Err("the topic has lost a record, or the stream is no copy of it".into());
    }
    if let Some(((queue, serial), _)) = model.places.iter().find(|((_, serial), _)| !stored.contains(serial)) {
        return Err(format!("{queue}: record {serial} is not in the topic"));
    }
    for serials in &partitions {
        let mut last = BTreeMap::new();
        for &serial in serials {
            let (key, place) = (model.keys[serial], |queue| model.places.get(&(queue, serial)));
            for (queue, pattern) in &BINDINGS[..3] {
                match (place(queue), key.starts_with(pattern.trim_end_matches('#'))) {
                    (None, false) => {}
                    (None, true) if *queue == "purged" && serial < model.purged => {}
                    (Some(at), true) if last.insert((queue, at.level), at.offset) < Some(at.offset) => {}
                    _ => return Err(format!("{queue}: record {serial} is lost, misrouted or out of order")),
                }
            }
            if SIDES.into_iter().any(|side| place(side).is_some()) != (key == MOVING_KEY) {
                return Err(format!("record {serial} fell between two bindings"));
            }
        }
    }
    Ok(())
}
