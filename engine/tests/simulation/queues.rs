//! Queues under the same faults: priorities, time to live, a length limit and a delivery limit, all of which
//! dead-letter into one more queue. So a confirmed message must be somewhere until a consumer acknowledges it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use millrun_engine::message::{Message, Parts, Properties, Table, Value};
use millrun_engine::queue::{
    Command, ConsumerId, Delivery, Event, Holder, Publication, Subscription, Verdict as Settling,
};
use millrun_engine::routing::{Change, Declaration, QueueId};

use crate::Verdict;
use crate::life::Life;
use crate::work::text;

const DEAD: &str = "dead";
const NAMES: [&str; 3] = ["ranked", "quorum", DEAD];
const AUDITOR: Holder = Holder(0);

#[derive(Default)]
pub struct Model {
    declared: BTreeSet<&'static str>,
    /// By serial number.
    messages: Vec<Sent>,
    turns: usize,
}

struct Sent {
    body: Vec<u8>,
    /// When it reached its shard, among all messages.
    turn: usize,
    is_confirmed: bool,
    maybe_acknowledged: bool,
    /// The queue that has durably let go of it.
    gone_from: Option<&'static str>,
}

pub fn id(life: &Life, name: &str) -> Option<QueueId> {
    Some(life.engine.catalog().topology.vhost("/")?.queue(name)?.id)
}

pub async fn ask<T>(
    life: &Life,
    name: &str,
    command: impl FnOnce(millrun_engine::queue::Reply<T>) -> Command,
) -> Verdict<T> {
    let answer = life.engine.ask_queue(id(life, name).unwrap(), command).await.map_err(text)?;
    answer.map_err(|refusal| format!("{}{name}: {refusal}", crate::audit::REPORTED))
}

pub async fn declare(life: &Life) -> Verdict {
    for name in NAMES.into_iter().rev() {
        let mut arguments = Table::default();
        if name != DEAD {
            arguments.push("x-dead-letter-exchange", Value::text(""));
            arguments.push("x-dead-letter-routing-key", Value::text(DEAD));
        }
        if name == "ranked" {
            arguments.push("x-max-priority", Value::I64(2));
            arguments.push("x-max-length", Value::I64(20));
        } else if name == "quorum" {
            arguments.push("x-queue-type", Value::text("quorum"));
            arguments.push("x-delivery-limit", Value::I64(2));
        }
        let declaration =
            Declaration { vhost: "/".into(), name: name.into(), durable: true, arguments, ..Declaration::default() };
        life.engine.change_topology(Change::DeclareQueue(declaration)).await.map_err(text)?.map_err(text)?;
        life.model.borrow_mut().queues.declared.insert(name);
    }
    Ok(())
}

pub async fn publish(life: Life, mut dice: Rng) -> Verdict {
    if life.engine.usage().is_full {
        return Ok(());
    }
    let (catalog, mut publication, first) =
        (life.engine.catalog(), Publication::default(), life.model.borrow().queues.messages.len());
    for serial in first..first + dice.usize(1..6) {
        let mut body = (serial as u64).to_le_bytes().to_vec();
        let longest = dice.choice([10, 2000, 9000]).unwrap();
        body.resize(8 + dice.usize(..longest), dice.u8(..));
        let expiration = dice.choice([None, None, Some(&b"0"[..]), Some(b"40")]).unwrap();
        let properties =
            Properties { delivery_mode: Some(2), priority: Some(dice.u8(..3)), expiration, ..Properties::default() };
        let mut encoded = Vec::new();
        properties.encode(&mut encoded);
        let routing_key = dice.choice(&NAMES[..2]).unwrap().as_bytes();
        let message = Message::copy_of(Parts { exchange: b"", routing_key, properties: &encoded, body: &body });
        assert_eq!(publication.add(catalog.topology.vhost("/").unwrap(), message, &properties), Ok(true));
        life.model.borrow_mut().queues.messages.push(Sent {
            body,
            turn: 0,
            is_confirmed: false,
            maybe_acknowledged: false,
            gone_from: None,
        });
    }
    publication.is_unhurried = dice.bool();
    let count = publication.len();
    let confirms = life.engine.publish(publication).await;
    for serial in first..first + count {
        let model = &mut life.model.borrow_mut().queues;
        model.turns += 1;
        model.messages[serial].turn = model.turns;
    }
    let refused = confirms.wait().await.map_err(text)?;
    let mut model = life.model.borrow_mut();
    for index in (0..count).filter(|&index| !refused.contains(&(index as u32))) {
        model.queues.messages[first + index].is_confirmed = true;
        model.acknowledged += 1;
    }
    Ok(())
}

fn recognise(life: &Life, name: &str, delivery: &Delivery) -> Verdict<usize> {
    let (body, model) = (delivery.message.parts().body, life.model.borrow());
    let serial = body.first_chunk().map_or(usize::MAX, |serial| u64::from_le_bytes(*serial) as usize);
    match model.queues.messages.get(serial).filter(|sent| sent.body == body) {
        None => Err(format!("{name}: invented a message")),
        Some(sent) if sent.gone_from == Some(name) => {
            Err(format!("{name}: message {serial} came back after it was settled"))
        }
        Some(_) => Ok(serial),
    }
}

/// A consumer that does anything with what it gets, and then goes.
pub async fn consume(life: Life, mut dice: Rng) -> Verdict {
    let (name, holder) = (dice.choice(NAMES).unwrap(), Holder(dice.u64(1..)));
    let (sink, mut events) = tokio::sync::mpsc::unbounded_channel();
    let (consumer, shared_prefetch) = (ConsumerId { holder, number: 1 }, Arc::default());
    let subscription = Subscription {
        id: consumer,
        sink,
        acknowledges: true,
        exclusive: false,
        priority: 0,
        prefetch: dice.u16(..5),
        shared_prefetch,
        from: None,
    };
    ask(&life, name, |reply| Command::Consume(subscription, reply)).await?;
    let mut acknowledged = Vec::new();
    for _ in 0..6 {
        let Ok(Some(Event::Deliveries(_, deliveries))) =
            tokio::time::timeout(Duration::from_millis(20), events.recv()).await
        else {
            continue;
        };
        for delivery in deliveries {
            let serial = recognise(&life, name, &delivery)?;
            let verdicts =
                [Some(Settling::Ack), Some(Settling::Ack), Some(Settling::Reject), Some(Settling::Requeue), None];
            let Some(verdict) = dice.choice(verdicts).unwrap() else { continue };
            if verdict == Settling::Ack || (verdict == Settling::Reject && name == DEAD) {
                life.model.borrow_mut().queues.messages[serial].maybe_acknowledged = true;
                acknowledged.push(serial);
            }
            life.engine
                .tell_queue(id(&life, name).unwrap(), Command::Settle(holder, vec![delivery.place], verdict))
                .await;
        }
    }
    ask(&life, name, |reply| Command::Release(holder, reply)).await?;
    // A crash may repeat a dead letter, so only the other queues are sure to have a message once.
    if name != DEAD && dice.bool() {
        ask(&life, name, Command::Sync).await?;
        acknowledged
            .into_iter()
            .for_each(|serial| life.model.borrow_mut().queues.messages[serial].gone_from = Some(name));
    }
    Ok(())
}

pub async fn audit(life: &Life) -> Verdict {
    let declared = life.model.borrow().queues.declared.clone();
    if let Some(lost) = declared.iter().find(|name| id(life, name).is_none()) {
        return Err(format!("queue {lost} is lost"));
    }
    let owed = |sent: &Sent| sent.is_confirmed && !sent.maybe_acknowledged;
    let mut missing: BTreeSet<_> = life
        .model
        .borrow()
        .queues
        .messages
        .iter()
        .enumerate()
        .filter(|(_, sent)| owed(sent))
        .map(|(serial, _)| serial)
        .collect();
    let mut last = BTreeMap::new();
    // Dead letters may be on their way.
    for _ in 0..100 {
        for &name in &declared {
            while let Some((delivery, _)) = ask(life, name, |reply| Command::Get(Some(AUDITOR), reply)).await? {
                let serial = recognise(life, name, &delivery)?;
                let turn = life.model.borrow().queues.messages[serial].turn;
                if name != DEAD
                    && (!delivery.redelivered || last.insert((name, delivery.place.level), turn) >= Some(turn))
                {
                    return Err(format!("{name}: message {serial} is repeated, out of order or not flagged"));
                }
                missing.remove(&serial);
            }
        }
        if missing.is_empty() {
            break;
        }
        // An engine that has failed moves no letters, and a get does not show that. The next life looks again.
        ask(life, DEAD, Command::Sync).await?;
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    for &name in &declared {
        ask(life, name, |reply| Command::Release(AUDITOR, reply)).await?;
    }
    if missing.is_empty() { Ok(()) } else { Err(format!("confirmed messages {missing:?} are lost")) }
}
