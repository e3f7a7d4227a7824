//! Lets the two protocols share a group, so that an application can change over one process at a time.
//!
//! The first member of the consumer protocol upgrades a classic group, and the last one to leave downgrades it.
//! In between, a classic member's join and sync stand in for a heartbeat: the coordinator assigns, nobody leads,
//! and "the group is rebalancing" is how that one member is told to come for its next step.

use super::{Consumer, Seat};
use crate::group::embedded::{self, CONSUMER};
use crate::group::limits::MAX_MEMBERS;
use crate::group::record::{ConsumerChange, Epochs, Generation, Grant, Progress};
use crate::group::roster::Member;
use crate::group::turn::Turn;
use crate::group::{
    Blob, Caller, ConsumerHeartbeat, Join, Joined, Name, Partition, Profile, Refusal, SyncRequest, Synced,
    TopicPartitions, Topics,
};

/// The changes that turn a classic group into a consumer group with the same assignments, for `joiner` to join.
pub(in crate::group) fn upgrade(
    turn: &Turn,
    classic: &Generation,
    joiner: &ConsumerHeartbeat,
) -> Result<Vec<ConsumerChange>, Refusal> {
    joiner.profile(&Profile::default()).check_size()?;
    Refusal::GroupFull.unless(classic.members.len() < MAX_MEMBERS)?;
    let of_consumers = classic.members.is_empty() || *classic.protocol_type == *CONSUMER;
    Refusal::CannotUpgrade("its members are not consumers").unless(of_consumers)?;
    let unreadable = || Refusal::CannotUpgrade("a member's subscription or assignment is malformed");

    let epoch = classic.epoch;
    let mut changes = vec![ConsumerChange::Epochs(Epochs { group: epoch + 1, began: turn.now, target: epoch })];
    for (profile, assignment) in &classic.members {
        let (profile, _) = with_subscription(Profile::clone(profile), turn.topics).ok_or_else(unreadable)?;
        let assignment = embedded::read_assignment(assignment, turn.topics).ok_or_else(unreadable)?;
        Refusal::CannotUpgrade("its assignor's own data would be lost").unless(!assignment.has_user_data)?;
        let assigned = assignment.partitions.iter().map(|&partition| Grant { partition, since: epoch }).collect();
        let progress = Progress { epoch, previous_epoch: epoch, assigned, revoking: Vec::new() };
        changes.extend(Seat { target: assignment.partitions, progress }.changes(profile.into()));
    }
    Ok(changes)
}

/// Fills in what a classic member's metadata says, and returns the partitions that it claims.
fn with_subscription(mut profile: Profile, topics: &dyn Topics) -> Option<(Profile, Vec<Partition>)> {
    let read = embedded::read_subscription(&profile.protocols.first()?.metadata, topics)?;
    profile.subscription.topics = read.topics;
    profile.rack = read.rack;
    Some((profile, read.owned))
}

fn assignment_bytes(member: &Member<Seat>, topics: &dyn Topics) -> Blob {
    let assigned = TopicPartitions::of(&member.seat.progress.assignment(), topics);
    embedded::write_assignment(&assigned, &member.profile.protocols[0].metadata)
}

impl Consumer {
    pub fn has_only_classic_members(&self) -> bool {
        !self.roster.is_empty() && self.roster.all_classic()
    }

    /// This group as a classic one. Any members must all be classic.
    pub fn as_generation(&self, turn: &Turn) -> Generation {
        let carry_over = |member: &Member<Seat>| {
            let profile = Profile { subscription: Default::default(), ..Profile::clone(&member.profile) };
            (profile.into(), assignment_bytes(member, turn.topics))
        };
        Generation {
            // The epoch that settled members are in, so that they are asked to rejoin and not fenced.
            epoch: self.epochs.target,
            began: self.epochs.began,
            protocol_type: CONSUMER.into(),
            protocol: self.roster.elect_protocol(),
            leader: self.roster.iter().next().map(|member| member.profile.id.clone()).unwrap_or_default(),
            members: self.roster.iter().map(carry_over).collect(),
            needs_rebalance: !self.roster.is_empty(),
        }
    }

    pub fn join(&mut self, turn: &mut Turn, join: &Join, profile: Profile) -> Result<Joined, Refusal> {
        Refusal::InconsistentProtocol.unless(*join.protocol_type == *CONSUMER)?;
        let (profile, owned) = with_subscription(profile, turn.topics).ok_or(Refusal::InconsistentProtocol)?;
        let (id, protocol) = (profile.id.clone(), profile.protocols[0].name.clone());
        let is_new = join.identity.member.is_empty();
        if is_new && profile.instance.is_none() && join.can_retry_with_id {
            self.roster.admit(&profile, &id)?;
            return Err(Refusal::MemberIdRequired(id));
        }
        if !is_new && profile.instance.is_some() {
            self.roster.identify(&join.identity)?;
        }
        let predecessor = self.roster.incumbent(&join.identity).map(|member| member.profile.id.clone());
        self.enrol(turn, profile, predecessor.as_ref())?;
        self.advance(turn, &id, ConsumerHeartbeat::JOIN, Some(&owned));

        let member = self.roster.known(&id);
        member.step_due = Some(turn.after(join.rebalance_timeout));
        Ok(Joined {
            member: id,
            epoch: member.seat.progress.epoch,
            protocol_type: CONSUMER.into(),
            protocol,
            leader: Name::default(),
            skip_assignment: false,
            members: Vec::new(),
        })
    }

    pub fn sync(&mut self, turn: &mut Turn, sync: &SyncRequest) -> Result<Synced, Refusal> {
        let target_epoch = self.epochs.target;
        let member = self.hear_classic(turn, &sync.caller)?;
        let protocol = member.profile.protocols[0].name.clone();
        sync.check_protocol(CONSUMER, &protocol)?;
        // One that has partitions to give up must be told so, however far the group has moved on.
        let progress = &member.seat.progress;
        if progress.epoch < target_epoch && progress.revoking.is_empty() {
            member.expect_step(turn);
            return Err(Refusal::Rebalancing);
        }
        member.step_due = None;
        Ok(Synced { protocol_type: CONSUMER.into(), protocol, assignment: assignment_bytes(member, turn.topics) })
    }

    pub fn heartbeat(&mut self, turn: &mut Turn, caller: &Caller) -> Result<(), Refusal> {
        self.hear_classic(turn, caller)?;
        let Seat { target, progress } = &self.roster.identify(&caller.identity)?.seat;
        // An eager member stops all its partitions to rejoin, so it is called once, when all that it lacks is free.
        let mut lacking = target.iter().filter(|&&partition| !progress.is_assigned(partition)).peekable();
        let can_complete = lacking.peek().is_some() && lacking.all(|partition| !self.held.contains_key(partition));
        if progress.epoch < self.epochs.group || can_complete {
            self.roster.known(&caller.identity.member).expect_step(turn);
            return Err(Refusal::Rebalancing);
        }
        Ok(())
    }

    fn hear_classic(&mut self, turn: &mut Turn, caller: &Caller) -> Result<&mut Member<Seat>, Refusal> {
        Refusal::UnknownMember.unless(self.roster.identify(&caller.identity)?.profile.is_classic())?;
        let member = self.roster.known(&caller.identity.member);
        Refusal::IllegalGeneration.unless(caller.epoch == member.seat.progress.epoch)?;
        member.heard_from(turn);
        Ok(member)
    }
}
