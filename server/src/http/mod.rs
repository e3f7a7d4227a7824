//! The HTTP listener: the console, metrics, a view of topics and groups, and RabbitMQ's management API for queues.

mod connections;
mod console;
mod figures;
mod groups;
mod guard;
mod history;
mod lag;
mod listen;
mod management;
mod messages;
mod metrics;
mod overview;
mod permits;
mod process;
mod rates;
pub mod report;
mod topics;
mod users;

use std::sync::{Arc, Mutex, MutexGuard};

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router, middleware};
use millrun_engine::{Engine, Stopped};
use tokio::net::TcpListener;

use self::history::History;
use self::rates::Rates;
use crate::{Addresses, Broker};

/// What every request shares.
struct Site {
    broker: Arc<Broker>,
    addresses: Addresses,
    rates: Mutex<Rates>,
    history: Mutex<History>,
    started_ms: i64,
    /// Held while records are read, so that many watchers cannot crowd out the clients' reads.
    disk_turn: Turn,
    /// These two bound the memory that such requests take.
    scrape_turn: Turn,
    send_back_turn: Turn,
}

type Turn = Arc<tokio::sync::Mutex<()>>;

impl Site {
    fn engine(&self) -> &Engine {
        &self.broker.engine
    }

    fn rates(&self) -> MutexGuard<'_, Rates> {
        self.rates.lock().expect("a panic stops the process")
    }

    fn history(&self) -> MutexGuard<'_, History> {
        self.history.lock().expect("a panic stops the process")
    }
}

struct Refusal(StatusCode, String);

type Reply<T> = Result<Json<T>, Refusal>;

impl Refusal {
    fn bad(reason: impl ToString) -> Self {
        Self(StatusCode::BAD_REQUEST, reason.to_string())
    }

    fn unavailable(reason: impl ToString) -> Self {
        Self(StatusCode::SERVICE_UNAVAILABLE, reason.to_string())
    }

    fn no_such(kind: &str, name: &str) -> Self {
        Self(StatusCode::NOT_FOUND, format!("there is no {kind} `{name}`"))
    }
}

impl From<Stopped> for Refusal {
    fn from(stopped: Stopped) -> Self {
        Self::unavailable(stopped)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let error = self.0.canonical_reason().unwrap_or_default().to_lowercase().replace(' ', "_");
        (self.0, Json(report::Problem { error, reason: self.1 })).into_response()
    }
}

pub(crate) async fn serve(listener: TcpListener, broker: Arc<Broker>, addresses: Addresses) {
    let tls = broker.settings.tls.http.clone().map(crate::net::Handshaker::new);
    let (rates, history, disk_turn, scrape_turn, send_back_turn) = Default::default();
    let started_ms = broker.engine.clock().wall();
    let site = Arc::new(Site { broker, addresses, rates, history, started_ms, disk_turn, scrape_turn, send_back_turn });
    tokio::spawn(rates::keep_sampling(site.clone()));
    let routes = Router::new()
        .route("/api/topics", get(topics::list))
        .route("/api/groups", get(groups::list))
        .route("/api/connections", get(connections::list))
        .route_layer(middleware::from_fn(management::paging::arrange))
        .route("/api/topics/{name}", get(topics::show))
        .route("/api/groups/{name}", get(groups::show))
        .route("/api/overview", get(overview::show))
        .route("/api/lag", get(lag::list))
        .route("/api/history", get(history::show))
        .route("/metrics", get(metrics::show))
        .merge(console::routes())
        .merge(messages::routes())
        .merge(management::routes())
        .merge(users::routes())
        .fallback(async |uri: axum::http::Uri| Refusal::no_such("page", uri.path()))
        .layer(middleware::from_fn_with_state(site.clone(), guard::admit))
        .layer(middleware::map_response(console::confine))
        .route("/healthz", get("ok\n"))
        .with_state(site);
    listen::accept(listener, tls, routes).await;
}
