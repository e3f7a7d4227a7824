//! What a coordinator makes of a request. Deciding changes nothing: it gives the records that would.

use std::collections::BTreeSet;
use std::time::Duration;

use super::state::{Change, Ended, Entry};
use super::{Coordinator, GROUPS_MAX, IDS_MAX, Marker, Outcome, Owner, Participant, Record, Refusal};
use crate::group::limits::MAX_NAME_BYTES;
use crate::group::{Name, Time};

/// The last epoch that a client is given. The one after it is kept for fencing that client.
const EPOCH_MAX: i16 = i16::MAX - 1;

/// How a participant comes to be in a transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Joining {
    /// It is being added ahead of its use, and must still be there after a restart.
    Add,
    /// It is being used, and must have been added.
    Added,
    /// It is being used, which adds it.
    Implied,
}

#[derive(Clone, Debug)]
pub enum Action {
    /// Aborts whatever is open, and starts a new epoch. A client that already has one gives it as `current`.
    Init {
        timeout: Duration,
        current: Option<Owner>,
    },
    Join {
        owner: Owner,
        participants: Vec<Participant>,
        joining: Joining,
    },
    /// With `renews`, the owner moves on to a new epoch.
    End {
        marker: Marker,
        renews: bool,
    },
    /// Aborts this owner's transaction and fences the owner.
    Terminate(Owner),
    /// Terminates a transaction, or forgets the id, if its time has come.
    Expire,
}

#[derive(Debug)]
pub struct Step {
    /// To apply, all or none.
    pub records: Vec<Record>,
    /// Whether they must be durable before anything else of this step happens.
    pub is_stored: bool,
    pub markers: Vec<(Participant, Marker)>,
    /// Who the client is from now on.
    pub owner: Owner,
}

impl Step {
    fn unchanged(owner: Owner) -> Self {
        Self { records: Vec::new(), is_stored: false, markers: Vec::new(), owner }
    }

    fn storing(change: Change, owner: Owner) -> Self {
        Self { records: vec![Record(change)], is_stored: true, ..Self::unchanged(owner) }
    }
}

impl Coordinator {
    /// `None` means that it needs a producer id that nobody has had: ask again, with one as `spare`.
    pub fn decide(&self, now: Time, id: &Name, action: &Action, spare: Option<i64>) -> Result<Option<Step>, Refusal> {
        if id.is_empty() || id.len() > MAX_NAME_BYTES {
            return Err(Refusal::InvalidId);
        }
        let fresh = spare.map(|id| Owner { id, epoch: 0 });
        if let Action::Init { timeout, current } = *action {
            return self.init(now, id, timeout, current, fresh);
        }
        let entry = self.entries.get(id).ok_or(Refusal::UnknownProducer)?;
        let terminate = || {
            let fenced = Owner { epoch: entry.owner.epoch.saturating_add(1), ..entry.owner };
            self.end(id, entry, Outcome::Abort, entry.moved_on(now, fenced))
        };
        Ok(Some(match action {
            Action::Init { .. } => unreachable!("it was decided above"),
            Action::Join { owner, participants, joining } => entry.join(now, id, *owner, participants, *joining)?,
            Action::End { marker, renews } => return self.end_as_asked(now, id, entry, *marker, *renews, fresh),
            Action::Terminate(owner) => {
                entry.check(*owner)?;
                entry.open.as_ref().map(|_| terminate()).ok_or(Refusal::InvalidState)?
            }
            Action::Expire if now < entry.deadline(&self.settings) => Step::unchanged(entry.owner),
            Action::Expire if entry.open.is_some() => terminate(),
            Action::Expire => Step::storing(Change::Forget(id.clone()), entry.owner),
        }))
    }

    fn init(
        &self,
        now: Time,
        id: &Name,
        timeout: Duration,
        current: Option<Owner>,
        fresh: Option<Owner>,
    ) -> Result<Option<Step>, Refusal> {
        if timeout.is_zero() || timeout > self.settings.timeout_max {
            return Err(Refusal::InvalidTimeout);
        }
        let blank =
            |owner| Entry { owner, previous: current, timeout, used: now, open: None, ended: None, is_resumed: false };
        let begin = |owner| Step::storing(Change::Set(id.clone(), blank(owner)), owner);
        let Some(entry) = self.entries.get(id) else {
            return if self.entries.len() < IDS_MAX { Ok(fresh.map(begin)) } else { Err(Refusal::OverLimit("ids")) };
        };
        if let Some(current) = current.filter(|current| *current != entry.owner) {
            if entry.previous != Some(current) {
                return Err(Refusal::Fenced);
            } else if entry.owner.epoch <= EPOCH_MAX {
                return Ok(Some(Step::unchanged(entry.owner)));
            }
        }
        let abort = |owner| self.end(id, entry, Outcome::Abort, blank(owner));
        Ok(entry.successor(fresh).map(|owner| if entry.open.is_some() { abort(owner) } else { begin(owner) }))
    }

    fn end_as_asked(
        &self,
        now: Time,
        id: &Name,
        entry: &Entry,
        Marker { owner, outcome }: Marker,
        renews: bool,
        fresh: Option<Owner>,
    ) -> Result<Option<Step>, Refusal> {
        if renews && entry.previous == Some(owner) {
            return match entry.outcome_for(owner) {
                // A timeout in the last epoch has left the client none to go on in.
                Some(decided) if decided == outcome && entry.owner.epoch > EPOCH_MAX => {
                    Ok(fresh
                        .map(|owner| Step::storing(Change::Set(id.clone(), Entry { owner, ..entry.clone() }), owner)))
                }
                Some(decided) if decided == outcome => Ok(Some(Step::unchanged(entry.owner))),
                Some(Outcome::Commit) => Err(Refusal::InvalidState),
                Some(Outcome::Abort) | None => Err(Refusal::Fenced),
            };
        }
        entry.check(owner)?;
        if entry.open.is_none() {
            if !renews && entry.outcome_for(owner) == Some(outcome) {
                return Ok(Some(Step::unchanged(owner)));
            }
            // A client cannot tell whether a failed write began a transaction, and a restart finds none whose only
            // participant has been deleted or is offline.
            if !renews || (outcome == Outcome::Commit && !entry.is_resumed) {
                return Err(Refusal::InvalidState);
            }
        }
        let next = if renews { entry.successor(fresh) } else { Some(owner) };
        Ok(next.map(|next| self.end(id, entry, outcome, entry.moved_on(now, next))))
    }

    /// Ends `entry`'s transaction, and puts `next` in its place.
    fn end(&self, id: &Name, entry: &Entry, outcome: Outcome, next: Entry) -> Step {
        let (marker, owner) = (Marker { owner: entry.owner, outcome }, next.owner);
        let participants = entry.open.as_ref().map(|open| open.participants.clone()).unwrap_or_default();
        let markers = participants.iter().map(|participant| (participant.clone(), marker)).collect();
        // Recovery could not ask the offline logs, so a transaction that it found open may be in any of them.
        let is_owed = |log: &&_| entry.is_resumed || participants.contains(&Participant::Log(**log));
        let owed: Vec<_> = self.offline.iter().filter(is_owed).map(|&log| Record(Change::Owe(log, marker))).collect();
        let set = Change::Set(id.clone(), Entry { ended: Some(Ended { marker, participants }), ..next });
        Step { records: [Record(set)].into_iter().chain(owed).collect(), is_stored: true, markers, owner }
    }
}

impl Entry {
    fn check(&self, owner: Owner) -> Result<(), Refusal> {
        if owner == self.owner && owner.epoch <= EPOCH_MAX {
            Ok(())
        } else if owner.id == self.owner.id || self.previous.is_some_and(|previous| previous.id == owner.id) {
            Err(Refusal::Fenced)
        } else {
            Err(Refusal::UnknownProducer)
        }
    }

    /// The next epoch or, when they have run out, a new producer id.
    fn successor(&self, fresh: Option<Owner>) -> Option<Owner> {
        if self.owner.epoch < EPOCH_MAX { Some(Owner { epoch: self.owner.epoch + 1, ..self.owner }) } else { fresh }
    }

    /// The same client as `owner`, with no transaction.
    fn moved_on(&self, now: Time, owner: Owner) -> Self {
        let previous = if owner == self.owner { self.previous } else { Some(self.owner) };
        Self { owner, previous, timeout: self.timeout, used: now, open: None, ended: None, is_resumed: false }
    }

    fn join(
        &self,
        now: Time,
        id: &Name,
        owner: Owner,
        participants: &[Participant],
        joining: Joining,
    ) -> Result<Step, Refusal> {
        self.check(owner)?;
        let none = BTreeSet::new();
        let known = self.open.as_ref().map_or(&none, |open| &open.participants);
        let new: Vec<_> = participants.iter().filter(|participant| !known.contains(participant)).cloned().collect();
        if new.is_empty() {
            return Ok(Step::unchanged(owner));
        } else if joining == Joining::Added {
            return Err(Refusal::NotAdded);
        }
        let is_group = |participant: &&Participant| matches!(participant, Participant::Group(_));
        if new.iter().any(|participant| matches!(participant, Participant::Group(name) if name.len() > MAX_NAME_BYTES))
        {
            return Err(Refusal::OverLimit("the length of a name"));
        } else if known.iter().rev().take_while(is_group).count() + new.iter().filter(is_group).count() > GROUPS_MAX {
            return Err(Refusal::OverLimit("groups in a transaction"));
        }
        // Recovery would take what is written in the epoch of a stored decision for part of that transaction.
        let is_stored = joining == Joining::Add || self.outcome_for(owner).is_some();
        Ok(Step { is_stored, ..Step::storing(Change::Join(id.clone(), now, new), owner) })
    }
}
