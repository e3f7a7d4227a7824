//! `/api/definitions`: virtual hosts, policies, exchanges, queues and bindings as one file, in RabbitMQ's format.
//!
//! An import is made whole or not at all, and adds to what is there.

mod export;
mod plan;

use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, FromRequest, Path, Query, Request, State};
use axum::http::StatusCode;
use axum::routing::get;
use axum::{Extension, Json, Router};
use millrun_engine::access::Caller;
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::Mutex;

use self::plan::{PROBLEMS_MAX, Plan};
use super::fields::Fields;
use super::{Outcome, Scope};
use crate::http::{Refusal, Reply, Site};

const FILE_BYTES_MAX: usize = 16 << 20;

/// A file takes tens of times its size once it is parsed, so one is read at a time.
static TURN: Mutex<()> = Mutex::const_new(());

pub(super) fn routes() -> Router<Arc<Site>> {
    let both = get(show).post(import).layer(DefaultBodyLimit::max(FILE_BYTES_MAX));
    Router::new().route("/api/definitions", both.clone()).route("/api/definitions/{vhost}", both)
}

async fn show(
    State(site): State<Arc<Site>>,
    Extension(caller): Extension<Caller>,
    Path(scope): Path<Scope>,
) -> Reply<Value> {
    let topology = site.topology();
    // Unlike its other paths, RabbitMQ answers a missing virtual host here with 400.
    let vhosts = scope.vhosts(&caller, &topology).map_err(|refusal| Refusal::bad(refusal.1))?;
    export::file(&vhosts, scope.vhost.is_some()).map(Json)
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
struct Options {
    /// The parts of the file to pass over, with commas between.
    #[serde(default)]
    skip: String,
    #[serde(default)]
    dry_run: bool,
}

async fn import(
    State(site): State<Arc<Site>>,
    Extension(caller): Extension<Caller>,
    Path(scope): Path<Scope>,
    Query(options): Query<Options>,
    request: Request,
) -> Outcome {
    scope.vhosts(&caller, &site.topology())?;
    let _turn = TURN.lock().await;
    let file = Fields::from_request(request, &()).await?;
    let Plan { changes, subjects, mut problems } = Plan::read(file, scope.vhost.map(Arc::from), &options.skip)?;
    let dry_run = options.dry_run || !problems.is_empty();
    for (index, refusal) in site.engine().change_topology_wholly(changes, dry_run, PROBLEMS_MAX).await? {
        problems.add(&subjects[index], &refusal.text);
    }
    if problems.is_empty() { Ok(StatusCode::NO_CONTENT) } else { Err(Refusal::bad(problems)) }
}
