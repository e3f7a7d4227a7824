//! The `commits` workload: groups without members commit ever higher offsets, and then fetch them back.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use kafka_protocol::messages::offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::{OffsetCommitRequest, OffsetCommitResponse, OffsetFetchRequest};

use super::Bench;
use super::phase::{Phase, all};
use super::report::Measured;
use crate::client::{self, Cluster, Connection, Topic, accepted, only, patiently, text};
use crate::failure::{Failure, Result};

struct Committer {
    connection: Connection,
    request: OffsetCommitRequest,
}

pub async fn run(bench: &Bench<'_>, groups: u32, in_flight: u32) -> Result<Measured> {
    let (mut cluster, mut committers) = (Cluster::connect(bench.address).await?, Vec::new());
    for _ in 0..groups {
        committers.push(Committer::open(&mut cluster, &bench.topic).await?);
    }
    let mut commit = async |label, duration: Duration| {
        let phase = Phase::begin(label, duration, u64::MAX);
        phase.show(all(committers.iter_mut().map(|committer| committer.run(&phase, in_flight as usize)))).await?;
        Ok::<_, Failure>(phase.written.since(phase.start))
    };
    commit("warm-up", bench.args.warmup).await?;
    let meter = bench.start_meter().await?;
    let commit = commit("timed", bench.args.duration()).await?;
    let cpu = meter.stop(commit.map_or(0, |flow| flow.messages)).await?;

    let checked = all(committers.iter_mut().map(Committer::check)).await;
    let check = checked.map(|()| format!("{groups} groups hold the offsets that they last committed")).try_into()?;
    Ok(Measured { commit, check: Some(check), ..Measured::new(cpu) })
}

impl Committer {
    /// Returns once a first commit has shown that the coordinator is ready.
    async fn open(cluster: &mut Cluster, topic: &Topic) -> Result<Self> {
        let group = super::fresh_name();
        let mut connection = Connection::open(&cluster.coordinator(&group).await?).await?;
        let partition = |index| OffsetCommitRequestPartition::default().with_partition_index(index);
        let partitions = (0..topic.partitions as i32).map(partition).collect();
        let topic = OffsetCommitRequestTopic::default().with_name(text(&topic.name)).with_partitions(partitions);
        let request = OffsetCommitRequest::default().with_group_id(text(&group)).with_topics(vec![topic]);
        patiently(async || committed(connection.call(&request).await?)).await?;
        Ok(Self { connection, request })
    }

    async fn run(&mut self, phase: &Phase, in_flight_max: usize) -> Result<()> {
        let (mut in_flight, mut now) = (VecDeque::new(), Instant::now());
        loop {
            while in_flight.len() < in_flight_max && phase.is_open_at(now) {
                self.request.topics[0].partitions.iter_mut().for_each(|partition| partition.committed_offset += 1);
                in_flight.push_back((self.connection.sender.send(&self.request).await?, now));
            }
            let Some((pending, sent)) = in_flight.pop_front() else { return Ok(()) };
            committed(self.connection.receiver.receive(pending).await?)?;
            now = Instant::now();
            phase.written.add(now, 1, 0, 0);
            phase.written.time(now - sent, 1);
        }
    }

    async fn check(&mut self) -> Result<()> {
        let (group, sent) = (&self.request.group_id, &self.request.topics[0]);
        let indexes = sent.partitions.iter().map(|partition| partition.partition_index).collect();
        let topic = OffsetFetchRequestTopic::default().with_name(sent.name.clone()).with_partition_indexes(indexes);
        let request = OffsetFetchRequest::default().with_group_id(group.clone()).with_topics(Some(vec![topic]));
        let response = self.connection.call(&request).await?;
        accepted("fetch offsets", response.error_code, None)?;
        let (found, last) = (only(response.topics)?.partitions, sent.partitions[0].committed_offset);
        if found.len() != sent.partitions.len() || found.iter().any(|partition| partition.committed_offset != last) {
            return Err(Failure::Check(format!("group {} does not hold offset {last}, which it committed", group.0)));
        }
        Ok(())
    }
}

fn committed(response: OffsetCommitResponse) -> client::Result<()> {
    only(response.topics)?.partitions.iter().try_for_each(|answer| accepted("commit offsets", answer.error_code, None))
}
