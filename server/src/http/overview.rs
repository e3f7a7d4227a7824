//! `/api/overview`, under RabbitMQ's names where they apply. Its totals count what the caller may see.

use std::net::SocketAddr;
use std::sync::Arc;

use axum::extract::State;
use axum::{Extension, Json};
use millrun_engine::access::{Action::See, Caller, Resource};
use serde_json::{Value, json};

use super::figures::seen;
use super::process::Process;
use super::report::{Counts, Listener};
use super::{Reply, Site};
use crate::census::Protocol;
use crate::kafka::encode_id;

pub(super) async fn show(State(site): State<Arc<Site>>, Extension(caller): Extension<Caller>) -> Reply<Value> {
    let (engine, mut groups) = (site.engine(), site.groups().await?);
    let (catalog, usage, (produced, consumed)) = (engine.catalog(), engine.usage(), site.rates().totals());
    groups.retain(|group| caller.may(See, Resource::Group(&group.summary.group)));
    let topics = Vec::from_iter(catalog.topics().filter(|topic| caller.may(See, Resource::Topic(&topic.name))));
    let queues = site.inspect(seen(&caller, catalog.topology.queues()), false).await?;
    let exchanges = catalog.topology.vhosts().flat_map(|vhost| vhost.exchanges());
    let exchanges = exchanges.filter(|it| caller.may(See, Resource::Exchange(&it.vhost, &it.name))).count();
    let (counts, sees_all) = (Counts::total(&queues), caller.may(See, Resource::Broker));
    let rates = json!({ "publish_details": { "rate": produced }, "ack_details": { "rate": consumed } });
    let disk = json!({ "used_bytes": usage.used_bytes, "free_bytes": usage.free_bytes, "full": usage.is_full });
    let resident_bytes = Process::read().map(|process| process.resident_bytes);
    let memory = json!({ "resident_bytes": resident_bytes, "limit_bytes": engine.settings().memory_bytes });
    let connections: u64 = Protocol::ALL.into_iter().map(|protocol| site.broker.census.totals(protocol).open).sum();
    let listener = |protocol: &str, address: SocketAddr, tls: &Option<_>, advertised| Listener {
        protocol: protocol.into(),
        ip_address: address.ip(),
        port: address.port(),
        tls: tls.is_some(),
        advertised,
    };
    let tls = &site.broker.settings.tls;
    let advertised = site.broker.settings.advertise.as_ref().map(ToString::to_string);
    Ok(Json(json!({
        "product_name": "Millrun",
        "product_version": env!("CARGO_PKG_VERSION"),
        "cluster_name": encode_id(catalog.cluster),
        "listeners": [
            listener("kafka", site.addresses.kafka, &tls.kafka, advertised),
            listener("amqp", site.addresses.amqp, &tls.amqp, None),
            listener("http", site.addresses.http, &tls.http, None),
        ],
        "needs_login": !catalog.users.is_empty(),
        "max_message_size": site.broker.settings.message_bytes_max,
        "object_totals": {
            "topics": topics.len(),
            "partitions": topics.iter().map(|topic| topic.logs.len()).sum::<usize>(),
            "groups": groups.len(),
            "consumers": groups.iter().map(|group| group.members.len() as u64).sum::<u64>() + counts.consumers,
            "queues": queues.len(),
            "exchanges": exchanges,
            "connections": sees_all.then_some(connections),
        },
        "queue_totals": {
            "messages": counts.messages,
            "messages_ready": counts.messages_ready,
            "messages_unacknowledged": counts.messages_unacknowledged,
        },
        "message_stats": sees_all.then_some(rates),
        "disk": sees_all.then_some(disk),
        "memory": sees_all.then_some(memory),
        "shards": engine.shards(),
        "io": engine.io(),
    })))
}
