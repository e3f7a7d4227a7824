//! Members of both protocols come, go and die at random, replies are lost, topics change and the broker restarts.
//! No partition may ever have two owners, and once the trouble stops, every partition must find one.

use std::collections::BTreeSet;

use fastrand::Rng;
use millrun_engine::group::*;

use crate::broker::Broker;
use crate::messages::*;

/// What one client believes.
struct Process {
    identity: Identity,
    epoch: i32,
    owned: Vec<Partition>,
    style: Style,
}

enum Style {
    Consumer { topics: Vec<&'static str>, assignor: &'static str, told: Vec<Partition>, is_unsure: bool },
    Eager { waiting: Option<RequestId>, must_join: bool },
}

impl Process {
    fn start(dice: &mut Rng, classic_share: f32, instance: Option<Name>) -> Self {
        let (member, style) = if dice.f32() < classic_share {
            (Name::default(), Style::Eager { waiting: None, must_join: true })
        } else {
            let topics = ["orders", "refunds"].into_iter().filter(|_| dice.u8(..4) > 0).collect();
            let assignor = dice.choice(["uniform", "range"]).unwrap();
            (dice.u64(..).to_string().into(), Style::Consumer { topics, assignor, told: Vec::new(), is_unsure: true })
        };
        Self { identity: Identity { member, instance }, epoch: 0, owned: Vec::new(), style }
    }

    fn caller(&self) -> Caller {
        Caller { identity: self.identity.clone(), epoch: self.epoch }
    }

    fn topics(&self) -> &[&str] {
        if let Style::Consumer { topics, .. } = &self.style { topics } else { &["orders"] }
    }

    fn step(&mut self, broker: &mut Broker, dice: &mut Rng, trouble: f32) {
        let caller = self.caller();
        let Style::Consumer { topics, assignor, told, is_unsure } = &mut self.style else {
            return self.step_eagerly(broker);
        };
        // Letting go takes a while.
        if dice.f32() >= 3.0 * trouble {
            self.owned.retain(|partition| told.contains(partition));
        }
        let mut request = if *is_unsure { subscribe("", topics) } else { beat("", 0) };
        (request.caller, request.owned, request.assignor) =
            (caller, Some(self.owned.clone()), Some((*assignor).into()));
        let answer = broker.ask(request);
        *is_unsure = true;
        match answer {
            _ if dice.f32() < trouble => {}
            Answer::Beat(beat) => {
                (self.epoch, *is_unsure) = (beat.epoch, false);
                *told = beat.assignment.unwrap_or(told.clone());
                self.owned = BTreeSet::from_iter(self.owned.iter().chain(&*told).copied()).into_iter().collect();
            }
            Answer::Refused(Refusal::FencedEpoch) => (self.epoch, self.owned, *told) = Default::default(),
            Answer::Refused(Refusal::UnreleasedInstance) => {}
            other => panic!("a live member got {other:?}"),
        }
    }

    fn step_eagerly(&mut self, broker: &mut Broker) {
        let (caller, orders) = (self.caller(), broker.partitions("orders"));
        let Style::Eager { waiting, must_join } = &mut self.style else { unreachable!() };
        let request = *waiting.get_or_insert_with(|| match must_join {
            true => broker.send(Join { identity: self.identity.clone(), can_retry_with_id: true, ..join("") }),
            false => broker.send(Action::Heartbeat(caller)),
        });
        if broker.unanswered.contains(&request) {
            return;
        }
        *waiting = None;
        match broker.answer(request) {
            Some(Answer::Done) => {}
            Some(Answer::Joined(joined)) => {
                (self.identity.member, self.epoch) = (joined.member.clone(), joined.epoch);
                *waiting = Some(broker.send(sync(&joined, round_robin(&joined, orders.len() as i32))));
            }
            Some(Answer::Synced(synced)) => {
                self.owned = read_assignment(&synced.assignment).iter().map(|&index| orders[index as usize]).collect();
                *must_join = false;
            }
            Some(Answer::Refused(Refusal::MemberIdRequired(id))) => self.identity.member = id,
            Some(Answer::Refused(Refusal::UnknownMember)) => {
                assert!(self.owned.is_empty(), "a live member was removed");
                (self.identity.member, *must_join) = (Name::default(), true);
            }
            // A restart cuts the connection, and the answer never comes.
            Some(Answer::Refused(Refusal::Rebalancing | Refusal::IllegalGeneration)) | None => {
                (self.owned, *must_join) = (Vec::new(), true);
            }
            Some(other) => panic!("a live member got {other:?}"),
        }
    }

    fn leave(self, broker: &mut Broker) {
        let epoch =
            if self.identity.instance.is_some() { ConsumerHeartbeat::STEP_OUT } else { ConsumerHeartbeat::LEAVE };
        match self.style {
            Style::Eager { .. } => broker.send(Action::Leave(vec![self.identity])),
            Style::Consumer { .. } => {
                broker.send(ConsumerHeartbeat { caller: Caller { identity: self.identity, epoch }, ..beat("", 0) })
            }
        };
    }
}

fn disturb(broker: &mut Broker, processes: &mut Vec<Process>, dice: &mut Rng, classic_share: f32) {
    let victim = dice.choice(0..processes.len());
    match (dice.u8(..24), victim) {
        (0..=2, _) => processes.push(Process::start(dice, classic_share, None)),
        (3..=4, _) => {
            let instance = Some(format!("node{}", dice.u8(..3)).into());
            processes.retain(|process| process.identity.instance != instance);
            processes.push(Process::start(dice, classic_share, instance));
        }
        (5, Some(victim)) => drop(processes.swap_remove(victim)),
        (6..=7, Some(victim)) => processes.swap_remove(victim).leave(broker),
        (8, _) => broker.restart(),
        (9, _) => broker.compact(dice.choice([broker.log.len(), broker.log.len() / 2]).unwrap()),
        (10, _) => broker.set_topic("refunds", broker.partitions("refunds").len() as u32 + 2),
        (11, _) => broker.delete_topic("refunds"),
        _ => {}
    }
}

fn run(seed: u64, classic_share: f32) -> Vec<Vec<u8>> {
    let (mut broker, mut processes, mut dice) = (Broker::start(), Vec::new(), Rng::with_seed(seed));
    let troubled_seconds = dice.u32(10..120);
    let mut owned = BTreeSet::new();
    // A dead static member may hold its successor up for one session, and a rebalance for one timeout.
    for second in 0..troubled_seconds + 130 {
        let trouble = if second < troubled_seconds { 0.1 } else { 0.0 };
        if trouble > 0.0 {
            disturb(&mut broker, &mut processes, &mut dice, classic_share);
        }
        dice.shuffle(&mut processes);
        for turn in 0..processes.len() {
            processes[turn].step(&mut broker, &mut dice, trouble);
            owned.clear();
            let mut claims = processes.iter().flat_map(|process| &process.owned);
            assert!(claims.all(|&partition| owned.insert(partition)), "seed {seed}: two owners in second {second}");
        }
        broker.pass_seconds(1);
    }
    assert!(broker.unanswered.is_empty(), "seed {seed}: a request was never answered");
    if !processes.is_empty() {
        let subscribed = processes.iter().flat_map(Process::topics).flat_map(|topic| broker.partitions(topic));
        assert_eq!(owned, subscribed.collect(), "seed {seed}: a partition has no owner");
        let group = broker.describe();
        assert_eq!((group.summary.state, group.members.len()), (State::Stable, processes.len()), "seed {seed}");
    }
    broker.log
}

#[test]
fn a_consumer_group_never_shares_a_partition_and_always_settles() {
    (0..40).for_each(|seed| _ = run(seed, 0.0));
}

#[test]
fn a_classic_group_never_shares_a_partition_and_always_settles() {
    (0..40).for_each(|seed| _ = run(seed, 1.0));
}

#[test]
fn a_mixed_group_never_shares_a_partition_and_always_settles() {
    (0..80).for_each(|seed| _ = run(seed, 0.7));
}

#[test]
fn the_same_seed_stores_the_same_bytes() {
    let log = run(7, 0.5);
    assert!(!log.is_empty() && log == run(7, 0.5));
}
