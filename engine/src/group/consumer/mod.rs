//! The consumer protocol (KIP-848): the coordinator computes a target for each member, and each moves towards
//! its own at its own pace. Nobody waits for the whole group.
//!
//! Everything but the members' deadlines is durable, so a restart loses nothing, even in mid-rebalance.

mod assignor;
mod heartbeat;
mod migration;
mod reconcile;

use std::collections::BTreeMap;

pub use assignor::Assignor;
pub(super) use heartbeat::check;
pub(super) use migration::upgrade;

use super::embedded::CONSUMER;
use super::offsets::InUse;
use super::record::{Change, ConsumerChange, Epochs, Progress};
use super::roster::{Member, Roster, count_down, sorted};
use super::turn::Turn;
use super::watch::Resolved;
use super::{
    Blob, Caller, Commit, Description, Identity, Kind, MemberDescription, Name, Partition, Refusal, State, Summary,
    Time, TopicOffsets, TopicPartitions, Topics,
};

#[derive(Default)]
pub(super) struct Consumer {
    epochs: Epochs,
    roster: Roster<Seat>,
    /// The partitions that are assigned or being revoked. A count, because a classic leader may have
    /// given one partition to several members before the group was upgraded.
    held: BTreeMap<Partition, usize>,
}

#[derive(Default)]
struct Seat {
    /// Sorted.
    target: Vec<Partition>,
    progress: Progress,
}

impl Consumer {
    pub fn apply(&mut self, change: ConsumerChange) {
        match change {
            ConsumerChange::Epochs(epochs) => self.epochs = epochs,
            ConsumerChange::Member(profile) => drop(self.roster.put(profile)),
            ConsumerChange::Target(id, _) | ConsumerChange::Progress(id, _) if self.roster.get(&id).is_none() => {}
            ConsumerChange::Target(id, target) => self.roster.known(&id).seat.target = target,
            ConsumerChange::Progress(id, progress) => {
                progress.held().for_each(|partition| *self.held.entry(partition).or_default() += 1);
                let replaced = std::mem::replace(&mut self.roster.known(&id).seat.progress, progress);
                self.release(&replaced);
            }
            ConsumerChange::Remove(id) => {
                if let Some(member) = self.roster.remove(&id) {
                    self.release(&member.seat.progress);
                }
            }
        }
    }

    fn release(&mut self, progress: &Progress) {
        progress.held().for_each(|partition| count_down(&mut self.held, partition));
    }

    fn persist(&mut self, turn: &mut Turn, change: ConsumerChange) {
        turn.store(Change::Consumer(change.clone()));
        self.apply(change);
    }

    pub fn snapshot(&self) -> Vec<Change> {
        let members = self.roster.iter().flat_map(|m| m.seat.changes(m.profile.clone()));
        [ConsumerChange::Epochs(self.epochs)].into_iter().chain(members).map(Change::Consumer).collect()
    }

    pub fn resume(&mut self, turn: &mut Turn) {
        for member in self.roster.iter_mut() {
            member.heard_from(turn);
            if !member.seat.progress.revoking.is_empty() {
                member.expect_step(turn);
            }
        }
    }

    pub fn leave(&mut self, turn: &mut Turn, leavers: &[Identity]) -> Vec<Result<(), Refusal>> {
        let found: Vec<_> = leavers.iter().map(|identity| self.roster.identify_leaver(identity)).collect();
        self.remove(turn, sorted(found.iter().flatten().cloned()));
        found.into_iter().map(|id| id.map(drop)).collect()
    }

    pub fn expire(&mut self, turn: &mut Turn) {
        let overdue = self.roster.ids_where(|member| member.is_overdue(turn));
        self.remove(turn, overdue);
    }

    fn remove(&mut self, turn: &mut Turn, ids: Vec<Name>) {
        if !ids.is_empty() {
            ids.into_iter().for_each(|id| self.persist(turn, ConsumerChange::Remove(id)));
            self.next_epoch(turn);
        }
    }

    /// The targets follow at the next heartbeat, so a burst of changes costs one assignment.
    fn next_epoch(&mut self, turn: &mut Turn) {
        let epochs = Epochs { group: self.epochs.group + 1, began: turn.now, ..self.epochs };
        self.persist(turn, ConsumerChange::Epochs(epochs));
    }

    /// The targets cover exactly the subscribed partitions, so they show what the topics were when computed.
    pub fn follow_topics(&mut self, turn: &mut Turn) {
        let subscribed = self.subscribed(turn);
        let mut targeted = Resolved::new();
        for partition in self.roster.iter().flat_map(|member| &member.seat.target) {
            *targeted.entry(partition.topic).or_default() += 1;
        }
        if self.epochs.target == self.epochs.group && subscribed != targeted {
            self.next_epoch(turn);
        }
    }

    fn subscribed(&self, turn: &mut Turn) -> Resolved {
        let subscriptions = sorted(self.roster.iter().map(|member| &member.profile.subscription));
        subscriptions.into_iter().flat_map(|subscription| turn.watch.resolve(subscription, turn.topics)).collect()
    }

    pub fn topics_in_use(&self, turn: &mut Turn) -> InUse {
        InUse::Topics(self.subscribed(turn).into_keys().collect())
    }

    /// `None` while there are members.
    pub fn empty_since(&self) -> Option<Time> {
        self.roster.is_empty().then_some(self.epochs.began)
    }

    /// A commit may cross a heartbeat that moved the member's epoch on. It still counts for each partition that
    /// the member has held since the epoch that it names, since nobody else can have had it (KIP-1251).
    pub fn may_commit(&self, commit: &Commit) -> impl Fn(Partition) -> Result<(), Refusal> {
        let member = self.roster.get(&commit.caller.identity.member);
        move |partition| {
            let member = member.ok_or(Refusal::UnknownMember)?;
            Refusal::RequestTooOld.unless(commit.knows_member_epochs || member.profile.is_classic())?;
            let (epoch, progress) = (commit.caller.epoch, &member.seat.progress);
            let held_since = || progress.held_since(partition).is_some_and(|since| since <= epoch);
            wrong_epoch(member).unless(epoch == progress.epoch || (epoch < progress.epoch && held_since()))
        }
    }

    pub fn may_fetch(&self, caller: &Caller) -> Result<(), Refusal> {
        let member = self.roster.identify(&caller.identity)?;
        wrong_epoch(member).unless(caller.epoch == member.seat.progress.epoch)
    }

    pub fn summary(&self, name: &Name) -> Summary {
        let state = if self.roster.is_empty() {
            State::Empty
        } else if self.epochs.target < self.epochs.group {
            State::Assigning
        } else if self.roster.iter().all(|member| member.seat.has_reached(self.epochs.target)) {
            State::Stable
        } else {
            State::Reconciling
        };
        Summary { group: name.clone(), kind: Kind::Consumer, state, protocol_type: CONSUMER.into() }
    }

    pub fn describe(&self, name: &Name, topics: &dyn Topics, offsets: Vec<TopicOffsets>) -> Description {
        let describe = |member: &Member<Seat>| MemberDescription {
            profile: member.profile.clone(),
            epoch: member.seat.progress.epoch,
            assigned: TopicPartitions::of(&member.seat.progress.assignment(), topics),
            target: TopicPartitions::of(&member.seat.target, topics),
            metadata: Blob::default(),
            assignment: Blob::default(),
        };
        Description {
            summary: self.summary(name),
            epoch: self.epochs.group,
            assignment_epoch: self.epochs.target,
            assignor: self.assignor().as_str().into(),
            members: self.roster.iter().map(describe).collect(),
            offsets,
        }
    }
}

/// In the words of the member's own protocol.
fn wrong_epoch(member: &Member<Seat>) -> Refusal {
    if member.profile.is_classic() { Refusal::IllegalGeneration } else { Refusal::StaleEpoch }
}
