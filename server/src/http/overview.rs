//! `/api/overview`, under RabbitMQ's names where they apply.

use std::net::SocketAddr;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde_json::{Value, json};

use super::management::queues;
use super::report::Listener;
use super::{Reply, Site};
use crate::kafka::encode_id;

pub(super) async fn show(State(site): State<Arc<Site>>) -> Reply<Value> {
    let (engine, groups) = (site.engine(), site.groups().await?);
    let (catalog, usage, (produced, consumed)) = (engine.catalog(), engine.usage(), site.rates().totals());
    let counts = queues::total(&queues::inspect(&site, catalog.topology.queues().cloned().collect(), false).await?);
    let listener = |protocol: &str, address: SocketAddr, advertised| Listener {
        protocol: protocol.into(),
        ip_address: address.ip(),
        port: address.port(),
        advertised,
    };
    let advertised = site.broker.settings.advertise.as_ref().map(ToString::to_string);
    Ok(Json(json!({
        "product_name": "Millrun",
        "product_version": env!("CARGO_PKG_VERSION"),
        "cluster_name": encode_id(catalog.cluster),
        "listeners": [
            listener("kafka", site.addresses.kafka, advertised),
            listener("amqp", site.addresses.amqp, None),
            listener("http", site.addresses.http, None),
        ],
        "max_message_size": site.broker.settings.message_bytes_max,
        "object_totals": {
            "topics": catalog.topics().count(),
            "partitions": catalog.topics().map(|topic| topic.logs.len()).sum::<usize>(),
            "groups": groups.len(),
            "consumers": groups.iter().map(|group| group.members.len() as u64).sum::<u64>() + counts.consumers,
            "queues": catalog.topology.queue_count(),
            "exchanges": catalog.topology.vhosts().map(|vhost| vhost.exchange_count()).sum::<usize>(),
        },
        "queue_totals": {
            "messages": counts.messages,
            "messages_ready": counts.messages_ready,
            "messages_unacknowledged": counts.messages_unacknowledged,
        },
        "message_stats": { "publish_details": { "rate": produced }, "ack_details": { "rate": consumed } },
        "disk": { "used_bytes": usage.used_bytes, "free_bytes": usage.free_bytes, "full": usage.is_full },
        "shards": engine.shards(),
        "io": engine.io(),
    })))
}
