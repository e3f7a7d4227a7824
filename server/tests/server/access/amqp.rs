//! What each AMQP method takes, and that no route leads where its maker could not go.

use millrun_engine::catalog::UserChange;
use millrun_engine::message::{Properties, Table, Value};
use millrun_server::amqp::codec::{Method, put_content};

use super::{ADMIN, PASSWORD, grant};
use crate::amqp::client::{Client, FRAME_MAX, PERSISTENT, consume, declare, publish_to, table};
use crate::amqp::moving::{QUEUES, trade, with_two_shards};
use crate::harness::Broker;

fn exchange<'a>(name: &'a str, passive: bool, arguments: &'a [u8]) -> Method<'a> {
    let (exchange, [durable, auto_delete, internal, no_wait]) = (name.as_bytes(), [false; 4]);
    Method::ExchangeDeclare { exchange, kind: b"direct", passive, durable, auto_delete, internal, no_wait, arguments }
}

/// With the queues `q` and `r`, the exchanges `e` and `f`, the stream `s` and the topic `t`.
fn furnished() -> Broker {
    let broker = Broker::with_admin();
    for path in ["queues/%2F/q", "queues/%2F/r", "exchanges/%2F/e", "exchanges/%2F/f"] {
        broker.declare(path, "{}");
    }
    broker.declare("queues/%2F/s", r#"{"type": "stream", "durable": true}"#);
    broker.client_as(ADMIN).create("t", 1, &[]);
    broker
}

#[track_caller]
fn takes(broker: &Broker, needs: &[&str], send: impl Fn(&mut Client)) {
    // The grant on `door` only lets the user into the virtual host.
    for (user, lack) in broker.users_around(needs) {
        broker.change_user(&user, UserChange::Grant(vec![grant("read queue:door")])).unwrap();
        let mut client = Client::open_as(broker, &user, PASSWORD);
        client.call(Method::BasicQos { prefetch_size: 0, prefetch_count: 1, global: false });
        send(&mut client);
        let refusal = match client.method() {
            Method::ChannelClose { code, text, .. } => Some((code, String::from_utf8_lossy(text).into_owned())),
            Method::ConnectionClose { text, .. } => panic!("{needs:?}: {}", String::from_utf8_lossy(text)),
            _ => None,
        };
        assert_eq!(
            refusal.as_ref().map(|(code, _)| *code),
            lack.map(|_| 403),
            "{needs:?} without {lack:?}: {refusal:?}"
        );
    }
}

#[test]
fn each_missing_permission_closes_the_channel() {
    let broker = furnished();
    let (routing_key, arguments, no_wait) = (&b"key"[..], &[][..], false);
    let look = |queue| {
        let [durable, exclusive, auto_delete] = [false; 3];
        Method::QueueDeclare { queue, passive: true, durable, exclusive, auto_delete, no_wait, arguments }
    };
    let delete = |queue| Method::QueueDelete { queue, if_unused: false, if_empty: false, no_wait };
    let bind = |queue| Method::QueueBind { queue, exchange: b"e", routing_key, no_wait, arguments };
    let (destination, source) = (&b"f"[..], &b"e"[..]);
    for (needs, method) in [
        (&["configure queue:new"][..], declare("new", false, &[])),
        (&["configure queue:amq.gen-*"], declare("", true, &[])),
        (&["see queue:q"], look(b"q")),
        (&["read queue:q"], consume("q", &[])),
        (&["read queue:q"], Method::BasicGet { queue: b"q", no_ack: true }),
        (&["read queue:q"], Method::QueuePurge { queue: b"q", no_wait }),
        (&["configure exchange:new"], exchange("new", false, &[])),
        (&["see exchange:e"], exchange("e", true, &[])),
        (&["read exchange:e", "write queue:q"], bind(b"q")),
        (
            &["read exchange:e", "write queue:q"],
            Method::QueueUnbind { queue: b"q", exchange: b"e", routing_key, arguments },
        ),
        (
            &["read exchange:e", "write exchange:f"],
            Method::ExchangeBind { destination, source, routing_key, no_wait, arguments },
        ),
        (
            &["read exchange:e", "write exchange:f"],
            Method::ExchangeUnbind { destination, source, routing_key, no_wait, arguments },
        ),
        (&["configure queue:q"], delete(b"q")),
        (&["configure exchange:f"], Method::ExchangeDelete { exchange: b"f", if_unused: false, no_wait }),
        // A stream is a topic, so no grant on queues opens it.
        (&["see topic:s"], look(b"s")),
        (&["read topic:s"], consume("s", &[])),
        (&["read exchange:e", "write topic:s"], bind(b"s")),
        (&["configure topic:s"], delete(b"s")),
    ] {
        takes(&broker, needs, |client| client.send(method));
    }
}

#[test]
fn a_publisher_must_be_free_to_write_the_exchange_or_each_queue_that_it_names() {
    let broker = furnished();
    let copied = |header| {
        let (headers, mut properties) = (Table::from_iter([(header, Value::Array(vec!["r".into()]))]), Vec::new());
        Properties::default().encode_with(&headers, &mut properties);
        properties
    };
    let to_exchange = Method::BasicPublish { exchange: b"e", routing_key: b"q", mandatory: false, immediate: false };
    for (needs, messages) in [
        (&["write exchange:e"][..], &[(to_exchange, PERSISTENT)][..]),
        (&["write queue:q"], &[(publish_to("q"), PERSISTENT)]),
        (&["write topic:s"], &[(publish_to("s"), PERSISTENT)]),
        (&["write queue:q", "write queue:r"], &[(publish_to("q"), PERSISTENT), (publish_to("r"), PERSISTENT)]),
        (&["write queue:q", "write queue:r"], &[(publish_to("q"), &copied("CC"))]),
        (&["write queue:q", "write queue:r"], &[(publish_to("q"), &copied("BCC"))]),
    ] {
        takes(&broker, needs, |client| {
            for (method, properties) in messages {
                client.send(*method);
                put_content(&mut client.out, 1, properties, b"body", FRAME_MAX);
            }
            client.send(Method::ConfirmSelect { no_wait: false });
        });
    }
}

#[test]
fn a_route_takes_the_right_to_read_where_it_starts_and_to_write_where_it_ends() {
    let broker = furnished();
    let dead = |exchange: &'static str| table([("x-dead-letter-exchange", exchange.into())]);
    let keyed = |key: &'static str| [dead(""), table([("x-dead-letter-routing-key", key.into())])].concat();
    for (needs, method) in [
        (&["configure queue:a", "read queue:a", "write exchange:e"][..], declare("a", false, &dead("e"))),
        (&["configure queue:b", "read queue:b", "write queue:q"], declare("b", false, &keyed("q"))),
        (&["configure queue:c", "read queue:c", "write topic:s"], declare("c", false, &keyed("s"))),
        // The topic may yet become a stream.
        (&["configure queue:d", "read queue:d", "write queue:t", "write topic:t"], declare("d", false, &keyed("t"))),
        (&["configure queue:*", "read queue:*", "write queue:*", "write topic:*"], declare("any", false, &dead(""))),
        (&["configure queue:t", "configure topic:t"], declare("t", false, &table([("x-queue-type", "stream".into())]))),
        (
            &["configure exchange:a", "read exchange:a", "write exchange:e"],
            exchange("a", false, &table([("alternate-exchange", "e".into())])),
        ),
        (
            &["configure exchange:b", "write exchange:b", "read topic:t"],
            exchange("b", false, &table([("x-source-topic", "t".into())])),
        ),
    ] {
        takes(&broker, needs, |client| client.send(method));
    }
}

#[test]
fn a_virtual_host_is_closed_to_a_user_without_a_grant_in_it() {
    let broker = Broker::with_admin();
    broker.declare("vhosts/other", "{}");
    let open = |user: &str, vhost| Client::introduce(&broker, user, PASSWORD).ask_for(vhost);
    let home = broker.user(&["all queue:*", "all topic:*"]);
    let away = millrun_engine::access::Grant { vhost: "oth*".into(), ..grant("all queue:*") };
    let away = broker.add_user(millrun_engine::access::Role::Monitor, vec![away]);
    assert_eq!([open(&home, "other").close_code(), open(&away, "/").close_code()], [530; 2]);
    assert_eq!(open(&away, "other").method(), Method::ConnectionOpenOk);
}

#[test]
fn a_connection_that_has_moved_still_ends_when_its_user_loses_a_right() {
    // Wherever a connection starts, one of these takes it elsewhere.
    for queue in QUEUES {
        let broker = with_two_shards(|_| {});
        broker.add_user(millrun_engine::access::Role::Admin, Vec::new());
        let user = broker.user(&["all queue:*"]);
        let [mut publisher, mut consumer] = [(); 2].map(|()| Client::open_as(&broker, &user, PASSWORD));
        trade(&mut publisher, &mut consumer, &[queue]);
        broker.change_user(&user, UserChange::Revoke(vec![grant("configure queue:*")])).unwrap();
        assert_eq!([publisher.close_code(), consumer.close_code()], [320; 2]);
    }
}
