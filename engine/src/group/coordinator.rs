//! Holds the groups, gives each its turn, and keeps one alarm for each so that the next deadline is one look-up.

use std::collections::{BTreeMap, BTreeSet};

use super::dispatch::Group;
use super::limits::{MAX_GROUPS, MAX_NAME_BYTES};
use super::record::Change;
use super::turn::Turn;
use super::watch::Watch;
use super::{Action, Answer, Effect, Name, Record, Refusal, Request, RequestId, Settings, Time, Topics};
use crate::batch::{Marker, Owner};

const NEVER: Time = Time(i64::MAX);

pub struct Coordinator {
    settings: Settings,
    dice: fastrand::Rng,
    watch: Watch,
    groups: BTreeMap<Name, Slot>,
    /// A heartbeat only puts a deadline off, so it leaves this alone: the alarm rings early and is set again.
    alarms: BTreeSet<(Time, Name)>,
}

struct Slot {
    group: Box<Group>,
    alarm: Time,
}

impl Default for Slot {
    fn default() -> Self {
        Self { group: Box::default(), alarm: NEVER }
    }
}

impl Coordinator {
    /// `seed` decides the member ids that are handed out.
    pub fn new(settings: Settings, seed: u64) -> Self {
        let dice = fastrand::Rng::with_seed(seed);
        Self { settings, dice, watch: Watch::default(), groups: BTreeMap::new(), alarms: BTreeSet::new() }
    }

    /// Replays a stored record. One that a call has just emitted has been applied already, by the same code.
    pub fn apply(&mut self, record: Record) {
        if record.change == Change::DeleteGroup {
            self.forget(&record.group);
        } else {
            self.groups.entry(record.group).or_default().group.apply(record.change);
        }
    }

    /// Call once, after replay. Every member gets a whole session in which to come back.
    pub fn resume(&mut self, now: Time, topics: &dyn Topics, out: &mut Vec<Effect>) {
        for name in self.names() {
            self.turn(now, topics, &name, out, Group::resume);
        }
        self.review(now, topics, out);
    }

    /// Rebuilds the durable state from nothing. Applied on top of that state, whole or in part, it changes nothing.
    pub fn snapshot(&self) -> impl Iterator<Item = Record> + '_ {
        self.groups
            .iter()
            .flat_map(|(name, slot)| slot.group.snapshot().map(|change| Record { group: name.clone(), change }))
    }

    pub fn handle(&mut self, now: Time, topics: &dyn Topics, id: RequestId, request: Request, out: &mut Vec<Effect>) {
        let groups = self.groups.iter();
        let answer = match request {
            Request::List => Some(Answer::Summaries(groups.map(|(name, slot)| slot.group.summary(name)).collect())),
            Request::DescribeAll => {
                Some(Answer::Descriptions(groups.map(|(name, slot)| slot.group.describe(name, topics)).collect()))
            }
            Request::Group(name, action) => self
                .admit(&name, &action)
                .and_then(|()| self.turn(now, topics, &name, out, |group, turn| group.handle(turn, id, action)))
                .unwrap_or_else(|refusal| Some(Answer::Refused(refusal))),
        };
        out.extend(answer.map(|answer| Effect::Reply(id, answer)));
        if self.watch.is_cluttered() {
            self.review(now, topics, out);
        }
    }

    /// Ends a transaction in a group.
    pub fn mark(&mut self, now: Time, topics: &dyn Topics, name: &Name, marker: Marker, out: &mut Vec<Effect>) {
        self.turn(now, topics, name, out, |group, turn| group.offsets.mark(turn, marker));
    }

    /// Each open transaction with each group that has offsets of it.
    pub fn in_transactions(&self) -> Vec<(Owner, Name)> {
        let groups = self.groups.iter();
        groups.flat_map(|(name, slot)| slot.group.offsets.staged.owners().map(|owner| (owner, name.clone()))).collect()
    }

    /// Call after every change to the catalog.
    pub fn topics_changed(&mut self, now: Time, topics: &dyn Topics, out: &mut Vec<Effect>) {
        if self.watch.is_outdated(topics) {
            self.review(now, topics, out);
        }
    }

    /// When `expire` must next be called.
    pub fn deadline(&self) -> Option<Time> {
        self.alarms.first().map(|(time, _)| *time)
    }

    pub fn expire(&mut self, now: Time, topics: &dyn Topics, out: &mut Vec<Effect>) {
        let due: Vec<_> = self.alarms.iter().take_while(|(time, _)| *time <= now).cloned().collect();
        for (_, name) in due {
            self.turn(now, topics, &name, out, |group, turn| {
                turn.alarm = NEVER;
                group.expire(turn);
            });
        }
    }

    fn admit(&self, name: &str, action: &Action) -> Result<(), Refusal> {
        let (creates, needs_name) = match action {
            Action::Join(_) => (true, true),
            Action::Sync(_) | Action::Heartbeat(_) | Action::Leave(_) | Action::DeleteOffsets(_) => (false, true),
            // Old consumers store offsets under the empty name, and a consumer heartbeat has its own refusal.
            Action::Commit(_) | Action::Stage(..) | Action::ConsumerHeartbeat(_) => (true, false),
            Action::FetchOffsets { .. } | Action::Describe | Action::Delete => (false, false),
        };
        Refusal::InvalidGroupId.unless(name.len() <= MAX_NAME_BYTES && !(needs_name && name.is_empty()))?;
        Refusal::OverLimit("groups")
            .unless(!creates || self.groups.len() < MAX_GROUPS || self.groups.contains_key(name))
    }

    /// A group that does not exist takes its turn as a blank one, and is kept only if that leaves a mark.
    fn turn<T>(
        &mut self,
        now: Time,
        topics: &dyn Topics,
        name: &Name,
        out: &mut Vec<Effect>,
        act: impl FnOnce(&mut Group, &mut Turn) -> T,
    ) -> T {
        let Self { settings, dice, watch, groups, alarms } = self;
        let slot = groups.entry(name.clone()).or_default();
        let mut turn = Turn { now, group: name, topics, settings, watch, dice, out, alarm: slot.alarm };
        let result = act(&mut slot.group, &mut turn);
        if !slot.group.end_turn(&mut turn) {
            self.forget(name);
        } else if turn.alarm != slot.alarm {
            alarms.remove(&(slot.alarm, name.clone()));
            slot.alarm = turn.alarm;
            alarms.insert((slot.alarm, name.clone()));
        }
        result
    }

    fn forget(&mut self, name: &Name) {
        if let Some(slot) = self.groups.remove(name) {
            self.alarms.remove(&(slot.alarm, name.clone()));
        }
    }

    fn review(&mut self, now: Time, topics: &dyn Topics, out: &mut Vec<Effect>) {
        self.watch.begin_review();
        for name in self.names() {
            self.turn(now, topics, &name, out, Group::follow_topics);
        }
        self.watch.end_review(topics);
    }

    fn names(&self) -> Vec<Name> {
        self.groups.keys().cloned().collect()
    }
}
