//! The members of a group, under either protocol: who they are, who may join, and whose time has run out.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::limits::{MAX_GROUP_BYTES, MAX_MEMBER_BYTES, MAX_MEMBERS, MAX_NAME_BYTES, MAX_PROTOCOLS};
use super::turn::Turn;
use super::{Assignor, Blob, Client, Identity, Join, Name, Refusal, Time};

/// All that a member has said about itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Profile {
    pub id: Name,
    pub instance: Option<Name>,
    pub client: Client,
    pub rack: Option<Name>,
    /// A classic member chooses its own.
    pub session_timeout: Option<Duration>,
    pub rebalance_timeout: Duration,
    /// What a classic member offers, best first. Empty for any other.
    pub protocols: Vec<Protocol>,
    /// Empty in a classic group, where it is the leader's business.
    pub subscription: Subscription,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Protocol {
    pub name: Name,
    pub metadata: Blob,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Subscription {
    /// Sorted, without repeats.
    pub topics: Vec<Name>,
    pub regex: Option<Name>,
    pub assignor: Option<Assignor>,
}

impl Profile {
    pub(super) fn of_classic(id: Name, join: &Join) -> Self {
        let mut protocols: Vec<Protocol> = Vec::new();
        // One more than the limit is enough to be refused.
        for protocol in &join.protocols {
            if protocols.len() <= MAX_PROTOCOLS && protocols.iter().all(|kept| kept.name != protocol.name) {
                protocols.push(protocol.clone());
            }
        }
        Self {
            id,
            instance: join.identity.instance.clone(),
            client: join.client.clone(),
            session_timeout: Some(join.session_timeout),
            rebalance_timeout: join.rebalance_timeout,
            protocols,
            ..Self::default()
        }
    }

    pub fn is_classic(&self) -> bool {
        !self.protocols.is_empty()
    }

    /// Empty if the member does not offer the protocol.
    pub(super) fn metadata(&self, protocol: &str) -> Blob {
        self.protocols.iter().find(|offer| *offer.name == *protocol).map(|o| o.metadata.clone()).unwrap_or_default()
    }

    fn names(&self) -> impl Iterator<Item = &Name> {
        let own = [&self.id].into_iter().chain(&self.instance).chain(&self.rack);
        own.chain(self.protocols.iter().map(|protocol| &protocol.name)).chain(&self.subscription.topics)
    }

    fn bytes(&self) -> usize {
        let texts = self.names().chain([&self.client.id]).chain(&self.subscription.regex);
        let metadata = self.protocols.iter().map(|protocol| protocol.metadata.len());
        texts.map(|text| size_of::<Name>() + text.len()).chain(metadata).sum()
    }

    /// The limits that hold in any group.
    pub(super) fn check_size(&self) -> Result<(), Refusal> {
        Refusal::OverLimit("the length of a name").unless(self.names().all(|name| name.len() <= MAX_NAME_BYTES))?;
        Refusal::OverLimit("a member's protocols").unless(self.protocols.len() <= MAX_PROTOCOLS)?;
        Refusal::OverLimit("a member's metadata").unless(self.bytes() <= MAX_MEMBER_BYTES)
    }
}

pub(super) struct Member<Seat> {
    /// Changed only through the roster, which indexes it.
    pub profile: Arc<Profile>,
    pub session_ends: Time,
    /// When the member must have taken its next step in a rebalance, however often it calls meanwhile.
    pub step_due: Option<Time>,
    /// What only one of the protocols knows.
    pub seat: Seat,
}

impl<Seat> Member<Seat> {
    pub fn heard_from(&mut self, turn: &mut Turn) {
        self.session_ends = turn.after(self.profile.session_timeout.unwrap_or(turn.settings.session_timeout));
    }

    /// Starts the rebalance timeout, unless it is running.
    pub fn expect_step(&mut self, turn: &mut Turn) {
        self.step_due.get_or_insert_with(|| turn.after(self.profile.rebalance_timeout));
    }

    pub fn is_overdue(&self, turn: &mut Turn) -> bool {
        turn.reached(self.step_due.map_or(self.session_ends, |due| due.min(self.session_ends)))
    }
}

#[derive(Default)]
pub(super) struct Roster<Seat> {
    members: BTreeMap<Name, Member<Seat>>,
    instances: BTreeMap<Name, Name>,
    /// How many members offer each classic protocol.
    offers: BTreeMap<Name, usize>,
    classic_members: usize,
    bytes: usize,
}

impl<Seat: Default> Roster<Seat> {
    pub fn len(&self) -> usize {
        self.members.len()
    }

    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    pub fn all_classic(&self) -> bool {
        self.classic_members == self.len()
    }

    pub fn get(&self, id: &str) -> Option<&Member<Seat>> {
        self.members.get(id)
    }

    /// For an id that this turn has already found or added.
    pub fn known(&mut self, id: &str) -> &mut Member<Seat> {
        self.members.get_mut(id).expect("the member is on the roster")
    }

    pub fn iter(&self) -> impl Iterator<Item = &Member<Seat>> {
        self.members.values()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Member<Seat>> {
        self.members.values_mut()
    }

    pub fn ids_where(&self, mut test: impl FnMut(&Member<Seat>) -> bool) -> Vec<Name> {
        self.iter().filter(|member| test(member)).map(|member| member.profile.id.clone()).collect()
    }

    /// The member that now has the instance id of `identity`.
    pub fn incumbent(&self, identity: &Identity) -> Option<&Member<Seat>> {
        self.get(self.instances.get(identity.instance.as_ref()?)?)
    }

    pub fn identify(&self, identity: &Identity) -> Result<&Member<Seat>, Refusal> {
        let member = if identity.instance.is_some() { self.incumbent(identity) } else { self.get(&identity.member) };
        let member = member.ok_or(Refusal::UnknownMember)?;
        Refusal::FencedInstance.unless(member.profile.id == identity.member)?;
        Ok(member)
    }

    /// As `identify`, but an instance id is enough.
    pub fn identify_leaver(&self, identity: &Identity) -> Result<Name, Refusal> {
        let by_instance = self.incumbent(identity).filter(|_| identity.member.is_empty());
        by_instance.map_or_else(|| self.identify(identity), Ok).map(|member| member.profile.id.clone())
    }

    /// Whether `profile` may be added, in place of the member `replaced` if there is one.
    pub fn admit(&self, profile: &Profile, replaced: &str) -> Result<(), Refusal> {
        profile.check_size()?;
        let replaced = self.get(replaced).map(|member| &*member.profile);
        Refusal::GroupFull.unless(replaced.is_some() || self.len() < MAX_MEMBERS)?;
        let bytes = self.bytes - replaced.map_or(0, Profile::bytes) + profile.bytes();
        Refusal::OverLimit("a group's metadata").unless(bytes <= MAX_GROUP_BYTES)?;
        let shares_protocol = profile.protocols.iter().any(|protocol| self.is_common(&protocol.name));
        Refusal::InconsistentProtocol.unless(shares_protocol || !profile.is_classic())
    }

    /// Adds a member, or gives a new profile to the one with the same id.
    pub fn put(&mut self, profile: Arc<Profile>) -> &mut Member<Seat> {
        let id = profile.id.clone();
        let member = match self.remove(&id) {
            Some(member) => Member { profile, ..member },
            None => Member { profile, session_ends: Time::default(), step_due: None, seat: Seat::default() },
        };
        if let Some(instance) = &member.profile.instance {
            self.instances.insert(instance.clone(), id.clone());
        }
        for protocol in &member.profile.protocols {
            *self.offers.entry(protocol.name.clone()).or_default() += 1;
        }
        self.classic_members += usize::from(member.profile.is_classic());
        self.bytes += member.profile.bytes();
        self.members.entry(id).or_insert(member)
    }

    pub fn remove(&mut self, id: &str) -> Option<Member<Seat>> {
        let member = self.members.remove(id)?;
        if let Some(instance) = &member.profile.instance {
            self.instances.remove(instance);
        }
        for protocol in &member.profile.protocols {
            count_down(&mut self.offers, protocol.name.clone());
        }
        self.classic_members -= usize::from(member.profile.is_classic());
        self.bytes -= member.profile.bytes();
        Some(member)
    }

    fn is_common(&self, protocol: &str) -> bool {
        self.offers.get(protocol).copied().unwrap_or(0) == self.classic_members
    }

    /// Of the protocols that all offer, the one that most like best. Empty without members.
    pub fn elect_protocol(&self) -> Name {
        let favourite = |member: &Member<Seat>| {
            member.profile.protocols.iter().map(|protocol| &protocol.name).find(|name| self.is_common(name)).cloned()
        };
        most_common(self.iter().filter_map(favourite)).unwrap_or_default()
    }
}

/// A tie goes to the least.
pub(super) fn most_common<T: Ord>(votes: impl Iterator<Item = T>) -> Option<T> {
    let mut counts = BTreeMap::<T, usize>::new();
    votes.for_each(|vote| *counts.entry(vote).or_default() += 1);
    counts.into_iter().rev().max_by_key(|(_, count)| *count).map(|(vote, _)| vote)
}

/// Takes one from a count, and forgets the key at zero.
pub(super) fn count_down<K: Ord>(counts: &mut BTreeMap<K, usize>, key: K) {
    let count = counts.get_mut(&key).expect("the key was counted");
    *count -= 1;
    if *count == 0 {
        counts.remove(&key);
    }
}

pub(super) fn sorted<T: Ord>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut items: Vec<T> = items.into_iter().collect();
    items.sort_unstable();
    items.dedup();
    items
}
