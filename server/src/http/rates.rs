//! How fast each log grows, each group reads and each queue turns over, over the last half minute.
//!
//! The data path counts nothing for this: offsets are sampled. They are kept by log, so a topic that is created again
//! starts afresh, and only movements are stored, so a quiet partition costs a few words.

use std::collections::VecDeque;
use std::hash::Hash;
use std::sync::Arc;
use std::time::{Duration, Instant};

use millrun_engine::Stopped;
use millrun_engine::catalog::Catalog;
use millrun_engine::group::Name;
use millrun_engine::log::{Bounds, LogId};
use millrun_engine::queue::{FeedPartition, FeedStatus};
use millrun_engine::routing::{FeedId, QueueId};
use rustc_hash::FxHashMap;

use super::Site;
use super::figures::{Inspected, depth};
use super::history::{Counters, Figures, Subject};
use super::lag::unread;

const WINDOW_MS: i64 = 30_000;
/// For charts. It is short enough to show a change, and long enough to hide that commits come in steps.
const RECENT_MS: i64 = 10_000;
const PERIOD: Duration = Duration::from_secs(2);
const PERIOD_MAX: Duration = Duration::from_secs(15);
/// The sampler rests this many times as long as it worked, so a very large broker is sampled less often.
const REST_FACTOR: u32 = 200;

#[derive(Default)]
pub struct Rates {
    /// When the samples were taken. The window starts at the first, so that it covers whole steps.
    times_ms: VecDeque<i64>,
    produced: FxHashMap<LogId, Meter>,
    consumed: FxHashMap<(Name, LogId), Meter>,
    entered: FxHashMap<QueueId, Meter>,
    left: FxHashMap<QueueId, Meter>,
    fed: FxHashMap<(FeedId, LogId), Meter>,
}

struct Commit {
    group: Name,
    log: LogId,
    offset: u64,
    has_members: bool,
}

/// One offset's movements.
#[derive(Default)]
struct Meter {
    offset: u64,
    seen_ms: i64,
    since_ms: i64,
    /// When each was seen, and how far it went.
    steps: VecDeque<(i64, u64)>,
    /// When a commit last moved while its group had no members.
    unattended_ms: Option<i64>,
}

impl Meter {
    fn restart(&mut self, now_ms: i64, offset: u64) {
        *self = Self { offset, seen_ms: now_ms, since_ms: now_ms, ..Self::default() };
    }

    fn advance(&mut self, now_ms: i64, offset: u64) {
        if offset > self.offset {
            self.steps.push_back((now_ms, offset - self.offset));
        }
        (self.offset, self.seen_ms) = (offset, now_ms);
    }

    fn forget_until(&mut self, horizon_ms: i64) {
        self.since_ms = self.since_ms.max(horizon_ms);
        self.steps.retain(|(time_ms, _)| *time_ms > horizon_ms);
        if self.steps.is_empty() {
            self.steps.shrink_to_fit();
        }
    }

    /// A seek is not reading. Backwards it is plain to see. Forwards it is a lone commit in a group without members,
    /// whereas a consumer that chooses its own partitions goes on committing.
    fn follow(&mut self, now_ms: i64, commit: &Commit, bounds: Bounds) {
        let offset = commit.offset.min(bounds.end);
        let is_unattended = offset > self.offset && !commit.has_members;
        let is_lone = is_unattended && self.unattended_ms.is_none_or(|last_ms| last_ms < now_ms - WINDOW_MS);
        if offset < self.offset || is_lone {
            self.restart(now_ms, offset);
        }
        if is_unattended {
            self.unattended_ms = Some(now_ms);
        }
        // Records that were deleted before the group came to them were not read either.
        self.offset = self.offset.max(bounds.start.min(offset));
        self.advance(now_ms, offset);
    }

    fn rate(&self) -> f64 {
        self.rate_after(self.since_ms)
    }

    fn rate_after(&self, horizon_ms: i64) -> f64 {
        let moved: u64 = self.steps.iter().filter(|(time_ms, _)| *time_ms > horizon_ms).map(|(_, count)| count).sum();
        moved as f64 * 1000.0 / (self.seen_ms - self.since_ms.max(horizon_ms)).max(1) as f64
    }
}

fn meter<K: Eq + Hash>(meters: &mut FxHashMap<K, Meter>, key: K, now_ms: i64, offset: u64) -> &mut Meter {
    meters.entry(key).or_insert_with(|| Meter { offset, since_ms: now_ms, ..Meter::default() })
}

impl Rates {
    /// Comes before [`Self::record`], which ends a sample.
    fn record_queue(&mut self, now_ms: i64, queue: QueueId, entered: u64, left: u64) {
        meter(&mut self.entered, queue, now_ms, entered).advance(now_ms, entered);
        meter(&mut self.left, queue, now_ms, left).advance(now_ms, left);
    }

    fn record(&mut self, now_ms: i64, logs: &FxHashMap<LogId, Bounds>, commits: &[Commit]) {
        for (&log, bounds) in logs {
            meter(&mut self.produced, log, now_ms, bounds.end).advance(now_ms, bounds.end);
        }
        for commit in commits {
            let Some(&bounds) = logs.get(&commit.log) else { continue };
            let key = (commit.group.clone(), commit.log);
            meter(&mut self.consumed, key, now_ms, commit.offset.min(bounds.end)).follow(now_ms, commit, bounds);
        }
        self.times_ms.push_back(now_ms);
        while self.times_ms.get(1).is_some_and(|&second| second <= now_ms - WINDOW_MS) {
            self.times_ms.pop_front();
        }
        let keep = |meter: &mut Meter| {
            meter.forget_until(self.times_ms[0]);
            meter.seen_ms == now_ms
        };
        self.produced.retain(|_, meter| keep(meter));
        self.consumed.retain(|_, meter| keep(meter));
        self.entered.retain(|_, meter| keep(meter));
        self.left.retain(|_, meter| keep(meter));
    }

    pub fn produced(&self, log: LogId) -> f64 {
        self.produced.get(&log).map_or(0.0, Meter::rate)
    }

    pub fn consumed(&self, group: &Name, log: LogId) -> f64 {
        self.consumed.get(&(group.clone(), log)).map_or(0.0, Meter::rate)
    }

    fn record_feeds(&mut self, now_ms: i64, feeds: &[FeedStatus]) {
        for status in feeds {
            for FeedPartition { log, position, .. } in &status.partitions {
                let read = position.offset.saturating_sub(position.missed);
                let meter = meter(&mut self.fed, (status.feed.id, *log), now_ms, read);
                // A feed that gives up on a full queue steps back, and reads the same records again.
                meter.advance(now_ms, read.max(meter.offset));
                meter.forget_until(now_ms - WINDOW_MS);
            }
        }
        self.fed.retain(|_, meter| meter.seen_ms == now_ms);
    }

    pub fn fed(&self, feed: FeedId, log: LogId) -> f64 {
        self.fed.get(&(feed, log)).map_or(0.0, Meter::rate)
    }

    /// Entering and leaving.
    pub fn of_queue(&self, queue: QueueId) -> (f64, f64) {
        [&self.entered, &self.left].map(|meters| meters.get(&queue).map_or(0.0, Meter::rate)).into()
    }

    /// Produced and consumed, over the whole broker.
    pub fn totals(&self) -> (f64, f64) {
        let add = |sum, meter: &Meter| sum + meter.rate();
        let produced = self.produced.values().chain(self.entered.values()).fold(0.0, add);
        (produced, self.consumed.values().chain(self.left.values()).fold(0.0, add))
    }

    /// What the latest sample adds to the history: of the whole broker, and of each topic, group and queue.
    fn figures(
        &self,
        catalog: &Catalog,
        logs: &FxHashMap<LogId, Bounds>,
        commits: &[Commit],
        queues: &[Inspected],
    ) -> (Figures, FxHashMap<Subject, Figures>) {
        let now_ms = self.times_ms[self.times_ms.len() - 1];
        let horizon_ms = self.times_ms.iter().rfind(|&&time_ms| time_ms <= now_ms - RECENT_MS).map_or(0, |&ms| ms);
        let recent = |meter: Option<&Meter>| meter.map_or(0.0, |meter| meter.rate_after(horizon_ms) as f32);
        let (mut whole, mut subjects) = (Figures::default(), FxHashMap::<_, Figures>::default());
        for topic in catalog.topics() {
            let produce_rate = topic.logs.iter().map(|log| recent(self.produced.get(log))).sum();
            let figures = Figures { produce_rate, ..Figures::default() };
            whole.add(figures);
            subjects.insert(Subject::Topic(topic.id), figures);
        }
        for Commit { group, log, offset, .. } in commits {
            let lag = logs.get(log).map_or(0, |&bounds| bounds.end - unread(bounds, *offset).start);
            let consume_rate = recent(self.consumed.get(&(group.clone(), *log)));
            let figures = Figures { lag, produce_rate: recent(self.produced.get(log)), consume_rate };
            // Its topic has counted what was produced.
            whole.add(Figures { produce_rate: 0.0, ..figures });
            subjects.entry(Subject::Group(group.clone())).or_default().add(figures);
        }
        for (queue, status) in queues {
            let [produce_rate, consume_rate] = [&self.entered, &self.left].map(|meters| recent(meters.get(&queue.id)));
            let lag = status.map_or(0, depth);
            let figures = Figures { lag, produce_rate, consume_rate };
            whole.add(figures);
            subjects.insert(Subject::Queue(queue.id), figures);
        }
        (whole, subjects)
    }
}

pub(super) async fn keep_sampling(site: Arc<Site>) -> Result<(), Stopped> {
    loop {
        let started = Instant::now();
        sample(&site).await?;
        tokio::time::sleep((started.elapsed() * REST_FACTOR).clamp(PERIOD, PERIOD_MAX)).await;
    }
}

async fn sample(site: &Site) -> Result<(), Stopped> {
    let (catalog, mut commits) = (site.engine().catalog(), Vec::new());
    for group in site.groups().await? {
        for offsets in &group.offsets {
            let Some(topic) = catalog.topic_by_id(offsets.id) else { continue };
            commits.extend(offsets.partitions.iter().filter_map(|(partition, committed)| {
                let (log, offset) = (topic.log(*partition)?, committed.as_ref()?.offset.try_into().ok()?);
                Some(Commit { group: group.summary.group.clone(), log, offset, has_members: !group.members.is_empty() })
            }));
        }
    }
    let feeds = site.engine().feeds().await?;
    site.rates().record_feeds(site.engine().clock().steady(), &feeds);
    let (statuses, queues) = site.survey(&catalog).await?;
    let logs = statuses.into_iter().map(|(log, status)| (log, status.bounds)).collect();
    let (mut rates, now_ms) = (site.rates(), site.engine().clock().steady());
    for (queue, status) in &queues {
        status.inspect(|status| rates.record_queue(now_ms, queue.id, status.entered, status.left));
    }
    rates.record(now_ms, &logs, &commits);
    let (whole, subjects) = rates.figures(&catalog, &logs, &commits, &queues);
    site.history().record(now_ms, whole, Counters::of(site), subjects);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const LOG: LogId = LogId(100);

    /// Samples a log's start and end and a group's commit every two seconds.
    fn rates_after(has_members: bool, samples: impl IntoIterator<Item = (u64, u64, u64)>) -> Rates {
        let mut rates = Rates::default();
        for (turn, (start, end, offset)) in (0..).zip(samples) {
            let commit = Commit { group: "g".into(), log: LOG, offset, has_members };
            rates.record(turn * 2000, &[(LOG, Bounds { start, end })].into_iter().collect(), &[commit]);
        }
        rates
    }

    #[test]
    fn steady_traffic_gives_its_rates_in_bounded_memory() {
        for has_members in [true, false] {
            let rates = rates_after(has_members, (0..1000).map(|turn| (0, 1_000_000 + 200 * turn, 500 * turn)));
            assert_eq!((rates.produced(LOG), rates.consumed(&"g".into(), LOG)), (100.0, 250.0));
            assert_eq!(rates.produced[&LOG].steps.len(), 15);
        }
    }

    #[test]
    fn a_burst_is_forgotten_after_the_window() {
        let burst_then = |quiet| rates_after(true, [(0, 0, 0)].into_iter().chain(vec![(0, 600, 600); quiet])).totals();
        assert_eq!([burst_then(15), burst_then(16)], [(20.0, 20.0), (0.0, 0.0)]);
    }

    #[test]
    fn a_seek_either_way_is_not_reading() {
        let consumed =
            |has_members, offsets: [u64; 3]| rates_after(has_members, offsets.map(|at| (0, 9000, at))).totals().1;
        assert_eq!(consumed(false, [0, 0, 9000]), 0.0);
        assert_eq!(consumed(true, [8000, 9000, 0]), 0.0);
        assert_eq!(consumed(true, [9000, 0, 20]), 10.0);
    }

    #[test]
    fn records_that_retention_took_are_not_reading() {
        assert_eq!(rates_after(true, [(0, 9000, 0), (5000, 9000, 0), (5000, 9000, 5040)]).totals().1, 10.0);
    }

    #[test]
    fn a_topic_that_is_created_again_starts_afresh() {
        let mut rates = rates_after(true, [(0, 0, 0), (0, 100, 100)]);
        rates.record(4000, &[(LogId(101), Bounds { start: 0, end: 7000 })].into_iter().collect(), &[]);
        assert_eq!((rates.totals(), rates.produced.len(), rates.consumed.len()), ((0.0, 0.0), 1, 0));
    }
}
