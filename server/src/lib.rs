//! Millrun's listeners. They decode, call the engine, and encode; every decision about data is the engine's.

pub mod amqp;
mod census;
mod http;
pub mod kafka;
pub mod login;
mod net;
mod pattern;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use millrun_engine::Engine;

pub use http::report;
pub use net::{Address, Identity, ListenError, PemError, Tls, read_certificates, tls_provider};

#[derive(Clone, Debug)]
pub struct Settings {
    pub kafka: Address,
    pub amqp: Address,
    pub http: Address,
    /// What Kafka clients are told to connect to. By default, the address that they reached.
    pub advertise: Option<Address>,
    /// Whether to listen beyond loopback although there are no users, and so nobody has to log in.
    pub allow_anonymous: bool,
    pub tls: Tls,
    /// Names that an HTTP request may have for its `Host`, besides those that the other settings imply.
    pub http_hosts: Vec<String>,
    pub request_bytes_max: usize,
    /// For the body of an AMQP message.
    pub message_bytes_max: usize,
    /// How long an AMQP delivery may stay unacknowledged, unless its queue or consumer says. Zero is for ever.
    pub consumer_timeout: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            kafka: Address { host: "127.0.0.1".into(), port: 9092 },
            amqp: Address { host: "127.0.0.1".into(), port: 5672 },
            http: Address { host: "127.0.0.1".into(), port: 15672 },
            advertise: None,
            allow_anonymous: false,
            tls: Tls::default(),
            http_hosts: Vec::new(),
            request_bytes_max: 100 << 20,
            message_bytes_max: 16 << 20,
            consumer_timeout: Duration::from_secs(30 * 60),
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
    requesters: amqp::Requesters,
    census: census::Census,
    logins: login::Logins,
    /// Whether it listens where it must not be left without users.
    needs_users: bool,
    closer: amqp::Closer,
}

/// Where the server listens, with any port 0 resolved.
#[derive(Clone, Copy, Debug)]
pub struct Addresses {
    pub kafka: SocketAddr,
    pub amqp: SocketAddr,
    pub http: SocketAddr,
}

/// Ports that are bound but not yet open, so that a taken one is reported before a long recovery and not after.
pub struct Server {
    settings: Settings,
    kafka: net::Bound,
    amqp: net::Bound,
    http: net::Bound,
    closer: amqp::Closer,
}

impl Server {
    pub fn bind(settings: Settings) -> Result<Self, ListenError> {
        let bind = net::Bound::new;
        let (kafka, amqp) = (bind(&settings.kafka, "--kafka")?, bind(&settings.amqp, "--amqp")?);
        Ok(Self { kafka, amqp, http: bind(&settings.http, "--http")?, settings, closer: amqp::Closer::default() })
    }

    /// For telling AMQP clients, just before the engine is stopped.
    pub fn closer(&self) -> amqp::Closer {
        self.closer.clone()
    }

    /// Opens the ports. Kafka and AMQP connections run on the engine's shards. Accepting and HTTP run on the
    /// caller's runtime, until it ends.
    pub fn serve(self, engine: Engine) -> Result<Addresses, ListenError> {
        let needs_users = self.check_exposure(&engine)?;
        let ((kafka, kafka_address), (http, http_address)) = (self.kafka.listen()?, self.http.listen()?);
        let (amqp, amqp_address) = self.amqp.listen()?;
        let addresses = Addresses { kafka: kafka_address, amqp: amqp_address, http: http_address };
        let share = engine.settings().memory_bytes as usize / 6;
        let (requests, replies) = (net::Budget::new(share), net::Budget::new(share));
        let (settings, requesters) = (self.settings, amqp::Requesters::default());
        let (tls, logins) = (settings.tls.clone(), login::Logins::new(&engine));
        let broker = Arc::new(Broker {
            engine: engine.clone(),
            settings,
            requests,
            replies,
            requesters,
            logins,
            needs_users,
            census: Default::default(),
            closer: self.closer,
        });
        tokio::spawn(http::serve(http, broker.clone(), addresses));
        let (places, for_amqp) = (net::Places::within_descriptor_limit(), broker.clone());
        tokio::spawn(net::accept(amqp, tls.amqp, places.clone(), engine.clone(), move |stream| {
            amqp::serve(stream, for_amqp)
        }));
        tokio::spawn(net::accept(kafka, tls.kafka, places, engine, move |stream| kafka::serve(stream, broker)));
        Ok(addresses)
    }

    /// Whether the broker needs users. Fails if it does and has none.
    fn check_exposure(&self, engine: &Engine) -> Result<bool, ListenError> {
        let Settings { tls, allow_anonymous, .. } = &self.settings;
        let mut needs_users = false;
        for (bound, tls) in [(&self.kafka, &tls.kafka), (&self.amqp, &tls.amqp), (&self.http, &tls.http)] {
            needs_users |= bound.is_exposed && !allow_anonymous;
            if needs_users && engine.catalog().users.is_empty() {
                return Err(bound.refuse_exposure(&engine.settings().directory));
            } else if bound.is_exposed && tls.is_none() {
                bound.warn_of_plain_text();
            }
        }
        Ok(needs_users)
    }
}
