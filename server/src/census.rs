//! Who is connected, and what has passed through the listeners.
//!
//! Each thread that serves connections counts in a tally of its own, once for each request or socket call. A lock is
//! taken only when a connection opens or closes, or when somebody asks for the figures.

use std::net::SocketAddr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::thread::{self, ThreadId};
use std::time::Instant;

use kafka_protocol::messages::ApiKey;
use millrun_engine::latency::{Histogram, Latencies};
use rustc_hash::FxHashMap;

use crate::kafka::APIS;

/// A client chooses its names, and could make them long.
const NAME_BYTES_MAX: usize = 255;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Kafka,
    Amqp,
}

impl Protocol {
    pub const ALL: [Self; 2] = [Self::Kafka, Self::Amqp];

    pub fn name(self) -> &'static str {
        ["kafka", "amqp"][self as usize]
    }
}

#[derive(Default)]
pub struct Census(Mutex<FxHashMap<ThreadId, Arc<Tally>>>);

struct Tally {
    open: Mutex<FxHashMap<SeatId, Arc<Connection>>>,
    opened: [AtomicU64; 2],
    traffic: [Traffic; 2],
    /// In the order of [`APIS`].
    requests: [Histogram; APIS.len()],
    publications: Histogram,
}

type SeatId = (usize, u64);

/// The protocol's own bytes, without those of TLS.
#[derive(Default)]
struct Traffic {
    received: AtomicU64,
    sent: AtomicU64,
}

/// Something that a client says of itself. What it says first stands.
#[derive(Default)]
pub struct Claim(OnceLock<String>);

impl Claim {
    pub fn set(&self, text: impl AsRef<[u8]>) {
        let text = text.as_ref();
        if !text.is_empty() {
            self.0.get_or_init(|| String::from_utf8_lossy(&text[..text.len().min(NAME_BYTES_MAX)]).into());
        }
    }

    pub fn get(&self) -> Option<&str> {
        self.0.get().map(String::as_str)
    }
}

pub struct Connection {
    pub protocol: Protocol,
    pub peer: SocketAddr,
    pub is_encrypted: bool,
    pub opened: Instant,
    /// Set once it has logged in.
    pub user: Claim,
    pub vhost: Claim,
    /// Kafka's client id, or AMQP's connection name.
    pub client: Claim,
    pub software: Claim,
    traffic: Traffic,
}

impl Connection {
    /// Received and sent.
    pub fn bytes(&self) -> (u64, u64) {
        (self.traffic.received.load(Relaxed), self.traffic.sent.load(Relaxed))
    }
}

/// One protocol's figures. All but `open` count from the start.
#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub open: u64,
    pub opened: u64,
    pub received_bytes: u64,
    pub sent_bytes: u64,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic stops the process")
}

impl Census {
    /// Lists a connection, which this thread serves, until the seat is dropped.
    pub fn seat(&self, protocol: Protocol, peer: SocketAddr, is_encrypted: bool) -> Seat {
        let fresh = || {
            let (open, opened, traffic, publications) = Default::default();
            Arc::new(Tally {
                open,
                opened,
                traffic,
                requests: std::array::from_fn(|_| Histogram::default()),
                publications,
            })
        };
        let tally = lock(&self.0).entry(thread::current().id()).or_insert_with(fresh).clone();
        let ((user, vhost, client, software, traffic), opened) = (Default::default(), Instant::now());
        let peer = SocketAddr::new(peer.ip().to_canonical(), peer.port());
        let connection =
            Arc::new(Connection { protocol, peer, is_encrypted, opened, user, vhost, client, software, traffic });
        let id = (protocol as usize, tally.opened[protocol as usize].fetch_add(1, Relaxed));
        lock(&tally.open).insert(id, connection.clone());
        Seat { id, tally, connection }
    }

    fn tallies(&self) -> Vec<Arc<Tally>> {
        lock(&self.0).values().cloned().collect()
    }

    pub fn connections(&self) -> Vec<Arc<Connection>> {
        let mut all = Vec::new();
        self.tallies().iter().for_each(|tally| all.extend(lock(&tally.open).values().cloned()));
        all
    }

    pub fn totals(&self, protocol: Protocol) -> Totals {
        let (mut totals, index) = (Totals::default(), protocol as usize);
        for tally in self.tallies() {
            totals.open += lock(&tally.open).keys().filter(|id| id.0 == index).count() as u64;
            totals.opened += tally.opened[index].load(Relaxed);
            totals.received_bytes += tally.traffic[index].received.load(Relaxed);
            totals.sent_bytes += tally.traffic[index].sent.load(Relaxed);
        }
        totals
    }

    /// For each kind of Kafka request.
    pub fn request_latencies(&self) -> Vec<(ApiKey, Latencies)> {
        let tallies = self.tallies();
        let of = |index: usize| tallies.iter().map(|tally| &tally.requests[index]).collect();
        APIS.iter().enumerate().map(|(index, api)| (api.key, of(index))).collect()
    }

    pub fn publication_latencies(&self) -> Latencies {
        self.tallies().iter().map(|tally| &tally.publications).collect()
    }
}

/// A connection's place in the census, through which it counts.
pub struct Seat {
    id: SeatId,
    tally: Arc<Tally>,
    pub connection: Arc<Connection>,
}

impl Seat {
    fn add(&self, counter: fn(&Traffic) -> &AtomicU64, bytes: usize) {
        if bytes > 0 {
            counter(&self.connection.traffic).fetch_add(bytes as u64, Relaxed);
            counter(&self.tally.traffic[self.id.0]).fetch_add(bytes as u64, Relaxed);
        }
    }

    pub fn received(&self, bytes: usize) {
        self.add(|traffic| &traffic.received, bytes);
    }

    pub fn sent(&self, bytes: usize) {
        self.add(|traffic| &traffic.sent, bytes);
    }

    /// A Kafka request, which had been read at `since`, has its answer.
    pub fn answered(&self, key: ApiKey, since: Instant) {
        if let Some(index) = APIS.iter().position(|api| api.key == key) {
            self.tally.requests[index].record(since.elapsed());
        }
    }

    /// The queues have answered for the AMQP messages of one read.
    pub fn published(&self, since: Instant) {
        self.tally.publications.record(since.elapsed());
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        lock(&self.tally.open).remove(&self.id);
    }
}
