//! Writes a Fetch reply around the records, which stay where they are.

use std::rc::Rc;

use bytes::BufMut;
use kafka_protocol::ResponseError;
use millrun_engine::group::TopicKey;

use super::Outcome;
use crate::kafka::wire::Style;
use crate::net::Outgoing;

const FLEXIBLE_FROM: i16 = 12;

pub fn refuse(version: i16, error: ResponseError) -> Outgoing {
    write(version, error.code(), 0, false, Vec::new())
}

pub fn encode(
    version: i16,
    session: i32,
    read_committed: bool,
    partitions: Vec<(Rc<TopicKey>, i32, Outcome)>,
) -> Outgoing {
    write(version, 0, session, read_committed, partitions)
}

fn write(
    version: i16,
    code: i16,
    session: i32,
    read_committed: bool,
    partitions: Vec<(Rc<TopicKey>, i32, Outcome)>,
) -> Outgoing {
    let (mut out, style) = (Outgoing::default(), Style { flexible: version >= FLEXIBLE_FROM });
    out.tail.reserve(64 + 48 * partitions.len());
    out.tail.put_i32(0); // Throttle time.
    if version >= 7 {
        out.tail.put_i16(code);
        out.tail.put_i32(session);
    }
    let runs: Vec<_> = partitions.chunk_by(|a, b| a.0 == b.0).map(|run| (run[0].0.clone(), run.len())).collect();
    let mut partitions = partitions.into_iter();
    style.length(&mut out.tail, Some(runs.len()));
    for (topic, count) in runs {
        style.topic(&mut out.tail, &topic);
        style.length(&mut out.tail, Some(count));
        for (_, partition, outcome) in partitions.by_ref().take(count) {
            write_partition(&mut out, version, read_committed, partition, outcome);
        }
        style.no_tags(&mut out.tail);
    }
    style.no_tags(&mut out.tail);
    out
}

fn write_partition(out: &mut Outgoing, version: i16, read_committed: bool, partition: i32, outcome: Outcome) {
    let style = Style { flexible: version >= FLEXIBLE_FROM };
    let offsets = outcome.as_ref().map(|fetched| [fetched.bounds.start, fetched.stable, fetched.bounds.end]);
    let [start, stable, end] = offsets.map_or([-1; 3], |offsets| offsets.map(|offset| offset as i64));
    out.tail.put_i32(partition);
    out.tail.put_i16(outcome.as_ref().err().map_or(0, ResponseError::code));
    out.tail.put_i64(end);
    out.tail.put_i64(stable);
    if version >= 5 {
        out.tail.put_i64(start);
    }
    let mut fetched = outcome.unwrap_or_default();
    let aborts = std::mem::take(&mut fetched.aborts).into_sorted();
    style.length(&mut out.tail, read_committed.then_some(aborts.len()));
    for aborted in aborts {
        out.tail.put_i64(aborted.producer);
        out.tail.put_u64(aborted.first);
        style.no_tags(&mut out.tail);
    }
    if version >= 11 {
        out.tail.put_i32(-1); // No other replica to prefer.
    }
    // Never null, which some clients cannot read.
    style.length(&mut out.tail, Some(fetched.size() as usize));
    fetched.chunks.into_iter().for_each(|chunk| out.push(chunk));
    style.no_tags(&mut out.tail);
}
