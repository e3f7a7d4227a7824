//! A connection that trades single messages moves to its queue's shard, and its client can tell no difference.

use std::net::SocketAddr;
use std::sync::Arc;

use millrun_engine::message::Table;
use millrun_engine::routing::{Change, Declaration};
use millrun_server::amqp::codec::Method;
use millrun_server::{Identity, Settings, tls_provider};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{Builder, Runtime};

use super::client::{Client, consume};
use crate::harness::Broker;

/// One on each shard.
pub const QUEUES: [&str; 2] = ["left", "right"];
/// Enough for a move, even after a stay that was just cut short.
const STAY_MESSAGES: usize = 300;

fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

pub fn with_two_shards(serve: impl FnOnce(&mut Settings)) -> Broker {
    let broker = Broker::start_serving(serve, |engine| engine.cores.resize(2, engine.cores[0]));
    let shards = QUEUES.map(|name| {
        let (vhost, name, arguments) = ("/".into(), name.into(), Table::default());
        let change = Change::DeclareQueue(Declaration { vhost, name, durable: true, arguments, ..<_>::default() });
        broker.engine.shard_of(runtime().block_on(broker.engine.change_topology(change)).unwrap().unwrap().unwrap().id)
    });
    assert_ne!(shards[0], shards[1]);
    broker
}

/// Takes both connections to each queue's shard in turn, with confirms under way. Returns the last delivery's tag.
pub fn trade(publisher: &mut Client, consumer: &mut Client, stays: &[&str]) -> u64 {
    assert_eq!(publisher.call(Method::ConfirmSelect { no_wait: false }), Method::ConfirmSelectOk);
    QUEUES.iter().for_each(|queue| _ = consumer.call(consume(queue, b"")));
    let count = stays.len() * STAY_MESSAGES;
    for (tag, queue) in (1..).zip(stays.iter().flat_map(|queue| [queue; STAY_MESSAGES])) {
        publisher.publish(queue, tag.to_string().as_bytes());
        publisher.flush();
        let delivery = consumer.delivery().unwrap();
        assert_eq!((delivery.tag, delivery.redelivered, delivery.body), (tag, false, tag.to_string().into_bytes()));
    }
    assert_eq!(publisher.confirms(count), vec![true; count]);
    count as u64
}

fn check_trading_back_and_forth(broker: &Broker) {
    let (mut publisher, mut consumer) = (Client::open(broker), Client::open(broker));
    let last = trade(&mut publisher, &mut consumer, &QUEUES.repeat(2));
    consumer.ack(last, true);
    consumer.close();
    assert_eq!(QUEUES.map(|queue| publisher.get(queue)), [None, None]);
}

#[test]
fn connections_that_move_back_and_forth_get_every_message_and_confirm_in_order() {
    check_trading_back_and_forth(&with_two_shards(|_| {}));
}

/// Lets two plain clients reach a listener that has TLS.
fn relay(target: SocketAddr, certificate: rustls::pki_types::CertificateDer<'static>) -> SocketAddr {
    let mut roots = rustls::RootCertStore::empty();
    roots.add(certificate).unwrap();
    let config = rustls::ClientConfig::builder_with_provider(tls_provider()).with_safe_default_protocol_versions();
    let config = config.unwrap().with_root_certificates(roots).with_no_client_auth();
    let (connector, runtime) = (tokio_rustls::TlsConnector::from(Arc::new(config)), runtime());
    let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        let carry = async || {
            let (mut near, far) = (listener.accept().await?.0, TcpStream::connect(target).await?);
            near.set_nodelay(true).and(far.set_nodelay(true))?;
            let mut far = connector.connect("localhost".try_into().unwrap(), far).await?;
            tokio::io::copy_bidirectional(&mut near, &mut far).await
        };
        runtime.block_on(futures_util::future::join(carry(), carry()))
    });
    address
}

#[test]
fn a_connection_takes_its_tls_session_along() {
    let made = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    let directory = tempfile::TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let [chain, key] = ["chain.pem", "key.pem"].map(|name| directory.path().join(name));
    std::fs::write(&chain, made.cert.pem()).and(std::fs::write(&key, made.signing_key.serialize_pem())).unwrap();
    let mut broker = with_two_shards(|server| server.tls.amqp = Some(Arc::new(Identity::read(chain, key).unwrap())));
    broker.addresses.amqp = relay(broker.addresses.amqp, made.cert.der().clone());
    check_trading_back_and_forth(&broker);
}

#[test]
fn a_connection_that_drops_after_a_move_gives_back_what_it_held() {
    let broker = with_two_shards(|_| {});
    let (mut publisher, mut consumer) = (Client::open(&broker), Client::open(&broker));
    let last = trade(&mut publisher, &mut consumer, &QUEUES);
    drop(consumer);
    let mut tags = 1..=last;
    for queue in QUEUES {
        publisher.call(consume(queue, b""));
        for tag in tags.by_ref().take(STAY_MESSAGES) {
            let delivery = publisher.delivery().unwrap();
            assert_eq!((delivery.redelivered, delivery.body), (true, tag.to_string().into_bytes()));
        }
    }
}
