//! Moves each member towards its target, so that no partition ever has two owners.
//!
//! A member first gives up what is no longer its own, staying in its old epoch until it says that it has.
//! Then it enters the target's epoch, and is given each new partition as soon as nobody holds it.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::assignor::Candidate;
use super::{Assignor, Consumer, Seat};
use crate::group::record::{ConsumerChange, Epochs, Grant, Progress};
use crate::group::roster::most_common;
use crate::group::turn::Turn;
use crate::group::{Name, Partition, Profile, Refusal};

impl Progress {
    pub(super) fn assignment(&self) -> Vec<Partition> {
        self.assigned.iter().map(|grant| grant.partition).collect()
    }

    pub(super) fn held(&self) -> impl Iterator<Item = Partition> {
        self.assigned.iter().chain(&self.revoking).map(|grant| grant.partition)
    }

    pub(super) fn held_since(&self, partition: Partition) -> Option<i32> {
        find(&self.assigned, partition).or_else(|| find(&self.revoking, partition)).map(|grant| grant.since)
    }

    pub(super) fn is_assigned(&self, partition: Partition) -> bool {
        find(&self.assigned, partition).is_some()
    }
}

fn find(grants: &[Grant], partition: Partition) -> Option<Grant> {
    grants.binary_search_by_key(&partition, |grant| grant.partition).ok().map(|at| grants[at])
}

impl Seat {
    pub(super) fn has_reached(&self, target_epoch: i32) -> bool {
        // Within the target's epoch, what is assigned is always a part of the target.
        self.progress.epoch == target_epoch && self.progress.assigned.len() == self.target.len()
    }

    /// What it takes to put a member in this seat.
    pub(super) fn changes(&self, profile: Arc<Profile>) -> [ConsumerChange; 3] {
        let id = profile.id.clone();
        [
            ConsumerChange::Member(profile),
            ConsumerChange::Target(id.clone(), self.target.clone()),
            ConsumerChange::Progress(id, self.progress.clone()),
        ]
    }
}

impl Consumer {
    /// Adds or updates a member. With a `predecessor`, it takes over that static member's partitions.
    pub(super) fn enrol(
        &mut self,
        turn: &mut Turn,
        profile: Profile,
        predecessor: Option<&Name>,
    ) -> Result<(), Refusal> {
        let replaced = predecessor.unwrap_or(&profile.id);
        let known = self.roster.get(replaced);
        if known.is_some_and(|member| *member.profile == profile) {
            return Ok(());
        }
        self.roster.admit(&profile, replaced)?;
        let needs_new_targets = known.is_none_or(|member| member.profile.subscription != profile.subscription);
        match known.filter(|member| member.profile.id != profile.id) {
            Some(member) => {
                let handover = member.seat.changes(profile.into());
                self.persist(turn, ConsumerChange::Remove(member.profile.id.clone()));
                handover.into_iter().for_each(|change| self.persist(turn, change));
            }
            None => self.persist(turn, ConsumerChange::Member(profile.into())),
        }
        if needs_new_targets {
            self.next_epoch(turn);
        }
        Ok(())
    }

    /// Takes a member as far as it can go, and returns whether it moved. `owned` is sorted; `None` says nothing.
    pub(super) fn advance(&mut self, turn: &mut Turn, id: &Name, epoch: i32, owned: Option<&[Partition]>) -> bool {
        if self.epochs.target < self.epochs.group {
            self.compute_targets(turn);
        }
        self.roster.known(id).heard_from(turn);
        let next = self.roster.get(id).and_then(|member| self.next_progress(&member.seat, epoch, owned));
        next.map(|next| self.persist(turn, ConsumerChange::Progress(id.clone(), next))).is_some()
    }

    fn next_progress(&self, seat: &Seat, spoken_epoch: i32, owned: Option<&[Partition]>) -> Option<Progress> {
        let (now, epoch) = (&seat.progress, self.epochs.target);
        let still_owns = |grants: &[Grant]| {
            grants.iter().any(|grant| owned.is_none_or(|owned| owned.binary_search(&grant.partition).is_ok()))
        };
        if seat.has_reached(epoch) || still_owns(&now.revoking) {
            return None;
        }
        let (kept, revoking): (Vec<Grant>, Vec<Grant>) =
            now.assigned.iter().partition(|grant| seat.target.binary_search(&grant.partition).is_ok());
        if still_owns(&revoking) {
            return Some(Progress { assigned: kept, revoking, ..*now });
        }
        let grant = |&partition: &Partition| {
            let is_free = || !self.held.contains_key(&partition) || find(&now.revoking, partition).is_some();
            find(&kept, partition).or_else(|| is_free().then_some(Grant { partition, since: epoch }))
        };
        let assigned = seat.target.iter().filter_map(grant).collect();
        let previous_epoch = if now.epoch == epoch { now.previous_epoch } else { spoken_epoch };
        Some(Progress { epoch, previous_epoch, assigned, revoking: Vec::new() }).filter(|next| next != now)
    }

    pub(super) fn assignor(&self) -> Assignor {
        most_common(self.roster.iter().filter_map(|member| member.profile.subscription.assignor)).unwrap_or_default()
    }

    fn compute_targets(&mut self, turn: &mut Turn) {
        let mut members: Vec<_> = self.roster.iter().collect();
        // A static member keeps its rank, and so its range, when it comes back with a new id.
        members.sort_by_key(|member| (member.profile.instance.is_none(), &member.profile.instance));
        let (mut interests, mut numbers) = (Vec::new(), BTreeMap::new());
        let candidates = members.iter().map(|member| {
            let subscription = &member.profile.subscription;
            let interest = *numbers.entry(subscription).or_insert_with(|| {
                interests.push(turn.watch.resolve(subscription, turn.topics));
                interests.len() - 1
            });
            Candidate { interest, previous: &member.seat.target }
        });
        let candidates: Vec<_> = candidates.collect();
        let targets = members.iter().zip(self.assignor().assign(&candidates, &interests));
        let changed = targets.filter(|(member, target)| member.seat.target != *target);
        let changes: Vec<_> = changed.map(|(m, target)| ConsumerChange::Target(m.profile.id.clone(), target)).collect();
        changes.into_iter().for_each(|change| self.persist(turn, change));
        self.persist(turn, ConsumerChange::Epochs(Epochs { target: self.epochs.group, ..self.epochs }));
    }
}
