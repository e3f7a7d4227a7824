//! Binds ports, and deals their connections out to the shards.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use millrun_engine::Engine;
use rustix::process::{Resource, getrlimit};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::Semaphore;
use tokio_rustls::server::TlsStream;

use super::place::Loads;
use super::{Handshaker, Identity, Socket};

const BACKLOG: u32 = 4096;
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// A host, by name or number, and a port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    pub host: String,
    pub port: u16,
}

impl std::str::FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parts =
            text.rsplit_once(':').and_then(|(host, port)| Some((host.trim_matches(['[', ']']), port.parse().ok()?)));
        let (host, port) = parts
            .filter(|(host, _)| !host.is_empty() && !host.contains('/'))
            .ok_or("expected HOST:PORT, such as 127.0.0.1:9092")?;
        Ok(Self { host: host.into(), port })
    }
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        Self { host: address.ip().to_canonical().to_string(), port: address.port() }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ListenError {
    #[error(
        "{flag} {address} is beyond loopback and there are no users, so anyone who can reach it could read and delete everything. Add one with `millrun user add NAME --data-dir {}`, or pass --allow-anonymous to accept that.", directory.display()
    )]
    Exposed { flag: &'static str, address: Address, directory: PathBuf },
    #[error("could not listen on {address}: {cause}. Choose another address with {flag}.")]
    Io { flag: &'static str, address: Address, cause: io::Error },
}

pub struct Bound {
    socket: TcpSocket,
    flag: &'static str,
    address: Address,
    /// Whether it is beyond loopback.
    pub is_exposed: bool,
}

impl Bound {
    pub fn new(address: &Address, flag: &'static str) -> Result<Self, ListenError> {
        let failed = |cause| ListenError::Io { flag, address: address.clone(), cause };
        let resolved =
            (&*address.host, address.port).to_socket_addrs().map_err(failed)?.min_by_key(SocketAddr::is_ipv6);
        let resolved = resolved.ok_or_else(|| failed(io::ErrorKind::AddrNotAvailable.into()))?;
        let socket = if resolved.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }.map_err(failed)?;
        socket.set_reuseaddr(true).and(socket.set_nodelay(true)).and(socket.bind(resolved)).map_err(failed)?;
        Ok(Self { socket, flag, address: address.clone(), is_exposed: !resolved.ip().to_canonical().is_loopback() })
    }

    pub fn refuse_exposure(&self, directory: &Path) -> ListenError {
        ListenError::Exposed { flag: self.flag, address: self.address.clone(), directory: directory.into() }
    }

    pub fn warn_of_plain_text(&self) {
        let Self { flag, address, .. } = self;
        tracing::warn!(
            "{flag} {address} is beyond loopback without TLS: whoever is on the way can read it. See --tls-cert."
        );
    }

    pub fn listen(self) -> Result<(TcpListener, SocketAddr), ListenError> {
        let listening = self.socket.listen(BACKLOG).and_then(|listener| listener.local_addr().map(|at| (listener, at)));
        listening.map_err(|cause| ListenError::Io { flag: self.flag, address: self.address, cause })
    }
}

/// The connections that there is room for, on all listeners together.
#[derive(Clone)]
pub struct Places {
    descriptors: u64,
    free: Arc<Semaphore>,
}

impl Places {
    /// The other descriptors are the engine's. Connections past this wait in the backlog.
    pub fn within_descriptor_limit() -> Self {
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(1 << 24);
        Self { descriptors, free: Arc::new(Semaphore::new((descriptors / 8 * 5) as usize)) }
    }
}

/// A failure, such as a lack of descriptors, is logged and waited out.
pub async fn next_connection(listener: &TcpListener) -> TcpStream {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => return stream,
            Err(error) => tracing::warn!("could not accept a connection: {error}"),
        }
        tokio::time::sleep(ACCEPT_PAUSE).await;
    }
}

/// Runs `serve` for each connection, on the shard that has the fewest. TLS handshakes stay on the caller's runtime,
/// so that signing never holds up a shard.
pub async fn accept<F>(
    listener: TcpListener,
    tls: Option<Arc<Identity>>,
    Places { descriptors, free: places }: Places,
    engine: Engine,
    serve: impl FnOnce(Socket) -> F + Clone + Send + 'static,
) where
    F: Future<Output = ()> + 'static,
{
    let loads = Loads::new(engine.shards());
    let (tls, mut has_warned) = (tls.map(Handshaker::new), false);
    loop {
        if places.available_permits() == 0 && !std::mem::replace(&mut has_warned, true) {
            tracing::warn!("no more connections fit in {descriptors} descriptors; new ones wait. Raise `ulimit -n`.");
        }
        let descriptor = places.clone().acquire_owned().await.expect("it is never closed");
        let stream = next_connection(&listener).await;
        let (place, serve, engine) = (loads.admit(descriptor), serve.clone(), engine.clone());
        let hand_over = async move |stream: TcpStream, session| {
            let (stream, shard) = (stream.into_std(), place.shard());
            let task = async move || {
                if let Ok(stream) = stream.and_then(TcpStream::from_std) {
                    serve(Socket::new(stream, session, place)).await;
                }
            };
            engine.spawn_on(shard, task).await;
        };
        match tls.clone() {
            None => hand_over(stream, None).await,
            Some(tls) => drop(tokio::spawn(async move {
                if let Some((stream, session)) = tls.shake(stream).await.map(TlsStream::into_inner) {
                    hand_over(stream, Some(Box::new(session))).await;
                }
            })),
        }
    }
}
