//! Accepts HTTP connections, and bounds how many there are and how long each can last, whatever its client does.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use rustix::process::{Resource, getrlimit};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::net::{Handshaker, next_connection};

/// Or a sixteenth of the descriptors, if that is less. The rest wait in the backlog.
const CONNECTIONS_MAX: u64 = 256;
/// From when a connection is ready for a request until the end of that request's headers.
const HEAD_TIME_MAX: Duration = Duration::from_secs(5);
/// Of a request's line and headers, which come before any login.
const HEAD_BYTES_MAX: usize = 64 << 10;
/// After this long a connection takes no further request, so that those who wait get a turn.
const REUSE_TIME_MAX: Duration = Duration::from_secs(30);
/// And after this much longer it is cut, even in the middle of a request or a reply.
const FINISH_TIME_MAX: Duration = Duration::from_secs(30);

pub(super) async fn accept(listener: TcpListener, tls: Option<Handshaker>, routes: Router) {
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let places = Arc::new(Semaphore::new((descriptors / 16).clamp(1, CONNECTIONS_MAX) as usize));
    loop {
        let place = places.clone().acquire_owned().await;
        let (stream, tls, routes) = (next_connection(&listener).await, tls.clone(), routes.clone());
        tokio::spawn(async move {
            let _place = place;
            let Some(tls) = tls else { return serve(stream, routes).await };
            if let Some(stream) = tls.shake(stream).await {
                serve(stream, routes).await;
            }
        });
    }
}

/// However it ends, only this client is affected.
async fn serve(stream: impl AsyncRead + AsyncWrite + Unpin, routes: Router) {
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(HEAD_TIME_MAX)
        .max_buf_size(HEAD_BYTES_MAX)
        .serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes));
    let mut connection = pin!(connection);
    if timeout(REUSE_TIME_MAX, &mut connection).await.is_err() {
        connection.as_mut().graceful_shutdown();
        let _ = timeout(FINISH_TIME_MAX, connection).await;
    }
}
