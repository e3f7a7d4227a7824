//! RabbitMQ's management API, with its paths and status codes. A change is answered once it is durable.

mod bindings;
mod definitions;
pub(super) mod exchanges;
pub(super) mod fields;
pub(super) mod paging;
mod policies;
pub(super) mod queues;
mod vhosts;

use std::sync::Arc;

use axum::Router;
use axum::http::StatusCode;
use axum::middleware;
use axum::routing::{delete, get};
use millrun_engine::access::{Action, Caller, Resource};
use millrun_engine::queue;
use millrun_engine::routing::{self, Change, RefusalKind, Topology, Vhost};
use serde::Deserialize;

use super::{Refusal, Site};

type Outcome = Result<StatusCode, Refusal>;

pub(super) fn routes() -> Router<Arc<Site>> {
    let between = "/api/bindings/{vhost}/e/{source}/{kind}/{destination}";
    Router::new()
        .route("/api/vhosts", get(vhosts::list))
        .route("/api/vhosts/{vhost}", get(vhosts::show).put(vhosts::create).delete(vhosts::delete))
        .route("/api/queues", get(queues::list))
        .route("/api/queues/{vhost}", get(queues::list))
        .route("/api/queues/{vhost}/{name}", get(queues::show).put(queues::declare).delete(queues::delete))
        .route("/api/queues/{vhost}/{name}/contents", delete(queues::purge))
        .route("/api/queues/{vhost}/{name}/bindings", get(bindings::to_queue))
        .route("/api/exchanges", get(exchanges::list))
        .route("/api/exchanges/{vhost}", get(exchanges::list))
        .route("/api/exchanges/{vhost}/{name}", get(exchanges::show).put(exchanges::declare).delete(exchanges::delete))
        .route("/api/exchanges/{vhost}/{name}/bindings/source", get(bindings::from_exchange))
        .route("/api/exchanges/{vhost}/{name}/bindings/destination", get(bindings::to_exchange))
        .route("/api/bindings", get(bindings::list))
        .route("/api/bindings/{vhost}", get(bindings::list))
        .route(between, get(bindings::between).post(bindings::bind))
        .route(&format!("{between}/{{key}}"), get(bindings::show).delete(bindings::unbind))
        .route("/api/policies", get(policies::list))
        .route("/api/policies/{vhost}", get(policies::list))
        .route("/api/policies/{vhost}/{name}", get(policies::show).put(policies::set).delete(policies::delete))
        .merge(definitions::routes())
        .route_layer(middleware::from_fn(paging::arrange))
}

/// One virtual host, or all.
#[derive(Deserialize)]
struct Scope {
    vhost: Option<String>,
}

impl Scope {
    const ALL: Self = Self { vhost: None };

    fn vhosts<'a>(&self, caller: &Caller, topology: &'a Topology) -> Result<Vec<&'a Vhost>, Refusal> {
        Ok(match &self.vhost {
            Some(name) => vec![vhost(topology, name)?],
            None => topology.vhosts().filter(|vhost| caller.may(Action::See, Resource::Vhost(&vhost.name))).collect(),
        })
    }
}

/// A queue, an exchange or a policy.
#[derive(Deserialize)]
pub(super) struct Named {
    pub vhost: Arc<str>,
    pub name: Arc<str>,
}

pub(super) fn vhost<'a>(topology: &'a Topology, name: &str) -> Result<&'a Vhost, Refusal> {
    topology.vhost(name).ok_or_else(|| routing::Refusal::no_vhost(name).into())
}

impl Site {
    fn topology(&self) -> Topology {
        self.engine().catalog().topology.clone()
    }

    /// Makes a change, which is one to something that exists already unless `is_new`.
    async fn change(&self, caller: &Caller, change: Change, is_new: bool) -> Outcome {
        caller.check_change(&self.engine().catalog(), &change)?;
        self.engine().change_topology(change).await??;
        Ok(if is_new { StatusCode::CREATED } else { StatusCode::NO_CONTENT })
    }
}

impl From<routing::Refusal> for Refusal {
    fn from(refusal: routing::Refusal) -> Self {
        let status = match refusal.kind {
            RefusalKind::NotFound => StatusCode::NOT_FOUND,
            RefusalKind::AccessRefused => StatusCode::UNAUTHORIZED,
            RefusalKind::ResourceLocked | RefusalKind::PreconditionFailed => StatusCode::BAD_REQUEST,
        };
        Self(status, refusal.text)
    }
}

impl From<queue::Refusal> for Refusal {
    fn from(refusal: queue::Refusal) -> Self {
        let status = match refusal {
            queue::Refusal::NotFound => StatusCode::NOT_FOUND,
            queue::Refusal::Damaged | queue::Refusal::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::BAD_REQUEST,
        };
        Self(status, refusal.to_string())
    }
}
