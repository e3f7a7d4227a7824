//! `/api/lag`: how far behind each group, feed and queue is, and when it will have caught up.

mod backlog;
pub(super) mod feeds;
mod place;

use std::sync::Arc;

use axum::extract::{Query, State};
use axum::{Extension, Json};
use millrun_engine::Stopped;
use millrun_engine::access::Caller;
use millrun_engine::routing::QueueKind;
use serde::Deserialize;

use self::backlog::age_seconds;
pub(super) use self::backlog::{total, unread};
pub(super) use self::place::Place;
use super::figures::{Inspected, depth, seen};
use super::report::{Backlog, Lag};
use super::{Refusal, Reply, Site, groups};
use crate::pattern;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Selection {
    /// A pattern for a group's, topic's, feed's, queue's or virtual host's name.
    glob: Option<String>,
    #[serde(default)]
    by_partition: bool,
}

pub(super) async fn list(
    State(site): State<Arc<Site>>,
    Extension(caller): Extension<Caller>,
    Query(selection): Query<Selection>,
) -> Reply<Vec<Lag>> {
    let glob = selection.glob.as_deref().map(pattern::glob).transpose();
    let glob = glob.map_err(|cause| Refusal::bad(format!("`glob` is not usable: {cause}")))?;
    let is_wanted = |name: &str| glob.as_ref().is_none_or(|glob| glob.is_match(name));
    let mut standings = groups::standings(&site, &caller, site.groups().await?).await?;
    for standing in standings.iter_mut().filter(|standing| !is_wanted(standing.name())) {
        standing.topics.retain(|topic, _| is_wanted(topic));
    }
    let mut rows = groups::rows(&site, &standings).await?;
    rows.extend(feeds::rows(&site, &caller, true, is_wanted).await?);
    if !selection.by_partition {
        rows.iter_mut().for_each(|row| row.by_partition.clear());
    }
    rows.extend(queue_rows(&site, &caller, is_wanted).await?);
    Ok(Json(rows))
}

/// A stream has no row: its readers keep their own places.
async fn queue_rows(site: &Site, caller: &Caller, is_wanted: impl Fn(&str) -> bool) -> Result<Vec<Lag>, Stopped> {
    let catalog = site.engine().catalog();
    let mut queues = seen(caller, catalog.topology.vhosts().flat_map(|vhost| vhost.queues()));
    queues.retain(|queue| queue.kind != QueueKind::Stream && (is_wanted(&queue.name) || is_wanted(&queue.vhost)));
    let _turn = site.disk_turn.lock().await;
    let (inspected, now_ms) = (site.inspect(queues, true).await?, site.engine().clock().wall());
    let rates = site.rates();
    let row = |(queue, status): Inspected| {
        let (entering, leaving) = rates.of_queue(queue.id);
        let oldest_seconds = status.and_then(|status| age_seconds(status.oldest_ms?, now_ms));
        Lag {
            kind: "queue".into(),
            name: queue.name.to_string(),
            source: queue.vhost.to_string(),
            consumers: status.map_or(0, |status| status.consumers as usize),
            backlog: Backlog::new(status.map(depth), oldest_seconds, entering, leaving),
            feed: None,
            by_partition: Vec::new(),
        }
    };
    Ok(inspected.into_iter().map(row).collect())
}
