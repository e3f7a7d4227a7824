//! Publishing, delivering and settling, however the frames are cut, and what is left after a restart.

use std::io::Write;
use std::time::Duration;

use bytes::BytesMut;
use millrun_server::amqp::codec::{Frame, Method, put_content};

use super::client::{Client, FRAME_MAX, PERSISTENT, consume, declare, publish_to, table};
use crate::harness::Broker;

fn qos(prefetch_count: u16, global: bool) -> Method<'static> {
    Method::BasicQos { prefetch_size: 0, prefetch_count, global }
}

#[test]
fn messages_arrive_whole_and_in_order_wherever_the_stream_is_cut() {
    let broker = Broker::start();
    let (mut publisher, mut consumer) = (Client::with_queue(&broker, "q", b"", &[]), Client::open(&broker));
    let mut dice = fastrand::Rng::with_seed(1);
    let bodies = Vec::from_iter((0..600).map(|number| vec![number as u8; dice.usize(..1 << (number % 16))]));
    bodies.iter().for_each(|body| publisher.publish("q", body));
    let mut bytes = publisher.out.split();
    while !bytes.is_empty() {
        let most = dice.choice([10, 300, 30_000]).unwrap();
        publisher.socket.write_all(&bytes.split_to(dice.usize(1..most).min(bytes.len()))).unwrap();
    }
    assert_eq!(publisher.confirms(600), [true; 600]);
    consumer.call(consume("q", b""));
    assert!(bodies.iter().all(|body| consumer.delivery().unwrap().body == *body));
}

#[test]
fn the_frames_of_two_channels_may_be_interleaved() {
    let broker = Broker::start();
    let mut client = Client::open(&broker);
    client.call(declare("q", false, b""));
    Method::ChannelOpen.put(&mut client.out, 2);
    assert_eq!(client.method(), Method::ChannelOpenOk);
    let bodies = ["a".repeat(9000), "b".repeat(9000)];
    let mut streams = [1, 2].map(|channel| {
        let mut out = BytesMut::new();
        publish_to("q").put(&mut out, channel);
        put_content(&mut out, channel, PERSISTENT, bodies[usize::from(channel) - 1].as_bytes(), FRAME_MAX);
        out
    });
    while !streams[1].is_empty() {
        for stream in &mut streams {
            let size = Frame::parse(stream, FRAME_MAX).unwrap().unwrap().size();
            client.out.extend_from_slice(&stream.split_to(size));
        }
    }
    assert_eq!(client.drain("q"), bodies);
}

#[test]
fn refusals_in_one_read_are_matched_to_their_own_publishes() {
    let broker = Broker::start();
    let limit = table([("x-max-length", 2.into()), ("x-overflow", "reject-publish".into())]);
    let mut client = Client::with_queue(&broker, "q", &limit, &[]);
    let keys =
        ["q", "amq.rabbitmq.reply-to.gone", "q", "q", "q", "nowhere", "amq.rabbitmq.reply-to.gone", "q", "nowhere"];
    keys.iter().for_each(|key| client.publish(key, b""));
    assert_eq!(client.confirms(9), [true, true, true, false, false, true, true, false, true]);
}

#[test]
fn acknowledgements_in_any_order_settle_exactly_what_they_name() {
    let broker = Broker::start();
    let bodies = Vec::from_iter((1..=300).map(|number| number.to_string()));
    let mut client = Client::with_queue(&broker, "q", b"", &Vec::from_iter(bodies.iter().map(String::as_str)));
    client.call(consume("q", b""));
    let mut held = Vec::from_iter(bodies.iter().map(|_| client.delivery().unwrap().tag));
    let mut dice = fastrand::Rng::with_seed(2);
    while held.len() > 40 {
        let multiple = dice.u8(..30) == 0;
        let index = dice.usize(..if multiple { 8 } else { held.len() });
        client.ack(held[index], multiple);
        held.drain(if multiple { 0 } else { index }..=index);
    }
    client.ack(held[9], false);
    client.ack(held.remove(9), false);
    assert_eq!(client.close_code(), 406, "a tag is good once");
    assert_eq!(Client::open(&broker).drain("q"), Vec::from_iter(held.iter().map(|tag| format!("{tag}*"))));
}

#[test]
fn a_global_prefetch_is_shared_by_a_channels_consumers() {
    let broker = Broker::start();
    let _queues = ["a", "b"].map(|queue| Client::with_queue(&broker, queue, b"", &[queue; 2]));
    let mut client = Client::open(&broker);
    client.call(qos(2, true));
    client.call(consume("a", b""));
    assert_eq!([(); 2].map(|()| client.delivery().unwrap().body), [b"a"; 2]);
    client.call(consume("b", b""));
    assert!(matches!(client.call(declare("b", false, b"")), Method::QueueDeclareOk { messages: 2, .. }));
    client.ack(1, false);
    assert_eq!(client.delivery().unwrap().body, b"b");
    assert_eq!(client.call(qos(0, true)), Method::BasicQosOk);
    assert_eq!(client.delivery().unwrap().body, b"b");
}

#[test]
fn a_global_prefetch_counts_what_was_delivered_before_it_was_set() {
    let broker = Broker::start();
    let (mut publisher, mut client) = (Client::with_queue(&broker, "q", b"", &["1", "2", "3"]), Client::open(&broker));
    client.call(consume("q", b""));
    assert_eq!([(); 3].map(|()| client.delivery().unwrap().tag), [1, 2, 3]);
    assert_eq!(client.call(qos(4, true)), Method::BasicQosOk);
    [b"4", b"5", b"6", b"7"].iter().for_each(|body| publisher.publish("q", *body));
    publisher.flush();
    assert_eq!(client.delivery().unwrap().body, b"4");
    assert!(matches!(client.call(declare("q", false, b"")), Method::QueueDeclareOk { messages: 3, .. }));
    client.ack(2, true);
    assert_eq!([(); 2].map(|()| client.delivery().unwrap().body), [b"5", b"6"]);
    assert!(matches!(client.call(declare("q", false, b"")), Method::QueueDeclareOk { messages: 1, .. }));
}

#[test]
fn a_rolled_back_acknowledgement_leaves_the_message_to_be_settled_or_recovered() {
    let broker = Broker::start();
    let (_publisher, mut client) = (Client::with_queue(&broker, "q", b"", &["1", "2", "3"]), Client::open(&broker));
    assert_eq!(client.drain("q"), ["1", "2", "3"]);
    client.call(Method::TxSelect);
    client.ack(2, true);
    assert_eq!(client.call(Method::TxRollback), Method::TxRollbackOk);
    client.ack(2, false);
    assert_eq!(client.call(Method::TxCommit), Method::TxCommitOk);
    assert_eq!(client.call(Method::BasicRecover { requeue: true }), Method::BasicRecoverOk);
    assert_eq!(client.drain("q"), ["1*", "3*"]);
}

#[test]
fn an_overdue_acknowledgement_closes_the_channel_by_the_nearest_timeout() {
    let broker = Broker::start_serving(|server| server.consumer_timeout = Duration::from_millis(50), |_| {});
    let timeout = |ms: i64| table([("x-consumer-timeout", ms.into())]);
    let (long, short) = (timeout(3_600_000), timeout(50));
    let mut patient = Client::with_queue(&broker, "patient", &long, &["kept"]);
    assert_eq!(patient.drain("patient"), ["kept"]);
    for (queue, of_queue, of_consumer) in
        [("setting", &[][..], &[][..]), ("queue", &short, &[]), ("own", &long, &short)]
    {
        let mut client = Client::with_queue(&broker, queue, of_queue, &["stuck"]);
        client.call(consume(queue, of_consumer));
        assert_eq!((client.delivery().unwrap().tag, client.close_code()), (1, 406));
        assert_eq!(Client::open(&broker).drain(queue), ["stuck*"]);
    }
    patient.ack(1, false);
    assert_eq!(patient.get("patient"), None);
}

#[test]
fn a_stream_refuses_what_only_a_queue_can_do() {
    let broker = Broker::start();
    let _owner = Client::with_queue(&broker, "s", &table([("x-queue-type", "stream".into())]), &["kept"]);
    let (queue, [no_local, exclusive, no_wait]) = (b"s", [false; 3]);
    let no_ack =
        Method::BasicConsume { queue, consumer_tag: b"", no_local, no_ack: true, exclusive, no_wait, arguments: b"" };
    for (prefetch, method, code) in [
        (1, Method::BasicGet { queue, no_ack: false }, 540),
        (1, Method::QueuePurge { queue, no_wait }, 540),
        (1, no_ack, 540),
        (0, consume("s", b""), 406),
        (1, consume("s", &table([("x-stream-offset", "soon".into())])), 406),
    ] {
        let mut client = Client::open(&broker);
        client.call(qos(prefetch, false));
        client.send(method);
        assert_eq!(client.close_code(), code, "{method:?}");
    }
    let mut client = Client::open(&broker);
    client.call(qos(1, false));
    client.call(consume("s", &table([("x-stream-offset", "1h".into())])));
    assert_eq!(client.delivery().unwrap().body, b"kept");
}

#[test]
fn an_exclusive_queue_is_gone_before_its_connection_has_closed() {
    let broker = Broker::start();
    let (mut owner, mut next) = (Client::open(&broker), Client::open(&broker));
    owner.call(declare("mine", true, b""));
    owner.close();
    assert!(matches!(next.call(declare("mine", true, b"")), Method::QueueDeclareOk { .. }));
}

#[test]
fn what_was_confirmed_or_committed_survives_a_crash() {
    let broker = Broker::start();
    let (_publisher, mut client) = (Client::with_queue(&broker, "q", b"", &["1", "2", "3"]), Client::open(&broker));
    client.call(declare("mine", true, b""));
    client.call(Method::TxSelect);
    let first = client.get("q").unwrap();
    client.ack(first.tag, false);
    client.publish("q", b"4");
    assert_eq!(client.call(Method::TxCommit), Method::TxCommitOk);

    let successor = broker.successor();
    let mut client = Client::open(&successor);
    assert_eq!(client.drain("q").concat().replace('*', ""), "234");
    client.send(Method::BasicGet { queue: b"mine", no_ack: true });
    assert_eq!(client.close_code(), 404);
}
