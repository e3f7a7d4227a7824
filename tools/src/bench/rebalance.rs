//! The `rebalance` workload: members join a new group at once, and the clock stops when they have shared out the topic.
//!
//! Members heartbeat every 100 ms in both protocols, whatever the broker suggests, so that the figure is the
//! coordinator's work and not the sum of its timers.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use bytes::{BufMut, Bytes};
use kafka_protocol::ResponseError::{MemberIdRequired, RebalanceInProgress};
use kafka_protocol::messages::consumer_group_heartbeat_request::TopicPartitions;
use kafka_protocol::messages::consumer_protocol_assignment::TopicPartition;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::{
    ConsumerGroupHeartbeatRequest, ConsumerProtocolAssignment, ConsumerProtocolSubscription, HeartbeatRequest,
    JoinGroupRequest, JoinGroupResponse, LeaveGroupRequest, SyncGroupRequest,
};
use kafka_protocol::protocol::{Decodable, Encodable, StrBytes};

use super::Bench;
use super::args::Protocol;
use super::phase::{Phase, all};
use super::report::Measured;
use crate::client::{self, Connection, Topic, accepted, patiently, text};
use crate::failure::{Failure, Result};

const HEARTBEAT: Duration = Duration::from_millis(100);
const SESSION_MS: i32 = 45_000;

pub async fn run(bench: &Bench<'_>, members: u32, protocol: Protocol) -> Result<Measured> {
    let warming = Instant::now();
    while warming.elapsed() < bench.args.warmup {
        let mut group = Group::open(bench, members, protocol).await?;
        group.settle("warm-up", bench.args.duration()).await?;
        group.leave().await?;
    }
    let mut group = Group::open(bench, members, protocol).await?;
    let meter = bench.start_meter().await?;
    let settled = group.settle("timed", bench.args.duration()).await?;
    let cpu = meter.stop(1).await?;
    group.leave().await?;
    let check = Ok(format!("each partition has one owner, and {members} members have even shares")).try_into()?;
    Ok(Measured { settle_seconds: Some(settled.as_secs_f64()), check: Some(check), ..Measured::new(cpu) })
}

struct Group<'a> {
    members: Vec<Member<'a>>,
    partitions: usize,
}

struct Member<'a> {
    connection: Connection,
    protocol: Protocol,
    topic: &'a Topic,
    group: StrBytes,
    id: StrBytes,
    /// The generation or member epoch, while the member has an assignment.
    epoch: Option<i32>,
    owned: Vec<i32>,
    /// An assignment that the next heartbeat must acknowledge.
    unacknowledged: Option<Vec<TopicPartitions>>,
}

/// A member's epoch and partitions.
type Share = Option<(i32, Vec<i32>)>;

impl<'a> Group<'a> {
    async fn open(bench: &'a Bench<'a>, count: u32, protocol: Protocol) -> Result<Self> {
        let (name, topic, mut members) = (super::fresh_name(), &bench.topic, Vec::new());
        let coordinator = Connection::open(bench.address).await?.coordinator(&name).await?;
        for _ in 0..count {
            let (connection, group) = (Connection::open(&coordinator).await?, text(&name));
            let id = if protocol == Protocol::Consumer { text(&super::fresh_name()) } else { StrBytes::default() };
            members.push(Member {
                connection,
                protocol,
                topic,
                group,
                id,
                epoch: None,
                owned: vec![],
                unacknowledged: None,
            });
        }
        Ok(Self { members, partitions: topic.partitions })
    }

    async fn settle(&mut self, label: &'static str, limit: Duration) -> Result<Duration> {
        let phase = Phase::begin(label, limit, u64::MAX);
        let (shares, settled) = (RefCell::new(vec![None; self.members.len()]), std::cell::OnceCell::new());
        let take_part = async |(index, member): (usize, &mut Member<'_>)| {
            while settled.get().is_none() {
                patiently(async || member.step().await).await?;
                let share = member.epoch.map(|epoch| (epoch, member.owned.clone()));
                let before = std::mem::replace(&mut shares.borrow_mut()[index], share);
                if shares.borrow()[index] != before && is_settled(&shares.borrow(), self.partitions) {
                    settled.get_or_init(|| phase.start.elapsed());
                } else if member.epoch.is_some() && member.unacknowledged.is_none() {
                    tokio::time::sleep(HEARTBEAT).await;
                }
            }
            Ok(())
        };
        let members = phase.show(all(self.members.iter_mut().enumerate().map(take_part)));
        let late =
            |_| Failure::Check(format!("the group did not settle in {limit:?}; a longer --duration waits longer"));
        tokio::time::timeout(limit, members).await.map_err(late)??;
        Ok(*settled.get().expect("members stop only once it is set"))
    }

    async fn leave(mut self) -> Result<()> {
        all(self.members.iter_mut().map(async |member| Ok(member.leave().await?))).await
    }
}

/// All are in one epoch, with even shares that cover each partition once.
fn is_settled(shares: &[Share], partitions: usize) -> bool {
    let (Some(Some((epoch, _))), even) = (shares.first(), partitions / shares.len()) else { return false };
    let is_fair =
        |share: &Share| share.as_ref().is_some_and(|(at, own)| at == epoch && (even..=even + 1).contains(&own.len()));
    shares.iter().all(is_fair) && {
        let mut owned: Vec<i32> = shares.iter().flatten().flat_map(|(_, owned)| owned).copied().collect();
        owned.sort_unstable();
        owned.into_iter().eq(0..partitions as i32)
    }
}

impl Member<'_> {
    async fn step(&mut self) -> client::Result<()> {
        let outcome = match (self.protocol, self.epoch) {
            (Protocol::Consumer, epoch) => return self.consumer_heartbeat(epoch.unwrap_or(0)).await,
            (Protocol::Classic, None) => self.join().await,
            (Protocol::Classic, Some(generation)) => {
                let beat = HeartbeatRequest::default().with_group_id(self.group.clone().into());
                let beat = beat.with_member_id(self.id.clone()).with_generation_id(generation);
                accepted("take a heartbeat", self.connection.call(&beat).await?.error_code, None)
            }
        };
        if let Some(RebalanceInProgress | MemberIdRequired) = outcome.as_ref().err().and_then(client::Error::refusal) {
            self.epoch = None;
            return Ok(());
        }
        outcome
    }

    async fn join(&mut self) -> client::Result<()> {
        let subscription = ConsumerProtocolSubscription::default().with_topics(vec![text(&self.topic.name)]);
        let protocol =
            JoinGroupRequestProtocol::default().with_name(text("roundrobin")).with_metadata(embed(&subscription));
        let request = JoinGroupRequest::default()
            .with_group_id(self.group.clone().into())
            .with_member_id(self.id.clone())
            .with_session_timeout_ms(SESSION_MS)
            .with_rebalance_timeout_ms(SESSION_MS)
            .with_protocol_type(text("consumer"))
            .with_protocols(vec![protocol]);
        let joined = self.connection.call(&request).await?;
        if !joined.member_id.is_empty() {
            self.id = joined.member_id.clone();
        }
        accepted("admit a member", joined.error_code, None)?;

        let request = SyncGroupRequest::default()
            .with_group_id(self.group.clone().into())
            .with_member_id(self.id.clone())
            .with_generation_id(joined.generation_id)
            .with_protocol_type(joined.protocol_type.clone())
            .with_protocol_name(joined.protocol_name.clone())
            .with_assignments(self.assign(&joined));
        let synced = self.connection.call(&request).await?;
        accepted("hand out an assignment", synced.error_code, None)?;
        let mut body = synced.assignment.get(2..).unwrap_or_default();
        let assignment = ConsumerProtocolAssignment::decode(&mut body, 0).map_err(client::Error::protocol)?;
        self.owned = assignment.assigned_partitions.into_iter().flat_map(|topic| topic.partitions).collect();
        self.epoch = Some(joined.generation_id);
        Ok(())
    }

    /// Only the leader is told of any members.
    fn assign(&self, joined: &JoinGroupResponse) -> Vec<SyncGroupRequestAssignment> {
        let shares = (0..).zip(&joined.members).map(|(first, member)| {
            let partitions = (first..self.topic.partitions as i32).step_by(joined.members.len()).collect();
            let topic = TopicPartition::default().with_topic(text(&self.topic.name)).with_partitions(partitions);
            let share = embed(&ConsumerProtocolAssignment::default().with_assigned_partitions(vec![topic]));
            SyncGroupRequestAssignment::default().with_member_id(member.member_id.clone()).with_assignment(share)
        });
        shares.collect()
    }

    async fn consumer_heartbeat(&mut self, epoch: i32) -> client::Result<()> {
        let mut beat = ConsumerGroupHeartbeatRequest::default()
            .with_group_id(self.group.clone().into())
            .with_member_id(self.id.clone())
            .with_member_epoch(epoch)
            .with_topic_partitions(self.unacknowledged.clone());
        if epoch == 0 {
            beat.rebalance_timeout_ms = SESSION_MS;
            beat.subscribed_topic_names = Some(vec![text(&self.topic.name)]);
            beat.topic_partitions = Some(Vec::new());
        }
        let answer = self.connection.call(&beat).await?;
        accepted("take a heartbeat", answer.error_code, answer.error_message.as_deref())?;
        (self.epoch, self.unacknowledged) = (Some(answer.member_epoch), None);
        if let Some(assignment) = answer.assignment {
            let topics = assignment.topic_partitions.into_iter();
            let topics: Vec<_> = topics
                .map(|t| TopicPartitions::default().with_topic_id(t.topic_id).with_partitions(t.partitions))
                .collect();
            self.owned = topics.iter().flat_map(|topic| &topic.partitions).copied().collect();
            self.unacknowledged = Some(topics);
        }
        Ok(())
    }

    async fn leave(&mut self) -> client::Result<()> {
        if self.protocol == Protocol::Consumer {
            return self.consumer_heartbeat(-1).await;
        }
        let leaver = MemberIdentity::default().with_member_id(self.id.clone());
        let request = LeaveGroupRequest::default().with_group_id(self.group.clone().into()).with_members(vec![leaver]);
        accepted("let a member leave", self.connection.call(&request).await?.error_code, None)
    }
}

/// A subscription or an assignment as it travels inside a request: version 0, and then the fields.
fn embed(message: &impl Encodable) -> Bytes {
    let mut bytes = Vec::new();
    bytes.put_i16(0);
    message.encode(&mut bytes, 0).expect("only version 0's fields are set");
    bytes.into()
}

#[cfg(test)]
mod tests {
    use super::is_settled;

    #[test]
    fn a_group_has_settled_only_when_each_partition_has_one_owner_in_one_epoch() {
        let first = Some((2, vec![0, 2]));
        assert!(is_settled(&[first.clone(), Some((2, vec![3, 1]))], 4));
        for second in [None, Some((1, vec![1, 3])), Some((2, vec![1])), Some((2, vec![1, 2]))] {
            assert!(!is_settled(&[first.clone(), second], 4));
        }
        assert!(!is_settled(&[Some((2, vec![0, 1, 2, 3])), Some((2, vec![]))], 4));
    }
}
