//! The commands that work on a running broker. They go through its HTTP API, but change topics and groups as a Kafka
//! client does, and move messages as an AMQP client does.

pub mod consume;
pub mod exchange;
pub mod group;
pub mod lag;
pub mod policy;
pub mod produce;
pub mod queue;
mod routing;
mod server;
mod target;
pub mod topic;
pub mod user;

use anyhow::anyhow;
use millrun_server::report::TopicDetail;

use self::server::Server;
use crate::block_on;
use crate::client::{Connection, Position};
use crate::failure::{Failure, Result};
use crate::point::Point;
use crate::units;

/// What a table shows for a value that is not known.
const UNKNOWN: &str = "-";

fn parse_topic(text: &str) -> Result<String, String> {
    if text.starts_with("queue:") || text.starts_with("exchange:") {
        return Err("expected a topic; `millrun queue` and `millrun exchange` are for the others".into());
    }
    millrun_engine::catalog::check_name(text).map(|()| text.into()).map_err(|error| error.to_string())
}

fn count(number: Option<u64>) -> String {
    number.map_or(UNKNOWN.into(), units::count)
}

/// Without separators, so that it can be pasted into a command.
fn offset(offset: Option<u64>) -> String {
    offset.map_or(UNKNOWN.into(), |offset| offset.to_string())
}

fn rate(per_second: f64) -> String {
    if per_second > 0.0 && per_second < 10.0 {
        format!("{per_second:.2}")
    } else {
        units::count(per_second.round() as u64)
    }
}

/// A partition's first offset, and the one after its last.
#[derive(Clone, Copy)]
struct Span {
    partition: i32,
    start: u64,
    end: u64,
}

impl Span {
    /// Of one partition, or of all.
    fn of(topic: &TopicDetail, only: Option<u32>) -> Result<Vec<Self>> {
        let name = &topic.topic.name;
        let chosen = match only.map(|only| only as usize) {
            None => &topic.by_partition[..],
            Some(only) => {
                topic.by_partition.get(only..=only).ok_or_else(|| anyhow!("{name} has no partition {only}"))?
            }
        };
        let spans = chosen.iter().map(|found| match (found.partition, found.start, found.end) {
            (partition, Some(start), Some(end)) => Ok(Self { partition, start, end }),
            (partition, ..) => Err(Failure::Failed(anyhow!(
                "partition {partition} of {name} is damaged\nChoose another with --partition, or run `millrun repair`."
            ))),
        });
        spans.collect()
    }
}

/// Where a point is in each span. A time that no record has reached is the end.
async fn locate(kafka: &mut Connection, topic: &str, spans: &[Span], point: Point) -> Result<Vec<Position>> {
    let points = match point {
        Point::Time(time) => {
            let partitions: Vec<_> = spans.iter().map(|span| span.partition).collect();
            kafka.offsets(topic, &partitions, time).await?.iter().map(|at| Point::Offset(at.offset)).collect()
        }
        _ => vec![point; spans.len()],
    };
    let within = |(span, point): (&Span, Point)| Position {
        partition: span.partition,
        offset: point.offset_within(span.start, span.end).expect("times have been looked up"),
    };
    Ok(spans.iter().zip(points).map(within).collect())
}
