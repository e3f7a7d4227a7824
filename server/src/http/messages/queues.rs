//! A queue's messages, and RabbitMQ's path for publishing one.

use std::sync::Arc;

use axum::extract::{Path, Query, State};
use axum::{Extension, Json};
use millrun_engine::access::{Action, Caller, Resource};
use millrun_engine::message::{Message, Parts, Properties, SHORT_BYTES_MAX};
use millrun_engine::queue::{self, Holder, Place, Publication};
use millrun_engine::routing::{Queue, QueueKind};
use millrun_engine::{Browsed, SentBack, Stopped};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Fields, payload, shown};
use crate::http::management::{Named, exchanges, queues, vhost};
use crate::http::report::{bytes_to_json, properties_to_json};
use crate::http::{Refusal, Reply, Site};

/// No AMQP channel has this, and one request at a time uses it.
const HOLDER: Holder = Holder(0);
/// The most that one request sends back. Those that cannot go are held meanwhile, which takes memory.
const SENT_BACK_MAX: u64 = 100_000;
/// Properties travel in one frame, and every client takes a frame of 4 KiB.
const PROPERTIES_BYTES_MAX: usize = 4000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Window {
    /// The `next` of an earlier reply.
    from: Option<String>,
    count: Option<usize>,
}

fn parse_place(text: &str) -> Result<Place, Refusal> {
    let place = || {
        let (level, offset) = text.split_once('-')?;
        Some(Place { level: level.parse().ok()?, offset: offset.parse().ok()? })
    };
    place().ok_or_else(|| Refusal::bad("`from` takes the `next` of an earlier reply"))
}

/// A queue whose messages are not one connection's alone, nor a topic's.
fn readable(site: &Site, at: &Named) -> Result<Arc<Queue>, Refusal> {
    let queue = queues::find(&site.engine().catalog().topology, at)?;
    queue.check_access(None)?;
    if queue.kind == QueueKind::Stream { Err(queue::Refusal::IsStream.into()) } else { Ok(queue) }
}

fn describe(Browsed { entered_ms, message, .. }: &Browsed) -> Value {
    let Parts { exchange, routing_key, body, .. } = message.parts();
    json!({
        "timestamp": entered_ms,
        "exchange": bytes_to_json(exchange),
        "routing_key": bytes_to_json(routing_key),
        "properties": properties_to_json(&message.properties()),
        "payload": shown(body),
        "payload_bytes": body.len(),
    })
}

pub(super) async fn browse(
    State(site): State<Arc<Site>>,
    Path(at): Path<Named>,
    Query(Window { from, count }): Query<Window>,
) -> Reply<Value> {
    let (queue, from) = (readable(&site, &at)?, from.as_deref().map(parse_place).transpose()?);
    let _turn = site.disk_turn.lock().await;
    let found = site.engine().browse_queue(queue.id, from, super::count(count)?).await??;
    let next = found.next.map(|Place { level, offset }| format!("{level}-{offset}"));
    Ok(Json(json!({ "messages": Vec::from_iter(found.messages.iter().map(describe)), "next": next })))
}

pub(super) async fn send_back(
    State(site): State<Arc<Site>>,
    Extension(caller): Extension<Caller>,
    Path(at): Path<Named>,
    mut body: Fields,
) -> Reply<SentBack> {
    let (queue, count) = (readable(&site, &at)?, body.optional("count")?.unwrap_or(SENT_BACK_MAX));
    body.finish()?;
    if count > SENT_BACK_MAX {
        return Err(Refusal::bad(format!("`count` is at most {SENT_BACK_MAX}")));
    }
    let turn = site.send_back_turn.clone().lock_owned().await;
    check_room(&site)?;
    // A task of its own, so that nothing stays held if the client leaves.
    let errand = tokio::spawn(async move {
        let (_turn, may_enter) = (turn, |target: &Queue| caller.may(Action::Write, Resource::queue(target)));
        site.engine().send_back(&queue, HOLDER, count, may_enter).await
    });
    Ok(Json(errand.await.map_err(|_| Stopped)???))
}

/// A queue takes what it is given, and leaves it to the listeners to hold publishers back.
fn check_room(site: &Site) -> Result<(), Refusal> {
    let full = || Refusal::unavailable("the disk is full, or at the --disk limit");
    if site.engine().usage().is_full { Err(full()) } else { Ok(()) }
}

fn short(fields: &mut Fields, name: &str) -> Result<Option<String>, Refusal> {
    match fields.optional::<String>(name)? {
        Some(text) if text.len() > SHORT_BYTES_MAX => {
            Err(Refusal::bad(format!("`{name}` is longer than {SHORT_BYTES_MAX} bytes")))
        }
        text => Ok(text),
    }
}

fn encode_properties(mut fields: Fields, caller: &Caller) -> Result<Vec<u8>, Refusal> {
    let mut texts = [
        "content_type",
        "content_encoding",
        "correlation_id",
        "reply_to",
        "expiration",
        "message_id",
        "type",
        "user_id",
        "app_id",
        "cluster_id",
    ]
    .map(|name| (name, None));
    for (name, text) in &mut texts {
        *text = short(&mut fields, name)?;
    }
    let text = |name| texts.iter().find(|(other, _)| *other == name)?.1.as_deref().map(str::as_bytes);
    let properties = Properties {
        content_type: text("content_type"),
        content_encoding: text("content_encoding"),
        headers: None,
        delivery_mode: fields.optional("delivery_mode")?,
        priority: fields.optional("priority")?,
        correlation_id: text("correlation_id"),
        reply_to: text("reply_to"),
        expiration: text("expiration"),
        message_id: text("message_id"),
        timestamp: fields.optional("timestamp")?,
        kind: text("type"),
        user_id: text("user_id"),
        app_id: text("app_id"),
        cluster_id: text("cluster_id"),
    };
    if properties.user_id.is_some_and(|claimed| claimed != caller.name().as_bytes()) {
        return Err(Refusal::bad(format!("`user_id` can only be `{}`, who is logged in", caller.name())));
    }
    let (headers, mut encoded) = (fields.table("headers")?, Vec::new());
    fields.finish()?;
    if headers.is_empty() {
        properties.encode(&mut encoded)
    } else {
        properties.encode_with(&headers, &mut encoded)
    }
    if encoded.len() > PROPERTIES_BYTES_MAX {
        return Err(Refusal::bad(format!("the properties take more than {PROPERTIES_BYTES_MAX} bytes")));
    }
    Ok(encoded)
}

/// Answered when an AMQP publisher would have its confirm.
pub(super) async fn publish(
    State(site): State<Arc<Site>>,
    Extension(caller): Extension<Caller>,
    Path(at): Path<Named>,
    mut fields: Fields,
) -> Reply<Value> {
    let (body, key) = (payload(&mut fields)?, short(&mut fields, "routing_key")?.unwrap_or_default());
    let encoded = encode_properties(Fields(fields.optional("properties")?.unwrap_or_default()), &caller)?;
    fields.finish()?;
    let (exchange, limit) = (exchanges::real_name(&at.name), site.broker.settings.message_bytes_max);
    let parts = Parts { exchange: exchange.as_bytes(), routing_key: key.as_bytes(), properties: &encoded, body: &body };
    let (message, catalog) = (Message::copy_of(parts), site.engine().catalog());
    let properties = message.properties();
    properties.check().map_err(Refusal::bad)?;
    if exchange.is_empty() {
        // As over AMQP, it is then the queues that must be writable.
        let keys = [parts.routing_key].into_iter().chain(properties.copy_keys("CC")).chain(properties.copy_keys("BCC"));
        for key in keys.map(String::from_utf8_lossy) {
            caller.check(Action::Write, catalog.queue_resource(&at.vhost, &key))?;
        }
    }
    if exchanges::find(&catalog.topology, &at)?.internal {
        return Err(Refusal::bad(format!("cannot publish to internal exchange `{exchange}`")));
    } else if body.len() > limit {
        return Err(Refusal::bad(format!("a message may have {limit} bytes")));
    }
    check_room(&site)?;
    let mut publication = Publication::default();
    let routed = publication.add(vhost(&catalog.topology, &at.vhost)?, message.clone(), &properties)?;
    if !site.engine().publish(publication).await.wait().await?.is_empty() {
        return Err(Refusal::bad("a queue refused the message: it is at its length limit, or cannot be written"));
    }
    Ok(Json(json!({ "routed": routed })))
}
