//! Moves a classic group through its phases, and answers each request that had to wait, exactly once.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Classic, Phase};
use crate::group::limits::MAX_GROUP_BYTES;
use crate::group::record::ClassicChange;
use crate::group::turn::{Outcome, Turn};
use crate::group::{Answer, Blob, Name, Refusal, RequestId, SyncRequest, Synced};

impl Classic {
    pub(super) fn rebalance(&mut self, turn: &mut Turn) {
        self.begin_gathering(turn);
        self.finish_gathering(turn);
    }

    /// Does nothing if the group is gathering already. `finish_gathering` must follow: it sets the alarm.
    pub(super) fn begin_gathering(&mut self, turn: &mut Turn) {
        if self.phase.takes_joins() {
            return;
        }
        self.turn_away_waiters(turn);
        self.roster.iter_mut().for_each(|member| member.step_due = None);
        let (patience, delay) = (self.rebalance_timeout(), turn.settings.initial_delay);
        self.phase = match self.phase {
            Phase::Empty => Phase::Forming { until: turn.now + delay, limit: turn.now + patience.max(delay) },
            _ => Phase::Gathering { until: turn.now + patience },
        };
    }

    /// Starts the next generation, if everyone has joined or the time is up.
    pub(super) fn finish_gathering(&mut self, turn: &mut Turn) {
        let is_over = match self.phase {
            Phase::Forming { until, .. } => turn.reached(until),
            Phase::Gathering { until } => {
                turn.reached(until) || (self.waiters == self.roster.len() && self.invited.is_empty())
            }
            Phase::Empty | Phase::Assigning | Phase::Stable => return,
        };
        if !is_over && !self.roster.is_empty() {
            return;
        }
        // A static member keeps its place until its session ends.
        for id in self.roster.ids_where(|member| member.seat.waiting.is_none() && member.profile.instance.is_none()) {
            self.roster.remove(&id);
        }
        if self.roster.is_empty() {
            (self.protocol, self.leader) = Default::default();
            self.epoch += 1;
            self.phase = Phase::Empty;
            return self.store_generation(turn);
        }
        let candidates = || self.roster.get(&self.leader).into_iter().chain(self.roster.iter());
        let Some(leader) = candidates().find(|member| member.seat.waiting.is_some()) else {
            // Only absent static members are left. The floor keeps a timeout of zero from spinning.
            self.phase = Phase::Gathering { until: turn.after(self.rebalance_timeout().max(Duration::from_secs(1))) };
            return;
        };
        self.leader = leader.profile.id.clone();
        self.epoch += 1;
        self.protocol = self.roster.elect_protocol();
        self.phase = Phase::Assigning;
        let sync_due = turn.after(self.rebalance_timeout());
        self.roster.iter_mut().for_each(|member| member.step_due = Some(sync_due));
        self.answer_waiters(turn, |group, id| Answer::Joined(group.joined(id).into()));
    }

    pub fn sync(&mut self, turn: &mut Turn, request: RequestId, sync: SyncRequest) -> Outcome {
        self.hear(turn, &sync.caller)?;
        sync.check_protocol(&self.protocol_type, &self.protocol)?;
        Refusal::Rebalancing.unless(!self.phase.takes_joins())?;
        let id = &sync.caller.identity.member;
        let assigns = self.phase == Phase::Assigning && *id == self.leader;
        if assigns {
            self.assign(turn, sync.assignments)?;
        }
        self.roster.known(id).step_due = None;
        if self.phase == Phase::Stable {
            return Ok(Some(self.synced(id)));
        }
        self.park(turn, id, request);
        Ok(None)
    }

    fn assign(&mut self, turn: &mut Turn, assignments: Vec<(Name, Blob)>) -> Result<(), Refusal> {
        let bytes: usize = assignments.iter().map(|(_, assignment)| assignment.len()).sum();
        Refusal::OverLimit("a group's assignments").unless(bytes <= MAX_GROUP_BYTES)?;
        let mut assignments: BTreeMap<_, _> = assignments.into_iter().collect();
        for member in self.roster.iter_mut() {
            member.seat.assignment = assignments.remove(&member.profile.id).unwrap_or_default();
        }
        self.phase = Phase::Stable;
        self.store_generation(turn);
        self.answer_waiters(turn, Self::synced);
        Ok(())
    }

    fn synced(&self, id: &Name) -> Answer {
        let assignment = self.roster.get(id).map(|member| member.seat.assignment.clone()).unwrap_or_default();
        Answer::Synced(Synced {
            protocol_type: self.protocol_type.clone(),
            protocol: self.protocol.clone(),
            assignment,
        })
    }

    fn store_generation(&mut self, turn: &mut Turn) {
        self.persist(turn, ClassicChange::Generation(self.as_generation(turn.now).into()));
    }

    fn rebalance_timeout(&self) -> Duration {
        self.roster.iter().map(|member| member.profile.rebalance_timeout).max().unwrap_or_default()
    }

    /// Holds a request until the phase ends. One that the member has given up on makes way.
    pub(super) fn park(&mut self, turn: &mut Turn, id: &str, request: RequestId) {
        match self.roster.known(id).seat.waiting.replace(request) {
            Some(earlier) => turn.reply(earlier, Answer::Refused(Refusal::Rebalancing)),
            None => self.waiters += 1,
        }
    }

    pub(super) fn evict(&mut self, turn: &mut Turn, id: &str, why: Refusal) {
        if let Some(request) = self.roster.remove(id).and_then(|member| member.seat.waiting) {
            self.waiters -= 1;
            turn.reply(request, Answer::Refused(why));
        }
    }

    pub fn turn_away_waiters(&mut self, turn: &mut Turn) {
        self.answer_waiters(turn, |_, _| Answer::Refused(Refusal::Rebalancing));
    }

    fn answer_waiters(&mut self, turn: &mut Turn, answer: impl Fn(&Self, &Name) -> Answer) {
        for id in self.roster.ids_where(|member| member.seat.waiting.is_some()) {
            let member = self.roster.known(&id);
            member.heard_from(turn);
            if let Some(request) = member.seat.waiting.take() {
                turn.reply(request, answer(self, &id));
            }
        }
        self.waiters = 0;
    }
}
