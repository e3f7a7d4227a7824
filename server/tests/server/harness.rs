//! A broker on free ports, and a blocking client for it.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::sync::mpsc;
use std::thread::JoinHandle;
use std::time::Duration;

use bytes::{BufMut, Bytes};
use kafka_protocol::messages::{RequestHeader, ResponseHeader};
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request};
use millrun_engine::Engine;
use millrun_server::{Addresses, Server, Settings};
use tempfile::TempDir;
use tokio::sync::oneshot;

/// A hung test fails after this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

pub struct Broker {
    pub addresses: Addresses,
    pub engine: Engine,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
    directory: TempDir,
}

pub fn on_free_ports() -> Settings {
    let free = || "127.0.0.1:0".parse().unwrap();
    Settings { kafka: free(), amqp: free(), http: free(), ..Settings::default() }
}

impl Broker {
    pub fn start() -> Self {
        Self::start_with(|_| {})
    }

    pub fn start_with(adjust: impl FnOnce(&mut millrun_engine::Settings)) -> Self {
        Self::start_serving(|_| {}, adjust)
    }

    pub fn start_serving(
        serve: impl FnOnce(&mut Settings),
        adjust: impl FnOnce(&mut millrun_engine::Settings),
    ) -> Self {
        let mut listeners = on_free_ports();
        serve(&mut listeners);
        Self::start_in(TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap(), listeners, adjust)
    }

    fn start_in(directory: TempDir, listeners: Settings, adjust: impl FnOnce(&mut millrun_engine::Settings)) -> Self {
        let mut settings = millrun_engine::Settings::new(directory.path().join("data"));
        settings.cores.truncate(2);
        (settings.memory_bytes, settings.groups.initial_delay) = (64 << 20, Duration::ZERO);
        adjust(&mut settings);
        let ((ready, addresses), (stop, stopped)) = (mpsc::channel(), oneshot::channel());
        let thread = std::thread::spawn(move || {
            tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
                let (server, engine) = (Server::bind(listeners).unwrap(), Engine::start(settings).await.unwrap());
                ready.send((server.serve(engine.clone()).unwrap(), engine.clone())).unwrap();
                let _ = stopped.await;
                engine.stop().await.unwrap();
            });
        });
        let (addresses, engine) = addresses.recv().unwrap();
        Self { addresses, engine, running: Some((stop, thread)), directory }
    }

    pub fn stop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            assert!(thread.join().is_ok() || std::thread::panicking());
        }
    }

    /// Another broker, on a copy of the data. If this one is still running, that is what a crash would leave.
    pub fn successor(&self) -> Self {
        let copy = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let mut cp = std::process::Command::new("cp");
        assert!(cp.arg("-r").arg(self.directory.path().join("data")).arg(copy.path()).status().unwrap().success());
        Self::start_in(copy, on_free_ports(), |_| {})
    }

    pub fn client(&self) -> Client {
        let socket = TcpStream::connect(self.addresses.kafka).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).and(socket.set_nodelay(true)).unwrap();
        Client { socket, sent: 0, received: 0 }
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        self.stop();
    }
}

pub struct Client {
    pub socket: TcpStream,
    sent: i32,
    pub received: i32,
}

impl Client {
    /// A request's frame, with any bytes for its body.
    pub fn frame<R: Request>(&mut self, version: i16, body: &[u8]) -> Vec<u8> {
        self.sent += 1;
        let header = RequestHeader::default().with_request_api_key(R::KEY).with_request_api_version(version);
        let (mut head, mut frame) = (Vec::new(), Vec::new());
        let header = header.with_correlation_id(self.sent).with_client_id(Some("test".into()));
        header.encode(&mut head, R::header_version(version)).unwrap();
        frame.put_u32((head.len() + body.len()) as u32);
        [&frame, &head, body].concat()
    }

    pub fn send_body<R: Request>(&mut self, version: i16, body: &[u8]) {
        let frame = self.frame::<R>(version, body);
        self.socket.write_all(&frame).unwrap();
    }

    pub fn send<R: Request>(&mut self, version: i16, request: &R) {
        let mut body = Vec::new();
        request.encode(&mut body, version).unwrap_or_else(|error| panic!("API {} v{version}: {error}", R::KEY));
        self.send_body::<R>(version, &body);
    }

    /// The next reply, which must answer the next request and have no bytes left over.
    pub fn receive<R: Request>(&mut self, version: i16) -> R::Response {
        let mut size = [0; 4];
        self.socket.read_exact(&mut size).unwrap_or_else(|error| panic!("API {} v{version}: {error}", R::KEY));
        let mut frame = vec![0; u32::from_be_bytes(size) as usize];
        self.socket.read_exact(&mut frame).unwrap();
        let mut frame = Bytes::from(frame);
        self.received += 1;
        let header = ResponseHeader::decode(&mut frame, R::Response::header_version(version)).unwrap();
        let response = R::Response::decode(&mut frame, version).unwrap();
        assert_eq!((header.correlation_id, frame.len()), (self.received, 0));
        response
    }

    pub fn call<R: Request>(&mut self, version: i16, request: &R) -> R::Response {
        self.send(version, request);
        self.receive::<R>(version)
    }

    /// Whether the broker ends the connection, having sent nothing more.
    pub fn is_closed(&mut self) -> bool {
        self.socket.read(&mut [0]).map_or_else(|error| error.kind() == ErrorKind::ConnectionReset, |count| count == 0)
    }
}
