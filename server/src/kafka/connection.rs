//! One client's connection: requests take effect in order, and replies go out in order.
//!
//! Produce requests are pipelined: the next is read and appended while earlier ones wait for the disk. Any other
//! request runs alone, after everything before it has been answered, as it would on Kafka.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::{Buf, BufMut, Bytes};
use futures_util::FutureExt;
use kafka_protocol::messages::ApiKey;
use kafka_protocol::protocol::StrBytes;
use millrun_engine::access::Caller;
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::wire::{Reader, Style, malformed};
use super::{Api, Call, Closed, api, fetch, produce, sasl};
use crate::Broker;
use crate::census::{Protocol, Seat};
use crate::login::{self, Pass, Revocation};
use crate::net::{Outgoing, Receiver, Socket, Writer};

/// Requests of one connection that have been read and not yet answered.
const PIPELINE: usize = 64;
const IDLE_MAX: Duration = Duration::from_secs(600);
/// How long requests that were received whole may still take once their client has stopped sending.
const LINGER: Duration = Duration::from_secs(5);
/// Replies that are ready together share a send, up to this size.
const GATHER_BYTES: usize = 64 << 10;

struct Request {
    key: ApiKey,
    version: i16,
    correlation: i32,
    client_id: StrBytes,
    work: Work,
    read_at: Instant,
}

enum Work {
    Appending(produce::Appending),
    Body(Bytes),
    OfferOlderVersion,
}

pub(crate) async fn serve(mut socket: Socket, broker: Arc<Broker>) {
    let (Ok(peer), Ok(local)) = (socket.tcp.peer_addr(), socket.tcp.local_addr()) else { return };
    match converse(&mut socket, &broker, peer, local).await {
        Err(Closed::Io(error)) if error.kind() != ErrorKind::TimedOut => {}
        Ok(()) | Err(Closed::Stopped(_)) => {}
        Err(cause) => tracing::info!("closed the Kafka connection from {peer}: {}", cause.to_string().escape_debug()),
    }
}

async fn converse(
    socket: &mut Socket,
    broker: &Arc<Broker>,
    peer: SocketAddr,
    local: SocketAddr,
) -> Result<(), Closed> {
    let seat = Rc::new(broker.census.seat(Protocol::Kafka, peer, socket.is_encrypted()));
    let (incoming, outgoing) = socket.split();
    let mut incoming = Receiver::new(incoming, &broker.requests);
    let caller = if broker.engine.catalog().users.is_empty() {
        Caller::Anyone
    } else {
        let attempt = timeout(login::TIME_MAX, sasl::log_in(broker, &mut incoming, &outgoing, &seat));
        attempt.await.map_err(|_| Closed::Login("the login took too long"))??
    };
    let (pass, revocation) = Pass::issue(&broker.engine, &caller).ok_or(Closed::Login(Revocation::REASON))?;
    let advertised = broker.settings.advertise.clone().unwrap_or(local.into());
    let call = Call {
        engine: broker.engine.clone(),
        broker: broker.clone(),
        pass: pass.clone(),
        peer,
        advertised,
        seat: seat.clone(),
        version: 0,
        client_id: StrBytes::default(),
    };
    let (requests, queue) = mpsc::channel(PIPELINE);
    let (finished, turns) = mpsc::unbounded_channel();

    let mut answering = pin!(answer(outgoing, call, queue, finished));
    tokio::select! {
        biased;
        () = revocation => Err(Closed::Login(Revocation::REASON)),
        outcome = &mut answering => outcome,
        Err(cause) = read(incoming, broker, &pass, &seat, requests, turns) => {
            timeout(LINGER, answering).await.unwrap_or(Ok(())).and(Err(cause))
        }
    }
}

/// `turns` has a message for each request other than Produce that has been served.
async fn read(
    mut incoming: Receiver<'_>,
    broker: &Broker,
    pass: &Pass,
    seat: &Seat,
    requests: mpsc::Sender<Request>,
    mut turns: mpsc::UnboundedReceiver<()>,
) -> Result<(), Closed> {
    let mut is_serving = false;
    loop {
        // This goes on while a request is being served, so that a client that leaves during a long poll is noticed.
        let mut head = match timeout(IDLE_MAX, peek_head(&mut incoming)).await {
            Ok(head) => head?,
            Err(_) if is_serving => {
                is_serving = turns.try_recv().is_err();
                continue;
            }
            Err(_) => return Err(Closed::Io(ErrorKind::ConnectionAborted.into())),
        };
        let (size, key, version) = (head.get_u32() as usize, head.get_i16(), head.get_i16());
        let api = api::find(key, version)?;
        let limit = api.request_bytes_max.min(broker.settings.request_bytes_max);
        if size > limit {
            return Err(Closed::TooLarge { size, limit });
        }
        if std::mem::take(&mut is_serving) {
            turns.recv().await;
        }
        let Ok(place) = requests.reserve().await else { return Ok(()) };

        let (correlation, rest) = take_header(incoming.take(4 + size).await?, api, version)?;
        let read_at = Instant::now();
        seat.received(4 + size);
        rest.iter().for_each(|(client_id, _)| seat.connection.client.set(client_id.as_str()));
        let (client_id, work) = match rest {
            None => (StrBytes::default(), Work::OfferOlderVersion),
            Some((_, body)) if api.key == ApiKey::Produce => {
                (StrBytes::default(), Work::Appending(produce::begin(&broker.engine, pass, body, version).await?))
            }
            Some((client_id, body)) => {
                is_serving = true;
                // Copied, so that a request that waits long, such as a join, does not hold the budget meanwhile.
                (super::text(client_id.as_str()), Work::Body(Bytes::copy_from_slice(&body)))
            }
        };
        place.send(Request { key: api.key, version, correlation, client_id, work, read_at });
    }
}

/// A frame's correlation id and, if its version is served, its client id and body.
pub(super) fn take_header(frame: Bytes, api: &Api, version: i16) -> Result<(i32, Option<(StrBytes, Bytes)>), Closed> {
    let mut frame = Reader { rest: frame, flexible: false };
    let (_size, _key_and_version, correlation) = (frame.i32()?, frame.i32()?, frame.i32()?);
    if !api.versions.contains(&version) {
        return Ok((correlation, None));
    }
    let client_id = frame.string()?;
    frame.flexible = api.key.request_header_version(version) >= 2;
    frame.skip_tags()?;
    Ok((correlation, Some((client_id, frame.rest))))
}

pub(super) fn put_reply(
    out: &mut Outgoing,
    key: ApiKey,
    version: i16,
    correlation: i32,
    body: Outgoing,
) -> Result<(), Closed> {
    let header = Style { flexible: key.response_header_version(version) >= 1 };
    let size = i32::try_from(4 + usize::from(header.flexible) + body.len()).map_err(malformed)?;
    out.tail.put_i32(size);
    out.tail.put_i32(correlation);
    header.no_tags(&mut out.tail);
    out.append(body);
    Ok(())
}

/// A frame's size, key and version. A frame that is too short for them is refused, since they would never come.
async fn peek_head<'a>(incoming: &'a mut Receiver<'_>) -> Result<&'a [u8], Closed> {
    if incoming.peek(4).await?.get_u32() < 4 {
        return Err(malformed("it is shorter than a header"));
    }
    Ok(incoming.peek(8).await?)
}

async fn answer(
    socket: Writer<'_>,
    mut call: Call,
    mut queue: mpsc::Receiver<Request>,
    finished: mpsc::UnboundedSender<()>,
) -> Result<(), Closed> {
    let (mut out, mut session) = (Outgoing::default(), fetch::Session::default());
    while let Some(request) = after_sending(&mut out, &socket, queue.recv()).await? {
        let Request { key, version, correlation, client_id, work, read_at } = request;
        (call.version, call.client_id) = (version, client_id);
        let serve = async {
            match work {
                Work::Appending(appending) => appending.finish().await,
                Work::OfferOlderVersion => api::offer_older_version().map(Some),
                Work::Body(mut body) => {
                    let reply = match key {
                        ApiKey::Fetch => fetch::fetch(&call, &mut session, api::decode(&mut body, version)?).await,
                        _ => api::dispatch(key, &call, body).await,
                    };
                    let _ = finished.send(());
                    reply.map(Some)
                }
            }
        };
        let reply = after_sending(&mut out, &socket, serve).await??;
        call.seat.answered(key, read_at);
        if let Some(body) = reply {
            let before = out.len();
            put_reply(&mut out, key, version, correlation, body)?;
            call.seat.sent(out.len() - before);
        }
    }
    Ok(out.send(&socket).await?)
}

/// Awaits `next`, first sending what has gathered unless `next` is ready at once.
async fn after_sending<T>(out: &mut Outgoing, socket: &Writer<'_>, next: impl Future<Output = T>) -> Result<T, Closed> {
    let mut next = pin!(next);
    if (1..GATHER_BYTES).contains(&out.len())
        && let Some(ready) = next.as_mut().now_or_never()
    {
        return Ok(ready);
    }
    out.send(socket).await?;
    Ok(next.await)
}
