//! The feeds' rows in `/api/lag`, from which their metrics come too.

use millrun_engine::Stopped;
use millrun_engine::access::{Action::See, Caller, Resource};
use millrun_engine::queue::{FeedPartition, FeedStatus};

use super::Place;
use crate::http::Site;
use crate::http::report::{Backlog, FeedState, Lag};

pub(in crate::http) async fn rows(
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
    let all = || feeds.iter().flat_map(|status| &status.partitions);
    let logs = site.statuses(all().map(|at| at.log).collect()).await?;
    let bounds = |at: &FeedPartition| Some(logs.get(&at.log)?.bounds);
    let place = |at: &FeedPartition| {
        let bounds = bounds(at);
        Place { log: at.log, member: None, committed: bounds.map(|_| at.position.offset), bounds }
    };
    let unread = all().filter_map(|at| place(at).first_unread()).collect();
    let ages = if with_ages { site.ages(unread).await? } else { Default::default() };

    let rates = site.rates();
    let row = |FeedStatus { feed, partitions, paused }: &FeedStatus| {
        let by_partition =
            Vec::from_iter(partitions.iter().map(|at| {
                place(at).row(at.partition as i32, &ages, rates.produced(at.log), rates.fed(feed.id, at.log))
            }));
        // What is already gone counts before the feed has come to it.
        let gone = |at: &FeedPartition| bounds(at).map_or(0, |bounds| bounds.start.saturating_sub(at.position.offset));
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
