//! The HTTP listener.

use std::sync::Arc;

use axum::Router;
use axum::routing::get;
use tokio::net::TcpListener;

use crate::Broker;

pub async fn serve(listener: TcpListener, broker: Arc<Broker>) {
    let routes = Router::new().route("/healthz", get("ok\n")).with_state(broker);
    if let Err(error) = axum::serve(listener, routes).await {
        tracing::error!("the HTTP listener failed: {error}");
    }
}
