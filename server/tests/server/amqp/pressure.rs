//! A full disk, spent memory, and clients that do not keep up.

use std::time::Duration;

use millrun_server::amqp::codec::{Header, Method, put_body, put_header};

use super::client::{Client, FRAME_MAX, PERSISTENT, consume, publish_to};
use crate::harness::Broker;

/// Sends all but the last byte of a message of this size.
fn begin_message(client: &mut Client, size: usize) {
    client.send(publish_to("q"));
    put_header(&mut client.out, 1, Header { body_size: size as u64, properties: PERSISTENT });
    put_body(1, &vec![0; size - 1], FRAME_MAX, |bytes| client.out.extend_from_slice(bytes));
    client.flush();
}

#[test]
fn a_full_disk_blocks_publishers_until_consumers_have_drained_it() {
    let broker = Broker::start_with(|settings| {
        (settings.disk_bytes, settings.tuning.reserve_bytes) = (Some(24 << 20), 1 << 20);
        (settings.tuning.checkpoint_bytes_max, settings.tuning.tick) = (1 << 20, Duration::from_millis(50));
    });
    let (mut publisher, mut consumer) = (Client::with_queue(&broker, "q", b"", &[]), Client::open(&broker));
    let (mut body, mut taken) = (vec![0; 32 << 10], 0);
    loop {
        fastrand::Rng::with_seed(taken).fill(&mut body);
        publisher.publish("q", &body);
        match publisher.method() {
            Method::BasicAck { .. } => taken += 1,
            Method::ConnectionBlocked { reason: b"low on disk" } => break,
            other => panic!("after {taken}: {other:?}"),
        }
        assert!(taken < 1000, "the limit was passed");
    }
    consumer.call(consume("q", b""));
    for _ in 0..=taken {
        let delivery = consumer.delivery().unwrap();
        consumer.ack(delivery.tag, false);
    }
    assert_eq!(publisher.method(), Method::ConnectionUnblocked);
    assert_eq!(publisher.method(), Method::BasicAck { delivery_tag: taken + 1, multiple: false });
}

#[test]
fn a_client_that_sits_on_the_memory_is_closed_and_the_others_go_on() {
    let broker = Broker::start_with(|settings| settings.memory_bytes = 32 << 20);
    let (mut publisher, mut hoarder) = (Client::with_queue(&broker, "q", b"", &["0"]), Client::open(&broker));
    begin_message(&mut hoarder, 6 << 20);
    loop {
        publisher.publish("q", b"");
        match publisher.method() {
            Method::BasicAck { .. } => {}
            Method::ConnectionBlocked { reason: b"low on memory" } => break,
            other => panic!("{other:?}"),
        }
    }
    assert_eq!(Client::open(&broker).get("q").unwrap().body, b"0");
    assert_eq!(hoarder.close_code(), 506);
    assert_eq!(publisher.method(), Method::ConnectionUnblocked);
    assert!(matches!(publisher.method(), Method::BasicAck { .. }));
}

#[test]
fn messages_that_each_exceed_the_budget_all_get_through() {
    let broker = Broker::start_with(|settings| settings.memory_bytes = 32 << 20);
    std::thread::scope(|scope| {
        for mut publisher in [(); 3].map(|()| Client::with_queue(&broker, "q", b"", &[])) {
            scope.spawn(move || {
                publisher.publish("q", &vec![1; 6 << 20]);
                loop {
                    match publisher.method() {
                        Method::ConnectionBlocked { .. } | Method::ConnectionUnblocked => {}
                        other => break assert_eq!(other, Method::BasicAck { delivery_tag: 1, multiple: false }),
                    }
                }
            });
        }
    });
}

#[test]
fn a_transaction_cannot_grow_without_bound() {
    let broker =
        Broker::start_serving(|server| server.message_bytes_max = 1 << 20, |engine| engine.memory_bytes = 32 << 20);
    let (mut bystander, mut client) = (Client::with_queue(&broker, "q", b"", &[]), Client::open(&broker));
    client.call(Method::TxSelect);
    (0..6).for_each(|_| client.publish("q", &vec![0; 1 << 20]));
    assert_eq!(client.close_code(), 506);
    assert_eq!(bystander.get("q"), None);
}

#[test]
fn a_consumer_that_reads_nothing_leaves_most_messages_to_the_others() {
    let broker = Broker::start();
    let (mut publisher, mut idle) = (Client::with_queue(&broker, "q", b"", &[]), Client::open(&broker));
    idle.call(consume("q", b""));
    (0..400).for_each(|_| publisher.publish("q", &[0; 64 << 10]));
    assert_eq!(publisher.confirms(400), [true; 400]);
    let mut busy = Client::open(&broker);
    busy.call(consume("q", b""));
    assert!((0..200).all(|_| !busy.delivery().unwrap().redelivered));
    drop(idle);
    assert!((200..400).filter(|_| busy.delivery().unwrap().redelivered).count() > 0);
}
