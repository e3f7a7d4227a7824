//! Decides what a join means: a newcomer, a static member back from a restart, or a member calling again.

use std::sync::Arc;

use super::{Classic, Phase};
use crate::group::limits::MAX_MEMBERS;
use crate::group::record::ClassicChange;
use crate::group::turn::{Outcome, Turn};
use crate::group::{Answer, Join, Joined, JoinedMember, Name, Profile, Refusal, RequestId};

impl Classic {
    /// `profile` has the id that the member gave, or a new one if it gave none.
    pub fn join(&mut self, turn: &mut Turn, request: RequestId, join: &Join, mut profile: Profile) -> Outcome {
        Refusal::InconsistentProtocol.unless(self.roster.is_empty() || join.protocol_type == self.protocol_type)?;
        let (id, is_new) = (profile.id.clone(), join.identity.member.is_empty());
        let predecessor = self.roster.incumbent(&join.identity).filter(|_| is_new).map(|m| m.profile.id.clone());
        self.roster.admit(&profile, predecessor.as_ref().unwrap_or(&id))?;

        if let Some(predecessor) = predecessor {
            if let Some(joined) = self.succeed(turn, &predecessor, profile, join.can_skip_assignment) {
                return Ok(Some(Answer::Joined(joined.into())));
            }
        } else if is_new && profile.instance.is_none() && join.can_retry_with_id {
            // A client that gives up on a slow join and tries again then leaves no ghost behind.
            Refusal::GroupFull.unless(self.invited.len() < MAX_MEMBERS)?;
            self.invited.insert(id.clone(), turn.after(join.session_timeout));
            return Err(Refusal::MemberIdRequired(id));
        } else if is_new || (profile.instance.is_none() && self.invited.remove(&id).is_some()) {
            self.protocol_type = join.protocol_type.clone();
            self.store_new_id(turn, &profile);
            self.roster.put(profile.into());
            if let Phase::Forming { until, limit } = &mut self.phase {
                *until = (turn.now + turn.settings.initial_delay).min(*limit);
            }
        } else {
            let known = &self.roster.identify(&join.identity)?.profile;
            // The member missed the reply. A leader, though, joins a stable group because its topics changed.
            let is_repeat = self.phase == Phase::Assigning || (self.phase == Phase::Stable && id != self.leader);
            if is_repeat && known.protocols == profile.protocols {
                self.roster.known(&id).heard_from(turn);
                return Ok(Some(Answer::Joined(self.joined(&id).into())));
            }
            profile.instance = known.instance.clone();
            self.roster.put(profile.into());
        }
        self.begin_gathering(turn);
        self.park(turn, &id, request);
        self.finish_gathering(turn);
        Ok(None)
    }

    /// Gives a static member's seat to its next run, and fences the last. Answers if no rebalance is needed.
    fn succeed(&mut self, turn: &mut Turn, predecessor: &Name, profile: Profile, can_skip: bool) -> Option<Joined> {
        let (profile, last_leader) = (Arc::new(profile), self.leader.clone());
        let assignment = self.roster.known(predecessor).seat.assignment.clone();
        self.evict(turn, predecessor, Refusal::FencedInstance);
        let member = self.roster.put(profile.clone());
        member.seat.assignment = assignment;
        member.heard_from(turn);
        if self.leader == *predecessor {
            self.leader = profile.id.clone();
        }
        if self.phase != Phase::Stable || self.roster.elect_protocol() != self.protocol {
            self.store_new_id(turn, &profile);
            return None;
        }
        self.persist(turn, ClassicChange::Successor(profile.clone()));
        let joined = self.joined(&profile.id);
        Some(if can_skip {
            Joined { skip_assignment: self.leader == profile.id, ..joined }
        } else {
            // An older leader would assign afresh, and be ignored. Its former id tells it that another leads.
            Joined { leader: last_leader, members: Vec::new(), ..joined }
        })
    }

    /// A restart before this rebalance ends would bring the instance's old id back, and fence the live member.
    fn store_new_id(&mut self, turn: &mut Turn, profile: &Profile) {
        let Some(stored) = self.stored.as_ref().filter(|_| profile.instance.is_some()) else { return };
        if let Some((old, _)) = stored.members.iter().find(|(old, _)| old.instance == profile.instance) {
            let renamed = Profile { id: profile.id.clone(), ..Profile::clone(old) };
            self.persist(turn, ClassicChange::Successor(renamed.into()));
        }
    }

    pub(super) fn joined(&self, id: &Name) -> Joined {
        let listed = |profile: &Profile| JoinedMember {
            id: profile.id.clone(),
            instance: profile.instance.clone(),
            metadata: profile.metadata(&self.protocol),
        };
        let members = (*id == self.leader).then(|| self.roster.iter().map(|member| listed(&member.profile)).collect());
        Joined {
            member: id.clone(),
            epoch: self.epoch,
            protocol_type: self.protocol_type.clone(),
            protocol: self.protocol.clone(),
            leader: self.leader.clone(),
            skip_assignment: false,
            members: members.unwrap_or_default(),
        }
    }
}
