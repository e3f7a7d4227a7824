//! `/api/vhosts`.

use std::sync::Arc;

use axum::extract::{Path, State};
use axum::{Extension, Json};
use millrun_engine::access::Caller;
use millrun_engine::routing::{Change, Vhost};

use super::fields::Fields;
use super::{Outcome, Scope, vhost};
use crate::http::figures::seen;
use crate::http::{Refusal, Reply, Site};
use crate::report::{self, Counts};

async fn describe(site: &Site, caller: &Caller, vhost: &Vhost) -> Result<report::Vhost, Refusal> {
    let counts = Counts::total(&site.inspect(seen(caller, vhost.queues()), false).await?);
    Ok(report::Vhost { name: vhost.name.to_string(), counts })
}

pub(super) async fn list(
    State(site): State<Arc<Site>>,
    Extension(caller): Extension<Caller>,
) -> Reply<Vec<report::Vhost>> {
    let (topology, mut rows) = (site.topology(), Vec::new());
    for vhost in Scope::ALL.vhosts(&caller, &topology)? {
        rows.push(describe(&site, &caller, vhost).await?);
    }
    Ok(Json(rows))
}

pub(super) async fn show(
    State(site): State<Arc<Site>>,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
) -> Reply<report::Vhost> {
    describe(&site, &caller, vhost(&site.topology(), &name)?).await.map(Json)
}

pub(super) async fn create(
    State(site): State<Arc<Site>>,
    Extension(caller): Extension<Caller>,
    Path(name): Path<Arc<str>>,
    body: Fields,
) -> Outcome {
    check_settings(body)?;
    let is_new = site.topology().vhost(&name).is_none();
    site.change(&caller, Change::CreateVhost(name), is_new).await
}

/// A virtual host has none but its name.
pub(super) fn check_settings(mut body: Fields) -> Result<(), Refusal> {
    if body
        .optional::<String>("default_queue_type")?
        .is_some_and(|kind| !matches!(&*kind, "" | "classic" | "undefined"))
    {
        return Err(Refusal::bad("`default_queue_type` can only be classic"));
    }
    body.finish()
}

pub(super) async fn delete(
    State(site): State<Arc<Site>>,
    Extension(caller): Extension<Caller>,
    Path(name): Path<Arc<str>>,
) -> Outcome {
    vhost(&site.topology(), &name)?;
    site.change(&caller, Change::DeleteVhost(name), false).await
}
