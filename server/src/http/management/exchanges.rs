//! `/api/exchanges`.

use std::sync::Arc;

use axum::extract::{Path, Query, State};
use axum::{Extension, Json};
use millrun_engine::access::{Action, Caller, Resource};
use millrun_engine::routing::{self, Change, Exchange, ExchangeKind, ExchangeRecord, Topology};
use serde::Deserialize;

use super::fields::Fields;
use super::{Named, Outcome, Scope, vhost};
use crate::http::{Refusal, Reply, Site};
use crate::report::{self, DEFAULT_EXCHANGE, table_to_json};

/// The name that a path's segment stands for.
pub(in crate::http) fn real_name(segment: &str) -> Arc<str> {
    if segment == DEFAULT_EXCHANGE { "" } else { segment }.into()
}

pub(in crate::http) fn find<'a>(topology: &'a Topology, at: &Named) -> Result<&'a Arc<Exchange>, Refusal> {
    let exchange = vhost(topology, &at.vhost)?.exchange(&real_name(&at.name));
    exchange.ok_or_else(|| routing::Refusal::no_exchange(&at.vhost, &at.name).into())
}

fn describe(exchange: &Arc<Exchange>) -> report::Exchange {
    report::Exchange {
        name: exchange.name.to_string(),
        vhost: exchange.vhost.to_string(),
        kind: exchange.kind.name().into(),
        durable: exchange.durable,
        auto_delete: exchange.auto_delete,
        internal: exchange.internal,
        arguments: table_to_json(&exchange.arguments),
        policy: exchange.policy.as_deref().map(String::from),
    }
}

pub(super) async fn list(
    State(site): State<Arc<Site>>,
    Extension(caller): Extension<Caller>,
    Path(scope): Path<Scope>,
) -> Reply<Vec<report::Exchange>> {
    let topology = site.topology();
    let exchanges = scope.vhosts(&caller, &topology)?.into_iter().flat_map(|vhost| vhost.exchanges());
    Ok(Json(
        exchanges.filter(|it| caller.may(Action::See, Resource::Exchange(&it.vhost, &it.name))).map(describe).collect(),
    ))
}

pub(super) async fn show(State(site): State<Arc<Site>>, Path(at): Path<Named>) -> Reply<report::Exchange> {
    find(&site.topology(), &at).map(describe).map(Json)
}

pub(super) async fn declare(
    State(site): State<Arc<Site>>,
    Extension(caller): Extension<Caller>,
    Path(at): Path<Named>,
    body: Fields,
) -> Outcome {
    let is_new = find(&site.topology(), &at).is_err();
    site.change(&caller, Change::DeclareExchange(read(at, body)?), is_new).await
}

pub(super) fn read(at: Named, mut body: Fields) -> Result<ExchangeRecord, Refusal> {
    let exchange = ExchangeRecord {
        vhost: at.vhost,
        name: real_name(&at.name),
        kind: body.optional::<String>("type")?.map_or(Ok(ExchangeKind::Direct), |kind| ExchangeKind::parse(&kind))?,
        durable: body.flag("durable")?,
        auto_delete: body.flag("auto_delete")?,
        internal: body.flag("internal")?,
        arguments: body.table("arguments")?,
    };
    body.finish().map(|()| exchange)
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub(super) struct Conditions {
    #[serde(default)]
    if_unused: bool,
}

pub(super) async fn delete(
    State(site): State<Arc<Site>>,
    Extension(caller): Extension<Caller>,
    Path(at): Path<Named>,
    Query(Conditions { if_unused }): Query<Conditions>,
) -> Outcome {
    let name = find(&site.topology(), &at)?.name.clone();
    site.change(&caller, Change::DeleteExchange { vhost: at.vhost, name, if_unused }, false).await
}
