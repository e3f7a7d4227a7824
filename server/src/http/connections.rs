//! `/api/connections`: the Kafka and AMQP connections, under RabbitMQ's names where they apply.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::State;
use axum::{Extension, Json};
use millrun_engine::access::{Action, Caller, Resource};
use serde::Serialize;

use super::Site;
use crate::census::{self, Claim};

#[derive(Serialize)]
pub(super) struct Connection {
    name: String,
    protocol: &'static str,
    peer_host: IpAddr,
    peer_port: u16,
    ssl: bool,
    user: Option<String>,
    vhost: Option<String>,
    user_provided_name: Option<String>,
    software: Option<String>,
    connected_at: i64,
    recv_oct: u64,
    send_oct: u64,
}

fn describe(connection: &census::Connection, now_ms: i64) -> Connection {
    let (text, (recv_oct, send_oct)) = (|claim: &Claim| claim.get().map(String::from), connection.bytes());
    Connection {
        name: connection.peer.to_string(),
        protocol: connection.protocol.name(),
        peer_host: connection.peer.ip(),
        peer_port: connection.peer.port(),
        ssl: connection.is_encrypted,
        user: text(&connection.user),
        vhost: text(&connection.vhost),
        user_provided_name: text(&connection.client),
        software: text(&connection.software),
        connected_at: now_ms - connection.opened.elapsed().as_millis() as i64,
        recv_oct,
        send_oct,
    }
}

/// Whoever may not see the whole broker gets only their own.
pub(super) async fn list(State(site): State<Arc<Site>>, Extension(caller): Extension<Caller>) -> Json<Vec<Connection>> {
    let mut connections = site.broker.census.connections();
    if !caller.may(Action::See, Resource::Broker) {
        connections.retain(|connection| connection.user.get() == Some(caller.name()));
    }
    connections.sort_by_key(|connection| connection.peer);
    let now_ms = site.engine().clock().wall();
    Json(connections.iter().map(|connection| describe(connection, now_ms)).collect())
}
