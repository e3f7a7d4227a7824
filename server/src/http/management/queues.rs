//! `/api/queues`.

use std::sync::Arc;

use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::response::Response;
use axum::{Extension, Json};
use millrun_engine::access::Caller;
use millrun_engine::message::Value;
use millrun_engine::queue::{self, Command};
use millrun_engine::routing::{self, Change, Declaration, Queue, QueueKind, Topology};
use serde::Deserialize;
use serde_json::json;

use super::fields::Fields;
use super::paging::View;
use super::{Named, Outcome, Scope, vhost};
use crate::http::figures::{Inspected, depth, seen};
use crate::http::{Refusal, Reply, Site};
use crate::report::{self, Backlog, Counts, MessageStats, Rate, table_to_json};

pub(super) const KIND_ARGUMENT: &str = "x-queue-type";

fn describe(site: &Site, topology: &Topology, (queue, status): Inspected) -> report::Queue {
    let policy = queue.policy.as_ref().and_then(|name| topology.vhost(&queue.vhost)?.policy(name));
    let (entering, leaving) = match site.engine().catalog().stream_topic(&queue) {
        Some(topic) => (topic.logs.iter().map(|&log| site.rates().produced(log)).sum(), 0.0),
        None => site.rates().of_queue(queue.id),
    };
    let lag = status.filter(|_| queue.kind != QueueKind::Stream).map(depth);
    report::Queue {
        name: queue.name.to_string(),
        vhost: queue.vhost.to_string(),
        kind: queue.kind.name().into(),
        durable: queue.durable,
        auto_delete: queue.auto_delete,
        exclusive: queue.owner.is_some(),
        arguments: table_to_json(&queue.arguments),
        policy: policy.map(|policy| policy.name.to_string()),
        effective_policy_definition: policy.map(|policy| table_to_json(&policy.definition)).unwrap_or_default(),
        state: if status.is_some() { "running" } else { "down" }.into(),
        counts: status.map(|status| Counts::default().with(status)),
        message_stats: MessageStats { publish_details: Rate { rate: entering }, ack_details: Rate { rate: leaving } },
        recovery_seconds: Backlog::new(lag, None, entering, leaving).recovery_seconds,
    }
}

pub(in crate::http) fn find(topology: &Topology, at: &Named) -> Result<Arc<Queue>, Refusal> {
    let queue = vhost(topology, &at.vhost)?.queue(&at.name).cloned();
    queue.ok_or_else(|| routing::Refusal::no_queue(&at.vhost, &at.name).into())
}

/// Only the queues of the page are asked for their figures, unless the order depends on those.
pub(super) async fn list(
    State(site): State<Arc<Site>>,
    Extension(caller): Extension<Caller>,
    Path(scope): Path<Scope>,
    view: View,
) -> Result<Response, Refusal> {
    let topology = site.topology();
    let mut queues = seen(&caller, scope.vhosts(&caller, &topology)?.iter().flat_map(|vhost| vhost.queues()));
    let total = queues.len();
    queues.retain(|queue| view.admits(&queue.name));
    let (filtered, row) = (queues.len(), |queue| describe(&site, &topology, queue));
    let page = if matches!(view.sort(), "" | "name") {
        site.inspect(view.page(queues, |queue| json!(queue.name))?, false).await?
    } else {
        view.page(site.inspect(queues, false).await?, |queue| match view.sort() {
            // The console's front page asks for this over and over.
            "messages" => json!(queue.1.map(depth)),
            _ => view.sort_value(&json!(row(queue.clone()))),
        })?
    };
    Ok(view.reply(page.into_iter().map(row).collect(), filtered, total))
}

pub(super) async fn show(State(site): State<Arc<Site>>, Path(at): Path<Named>) -> Reply<report::Queue> {
    let topology = site.topology();
    let inspected = site.inspect(vec![find(&topology, &at)?], false).await?.pop().ok_or(queue::Refusal::NotFound)?;
    Ok(Json(describe(&site, &topology, inspected)))
}

pub(super) async fn declare(
    State(site): State<Arc<Site>>,
    Extension(caller): Extension<Caller>,
    Path(at): Path<Named>,
    body: Fields,
) -> Outcome {
    let is_new = find(&site.topology(), &at).is_err();
    site.change(&caller, Change::DeclareQueue(read(at, body)?), is_new).await
}

pub(super) fn read(Named { vhost, name }: Named, mut body: Fields) -> Result<Declaration, Refusal> {
    let mut arguments = body.table("arguments")?;
    if let Some(kind) = body.optional::<String>("type")?.filter(|kind| !kind.is_empty()).map(Value::text) {
        if arguments.get(KIND_ARGUMENT).is_some_and(|other| *other != kind) {
            return Err(Refusal::bad(format!("`type` and `{KIND_ARGUMENT}` disagree")));
        }
        arguments.set(KIND_ARGUMENT, kind);
    }
    let (durable, auto_delete) = (body.flag("durable")?, body.flag("auto_delete")?);
    body.finish()?;
    Ok(Declaration { vhost, name, durable, auto_delete, arguments, ..Declaration::default() })
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub(super) struct Conditions {
    #[serde(default)]
    if_empty: bool,
    #[serde(default)]
    if_unused: bool,
}

pub(super) async fn delete(
    State(site): State<Arc<Site>>,
    Path(at): Path<Named>,
    Query(Conditions { if_empty, if_unused }): Query<Conditions>,
) -> Outcome {
    destroy(&site, &at, |reply| Command::Delete { if_unused, if_empty, reply }).await
}

pub(super) async fn purge(State(site): State<Arc<Site>>, Path(at): Path<Named>) -> Outcome {
    destroy(&site, &at, Command::Purge).await
}

async fn destroy(site: &Site, at: &Named, command: impl FnOnce(queue::Reply<u64>) -> Command) -> Outcome {
    let queue = find(&site.topology(), at)?;
    queue.check_access(None)?;
    site.engine().ask_queue(queue.id, command).await??;
    Ok(StatusCode::NO_CONTENT)
}
