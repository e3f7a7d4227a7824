//! Transactions under the same faults, in both protocols. Clients outlive the broker: after a failure each repeats its
//! last request, or is replaced. Every transaction writes a plain topic, which shows what became of it; all its other
//! records, in compacted partitions too, and its offset must agree.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use millrun_engine::Want;
use millrun_engine::batch::{Builder, Producer, Valid, batches};
use millrun_engine::group::{Action, Answer, Caller, Commit, Name, NewOffset, Request, TopicKey};
use millrun_engine::log::{Isolation, LogId};
use millrun_engine::txn::{Joining, Marker, Outcome, Owner, Participant, Refusal};
use tokio::task::JoinSet;

use crate::Verdict;
use crate::common::create;
use crate::life::Life;
use crate::work::{hear_out, text};

const PLAIN: &str = "plain";
const COMPACTED: &str = "compacted";
const CLIENTS: usize = 4;

#[derive(Default)]
pub struct Model {
    clients: [Client; CLIENTS],
    /// By serial number.
    all: Vec<Transaction>,
    /// By the number in their value.
    writes: Vec<Write>,
}

#[derive(Default)]
struct Client {
    owner: Option<Owner>,
    sequences: BTreeMap<LogId, i32>,
    /// Its transaction, and what is left of it, last first.
    plan: Option<(usize, Vec<Step>)>,
}

#[derive(Clone)]
enum Step {
    Add(Participant),
    Write(usize, Valid),
    Stage,
    End(Outcome),
}

struct Transaction {
    client: usize,
    /// Whether it is in KIP-890's protocol. A client may change over between any two.
    renews: bool,
    has_offset: bool,
    may_commit: bool,
    fate: Option<Outcome>,
}

struct Write {
    transaction: usize,
    log: LogId,
    key: u8,
    offset: Option<u64>,
}

fn with<T>(life: &Life, act: impl FnOnce(&mut Model) -> T) -> T {
    act(life.model.borrow_mut().transactions.as_mut().unwrap())
}

fn name(client: usize) -> Name {
    format!("client-{client}").into()
}

fn logs(life: &Life, topic: &str) -> Vec<LogId> {
    life.engine.catalog().topic(topic).map(|topic| topic.logs.clone()).unwrap_or_default()
}

impl Model {
    /// Whatever anybody has been told or shown is final.
    fn settle(&mut self, serial: usize, fate: Outcome, witness: &str) -> Verdict {
        let transaction = &mut self.all[serial];
        if *transaction.fate.get_or_insert(fate) != fate || (fate == Outcome::Commit && !transaction.may_commit) {
            return Err(format!("transaction {serial}: {witness} says {fate:?}, which it was not"));
        }
        Ok(())
    }

    fn plan(&mut self, topics: [&[LogId]; 2], client: usize, now_ms: i64, dice: &mut Rng) {
        let (serial, owner, mut steps) = (self.all.len(), self.clients[client].owner.unwrap(), Vec::new());
        for turn in 0..dice.usize(1..=4) {
            let topic = topics[if turn == 0 { 0 } else { dice.usize(..2) }];
            let log = *dice.choice(topic).unwrap();
            let (number, key, mut builder) = (self.writes.len(), dice.u8(..4), Builder::default());
            let mut value = number.to_le_bytes().to_vec();
            value.resize(dice.choice([8, 1500, 6000]).unwrap(), 0xa5);
            builder.push(now_ms, Some(&[key]), Some(&value), &[]);
            let sequence = self.clients[client].sequences.entry(log).or_default();
            let batch =
                builder.finish_transactional(Producer { id: owner.id, epoch: owner.epoch, sequence: *sequence });
            *sequence += 1;
            self.writes.push(Write { transaction: serial, log, key, offset: None });
            steps.extend([Step::Add(Participant::Log(log)), Step::Write(number, batch)]);
        }
        let (renews, has_offset) = (dice.bool(), dice.u8(..4) > 0);
        if has_offset {
            steps.extend([Step::Add(Participant::Group(name(client))), Step::Stage]);
        }
        steps.push(Step::End(if dice.u8(..4) > 0 { Outcome::Commit } else { Outcome::Abort }));
        steps.retain(|step| !(renews && matches!(step, Step::Add(_))));
        steps.reverse();
        self.all.push(Transaction { client, renews, has_offset, may_commit: false, fate: None });
        self.clients[client].plan = Some((serial, steps));
    }
}

pub async fn run(life: &Life, mut dice: Rng) -> Verdict {
    let compacting = [("cleanup.policy", "compact"), ("min.cleanable.dirty.ratio", "0.01")];
    for (name, configs) in [(PLAIN, &[][..]), (COMPACTED, &compacting)] {
        let configs = [("internal.segment.bytes", "12000")].iter().chain(configs);
        life.engine.change_topics(vec![create(name, 2, configs)], false).await.map_err(text)?;
    }
    let mut tasks = JoinSet::new();
    for client in 0..CLIENTS {
        tasks.spawn_local(work(life.clone(), client, dice.fork()));
    }
    hear_out(life, tasks).await
}

async fn work(life: Life, client: usize, mut dice: Rng) -> Verdict {
    for _ in 0..25 {
        let longest = dice.choice([1, 1, 4, 40]).unwrap();
        tokio::time::sleep(Duration::from_millis(dice.u64(..longest))).await;
        if dice.u8(..30) == 0 {
            read_logs(&life, dice.choice([0, 5000, 1 << 20]).unwrap()).await?;
        }
        let Some(owner) = with(&life, |model| model.clients[client].owner).filter(|_| dice.u8(..25) > 0) else {
            take_over(&life, client, &mut dice).await?;
            continue;
        };
        let (plain, compacted) = (logs(&life, PLAIN), logs(&life, COMPACTED));
        let (serial, step) = with(&life, |model| {
            if model.clients[client].plan.is_none() {
                model.plan([&plain, &compacted], client, life.now_ms, &mut dice);
            }
            model.clients[client]
                .plan
                .as_ref()
                .map(|(serial, steps)| (*serial, steps[steps.len() - 1].clone()))
                .unwrap()
        });
        let mut answer = take_step(&life, client, owner, serial, step.clone()).await?;
        if answer == Err(Refusal::Stopped) {
            // A broker whose disk has failed is still there for a moment.
            answer = take_step(&life, client, owner, serial, step).await?;
        }
        match answer {
            Ok(()) => with(&life, |model| {
                _ = model.clients[client].plan.take_if(|(_, steps)| steps.pop().is_some() && steps.is_empty())
            }),
            // Its time ran out. That is a definite failure, so it had better be true.
            Err(Refusal::Fenced) => {
                with(&life, |model| model.settle(serial, Outcome::Abort, "a refusal"))?;
                with(&life, |model| model.clients[client] = Client::default());
            }
            Err(refusal) => return Err(format!("transaction {serial}: {refusal}")),
        }
    }
    Ok(())
}

async fn take_over(life: &Life, client: usize, dice: &mut Rng) -> Verdict {
    let zombie = with(life, |model| std::mem::take(&mut model.clients[client]).owner);
    let timeout = dice.choice([Duration::from_millis(60), Duration::from_hours(99), Duration::from_hours(99)]).unwrap();
    let owner = life.engine.init_transactions(name(client), timeout, None).await.map_err(text)?;
    with(life, |model| model.clients[client].owner = Some(owner));
    let Some(owner) = zombie else { return Ok(()) };
    match life.engine.end_transaction(name(client), Marker { owner, outcome: Outcome::Commit }, dice.bool()).await {
        Err(Refusal::Fenced) => Ok(()),
        outcome => Err(format!("a zombie's commit got: {}", outcome.map_or_else(text, |_| "success".into()))),
    }
}

async fn take_step(
    life: &Life,
    client: usize,
    owner: Owner,
    serial: usize,
    step: Step,
) -> Verdict<Result<(), Refusal>> {
    let renews = with(life, |model| model.all[serial].renews);
    let (id, joining) = (name(client), if renews { Joining::Implied } else { Joining::Added });
    match step {
        Step::Add(participant) => return Ok(life.engine.add_to_transaction(id, owner, vec![participant]).await),
        Step::Write(number, batch) => {
            let log = with(life, |model| model.writes[number].log);
            let pending = match life.engine.append_in_transaction(id, owner, joining, vec![(log, batch)]).await {
                Err(refusal) => return Ok(Err(refusal)),
                Ok(pending) => pending,
            };
            let offset = pending.wait().await.map_err(text)?.remove(0).map_err(text)?.offset;
            with(life, |model| model.writes[number].offset = Some(offset));
            life.model.borrow_mut().acknowledged += 1;
        }
        Step::Stage => {
            let offset = NewOffset { partition: 0, offset: serial as i64, leader_epoch: -1, metadata: None };
            let topics = vec![(TopicKey::Name(PLAIN.into()), vec![offset])];
            let commit = Commit { caller: Caller::outsider(), knows_member_epochs: true, retention: None, topics };
            match life.engine.commit_in_transaction(id.clone(), owner, joining, id, commit).await {
                Err(refusal) => return Ok(Err(refusal)),
                Ok(answer) => assert_eq!(answer, Answer::Outcomes(vec![Ok(())])),
            }
        }
        Step::End(outcome) => {
            with(life, |model| model.all[serial].may_commit = outcome == Outcome::Commit);
            let next = match life.engine.end_transaction(id, Marker { owner, outcome }, renews).await {
                Err(refusal) => return Ok(Err(refusal)),
                Ok(next) => next,
            };
            with(life, |model| model.settle(serial, outcome, "its answer"))?;
            check_offset(life, client).await?;
            if next != owner {
                with(life, |model| model.clients[client] = Client { owner: Some(next), ..Client::default() });
            }
        }
    }
    Ok(Ok(()))
}

/// True if no open transaction has an offset for the group.
async fn check_offset(life: &Life, client: usize) -> Verdict<bool> {
    let fetch = Action::FetchOffsets { caller: None, topics: Some(vec![(TopicKey::Name(PLAIN.into()), vec![0])]) };
    let answer = life.engine.ask_group(Request::Group(name(client), fetch)).await.map_err(text)?;
    let Answer::Offsets(topics) = answer else { return Err(format!("fetching an offset got {answer:?}")) };
    let found = topics[0].partitions[0].1.as_ref().map(|committed| committed.offset as usize);
    with(life, |model| {
        found.map_or(Ok(()), |serial| model.settle(serial, Outcome::Commit, "its offset"))?;
        let counts = |it: &Transaction| it.client == client && it.has_offset && it.fate == Some(Outcome::Commit);
        match model.all.iter().rposition(counts) {
            last if last == found => Ok(topics[0].unstable.is_empty()),
            last => Err(format!("transaction {last:?} committed, and the offset is {found:?}")),
        }
    })
}

/// Reads to the last stable offset as Kafka's clients do. Gives each write's offset, and whether that was the end.
async fn read(life: &Life, log: LogId, max_bytes: u64) -> Verdict<(BTreeMap<usize, u64>, u64, bool)> {
    let (mut seen, mut offset, mut scratch) = (BTreeMap::new(), 0, Vec::new());
    loop {
        let want = Want { log, offset, max_bytes, isolation: Isolation::Committed };
        let fetched = life.engine.read(vec![want], 1 << 20, None).await.map_err(text)?.remove(0).map_err(text)?;
        if fetched.chunks.is_empty() {
            return Ok((seen, offset, offset == fetched.bounds.end));
        }
        let (aborts, mut dropping) = (fetched.aborts.clone(), Vec::new());
        let mut listed = aborts.clone().into_sorted().into_iter().peekable();
        for batch in batches(&fetched.into_bytes()).map(Result::unwrap) {
            offset = batch.header.end_offset();
            dropping.extend(std::iter::from_fn(|| listed.next_if(|it| it.first < offset)).map(|it| it.producer));
            if let Some(Marker { owner, outcome: Outcome::Abort }) = batch.marker() {
                dropping.retain(|&producer| producer != owner.id);
            }
            let is_dropped =
                batch.header.is_control() || batch.header.owner().is_some_and(|it| dropping.contains(&it.id));
            assert_eq!(is_dropped, aborts.hide(&batch.header), "log {log}, before {offset}");
            for record in batch.records(&mut scratch).unwrap().map(Result::unwrap).filter(|_| !is_dropped) {
                let number = usize::from_le_bytes(*record.value.unwrap().first_chunk().unwrap());
                if seen.insert(number, record.offset).is_some() {
                    return Err(format!("log {log}: write {number} is there twice"));
                }
            }
        }
    }
}

/// True if no transaction is open in any.
async fn read_logs(life: &Life, max_bytes: u64) -> Verdict<bool> {
    let mut are_stable = true;
    for (topic, log) in
        [PLAIN, COMPACTED].into_iter().flat_map(|it| logs(life, it).into_iter().map(move |log| (it, log)))
    {
        let (seen, reached, is_stable) = read(life, log, max_bytes).await?;
        are_stable &= is_stable;
        with(life, |model| {
            for (&number, &offset) in &seen {
                assert_eq!(
                    (model.writes[number].log, model.writes[number].offset),
                    (log, Some(offset)),
                    "write {number}"
                );
                model.settle(model.writes[number].transaction, Outcome::Commit, "a reader")?;
            }
            for number in (0..model.writes.len()).filter(|number| !seen.contains_key(number)) {
                let Write { transaction, log: own_log, key, offset: Some(offset) } = model.writes[number] else {
                    continue;
                };
                let is_superseded = seen.iter().any(|(&later, &at)| at > offset && model.writes[later].key == key);
                if own_log == log
                    && (offset < reached || is_stable && max_bytes == u64::MAX)
                    && !(topic == COMPACTED && is_superseded)
                {
                    model.settle(transaction, Outcome::Abort, "a missing record")?;
                }
            }
            Ok::<_, String>(())
        })?;
    }
    Ok(are_stable)
}

/// True if no transaction is open anywhere.
pub async fn audit(life: &Life) -> Verdict<bool> {
    let mut is_stable = read_logs(life, u64::MAX).await?;
    for client in 0..CLIENTS {
        is_stable &= check_offset(life, client).await?;
    }
    Ok(is_stable)
}

/// Once every id has been taken over, nothing may be left hanging.
pub async fn finish(life: &Life) -> Verdict {
    for client in 0..CLIENTS {
        take_over(life, client, &mut Rng::with_seed(0)).await?;
    }
    tokio::time::sleep(Duration::from_secs(1)).await;
    if audit(life).await? { Ok(()) } else { Err("a transaction hangs".into()) }
}
