//! The `commits` workload: groups without members commit ever higher offsets, and then fetch them back.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use kafka_protocol::messages::OffsetCommitRequest;

use super::Bench;
use super::phase::{Phase, all};
use super::report::Measured;
use crate::client::{Connection, Position, Topic, commit_accepted, commit_request, patiently};
use crate::failure::{Failure, Result};

struct Committer {
    connection: Connection,
    request: OffsetCommitRequest,
}

pub async fn run(bench: &Bench<'_>, groups: u32, in_flight: u32) -> Result<Measured> {
    let (mut cluster, mut committers) = (Connection::open(bench.address).await?, Vec::new());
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
    async fn open(cluster: &mut Connection, topic: &Topic) -> Result<Self> {
        let group = super::fresh_name();
        let mut connection = Connection::open(&cluster.coordinator(&group).await?).await?;
        let starts = Vec::from_iter((0..topic.partitions as i32).map(|partition| Position { partition, offset: 0 }));
        let request = commit_request(&group, &topic.name, &starts);
        patiently(async || commit_accepted(connection.call(&request).await?)).await?;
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
            commit_accepted(self.connection.receiver.receive(pending).await?)?;
            now = Instant::now();
            phase.written.add(now, 1, 0, 0);
            phase.written.time(now - sent, 1);
        }
    }

    async fn check(&mut self) -> Result<()> {
        let (group, sent) = (&self.request.group_id, &self.request.topics[0]);
        let indexes = sent.partitions.iter().map(|partition| partition.partition_index).collect();
        let last = sent.partitions[0].committed_offset;
        let found = self.connection.committed(group, &sent.name, indexes, false).await?;
        if found != vec![last; sent.partitions.len()] {
            return Err(Failure::Check(format!("group {} does not hold offset {last}, which it committed", group.0)));
        }
        Ok(())
    }
}
