//! `/api/policies`.

use std::sync::Arc;

use axum::extract::{Path, State};
use axum::{Extension, Json};
use millrun_engine::access::Caller;
use millrun_engine::routing::{Change, Policy, Topology};

use super::fields::Fields;
use super::{Named, Outcome, Scope, vhost};
use crate::http::{Refusal, Reply, Site};
use crate::report::{self, table_to_json};

fn find<'a>(topology: &'a Topology, at: &Named) -> Result<&'a Policy, Refusal> {
    vhost(topology, &at.vhost)?.policy(&at.name).ok_or_else(|| Refusal::no_such("policy", &at.name))
}

pub(super) fn describe(vhost: &str, policy: &Policy) -> report::Policy {
    report::Policy {
        vhost: vhost.into(),
        name: policy.name.to_string(),
        pattern: policy.pattern.to_string(),
        apply_to: policy.apply_to,
        definition: table_to_json(&policy.definition),
        priority: policy.priority,
    }
}

pub(super) async fn list(
    State(site): State<Arc<Site>>,
    Extension(caller): Extension<Caller>,
    Path(scope): Path<Scope>,
) -> Reply<Vec<report::Policy>> {
    let topology = site.topology();
    let vhosts = scope.vhosts(&caller, &topology)?.into_iter();
    Ok(Json(vhosts.flat_map(|vhost| vhost.policies().map(|policy| describe(&vhost.name, policy))).collect()))
}

pub(super) async fn show(State(site): State<Arc<Site>>, Path(at): Path<Named>) -> Reply<report::Policy> {
    Ok(Json(describe(&at.vhost, find(&site.topology(), &at)?)))
}

pub(super) async fn set(
    State(site): State<Arc<Site>>,
    Extension(caller): Extension<Caller>,
    Path(at): Path<Named>,
    body: Fields,
) -> Outcome {
    let is_new = find(&site.topology(), &at).is_err();
    site.change(&caller, read(at, body)?, is_new).await
}

pub(super) fn read(at: Named, mut body: Fields) -> Result<Change, Refusal> {
    let policy = Policy {
        name: at.name,
        pattern: body.required("pattern")?,
        apply_to: body.optional("apply-to")?.unwrap_or_default(),
        priority: body.optional("priority")?.unwrap_or(0),
        definition: body.table("definition")?,
    };
    body.finish().map(|()| Change::SetPolicy { vhost: at.vhost, policy })
}

pub(super) async fn delete(
    State(site): State<Arc<Site>>,
    Extension(caller): Extension<Caller>,
    Path(at): Path<Named>,
) -> Outcome {
    find(&site.topology(), &at)?;
    site.change(&caller, Change::DeletePolicy { vhost: at.vhost, name: at.name }, false).await
}
