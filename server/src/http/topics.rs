//! `/api/topics`.

use std::sync::Arc;

use axum::extract::{Path, State};
use axum::{Extension, Json};
use millrun_engine::access::{Action, Caller, Resource};
use millrun_engine::catalog::{Origin, Topic};

use super::figures::Statuses;
use super::report::{self, Config, Partition, TopicDetail};
use super::{Refusal, Reply, Site};
use crate::kafka::encode_id;

pub(super) fn find(site: &Site, name: &str) -> Result<Arc<Topic>, Refusal> {
    site.engine().catalog().topic(name).cloned().ok_or_else(|| Refusal::no_such("topic", name))
}

pub(super) async fn list(
    State(site): State<Arc<Site>>,
    Extension(caller): Extension<Caller>,
) -> Reply<Vec<report::Topic>> {
    let catalog = site.engine().catalog();
    let topics = Vec::from_iter(catalog.topics().filter(|topic| caller.may(Action::See, Resource::Topic(&topic.name))));
    let statuses = site.statuses(topics.iter().flat_map(|topic| topic.logs.clone()).collect()).await?;
    Ok(Json(topics.iter().map(|topic| summary(topic, &partitions(&site, topic, &statuses))).collect()))
}

pub(super) async fn show(State(site): State<Arc<Site>>, Path(name): Path<String>) -> Reply<TopicDetail> {
    let (catalog, topic) = (site.engine().catalog(), &find(&site, &name)?);
    let by_partition = partitions(&site, topic, &site.statuses(topic.logs.clone()).await?);
    let configs = catalog.policy.reported(&topic.overrides).map(|definition| {
        let (value, origin) = catalog.policy.value(&topic.overrides, definition);
        let source = match origin {
            Origin::Topic => "topic",
            Origin::Broker => "broker",
            Origin::Default => "default",
        };
        Config { name: definition.name.into(), value: value.into(), source: source.into() }
    });
    Ok(Json(TopicDetail { topic: summary(topic, &by_partition), by_partition, configs: configs.collect() }))
}

fn partitions(site: &Site, topic: &Topic, statuses: &Statuses) -> Vec<Partition> {
    let rates = site.rates();
    let describe = |(partition, log)| {
        let status = statuses.get(log);
        Partition {
            partition,
            start: status.map(|status| status.bounds.start),
            end: status.map(|status| status.bounds.end),
            size_bytes: status.map(|status| status.size_bytes),
            produce_rate: rates.produced(*log),
        }
    };
    (0..).zip(&topic.logs).map(describe).collect()
}

fn summary(topic: &Topic, partitions: &[Partition]) -> report::Topic {
    report::Topic {
        name: topic.name.to_string(),
        id: encode_id(topic.id),
        partitions: partitions.len(),
        records: partitions.iter().filter_map(|partition| Some(partition.end? - partition.start?)).sum(),
        size_bytes: partitions.iter().filter_map(|partition| partition.size_bytes).sum(),
        produce_rate: partitions.iter().map(|partition| partition.produce_rate).sum(),
        damaged_partitions: partitions.iter().filter(|partition| partition.end.is_none()).count(),
    }
}
