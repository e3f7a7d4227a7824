//! What a coordinator knows of each transactional id, and the records that change it.
//!
//! Records are written with postcard, which knows fields and variants by position: add variants at the end,
//! and never change one.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Marker, Outcome, Owner, Participant, Settings};
use crate::group::{Name, Time};
use crate::log::LogId;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record(pub(super) Change);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Change {
    Set(Name, Entry),
    /// Adds participants to the id's transaction, which begins at this time if it is not open.
    Join(Name, Time, Vec<Participant>),
    Forget(Name),
    /// A marker for a log that is offline, kept until that log has been repaired.
    Owe(LogId, Marker),
    Paid(LogId, Owner),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Entry {
    pub owner: Owner,
    /// Who the same client was before, in case it missed the reply that moved it on. A newcomer has none.
    pub previous: Option<Owner>,
    pub timeout: Duration,
    pub used: Time,
    pub open: Option<Open>,
    /// The last decision.
    pub ended: Option<Ended>,
    /// Whether it has been left as recovery found it, so that a participant may be unknown.
    #[serde(skip)]
    pub is_resumed: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Open {
    pub began: Time,
    pub participants: BTreeSet<Participant>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Ended {
    pub marker: Marker,
    pub participants: BTreeSet<Participant>,
}

impl Entry {
    /// The outcome of the last transaction, if it was `owner`'s.
    pub fn outcome_for(&self, owner: Owner) -> Option<Outcome> {
        self.ended.as_ref().filter(|ended| ended.marker.owner == owner).map(|ended| ended.marker.outcome)
    }

    /// When the transaction times out or, without one, the id is forgotten.
    pub fn deadline(&self, settings: &Settings) -> Time {
        self.open.as_ref().map_or(self.used + settings.id_retention, |open| open.began + self.timeout)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Empty,
    Open { began: Time },
    Ended(Outcome),
}

#[derive(Clone, Debug)]
pub struct Description {
    pub id: Name,
    pub owner: Owner,
    pub timeout: Duration,
    pub state: State,
    /// Of the open transaction.
    pub participants: Vec<Participant>,
}

pub struct Coordinator {
    pub(super) settings: Settings,
    pub(super) entries: BTreeMap<Name, Entry>,
    deadlines: BTreeSet<(Time, Name)>,
    pub(super) owed: BTreeMap<(LogId, Owner), Outcome>,
    /// The logs that take no markers in this run.
    pub(super) offline: BTreeSet<LogId>,
}

impl Coordinator {
    pub fn new(settings: Settings) -> Self {
        let (entries, deadlines, owed, offline) = Default::default();
        Self { settings, entries, deadlines, owed, offline }
    }

    /// The one way in which the state changes, live and at start-up. Applying a record twice does no harm.
    pub fn apply(&mut self, Record(change): Record) {
        match change {
            Change::Set(id, entry) => {
                self.take(&id);
                self.put(id, entry);
            }
            Change::Join(id, began, participants) => {
                let Some(mut entry) = self.take(&id) else { return };
                // From here on, what is open in this epoch belongs to the new transaction.
                entry.ended.take_if(|ended| ended.marker.owner == entry.owner);
                entry
                    .open
                    .get_or_insert(Open { began, participants: BTreeSet::new() })
                    .participants
                    .extend(participants);
                self.put(id, entry);
            }
            Change::Forget(id) => drop(self.take(&id)),
            // The log took no writes after the first decision that it missed.
            Change::Owe(log, marker) => drop(self.owed.entry((log, marker.owner)).or_insert(marker.outcome)),
            Change::Paid(log, owner) => drop(self.owed.remove(&(log, owner))),
        }
    }

    fn take(&mut self, id: &Name) -> Option<Entry> {
        self.entries
            .remove(id)
            .inspect(|entry| _ = self.deadlines.remove(&(entry.deadline(&self.settings), id.clone())))
    }

    fn put(&mut self, id: Name, entry: Entry) {
        self.deadlines.insert((entry.deadline(&self.settings), id.clone()));
        self.entries.insert(id, entry);
    }

    /// Rebuilds the state from nothing.
    pub fn snapshot(&self) -> impl Iterator<Item = Record> + '_ {
        let entries = self.entries.iter().map(|(id, entry)| Change::Set(id.clone(), entry.clone()));
        let owed = self.owed.iter().map(|(&(log, owner), &outcome)| Change::Owe(log, Marker { owner, outcome }));
        entries.chain(owed).map(Record)
    }

    pub fn knows(&self, id: &str) -> bool {
        self.entries.contains_key(id)
    }

    /// The ids that need [`Action::Expire`](super::Action::Expire).
    pub fn overdue(&self, now: Time) -> impl Iterator<Item = &Name> {
        self.deadlines.iter().take_while(move |(time, _)| *time <= now).map(|(_, id)| id)
    }

    pub fn ids(&self) -> impl Iterator<Item = &Name> {
        self.entries.keys()
    }

    pub fn describe(&self, id: &Name) -> Option<Description> {
        let entry = self.entries.get(id)?;
        let state = match (&entry.open, &entry.ended) {
            (Some(open), _) => State::Open { began: open.began },
            (None, Some(ended)) => State::Ended(ended.marker.outcome),
            (None, None) => State::Empty,
        };
        let participants = entry.open.iter().flat_map(|open| open.participants.iter().cloned()).collect();
        Some(Description { id: id.clone(), owner: entry.owner, timeout: entry.timeout, state, participants })
    }
}
