//! Start-up: what becomes of each transaction that a participant still has open.
//!
//! | It is | Verdict |
//! |---|---|
//! | named by a stored decision | its marker was lost: write it |
//! | in its id's current epoch, which has no decision | it goes on, until its client ends it or it times out |
//! | anything else | no client can commit it: abort it |

use std::collections::{BTreeMap, BTreeSet};

use super::state::Change;
use super::{Coordinator, Marker, Owner, Participant, Record};
use crate::group::Time;
use crate::log::LogId;

impl Coordinator {
    /// Call once, after replay. It takes from `open` what is its own, and returns the markers that are missing.
    /// What no coordinator takes is to be aborted.
    pub fn resume(
        &mut self,
        now: Time,
        open: &mut BTreeSet<(Owner, Participant)>,
        offline: &BTreeSet<LogId>,
    ) -> Vec<(Participant, Marker)> {
        self.offline.clone_from(offline);
        let owed = self.owed.iter().map(|(&(log, owner), &outcome)| (Participant::Log(log), Marker { owner, outcome }));
        let decided = self
            .entries
            .values()
            .flat_map(|entry| &entry.ended)
            .flat_map(|ended| ended.participants.iter().map(|participant| (participant.clone(), ended.marker)));
        let markers = owed
            .chain(decided)
            .filter(|(participant, marker)| open.remove(&(marker.owner, participant.clone())))
            .collect();

        self.entries.values_mut().for_each(|entry| entry.is_resumed = true);
        let undecided = self.entries.iter().filter(|(_, entry)| entry.outcome_for(entry.owner).is_none());
        let ids: BTreeMap<_, _> = undecided.map(|(id, entry)| (entry.owner, id.clone())).collect();
        for (owner, participant) in open.extract_if(.., |(owner, _)| ids.contains_key(owner)) {
            self.apply(Record(Change::Join(ids[&owner].clone(), now, vec![participant])));
        }
        markers
    }

    /// What to store once those markers are durable: which are now owed to offline logs, and which no longer are.
    pub fn settle_debts(&self) -> Vec<Record> {
        let paid = self.owed.keys().filter(|(log, _)| !self.offline.contains(log));
        let mut changes: Vec<_> = paid.map(|&(log, owner)| Change::Paid(log, owner)).collect();
        for ended in self.entries.values().flat_map(|entry| &entry.ended) {
            let missed = self.offline.iter().filter(|&&log| ended.participants.contains(&Participant::Log(log)));
            changes.extend(missed.map(|&log| Change::Owe(log, ended.marker)));
        }
        changes.into_iter().map(Record).collect()
    }
}
