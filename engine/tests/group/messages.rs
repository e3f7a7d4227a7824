//! Requests as well-behaved clients make them, for tests to vary, and the steps that many tests share.

use std::time::Duration;

use bytes::{Buf, BufMut};
use millrun_engine::group::*;

use crate::broker::Broker;

pub fn identity(member: &str, instance: Option<&str>) -> Identity {
    Identity { member: member.into(), instance: instance.map(Name::from) }
}

pub fn caller(member: &str, epoch: i32) -> Caller {
    Caller { identity: identity(member, None), epoch }
}

pub fn protocols(names: &[&str], metadata: &[u8]) -> Vec<Protocol> {
    names.iter().map(|&name| Protocol { name: name.into(), metadata: metadata.into() }).collect()
}

/// A classic consumer of `orders` that owns nothing, with a session of 10 s and a rebalance timeout of 60 s.
pub fn join(member: &str) -> Join {
    Join {
        identity: identity(member, None),
        client: Client { id: "app".into(), host: "127.0.0.1".into() },
        session_timeout: Duration::from_secs(10),
        rebalance_timeout: Duration::from_secs(60),
        protocol_type: "consumer".into(),
        protocols: protocols(&["range"], &subscription(&[])),
        can_retry_with_id: false,
        can_skip_assignment: true,
    }
}

pub fn static_join(member: &str, instance: &str) -> Join {
    Join { identity: identity(member, Some(instance)), ..join(member) }
}

pub fn sync(joined: &Joined, assignments: Vec<(Name, Blob)>) -> SyncRequest {
    SyncRequest { caller: caller(&joined.member, joined.epoch), protocol_type: None, protocol: None, assignments }
}

pub fn heartbeat(joined: &Joined) -> Action {
    Action::Heartbeat(caller(&joined.member, joined.epoch))
}

pub fn leave(member: &str) -> Action {
    Action::Leave(vec![identity(member, None)])
}

/// Says nothing new.
pub fn beat(member: &str, epoch: i32) -> ConsumerHeartbeat {
    ConsumerHeartbeat {
        caller: caller(member, epoch),
        client: Client::default(),
        names_itself: true,
        rack: None,
        rebalance_timeout: None,
        topics: None,
        regex: None,
        assignor: None,
        owned: None,
    }
}

pub fn owning(member: &str, epoch: i32, owned: &[Partition]) -> ConsumerHeartbeat {
    ConsumerHeartbeat { owned: Some(owned.to_vec()), ..beat(member, epoch) }
}

pub fn subscribe(member: &str, topics: &[&str]) -> ConsumerHeartbeat {
    let topics = Some(topics.iter().map(|&topic| topic.into()).collect());
    ConsumerHeartbeat { topics, rebalance_timeout: Some(Duration::from_secs(60)), ..owning(member, 0, &[]) }
}

pub fn with_instance(instance: &str, mut beat: ConsumerHeartbeat) -> ConsumerHeartbeat {
    beat.caller.identity.instance = Some(instance.into());
    beat
}

pub fn commit(caller: Caller, topic: &str, partition: i32, offset: i64) -> Commit {
    let offsets = vec![NewOffset { partition, offset, leader_epoch: 0, metadata: None }];
    Commit { caller, knows_member_epochs: true, retention: None, topics: vec![(TopicKey::Name(topic.into()), offsets)] }
}

pub fn accepted() -> Answer {
    Answer::Outcomes(vec![Ok(())])
}

/// A list of one topic, `orders`, as classic consumers write it.
const ORDERS: &[u8] = b"\0\0\0\x01\0\x06orders";
const NULL: &[u8] = &[0xff; 4];

fn of_orders(indexes: &[i32]) -> Vec<u8> {
    let mut bytes = ORDERS.to_vec();
    bytes.put_i32(indexes.len() as i32);
    indexes.iter().for_each(|&index| bytes.put_i32(index));
    bytes
}

pub fn subscription(owned: &[i32]) -> Vec<u8> {
    [&[0, 1], ORDERS, NULL, &of_orders(owned)].concat()
}

pub fn assignment(indexes: &[i32]) -> Blob {
    [&[0, 1], &of_orders(indexes)[..], NULL].concat().into()
}

pub fn read_assignment(bytes: &[u8]) -> Vec<i32> {
    let Some(mut rest) = bytes.get(2..).and_then(|bytes| bytes.strip_prefix(ORDERS)) else { return Vec::new() };
    (0..rest.get_i32()).map(|_| rest.get_i32()).collect()
}

/// What a leader makes of `partitions` partitions.
pub fn round_robin(joined: &Joined, partitions: i32) -> Vec<(Name, Blob)> {
    let share = |rank: usize| assignment(&(rank as i32..partitions).step_by(joined.members.len()).collect::<Vec<_>>());
    joined.members.iter().enumerate().map(|(rank, member)| (member.id.clone(), share(rank))).collect()
}

impl Broker {
    #[track_caller]
    pub fn joined(&mut self, request: RequestId) -> Joined {
        match self.answer(request) {
            Some(Answer::Joined(joined)) => *joined,
            other => panic!("not joined: {other:?}"),
        }
    }

    #[track_caller]
    pub fn join(&mut self, join: Join) -> Joined {
        let request = self.send(join);
        self.joined(request)
    }

    /// Syncs, assigning if it leads, and returns the member's partitions.
    #[track_caller]
    pub fn collect(&mut self, joined: &Joined) -> Vec<i32> {
        match self.ask(sync(joined, round_robin(joined, 6))) {
            Answer::Synced(synced) => read_assignment(&synced.assignment),
            other => panic!("not synced: {other:?}"),
        }
    }

    /// Takes the first members of a classic group as far as the assignment. The leader comes first.
    pub fn gather<const N: usize>(&mut self, joins: [Join; N]) -> [Joined; N] {
        let requests = joins.map(|join| self.send(join));
        self.pass_seconds(3);
        let mut members = requests.map(|request| self.joined(request));
        members.sort_by_key(|joined| joined.member != joined.leader);
        members
    }

    /// A stable classic group. The leader comes first.
    pub fn form<const N: usize>(&mut self, joins: [Join; N]) -> [Joined; N] {
        self.gather(joins).map(|joined| {
            self.collect(&joined);
            joined
        })
    }

    #[track_caller]
    pub fn beat(&mut self, beat: ConsumerHeartbeat) -> Beat {
        match self.ask(beat) {
            Answer::Beat(beat) => beat,
            other => panic!("no beat: {other:?}"),
        }
    }

    /// Has the members of a consumer group obey at once until it is stable. Returns their partitions, by member id.
    pub fn settle(&mut self) -> Vec<Vec<Partition>> {
        for _ in 0..4 {
            let group = self.describe();
            let owned: Vec<_> = group.members.iter().map(|member| flatten(&member.assigned)).collect();
            if group.summary.state == State::Stable {
                return owned;
            }
            for (member, owned) in group.members.iter().zip(owned) {
                self.beat(owning(&member.profile.id, member.epoch, &owned));
            }
        }
        panic!("the group did not settle in three rounds");
    }
}

pub fn flatten(topics: &[TopicPartitions]) -> Vec<Partition> {
    topics.iter().flat_map(|t| t.partitions.iter().map(|&index| Partition { topic: t.id, index })).collect()
}
