//! A group's committed offsets: commit, fetch, delete and expiry.
//!
//! Only partitions that exist can have one, which bounds them. The membership says who may commit.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::dispatch::Membership;
use super::limits::MAX_OFFSET_METADATA_BYTES;
use super::record::Change;
use super::staged::Staged;
use super::turn::Turn;
use super::{Commit, Name, Partition, Refusal, Time, TopicKey, TopicOffsets, TopicView, Topics};
use crate::batch::{Marker, Outcome, Owner};

/// Keeps a snapshot's records to a few megabytes, even with the longest metadata.
const OFFSETS_PER_RECORD: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Committed {
    /// As the client gave it: it may be negative, or past the end of the log.
    pub offset: i64,
    pub leader_epoch: i32,
    pub metadata: Option<Name>,
    pub time: Time,
    /// Set if the client chose its own retention.
    pub expires: Option<Time>,
}

/// The topics whose offsets a group's members depend on.
pub(super) enum InUse {
    Topics(BTreeSet<Uuid>),
    /// The members' subscriptions cannot be read, so any might be.
    Unknown,
}

impl InUse {
    fn includes(&self, topic: Uuid) -> bool {
        match self {
            Self::Topics(topics) => topics.contains(&topic),
            Self::Unknown => true,
        }
    }
}

#[derive(Default)]
pub(super) struct Offsets {
    by_topic: BTreeMap<Uuid, BTreeMap<i32, Committed>>,
    pub staged: Staged,
}

impl Offsets {
    pub fn is_empty(&self) -> bool {
        self.by_topic.is_empty() && self.staged.is_empty()
    }

    pub fn apply_commit(&mut self, offsets: &[(Partition, Committed)]) {
        for (partition, committed) in offsets {
            self.by_topic.entry(partition.topic).or_default().insert(partition.index, committed.clone());
        }
    }

    pub fn apply_delete(&mut self, partitions: &[Partition]) {
        for partition in partitions {
            if let Some(topic) = self.by_topic.get_mut(&partition.topic) {
                topic.remove(&partition.index);
                if topic.is_empty() {
                    self.by_topic.remove(&partition.topic);
                }
            }
        }
    }

    pub fn snapshot(&self) -> impl Iterator<Item = Change> {
        let mut offsets = self.iter().map(|(partition, committed)| (partition, committed.clone())).peekable();
        std::iter::from_fn(move || {
            offsets.peek()?;
            Some(Change::Commit(offsets.by_ref().take(OFFSETS_PER_RECORD).collect()))
        })
        .chain(self.staged.snapshot())
    }

    fn get(&self, partition: Partition) -> Option<&Committed> {
        self.by_topic.get(&partition.topic)?.get(&partition.index)
    }

    fn iter(&self) -> impl Iterator<Item = (Partition, &Committed)> {
        self.by_topic
            .iter()
            .flat_map(|(&topic, offsets)| offsets.iter().map(move |(&index, o)| (Partition { topic, index }, o)))
    }

    /// `allowed` is the membership's verdict on the caller. A fault in the partition itself is reported first.
    pub fn commit(
        &mut self,
        turn: &mut Turn,
        commit: &Commit,
        owner: Option<Owner>,
        allowed: impl Fn(Partition) -> Result<(), Refusal>,
    ) -> Vec<Result<(), Refusal>> {
        let count = commit.topics.iter().map(|(_, offsets)| offsets.len()).sum();
        let (mut accepted, mut outcomes) = (Vec::with_capacity(count), Vec::with_capacity(count));
        let (time, expires) = (turn.now, commit.retention.map(|retention| turn.now + retention));
        for (key, offsets) in &commit.topics {
            let topic = key.find(turn.topics).inspect(|&topic| turn.watch.rely_on(topic));
            outcomes.extend(offsets.iter().map(|new| {
                let partition = partition_of(&topic, new.partition)?;
                allowed(partition)?;
                let metadata = new.metadata.clone().filter(|text| !text.is_empty());
                Refusal::MetadataTooLarge
                    .unless(metadata.as_deref().map_or(0, str::len) <= MAX_OFFSET_METADATA_BYTES)?;
                // Its time decides whether a later commit overrules it, so a clock that was set back must not.
                let time = self.get(partition).filter(|_| owner.is_some()).map_or(time, |last| last.time.max(time));
                let committed =
                    Committed { offset: new.offset, leader_epoch: new.leader_epoch, metadata, time, expires };
                accepted.push((partition, committed));
                Ok(())
            }));
        }
        match owner {
            Some(owner) if !accepted.is_empty() => {
                self.staged.apply_stage(owner, accepted.clone());
                turn.store(Change::Stage(owner, accepted));
            }
            _ => self.store(turn, accepted),
        }
        outcomes
    }

    /// Ends a transaction. Its offsets count from when they were staged: one that was committed later stands.
    pub fn mark(&mut self, turn: &mut Turn, Marker { owner, outcome }: Marker) {
        let Some(staged) = self.staged.of(owner) else { return };
        let mut accepted = Vec::new();
        for (&partition, committed) in staged.iter().filter(|_| outcome == Outcome::Commit) {
            let Some(topic) = turn.topics.by_id(partition.topic) else { continue };
            turn.watch.rely_on(topic);
            if self.get(partition).is_none_or(|last| last.time <= committed.time) {
                accepted.push((partition, committed.clone()));
            }
        }
        self.store(turn, accepted);
        self.staged.apply_unstage(owner);
        turn.store(Change::Unstage(owner));
    }

    fn store(&mut self, turn: &mut Turn, offsets: Vec<(Partition, Committed)>) {
        if !offsets.is_empty() {
            self.apply_commit(&offsets);
            turn.store(Change::Commit(offsets));
        }
    }

    fn unstable(&self) -> BTreeMap<Uuid, BTreeSet<i32>> {
        let mut unstable = BTreeMap::<_, BTreeSet<_>>::new();
        self.staged
            .partitions()
            .for_each(|partition| _ = unstable.entry(partition.topic).or_default().insert(partition.index));
        unstable
    }

    /// An offset that is asked for twice is given once, or a small request could ask for a huge reply.
    pub fn fetch(&self, asked: &[(TopicKey, Vec<i32>)], topics: &dyn Topics) -> Vec<TopicOffsets> {
        let (mut given, staged) = (FxHashSet::default(), self.unstable());
        let fetch = |(key, indexes): &(TopicKey, Vec<i32>)| {
            let (name, id, exists) = match (key.find(topics), key) {
                (Ok(topic), _) => (topic.name.into(), topic.id, true),
                (Err(_), TopicKey::Name(name)) => (name.clone(), Uuid::nil(), false),
                (Err(_), TopicKey::Id(id)) => (Name::default(), *id, false),
            };
            let offsets = self.by_topic.get(&id).filter(|_| exists);
            let found = indexes.iter().map(|&index| (index, offsets.and_then(|offsets| offsets.get(&index)).cloned()));
            let partitions = found.filter(|(index, found)| found.is_none() || given.insert((id, *index))).collect();
            let is_staged = |index: &i32| staged.get(&id).is_some_and(|staged| staged.contains(index));
            let unstable = indexes.iter().copied().filter(is_staged).collect();
            TopicOffsets { name, id, exists, partitions, unstable }
        };
        asked.iter().map(fetch).collect()
    }

    /// In the order of the topics' names.
    pub fn fetch_all(&self, topics: &dyn Topics) -> Vec<TopicOffsets> {
        let mut staged = self.unstable();
        let named = |(&id, offsets): (&Uuid, &BTreeMap<i32, Committed>)| {
            let partitions = offsets.iter().map(|(&index, committed)| (index, Some(committed.clone()))).collect();
            Some(TopicOffsets {
                name: topics.by_id(id)?.name.into(),
                id,
                exists: true,
                partitions,
                unstable: staged.remove(&id).unwrap_or_default(),
            })
        };
        let mut all: Vec<_> = self.by_topic.iter().filter_map(named).collect();
        all.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        all
    }

    pub fn delete(
        &mut self,
        turn: &mut Turn,
        asked: &[(TopicKey, Vec<i32>)],
        in_use: &InUse,
    ) -> Vec<Result<(), Refusal>> {
        let (mut doomed, mut outcomes) = (Vec::new(), Vec::new());
        for (key, indexes) in asked {
            let topic = key.find(turn.topics);
            outcomes.extend(indexes.iter().map(|&index| {
                let partition = partition_of(&topic, index)?;
                Refusal::SubscribedToTopic.unless(!in_use.includes(partition.topic))?;
                if self.get(partition).is_some() {
                    doomed.push(partition);
                }
                Ok(())
            }));
        }
        self.remove(turn, doomed);
        outcomes
    }

    /// Retention counts from the commit, or from when the group's last member left if that is later.
    pub fn expire(&mut self, turn: &mut Turn, membership: &Membership) {
        let emptied = membership.empty_since().unwrap_or_default();
        let retention = turn.settings.offsets_retention;
        let is_old = |offset: &Committed| offset.expires.unwrap_or(offset.time.max(emptied) + retention) <= turn.now;
        let mut old: Vec<_> =
            self.iter().filter(|(_, offset)| is_old(offset)).map(|(partition, _)| partition).collect();
        if !old.is_empty() {
            let in_use = membership.topics_in_use(turn);
            old.retain(|partition| !in_use.includes(partition.topic));
            self.remove(turn, old);
        }
    }

    pub fn follow_topics(&mut self, turn: &mut Turn) {
        let mut orphans = Vec::new();
        for (&id, offsets) in &self.by_topic {
            match turn.topics.by_id(id) {
                Some(topic) => turn.watch.rely_on(topic),
                None => orphans.extend(offsets.keys().map(|&index| Partition { topic: id, index })),
            }
        }
        self.remove(turn, orphans);
    }

    fn remove(&mut self, turn: &mut Turn, partitions: Vec<Partition>) {
        if !partitions.is_empty() {
            self.apply_delete(&partitions);
            turn.store(Change::DeleteOffsets(partitions));
        }
    }
}

fn partition_of(topic: &Result<TopicView, Refusal>, index: i32) -> Result<Partition, Refusal> {
    let topic = topic.clone()?;
    Refusal::UnknownPartition.unless(u32::try_from(index).is_ok_and(|index| index < topic.partitions))?;
    Ok(Partition { topic: topic.id, index })
}
