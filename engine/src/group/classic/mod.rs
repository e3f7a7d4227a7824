//! The classic protocol: all members join, one of them assigns, and all collect their share.
//!
//! Only finished generations are stored. A restart in mid-rebalance goes back to the last one, and the members,
//! finding their generation unknown or their join unanswered, start the rebalance again.

mod join;
mod rebalance;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::embedded::{self, CONSUMER};
use super::offsets::InUse;
use super::record::{Change, ClassicChange, Generation};
use super::roster::{Member, Roster};
use super::turn::Turn;
use super::{
    Blob, Caller, Description, Identity, Kind, MemberDescription, Name, Refusal, RequestId, State, Summary, Time,
    TopicOffsets, TopicPartitions, Topics,
};

#[derive(Default)]
pub(super) struct Classic {
    /// The only durable field. The rest is the group as it runs, which `resume` starts from this.
    stored: Option<Arc<Generation>>,
    phase: Phase,
    epoch: i32,
    protocol_type: Name,
    protocol: Name,
    leader: Name,
    roster: Roster<Seat>,
    /// How many members have a request waiting.
    waiters: usize,
    /// Ids that were handed out and have not been joined with, and when each lapses.
    invited: BTreeMap<Name, Time>,
}

#[derive(Default)]
struct Seat {
    assignment: Blob,
    /// A join while the group gathers; a sync while the leader assigns. The member cannot call meanwhile.
    waiting: Option<RequestId>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    Empty,
    /// The group was empty, so nobody knows how many will come. Each arrival puts `until` off, up to `limit`.
    Forming {
        until: Time,
        limit: Time,
    },
    /// Waiting for the known members to join again.
    Gathering {
        until: Time,
    },
    Assigning,
    Stable,
}

impl Phase {
    fn takes_joins(self) -> bool {
        matches!(self, Self::Forming { .. } | Self::Gathering { .. })
    }
}

impl Classic {
    pub fn apply(&mut self, change: ClassicChange) {
        match change {
            ClassicChange::Generation(generation) => self.stored = Some(generation),
            ClassicChange::Successor(successor) => {
                let Some(stored) = self.stored.as_mut().map(Arc::make_mut) else { return };
                if let Some((profile, _)) = stored.members.iter_mut().find(|(p, _)| p.instance == successor.instance) {
                    if stored.leader == profile.id {
                        stored.leader = successor.id.clone();
                    }
                    *profile = successor;
                }
            }
        }
    }

    fn persist(&mut self, turn: &mut Turn, change: ClassicChange) {
        turn.store(Change::Classic(change.clone()));
        self.apply(change);
    }

    pub fn snapshot(&self) -> Vec<Change> {
        self.stored.iter().map(|stored| Change::Classic(ClassicChange::Generation(stored.clone()))).collect()
    }

    pub fn resume(&mut self, turn: &mut Turn) {
        let Some(stored) = self.stored.clone() else { return };
        self.epoch = stored.epoch;
        self.protocol_type = stored.protocol_type.clone();
        self.protocol = stored.protocol.clone();
        self.leader = stored.leader.clone();
        for (profile, assignment) in &stored.members {
            let member = self.roster.put(profile.clone());
            member.seat.assignment = assignment.clone();
            member.heard_from(turn);
            self.phase = Phase::Stable;
        }
        if stored.needs_rebalance {
            self.rebalance(turn);
        }
    }

    pub fn as_generation(&self, began: Time) -> Generation {
        Generation {
            epoch: self.epoch,
            began,
            protocol_type: self.protocol_type.clone(),
            protocol: self.protocol.clone(),
            leader: self.leader.clone(),
            members: self.roster.iter().map(|m| (m.profile.clone(), m.seat.assignment.clone())).collect(),
            needs_rebalance: false,
        }
    }

    pub fn heartbeat(&mut self, turn: &mut Turn, caller: &Caller) -> Result<(), Refusal> {
        self.hear(turn, caller)?;
        Refusal::Rebalancing.unless(!self.phase.takes_joins())
    }

    /// A member may commit while the group gathers: that is when it hands its partitions over.
    pub fn may_commit(&mut self, turn: &mut Turn, caller: &Caller) -> Result<(), Refusal> {
        self.hear(turn, caller)?;
        Refusal::Rebalancing.unless(self.phase != Phase::Assigning)
    }

    /// Checks that the caller is a member of this generation, and renews its session.
    fn hear(&mut self, turn: &mut Turn, caller: &Caller) -> Result<(), Refusal> {
        self.roster.identify(&caller.identity)?;
        Refusal::IllegalGeneration.unless(caller.epoch == self.epoch)?;
        self.roster.known(&caller.identity.member).heard_from(turn);
        Ok(())
    }

    pub fn leave(&mut self, turn: &mut Turn, leavers: &[Identity]) -> Vec<Result<(), Refusal>> {
        let before = self.roster.len();
        let leave = |identity: &Identity| {
            if self.invited.remove(&identity.member).is_none() {
                self.evict(turn, &self.roster.identify_leaver(identity)?, Refusal::UnknownMember);
            }
            Ok(())
        };
        let outcomes = leavers.iter().map(leave).collect();
        self.after_departures(turn, before);
        outcomes
    }

    pub fn expire(&mut self, turn: &mut Turn) {
        let before = self.roster.len();
        self.invited.retain(|_, lapses| !turn.reached(*lapses));
        for id in self.roster.ids_where(|member| member.seat.waiting.is_none() && member.is_overdue(turn)) {
            self.evict(turn, &id, Refusal::UnknownMember);
        }
        self.after_departures(turn, before);
    }

    fn after_departures(&mut self, turn: &mut Turn, members_before: usize) {
        if self.roster.len() < members_before {
            self.rebalance(turn);
        } else {
            self.finish_gathering(turn);
        }
    }

    /// `None` while there are members.
    pub fn empty_since(&self) -> Option<Time> {
        self.roster.is_empty().then(|| self.stored.as_ref().map(|stored| stored.began).unwrap_or_default())
    }

    pub fn expects_members(&self) -> bool {
        !self.invited.is_empty()
    }

    pub fn topics_in_use(&self, turn: &Turn) -> InUse {
        let mut ids = BTreeSet::new();
        for protocol in self.roster.iter().flat_map(|member| &member.profile.protocols) {
            match embedded::read_topics(&protocol.metadata).filter(|_| *self.protocol_type == *CONSUMER) {
                Some(names) => ids.extend(names.iter().filter_map(|name| Some(turn.topics.by_name(name)?.id))),
                None => return InUse::Unknown,
            }
        }
        InUse::Topics(ids)
    }

    pub fn summary(&self, name: &Name) -> Summary {
        let state = match self.phase {
            Phase::Empty => State::Empty,
            Phase::Forming { .. } | Phase::Gathering { .. } => State::PreparingRebalance,
            Phase::Assigning => State::CompletingRebalance,
            Phase::Stable => State::Stable,
        };
        Summary { group: name.clone(), kind: Kind::Classic, state, protocol_type: self.protocol_type.clone() }
    }

    pub fn describe(&self, name: &Name, topics: &dyn Topics, offsets: Vec<TopicOffsets>) -> Description {
        let is_stable = self.phase == Phase::Stable;
        let describe = |member: &Member<Seat>| {
            let shown = is_stable.then(|| (member.profile.metadata(&self.protocol), member.seat.assignment.clone()));
            let (metadata, assignment) = shown.unwrap_or_default();
            let read = embedded::read_assignment(&assignment, topics).filter(|_| *self.protocol_type == *CONSUMER);
            let assigned = read.map(|read| TopicPartitions::of(&read.partitions, topics)).unwrap_or_default();
            let (profile, target) = (member.profile.clone(), assigned.clone());
            MemberDescription { profile, epoch: self.epoch, assigned, target, metadata, assignment }
        };
        Description {
            summary: self.summary(name),
            epoch: self.epoch,
            assignment_epoch: self.stored.as_ref().map_or(0, |stored| stored.epoch),
            assignor: if is_stable { self.protocol.clone() } else { Name::default() },
            members: self.roster.iter().map(describe).collect(),
            offsets,
        }
    }
}
