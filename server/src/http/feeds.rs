//! The feeds' rows in `/api/lag`, from which their metrics come too.

use millrun_engine::Stopped;
use millrun_engine::access::{Action::See, Caller, Resource};
use millrun_engine::queue::{FeedPartition, FeedStatus};

use super::Site;
use super::groups::ages;
use super::lag::unread;
use super::report::{Backlog, FeedState, Lag, PartitionLag};

pub(super) async fn lag(
    site: &Site,
    caller: &Caller,
    with_ages: bool,
    is_wanted: impl Fn(&str) -> bool,
) -> Result<Vec<Lag>, Stopped> {
    let mut feeds = site.engine().feeds().await?;
    feeds.retain(|FeedStatus { feed, .. }| {
        let is_seen = caller.may(See, Resource::Exchange(&feed.vhost, &feed.exchange));
        let names = [&feed.exchange, &feed.topic, &feed.vhost];
        is_seen && caller.may(See, Resource::Topic(&feed.topic)) && names.into_iter().any(|name| is_wanted(name))
    });
    let places = || feeds.iter().flat_map(|status| &status.partitions);
    let logs = site.statuses(places().map(|at| at.log).collect()).await?;
    let unread = |at: &FeedPartition| Some(unread(logs.get(&at.log)?.bounds, at.position.offset));
    let first_unread = |at: &FeedPartition| Some((at.log, unread(at)?.next()?));
    let ages =
        if with_ages { ages(site, places().filter_map(first_unread).collect()).await? } else { Default::default() };

    let rates = site.rates();
    let row = |FeedStatus { feed, partitions, paused }: &FeedStatus| {
        let by_partition = Vec::from_iter(partitions.iter().map(|at| {
            let (lag, age) =
                (unread(at).map(|left| left.end - left.start), first_unread(at).and_then(|at| ages.get(&at)));
            PartitionLag {
                partition: at.partition as i32,
                member: None,
                committed: lag.map(|_| at.position.offset),
                end: unread(at).map(|left| left.end),
                backlog: Backlog::new(lag, age.copied(), rates.produced(at.log), rates.fed(feed.id, at.log)),
            }
        }));
        // What is already gone counts before the feed has come to it.
        let gone = |at: &FeedPartition| unread(at).map_or(0, |left| left.start.saturating_sub(at.position.offset));
        let state = FeedState {
            vhost: feed.vhost.to_string(),
            paused: paused.clone(),
            unrouted: partitions.iter().map(|at| at.position.unrouted).sum(),
            missed: partitions.iter().map(|at| at.position.missed + gone(at)).sum(),
        };
        Lag {
            kind: "feed".into(),
            name: feed.exchange.to_string(),
            source: feed.topic.to_string(),
            consumers: usize::from(paused.is_none()),
            backlog: Backlog::sum(by_partition.iter().map(|partition| partition.backlog)),
            feed: Some(state),
            by_partition,
        }
    };
    Ok(feeds.iter().map(row).collect())
}
