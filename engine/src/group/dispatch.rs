//! One group: its offsets and its members. Sends each action to the protocol that the group now runs,
//! and moves the group from one protocol to the other as its members do.

use std::time::Duration;

use super::classic::Classic;
use super::consumer::{self, Consumer};
use super::limits::MAX_NAME_BYTES;
use super::offsets::{InUse, Offsets};
use super::record::{Change, ClassicChange, Generation};
use super::turn::{Outcome, Turn};
use super::{
    Action, Answer, Commit, ConsumerHeartbeat, Description, Identity, Join, Kind, Name, Profile, Refusal, RequestId,
    Summary, Time, Topics, embedded,
};
use crate::batch::Owner;

/// How often a group looks for expired offsets, and how long it lingers with neither members nor offsets.
const RETENTION_CHECK_INTERVAL: Duration = Duration::from_mins(10);

#[derive(Default)]
pub(super) struct Group {
    membership: Membership,
    pub offsets: Offsets,
    /// `None` while the group does not exist: before a turn has left a mark on it, and once it is deleted.
    next_retention_check: Option<Time>,
}

pub(super) enum Membership {
    Classic(Classic),
    Consumer(Consumer),
}

impl Default for Membership {
    fn default() -> Self {
        Self::Classic(Classic::default())
    }
}

/// Runs the same expression on whichever protocol the group has.
macro_rules! either {
    ($membership:expr, $group:ident => $body:expr) => {
        match $membership {
            Membership::Classic($group) => $body,
            Membership::Consumer($group) => $body,
        }
    };
}

impl Membership {
    /// `None` while there are members.
    pub fn empty_since(&self) -> Option<Time> {
        either!(self, group => group.empty_since())
    }

    pub fn topics_in_use(&self, turn: &mut Turn) -> InUse {
        either!(self, group => group.topics_in_use(turn))
    }

    fn is_empty(&self) -> bool {
        self.empty_since().is_some()
    }

    /// Empty, and with nobody on the way in.
    fn is_deserted(&self) -> bool {
        self.is_empty() && !matches!(self, Self::Classic(classic) if classic.expects_members())
    }
}

impl Group {
    pub fn apply(&mut self, change: Change) {
        match (change, &mut self.membership) {
            (Change::Commit(offsets), _) => self.offsets.apply_commit(&offsets),
            (Change::DeleteOffsets(partitions), _) => self.offsets.apply_delete(&partitions),
            (Change::Stage(owner, offsets), _) => self.offsets.staged.apply_stage(owner, offsets),
            (Change::Unstage(owner), _) => self.offsets.staged.apply_unstage(owner),
            (Change::DeleteGroup, _) => *self = Self::default(),
            (Change::Classic(change), Membership::Classic(classic)) => classic.apply(change),
            (Change::Consumer(change), Membership::Consumer(consumer)) => consumer.apply(change),
            (change @ Change::Classic(_), membership) => {
                *membership = Membership::Classic(Classic::default());
                self.apply(change);
            }
            (change @ Change::Consumer(_), membership) => {
                *membership = Membership::Consumer(Consumer::default());
                self.apply(change);
            }
        }
    }

    pub fn snapshot(&self) -> impl Iterator<Item = Change> {
        either!(&self.membership, group => group.snapshot()).into_iter().chain(self.offsets.snapshot())
    }

    pub fn resume(&mut self, turn: &mut Turn) {
        either!(&mut self.membership, group => group.resume(turn));
        self.plan_retention_check(turn);
    }

    pub fn handle(&mut self, turn: &mut Turn, id: RequestId, action: Action) -> Outcome {
        let answer = match action {
            Action::Join(join) => return self.join(turn, id, &join),
            Action::Sync(sync) => match &mut self.membership {
                Membership::Classic(classic) => return classic.sync(turn, id, *sync),
                Membership::Consumer(consumer) => Answer::Synced(consumer.sync(turn, &sync)?),
            },
            Action::Heartbeat(caller) => {
                either!(&mut self.membership, group => group.heartbeat(turn, &caller))?;
                Answer::Done
            }
            Action::Leave(members) => Answer::Outcomes(either!(&mut self.membership, g => g.leave(turn, &members))),
            Action::ConsumerHeartbeat(beat) => self.consumer_heartbeat(turn, *beat)?,
            Action::Commit(commit) => Answer::Outcomes(self.commit(turn, &commit, None)),
            Action::Stage(owner, commit) => Answer::Outcomes(self.commit(turn, &commit, Some(owner))),
            Action::FetchOffsets { caller, topics } => {
                if let (Some(caller), Membership::Consumer(consumer)) = (&caller, &self.membership) {
                    consumer.may_fetch(caller)?;
                }
                Answer::Offsets(match topics {
                    Some(topics) => self.offsets.fetch(&topics, turn.topics),
                    None => self.offsets.fetch_all(turn.topics),
                })
            }
            Action::DeleteOffsets(_) | Action::Describe | Action::Delete if !self.exists() => {
                return Err(Refusal::GroupNotFound);
            }
            Action::DeleteOffsets(asked) => {
                let of_consumers = *self.summary(turn.group).protocol_type == *embedded::CONSUMER;
                Refusal::GroupNotEmpty.unless(of_consumers || self.membership.is_empty())?;
                let in_use = self.membership.topics_in_use(turn);
                Answer::Outcomes(self.offsets.delete(turn, &asked, &in_use))
            }
            Action::Describe => Answer::Description(Box::new(self.describe(turn.group, turn.topics))),
            Action::Delete => {
                Refusal::GroupNotEmpty.unless(self.membership.is_empty())?;
                self.persist(turn, Change::DeleteGroup);
                Answer::Done
            }
        };
        Ok(Some(answer))
    }

    pub fn expire(&mut self, turn: &mut Turn) {
        either!(&mut self.membership, group => group.expire(turn));
        if self.next_retention_check.is_some_and(|time| turn.reached(time)) {
            self.plan_retention_check(turn);
            self.offsets.expire(turn, &self.membership);
            if self.offsets.is_empty() && self.membership.is_deserted() {
                self.persist(turn, Change::DeleteGroup);
            }
        }
    }

    pub fn follow_topics(&mut self, turn: &mut Turn) {
        self.offsets.follow_topics(turn);
        if let Membership::Consumer(consumer) = &mut self.membership {
            consumer.follow_topics(turn);
        }
    }

    /// Returns whether the group exists.
    pub fn end_turn(&mut self, turn: &mut Turn) -> bool {
        if let Membership::Consumer(consumer) = &self.membership
            && consumer.has_only_classic_members()
        {
            self.downgrade(turn, consumer.as_generation(turn));
        }
        let is_blank = self.offsets.is_empty() && self.membership.is_deserted();
        if !self.exists() && !is_blank {
            self.plan_retention_check(turn);
        }
        self.exists()
    }

    pub fn summary(&self, name: &Name) -> Summary {
        either!(&self.membership, group => group.summary(name))
    }

    pub fn describe(&self, name: &Name, topics: &dyn Topics) -> Description {
        either!(&self.membership, group => group.describe(name, topics, self.offsets.fetch_all(topics)))
    }

    fn exists(&self) -> bool {
        self.next_retention_check.is_some()
    }

    fn plan_retention_check(&mut self, turn: &mut Turn) {
        let interval = turn.settings.offsets_retention.clamp(Duration::from_secs(1), RETENTION_CHECK_INTERVAL);
        self.next_retention_check = Some(turn.after(interval));
    }

    fn persist(&mut self, turn: &mut Turn, change: Change) {
        turn.store(change.clone());
        self.apply(change);
    }

    fn join(&mut self, turn: &mut Turn, id: RequestId, join: &Join) -> Outcome {
        let sessions = turn.settings.min_session_timeout..=turn.settings.max_session_timeout;
        Refusal::InvalidSessionTimeout.unless(sessions.contains(&join.session_timeout))?;
        Refusal::InconsistentProtocol.unless(!join.protocol_type.is_empty() && !join.protocols.is_empty())?;
        Refusal::OverLimit("the length of a name").unless(join.protocol_type.len() <= MAX_NAME_BYTES)?;
        let Identity { member, instance } = &join.identity;
        let is_new = member.is_empty();
        let member =
            if is_new { turn.new_member_id(instance.as_ref().unwrap_or(&join.client.id)) } else { member.clone() };
        let profile = Profile::of_classic(member, join);
        profile.check_size()?;

        if let Membership::Consumer(consumer) = &self.membership
            && self.membership.is_empty()
        {
            Refusal::UnknownMember.unless(is_new)?;
            self.downgrade(turn, consumer.as_generation(turn));
        }
        match &mut self.membership {
            Membership::Classic(classic) => classic.join(turn, id, join, profile),
            Membership::Consumer(consumer) => Ok(Some(Answer::Joined(consumer.join(turn, join, profile)?.into()))),
        }
    }

    fn consumer_heartbeat(&mut self, turn: &mut Turn, beat: ConsumerHeartbeat) -> Result<Answer, Refusal> {
        let beat = consumer::check(turn, beat)?;
        let exists = self.exists();
        if let Membership::Classic(classic) = &mut self.membership {
            if beat.caller.epoch != ConsumerHeartbeat::JOIN {
                return Err(if exists { Refusal::OtherKind(Kind::Classic) } else { Refusal::GroupNotFound });
            }
            let changes = consumer::upgrade(turn, &classic.as_generation(turn.now), &beat)?;
            classic.turn_away_waiters(turn);
            changes.into_iter().for_each(|change| self.persist(turn, Change::Consumer(change)));
            either!(&mut self.membership, group => group.resume(turn));
        }
        let Membership::Consumer(consumer) = &mut self.membership else { unreachable!("the group was upgraded") };
        consumer.consumer_heartbeat(turn, &beat).map(Answer::Beat)
    }

    fn downgrade(&mut self, turn: &mut Turn, generation: Generation) {
        self.persist(turn, Change::Classic(ClassicChange::Generation(generation.into())));
        either!(&mut self.membership, group => group.resume(turn));
    }

    fn commit(&mut self, turn: &mut Turn, commit: &Commit, owner: Option<Owner>) -> Vec<Result<(), Refusal>> {
        // A producer from before KIP-447 names no member, and is fenced by its transactional id alone.
        let is_anonymous = owner.is_some() && commit.caller.identity.member.is_empty();
        if commit.caller.epoch < 0 && (self.membership.is_empty() || is_anonymous) {
            return self.offsets.commit(turn, commit, owner, |_| Ok(()));
        }
        if !self.exists() {
            let refusal = if commit.knows_member_epochs { Refusal::GroupNotFound } else { Refusal::IllegalGeneration };
            return self.offsets.commit(turn, commit, owner, |_| Err(refusal.clone()));
        }
        match &mut self.membership {
            Membership::Classic(classic) => {
                // The partitions' next owner waits for the transaction to end, so a rebalance need not refuse it.
                let verdict = match classic.may_commit(turn, &commit.caller) {
                    Err(Refusal::Rebalancing) if owner.is_some() => Ok(()),
                    verdict => verdict,
                };
                self.offsets.commit(turn, commit, owner, |_| verdict.clone())
            }
            Membership::Consumer(consumer) => self.offsets.commit(turn, commit, owner, consumer.may_commit(commit)),
        }
    }
}
