//! Millrun's listeners. They decode, call the engine, and encode; every decision about data is the engine's.

pub mod amqp;
mod http;
pub mod kafka;
mod net;

use std::net::SocketAddr;
use std::sync::Arc;

use millrun_engine::Engine;

pub use http::report;
pub use net::{Address, ListenError};

#[derive(Clone, Debug)]
pub struct Settings {
    pub kafka: Address,
    pub http: Address,
    /// What Kafka clients are told to connect to. By default, the address that they reached.
    pub advertise: Option<Address>,
    /// Whether to listen beyond loopback although nobody has to log in.
    pub allow_anonymous: bool,
    pub request_bytes_max: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            kafka: Address { host: "127.0.0.1".into(), port: 9092 },
            http: Address { host: "127.0.0.1".into(), port: 15672 },
            advertise: None,
            allow_anonymous: false,
            request_bytes_max: 100 << 20,
        }
    }
}

/// What every connection shares.
struct Broker {
    engine: Engine,
    settings: Settings,
    /// For requests that are being received, or that wait for the engine to take them.
    requests: net::Budget,
    /// For fetched records that are being sent. They have their own, so producers cannot starve consumers.
    replies: net::Budget,
}

/// Where the server listens, with any port 0 resolved.
#[derive(Clone, Copy, Debug)]
pub struct Addresses {
    pub kafka: SocketAddr,
    pub http: SocketAddr,
}

/// Ports that are bound but not yet open, so that a taken one is reported before a long recovery and not after.
pub struct Server {
    settings: Settings,
    kafka: net::Bound,
    http: net::Bound,
}

impl Server {
    pub fn bind(settings: Settings) -> Result<Self, ListenError> {
        let bind = |address, flag| net::Bound::new(address, flag, settings.allow_anonymous);
        Ok(Self { kafka: bind(&settings.kafka, "--kafka")?, http: bind(&settings.http, "--http")?, settings })
    }

    /// Opens the ports. Kafka connections run on the engine's shards. Accepting and HTTP run on the caller's
    /// runtime, until it ends.
    pub fn serve(self, engine: Engine) -> Result<Addresses, ListenError> {
        let ((kafka, kafka_address), (http, http_address)) = (self.kafka.listen()?, self.http.listen()?);
        let addresses = Addresses { kafka: kafka_address, http: http_address };
        let share = engine.settings().memory_bytes as usize / 6;
        let (requests, replies) = (net::Budget::new(share), net::Budget::new(share));
        let broker = Arc::new(Broker { engine: engine.clone(), settings: self.settings, requests, replies });
        tokio::spawn(http::serve(http, broker.clone(), addresses));
        tokio::spawn(net::accept(kafka, engine, move |stream| kafka::serve(stream, broker)));
        Ok(addresses)
    }
}
