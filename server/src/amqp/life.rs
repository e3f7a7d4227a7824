//! A connection's life: its handshake, its stays on shards, and its farewell.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use tokio::time::timeout;

use super::closer::{Closer, Notice};
use super::codec::Method;
use super::connection::Connection;
use super::fault::{CONNECTION_FORCED, End};
use super::handshake::handshake;
use super::link::{Link, Output};
use super::session::Session;
use crate::census::Protocol;
use crate::net::Socket;
use crate::{Broker, login};

/// How long a client has to take its last frames, and to answer `connection.close`.
const FAREWELL_MAX: Duration = Duration::from_secs(5);

pub(crate) async fn serve(socket: Socket, broker: Arc<Broker>) {
    let notice = broker.closer.notice();
    let Ok(peer) = socket.tcp.peer_addr() else { return };
    let seat = broker.census.seat(Protocol::Amqp, peer, socket.is_encrypted());
    let (mut link, mut out) =
        (Link::new(socket), Output { bytes: Default::default(), frame_max: login::FRAME_BYTES_MAX });
    match timeout(login::TIME_MAX, handshake(&mut link, &mut out, &broker, &seat.connection)).await {
        Err(_) => part(link, out, End::Dropped("the handshake took too long"), peer).await,
        Ok(Err(end)) => part(link, out, end, peer).await,
        Ok(Ok((terms, pass, revocation))) => {
            stay(Connection::new(link, Session::new(broker, terms, pass, out), revocation, seat), notice, peer).await;
        }
    }
}

/// Serves the connection on this shard, until it ends or moves to another.
async fn stay(mut connection: Connection, mut notice: Notice, peer: SocketAddr) {
    let outcome = tokio::select! {
        outcome = connection.run() => outcome,
        () = notice.given() => Err(CONNECTION_FORCED.fault(Closer::REASON).into()),
    };
    let Err(end) = outcome else {
        let (engine, shard) = (connection.session.engine().clone(), connection.link.socket.place.shard());
        return engine.spawn_on(shard, move || arrive(connection, notice, peer)).await;
    };
    // A restart brings back what it holds. Releasing would count as a return, and delete auto-delete queues.
    if notice.is_given() {
        connection.flush_all().await;
    } else {
        connection.release_all().await;
    }
    let (link, out) = connection.into_wire();
    part(link, out, end, peer).await;
}

fn arrive(mut connection: Connection, notice: Notice, peer: SocketAddr) -> LocalBoxFuture<'static, ()> {
    connection.link.socket.watch_here();
    stay(connection, notice, peer).boxed_local()
}

async fn part(link: Link, mut out: Output, end: End, peer: SocketAddr) {
    let log = |reason: &str| tracing::info!("closed the AMQP connection from {peer}: {}", printable(reason));
    match &end {
        End::Gone => return,
        End::Dropped(reason) => return log(reason),
        End::Requested => out.method(0, Method::ConnectionCloseOk),
        End::Refused(fault) => {
            log(&fault.text);
            out.method(0, fault.close(0));
        }
    }
    let _ = timeout(FAREWELL_MAX, farewell(link, out, matches!(end, End::Refused(_)))).await;
}

/// A reason may quote the client, and must stay one line of the log.
fn printable(reason: &str) -> String {
    reason.replace(char::is_control, "\u{fffd}")
}

/// Closing a socket that has unread bytes resets it, and the client might then never see why. So this reads to the end.
async fn farewell(mut link: Link, mut out: Output, awaits_agreement: bool) -> Result<(), End> {
    link.write_all(&mut out).await?;
    while awaits_agreement && let Ok(payload) = link.next_method(out.frame_max).await {
        match Method::decode(&payload) {
            Ok(Method::ConnectionCloseOk) => break,
            Ok(Method::ConnectionClose { .. }) => {
                out.method(0, Method::ConnectionCloseOk);
                link.write_all(&mut out).await?;
                break;
            }
            _ => {}
        }
    }
    link.socket.shutdown().await;
    loop {
        link.consume(link.input.len());
        link.read_more().await?;
    }
}
