//! `/api/history`: the last quarter of an hour of the broker, and of each topic, group and queue, for charts.
//!
//! What has been empty and still all that time takes no memory, and the more there are that have not, the further
//! apart their points are.

use std::collections::VecDeque;
use std::sync::Arc;

use axum::extract::{Query, State};
use axum::{Extension, Json};
use millrun_engine::access::{Action, Caller, Resource};
use millrun_engine::group::Name;
use millrun_engine::routing::{DEFAULT_VHOST, QueueId};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{Refusal, Reply, Site, topics};
use crate::census::Protocol;

const SPAN_MS: i64 = 15 * 60_000;
/// For all topics, groups and queues together, beyond three for each.
const POINTS_MAX: i64 = 200_000;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Subject {
    Topic(Uuid),
    Group(Name),
    Queue(QueueId),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub(super) struct Figures {
    pub lag: u64,
    pub produce_rate: f32,
    pub consume_rate: f32,
}

impl Figures {
    pub fn add(&mut self, other: Self) {
        self.lag += other.lag;
        self.produce_rate += other.produce_rate;
        self.consume_rate += other.consume_rate;
    }
}

/// The broker's totals since it started.
#[derive(Clone, Copy, Default)]
pub(super) struct Counters {
    received_bytes: u64,
    sent_bytes: u64,
    commits: u64,
    commit_seconds: f64,
}

impl Counters {
    pub fn of(site: &Site) -> Self {
        let totals = Protocol::ALL.map(|protocol| site.broker.census.totals(protocol));
        let shards = site.engine().commit_latencies();
        Self {
            received_bytes: totals.iter().map(|totals| totals.received_bytes).sum(),
            sent_bytes: totals.iter().map(|totals| totals.sent_bytes).sum(),
            commits: shards.iter().map(|times| times.count()).sum(),
            commit_seconds: shards.iter().map(|times| times.total_seconds()).sum(),
        }
    }
}

/// What only the whole broker has, since the point before.
#[derive(Clone, Copy, Debug, Serialize)]
struct Load {
    received_bytes_rate: f64,
    sent_bytes_rate: f64,
    /// The mean, if there was a commit.
    commit_seconds: Option<f64>,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub(super) struct Point {
    time_ms: i64,
    #[serde(flatten)]
    figures: Figures,
    #[serde(flatten)]
    load: Option<Load>,
}

#[derive(Default)]
pub(super) struct History {
    broker: VecDeque<Point>,
    counters: Counters,
    subjects: FxHashMap<Subject, VecDeque<(i64, Figures)>>,
}

impl History {
    /// A subject that is left out is forgotten.
    pub fn record(&mut self, now_ms: i64, whole: Figures, counters: Counters, subjects: FxHashMap<Subject, Figures>) {
        let last_ms = self.broker.back().map_or(now_ms, |last| last.time_ms);
        let before = std::mem::replace(&mut self.counters, counters);
        let rate = |now: u64, before: u64| (now - before) as f64 * 1000.0 / (now_ms - last_ms) as f64;
        let commits = Some(counters.commits - before.commits).filter(|&commits| commits > 0);
        let load = (now_ms > last_ms).then(|| Load {
            received_bytes_rate: rate(counters.received_bytes, before.received_bytes),
            sent_bytes_rate: rate(counters.sent_bytes, before.sent_bytes),
            commit_seconds: commits.map(|commits| (counters.commit_seconds - before.commit_seconds) / commits as f64),
        });
        self.broker.push_back(Point { time_ms: now_ms, figures: whole, load });
        self.broker.retain(|point| point.time_ms >= now_ms - SPAN_MS);

        let (spacing_ms, still) = (SPAN_MS * self.subjects.len() as i64 / POINTS_MAX, Figures::default());
        let mut earlier = std::mem::take(&mut self.subjects);
        for (subject, figures) in subjects {
            let mut points = match earlier.remove(&subject) {
                Some(points) => points,
                None if figures == still => continue,
                None => VecDeque::from_iter((now_ms > last_ms).then_some((last_ms, still))),
            };
            if let Some((previous, last)) = points.iter().rev().nth(1).zip(points.back())
                && (last.0 - previous.0 < spacing_ms || [previous.1, last.1] == [figures; 2])
            {
                points.pop_back();
            }
            points.push_back((now_ms, figures));
            while points.get(1).is_some_and(|second| second.0 <= now_ms - SPAN_MS) {
                points.pop_front();
            }
            points.shrink_to(2 * points.len());
            if points.iter().any(|point| point.1 != still) {
                self.subjects.insert(subject, points);
            }
        }
    }

    /// It spans what the broker's own history does. Between two points, read along the line.
    fn of(&self, subject: &Subject) -> Vec<Point> {
        let Some((first, last)) = self.broker.front().zip(self.broker.back()) else { return Vec::new() };
        let mut points = self.subjects.get(subject).cloned().unwrap_or([(last.time_ms, Figures::default())].into());
        if points[0].0 > first.time_ms {
            points.push_front((first.time_ms, Figures::default()));
        }
        let point = |(time_ms, figures): (i64, _)| Point { time_ms: time_ms.max(first.time_ms), figures, load: None };
        points.into_iter().map(point).collect()
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Choice {
    topic: Option<String>,
    group: Option<String>,
    queue: Option<String>,
    vhost: Option<String>,
}

pub(super) async fn show(
    State(site): State<Arc<Site>>,
    Extension(caller): Extension<Caller>,
    Query(choice): Query<Choice>,
) -> Reply<Vec<Point>> {
    let catalog = site.engine().catalog();
    let subject = match &choice {
        Choice { topic: None, group: None, queue: None, vhost: None } => {
            caller.check(Action::See, Resource::Broker)?;
            None
        }
        Choice { topic: Some(name), group: None, queue: None, vhost: None } => {
            caller.check(Action::See, Resource::Topic(name))?;
            Some(Subject::Topic(topics::find(&site, name)?.id))
        }
        Choice { topic: None, group: Some(name), queue: None, vhost: None } => {
            caller.check(Action::See, Resource::Group(name))?;
            Some(Subject::Group(name.as_str().into()))
        }
        Choice { topic: None, group: None, queue: Some(name), vhost } => {
            let vhost = vhost.as_deref().unwrap_or(DEFAULT_VHOST);
            caller.check(Action::See, catalog.queue_resource(vhost, name))?;
            let queue = catalog.topology.vhost(vhost).and_then(|vhost| vhost.queue(name));
            Some(Subject::Queue(queue.ok_or_else(|| Refusal::no_such("queue", name))?.id))
        }
        _ => return Err(Refusal::bad("give one of `topic`, `group` and `queue`, and `vhost` only with `queue`")),
    };
    let (history, clock) = (site.history(), site.engine().clock());
    let mut points = subject.map_or_else(|| history.broker.iter().copied().collect(), |subject| history.of(&subject));
    let shift_ms = clock.wall() - clock.steady();
    points.iter_mut().for_each(|point| point.time_ms += shift_ms);
    Ok(Json(points))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(turns: i64, queues: u64, lag_at: fn(i64) -> u64) -> History {
        let mut history = History::default();
        for turn in 0..turns {
            let figures = Figures { lag: lag_at(turn), ..Figures::default() };
            let subjects = (0..queues).map(|id| (Subject::Queue(QueueId(id)), figures)).collect();
            history.record(turn * 2000, figures, Counters::default(), subjects);
        }
        history
    }

    #[test]
    fn a_level_stretch_takes_two_points_and_a_forgotten_burst_none() {
        let burst = |turn| if (3..10).contains(&turn) { 7 } else { 0 };
        let points = after(20, 1, burst).of(&Subject::Queue(QueueId(0)));
        let lags = Vec::from_iter(points.iter().map(|point| (point.time_ms / 2000, point.figures.lag)));
        assert_eq!(lags, [(0, 0), (2, 0), (3, 7), (9, 7), (10, 0), (19, 0)]);
        let later = after(470, 1, burst);
        assert_eq!((later.subjects.len(), later.broker.len()), (0, 451));
    }

    #[test]
    fn many_busy_queues_share_a_bounded_number_of_points() {
        let history = after(500, 1000, |turn| turn as u64);
        let points: usize = history.subjects.values().map(VecDeque::len).sum();
        assert!((100_000..=POINTS_MAX as usize + 3000).contains(&points), "{points}");
        assert_eq!(history.of(&Subject::Queue(QueueId(5))).last().unwrap().figures.lag, 499);
    }
}
