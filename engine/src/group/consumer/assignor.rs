//! The two ways to share partitions out. Both give every subscribed partition to exactly one of its subscribers.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::group::Partition;
use crate::group::roster::sorted;
use crate::group::watch::Resolved;

/// Evening out one pool can unsettle another that shares members with it. A few rounds settle them in practice;
/// the bound keeps a contrived web of subscriptions from holding up the shard.
const MAX_BALANCING_ROUNDS: usize = 16;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Assignor {
    /// Moves as few partitions as it can, until no one move would make the shares more even.
    #[default]
    Uniform,
    /// A run of each topic for each member, so that topics of one size are split alike and can be joined.
    Range,
}

pub(super) struct Candidate<'a> {
    /// Which of the distinct subscriptions is this member's.
    pub interest: usize,
    pub previous: &'a [Partition],
}

/// Topics that have the same subscribers. Most groups have one pool.
struct Pool {
    topics: Resolved,
    /// Positions among the candidates, in order.
    subscribers: Vec<usize>,
}

impl Assignor {
    pub(super) fn named(name: &str) -> Option<Self> {
        [Self::Uniform, Self::Range].into_iter().find(|assignor| assignor.as_str() == name)
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Uniform => "uniform",
            Self::Range => "range",
        }
    }

    /// A sorted target for each candidate.
    pub(super) fn assign(self, candidates: &[Candidate], interests: &[Resolved]) -> Vec<Vec<Partition>> {
        let pools = pools(candidates, interests);
        let mut targets = match self {
            Self::Uniform => uniform(candidates, &pools),
            Self::Range => range(candidates.len(), &pools),
        };
        targets.iter_mut().for_each(|target| target.sort_unstable());
        targets
    }
}

/// Those with the least choice of member come first.
fn pools(candidates: &[Candidate], interests: &[Resolved]) -> Vec<Pool> {
    let mut members_by_interest = vec![Vec::new(); interests.len()];
    for (member, candidate) in candidates.iter().enumerate() {
        members_by_interest[candidate.interest].push(member);
    }
    let mut interests_by_topic = BTreeMap::<(Uuid, u32), Vec<usize>>::new();
    for (interest, topics) in interests.iter().enumerate() {
        topics.iter().for_each(|(&id, &count)| interests_by_topic.entry((id, count)).or_default().push(interest));
    }
    let mut topics_by_interests = BTreeMap::<Vec<usize>, Resolved>::new();
    for ((id, count), interests) in interests_by_topic {
        topics_by_interests.entry(interests).or_default().insert(id, count);
    }
    let pool = |(interests, topics): (Vec<usize>, Resolved)| {
        let subscribers = sorted(interests.iter().flat_map(|&interest| &members_by_interest[interest]).copied());
        Pool { topics, subscribers }
    };
    let mut pools: Vec<_> = topics_by_interests.into_iter().map(pool).collect();
    pools.sort_by_key(|pool| pool.subscribers.len());
    pools
}

fn partitions(topic: Uuid, count: u32) -> impl ExactSizeIterator<Item = Partition> {
    (0..count.cast_signed()).map(move |index| Partition { topic, index })
}

fn range(members: usize, pools: &[Pool]) -> Vec<Vec<Partition>> {
    let mut targets = vec![Vec::new(); members];
    for pool in pools {
        for (&topic, &count) in &pool.topics {
            let mut rest = partitions(topic, count);
            for (rank, &member) in pool.subscribers.iter().enumerate().take(rest.len()) {
                let share = rest.len().div_ceil(pool.subscribers.len() - rank);
                targets[member].extend(rest.by_ref().take(share));
            }
        }
    }
    targets
}

fn uniform(candidates: &[Candidate], pools: &[Pool]) -> Vec<Vec<Partition>> {
    let mut loads = vec![0; candidates.len()];
    let mut shares: Vec<_> = pools.iter().map(|pool| Shares::kept(pool, candidates, &mut loads)).collect();
    for _ in 0..MAX_BALANCING_ROUNDS {
        let moves: usize = shares.iter_mut().map(|shares| shares.balance(&mut loads)).sum();
        if moves == 0 {
            break;
        }
    }
    let mut targets = vec![Vec::new(); candidates.len()];
    for (member, share) in shares.into_iter().flat_map(|shares| shares.by_member) {
        targets[member].extend(share);
    }
    targets
}

/// Who has what of one pool.
struct Shares {
    by_member: BTreeMap<usize, Vec<Partition>>,
    unowned: Vec<Partition>,
}

impl Shares {
    /// Each subscriber starts with what it had.
    fn kept(pool: &Pool, candidates: &[Candidate], loads: &mut [usize]) -> Self {
        let mut taken: BTreeMap<_, _> = pool.topics.iter().map(|(&id, &n)| (id, vec![false; n as usize])).collect();
        let mut claim = |partition: &Partition| {
            let flag = taken.get_mut(&partition.topic).and_then(|flags| flags.get_mut(partition.index as usize));
            flag.is_some_and(|flag| !std::mem::replace(flag, true))
        };
        let mut by_member = BTreeMap::new();
        for &member in &pool.subscribers {
            let share: Vec<_> = candidates[member].previous.iter().copied().filter(&mut claim).collect();
            loads[member] += share.len();
            by_member.insert(member, share);
        }
        let unowned = pool.topics.iter().flat_map(|(&id, &count)| partitions(id, count)).filter(claim).collect();
        Self { by_member, unowned }
    }

    /// Gives the least loaded subscriber what nobody has, then what the most loaded can spare. Counts the moves.
    fn balance(&mut self, loads: &mut [usize]) -> usize {
        let mut by_load: BTreeSet<_> = self.by_member.keys().map(|&member| (loads[member], member)).collect();
        let mut moves = 0;
        while let Some((least, taker)) = by_load.pop_first() {
            let Some(partition) = self.unowned.pop().or_else(|| self.spare(&mut by_load, loads, least)) else { break };
            self.by_member.entry(taker).or_default().push(partition);
            loads[taker] += 1;
            by_load.insert((loads[taker], taker));
            moves += 1;
        }
        moves
    }

    fn spare(
        &mut self,
        by_load: &mut BTreeSet<(usize, usize)>,
        loads: &mut [usize],
        least: usize,
    ) -> Option<Partition> {
        loop {
            let (_, giver) = by_load.pop_last().filter(|&(most, _)| most > least + 1)?;
            // One whose load comes from other pools has nothing to give here, and stays out of this round.
            if let Some(partition) = self.by_member.get_mut(&giver)?.pop() {
                loads[giver] -= 1;
                by_load.insert((loads[giver], giver));
                return Some(partition);
            }
        }
    }
}
