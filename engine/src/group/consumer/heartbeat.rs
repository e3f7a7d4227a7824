//! The one request of the consumer protocol, with which a member joins, reports, learns its partitions and leaves.

use std::time::Duration;

use super::{Assignor, Consumer};
use crate::group::record::{ConsumerChange, Progress};
use crate::group::roster::sorted;
use crate::group::turn::Turn;
use crate::group::{Beat, ConsumerHeartbeat, Name, Profile, Refusal, Subscription};

/// A member learns of a change only when it calls, so the interval decides how long a rebalance takes.
/// While partitions are moving, members are told to call this many times as often.
const HURRY: u32 = 10;

/// Refuses a heartbeat that no group would take. What is returned has a member id, and its lists are sorted.
pub(in crate::group) fn check(turn: &mut Turn, mut beat: ConsumerHeartbeat) -> Result<ConsumerHeartbeat, Refusal> {
    let require = |holds, fault| Refusal::Invalid(fault).unless(holds);
    let (identity, epoch) = (&mut beat.caller.identity, beat.caller.epoch);
    let joins = epoch == ConsumerHeartbeat::JOIN;
    require(!identity.member.is_empty() || (joins && !beat.names_itself), "the member id is empty")?;
    require(!turn.group.is_empty(), "the group id is empty")?;
    require(identity.instance.as_deref() != Some(""), "the instance id is empty")?;
    require(beat.rack.as_deref() != Some(""), "the rack id is empty")?;
    require(epoch >= ConsumerHeartbeat::STEP_OUT, "the member epoch is invalid")?;
    require(epoch != ConsumerHeartbeat::STEP_OUT || identity.instance.is_some(), "epoch -2 needs an instance id")?;
    if joins {
        require(beat.rebalance_timeout.is_some(), "a joining member must give its rebalance timeout")?;
        require(beat.owned.as_ref().is_some_and(Vec::is_empty), "a joining member must list no partitions")?;
        require(beat.topics.is_some() || beat.regex.is_some(), "a joining member must give topics or an expression")?;
    }
    Refusal::UnsupportedAssignor.unless(beat.assignor.as_deref().is_none_or(|name| Assignor::named(name).is_some()))?;
    if let Some(regex) = beat.regex.as_ref().filter(|regex| !regex.is_empty() && epoch >= 0) {
        turn.watch.admit(regex, turn.topics)?;
    }
    if identity.member.is_empty() {
        identity.member = turn.new_member_id(&beat.client.id);
    }
    Ok(ConsumerHeartbeat { topics: beat.topics.map(sorted), owned: beat.owned.map(sorted), ..beat })
}

impl ConsumerHeartbeat {
    /// The profile that results from this heartbeat, if the member had `known` before it.
    pub(super) fn profile(&self, known: &Profile) -> Profile {
        let (identity, was) = (&self.caller.identity, &known.subscription);
        Profile {
            id: identity.member.clone(),
            instance: identity.instance.clone().or_else(|| known.instance.clone()),
            client: self.client.clone(),
            rack: self.rack.clone().or_else(|| known.rack.clone()),
            session_timeout: None,
            rebalance_timeout: self.rebalance_timeout.unwrap_or(known.rebalance_timeout),
            protocols: Vec::new(),
            subscription: Subscription {
                topics: self.topics.as_ref().unwrap_or(&was.topics).clone(),
                regex: self.regex.clone().or_else(|| was.regex.clone()).filter(|regex| !regex.is_empty()),
                assignor: self.assignor.as_deref().and_then(Assignor::named).or(was.assignor),
            },
        }
    }

    /// A client says everything again when it is unsure what the coordinator heard, or what it answered.
    fn is_complete(&self) -> bool {
        self.rebalance_timeout.is_some() && self.owned.is_some() && (self.topics.is_some() || self.regex.is_some())
    }
}

impl Consumer {
    /// `beat` has been through [`check`].
    pub fn consumer_heartbeat(&mut self, turn: &mut Turn, beat: &ConsumerHeartbeat) -> Result<Beat, Refusal> {
        let (id, epoch) = (&beat.caller.identity.member, beat.caller.epoch);
        match epoch {
            ConsumerHeartbeat::LEAVE | ConsumerHeartbeat::STEP_OUT => return self.depart(turn, beat),
            ConsumerHeartbeat::JOIN => {
                let predecessor = self.predecessor(beat)?;
                self.enrol(turn, beat.profile(&Profile::default()), predecessor.as_ref())?;
            }
            _ => {
                let member = self.roster.identify(&beat.caller.identity)?;
                Refusal::UnknownMember.unless(!member.profile.is_classic())?;
                Refusal::FencedEpoch.unless(is_in_step(&member.seat.progress, beat))?;
                self.enrol(turn, beat.profile(&member.profile), None)?;
            }
        }
        let moved = self.advance(turn, id, epoch, beat.owned.as_deref());
        let member = self.roster.known(id);
        if moved {
            member.step_due = None;
        }
        if !member.seat.progress.revoking.is_empty() {
            member.expect_step(turn);
        }

        // Members tend to come and go in bursts, so the hurry lasts a while beyond the latest change.
        let (progress, interval) = (&member.seat.progress, turn.settings.heartbeat_interval);
        let is_at_rest = member.seat.has_reached(self.epochs.target) && self.epochs.began + interval <= turn.now;
        Ok(Beat {
            member: id.clone(),
            epoch: progress.epoch,
            interval: if is_at_rest { interval } else { interval / HURRY }.max(Duration::from_millis(1)),
            assignment: (moved || beat.is_complete() || epoch != progress.epoch).then(|| progress.assignment()),
        })
    }

    /// The static member whose seat a joining one takes.
    fn predecessor(&self, beat: &ConsumerHeartbeat) -> Result<Option<Name>, Refusal> {
        let identity = &beat.caller.identity;
        let Some(incumbent) = self.roster.incumbent(identity).filter(|m| m.profile.id != identity.member) else {
            return Ok(None);
        };
        // A classic static member never says that it is leaving.
        let has_left = incumbent.seat.progress.epoch == ConsumerHeartbeat::STEP_OUT || incumbent.profile.is_classic();
        Refusal::UnreleasedInstance.unless(has_left && self.roster.get(&identity.member).is_none())?;
        Ok(Some(incumbent.profile.id.clone()))
    }

    fn depart(&mut self, turn: &mut Turn, beat: &ConsumerHeartbeat) -> Result<Beat, Refusal> {
        let (id, epoch) = (&beat.caller.identity.member, beat.caller.epoch);
        let progress = &self.roster.identify(&beat.caller.identity)?.seat.progress;
        if epoch == ConsumerHeartbeat::STEP_OUT {
            let progress = Progress { epoch, revoking: Vec::new(), assigned: progress.assigned.clone(), ..*progress };
            self.persist(turn, ConsumerChange::Progress(id.clone(), progress));
            self.roster.known(id).step_due = None;
        } else {
            self.remove(turn, vec![id.clone()]);
        }
        Ok(Beat { member: id.clone(), epoch, interval: Duration::ZERO, assignment: None })
    }
}

/// A member that missed one reply may carry on, as long as it owns nothing that has been taken from it.
fn is_in_step(progress: &Progress, beat: &ConsumerHeartbeat) -> bool {
    let epoch = beat.caller.epoch;
    let owns_only_its_own = || beat.owned.as_ref().is_some_and(|owned| owned.iter().all(|&p| progress.is_assigned(p)));
    epoch == progress.epoch || (epoch < progress.epoch && epoch == progress.previous_epoch && owns_only_its_own())
}
