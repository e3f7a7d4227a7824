use millrun_engine::message::{Properties, Value};
use millrun_engine::routing::ExchangeKind::{ConsistentHash, Direct, Fanout, Topic};
use millrun_engine::routing::{Change, Refusal};

use crate::broker::{Broker, bind, binding, message, message_with, texts, unbind};

#[test]
fn default_direct_and_fanout_exchanges() {
    let mut broker = Broker::default();
    for (queue, key) in [("a", "red"), ("b", "red"), ("b", "#")] {
        broker.bind("amq.direct", queue, key);
        broker.bind("amq.fanout", queue, key);
    }
    assert_eq!(["a", "red", ""].map(|key| broker.route("", key)), ["a", "", ""]);
    assert_eq!(["red", "Red", "#"].map(|key| broker.route("amq.direct", key)), ["a b", "", "b"]);
    assert_eq!(broker.route("amq.fanout", "any"), "a b");

    let lost = message("nowhere", "a", table! {});
    let refusal = broker.vhost().route(lost.parts(), &lost.properties(), &mut Vec::new());
    assert_eq!(refusal, Err(Refusal::no_exchange("/", "nowhere")));
}

#[test]
fn routing_leaves_earlier_results_alone() {
    let mut broker = Broker::default();
    ["#", "*", "k", "#.#", "#.k", "k.#"].iter().for_each(|pattern| broker.bind("amq.topic", "q", pattern));
    let (message, mut queues) = (message("amq.topic", "k", table! {}), Vec::new());
    (0..3).for_each(|_| broker.vhost().route(message.parts(), &message.properties(), &mut queues).unwrap());
    assert_eq!(queues.len(), 3);
}

#[test]
fn a_pattern_of_many_hashes_is_not_exponential() {
    let mut broker = Broker::default();
    broker.bind("amq.topic", "alternating", &format!("{}b", "#.a.".repeat(63)));
    broker.bind("amq.topic", "hashes", &format!("{}b", "#.".repeat(127)));
    assert_eq!(broker.route("amq.topic", &format!("{}c", "a.".repeat(127))), "");
    assert_eq!(broker.route("amq.topic", &format!("{}b", "a.".repeat(127))), "alternating hashes");
}

#[test]
fn headers_match_in_each_mode() {
    let mut broker = Broker::default();
    for mode in ["all", "any", "all-with-x", "any-with-x"] {
        let arguments = table! { "x-match" => mode, "format" => "pdf", "pages" => 2, "x-tenant" => "acme" };
        broker.bind_with("amq.headers", mode, "", arguments);
    }
    let route = |headers| broker.send(&message("amq.headers", "", headers));
    assert_eq!(route(table! { "pages" => Value::U8(2), "format" => "pdf" }), "all any any-with-x");
    assert_eq!(
        route(table! { "pages" => 2, "format" => "pdf", "x-tenant" => "acme" }),
        "all all-with-x any any-with-x"
    );
    assert_eq!(route(table! { "pages" => 3, "format" => "pdf" }), "any any-with-x");
    assert_eq!(route(table! { "pages" => "2", "x-tenant" => "acme" }), "any-with-x");
    assert_eq!(broker.refusal(bind(binding("amq.headers", "all", "", table! { "x-match" => "most" }))).0, 406);
}

#[test]
fn a_void_asks_for_presence_and_an_empty_any_matches_nothing() {
    let mut broker = Broker::default();
    broker.bind_with("amq.match", "present", "", table! { "h" => Value::Void });
    broker.bind_with("amq.match", "never", "", table! { "x-match" => "any" });
    broker.bind("amq.match", "always", "");
    assert_eq!(broker.route("amq.match", ""), "always");
    assert_eq!(broker.send(&message("amq.match", "", table! { "h" => 1 })), "always present");
}

#[test]
fn copies_add_keys() {
    let mut broker = Broker::default();
    for name in ["to", "cc", "bcc", "other"] {
        broker.bind("amq.direct", name, name);
        broker.bind("amq.topic", name, name);
    }
    for exchange in ["", "amq.direct", "amq.topic"] {
        let headers = table! { "CC" => texts(&["cc", "to"]), "BCC" => Value::Array(vec![1.into(), "bcc".into()]) };
        assert_eq!(broker.send(&message(exchange, "to", headers)), "bcc cc to");
    }
}

#[test]
fn a_long_ring_of_exchanges_gives_each_queue_one_copy() {
    let mut broker = Broker::default();
    (0..2000).for_each(|number| broker.exchange(&format!("x{number}"), Fanout, table! {}));
    for number in 0..2000 {
        broker.bind(&format!("x{number}"), &format!(">x{}", (number + 1) % 2000), "");
        broker.bind(&format!("x{number}"), if number == 6 { "last" } else { "every" }, "");
    }
    assert_eq!(broker.route("x7", ""), "every last");
}

#[test]
fn an_alternate_takes_only_what_matches_no_binding() {
    let mut broker = Broker::default();
    broker.exchange("front", Direct, table! { "alternate-exchange" => "back" });
    assert_eq!(broker.route("front", "stray"), "");
    broker.exchange("back", Topic, table! { "alternate-exchange" => "front" });
    broker.bind("front", "known", "known");
    broker.bind("front", ">amq.fanout", "dead-end");
    broker.bind("back", "rest", "*");
    let routes = ["known", "stray", "dead-end", "in.circles"].map(|key| broker.route("front", key));
    assert_eq!(routes, ["known", "rest", "", ""]);
}

fn hashing(weights: &[(&str, &str)]) -> Broker {
    let mut broker = Broker::default();
    broker.exchange("hashed", ConsistentHash, table! {});
    weights.iter().for_each(|(queue, weight)| broker.bind("hashed", queue, weight));
    broker
}

fn spread(broker: &Broker) -> Vec<String> {
    (0..4000).map(|number| broker.route("hashed", &format!("order-{number}"))).collect()
}

#[test]
fn a_consistent_hash_follows_weights_and_moves_only_a_leavers_keys() {
    let mut broker = hashing(&[("a", "1"), ("b", "1"), ("c", "6")]);
    let before = spread(&broker);
    assert_eq!(before, spread(&hashing(&[("c", "6"), ("a", "1"), ("b", "1")])));
    for (queue, expected) in [("a", 500), ("b", 500), ("c", 3000)] {
        assert!(before.iter().filter(|name| *name == queue).count().abs_diff(expected) < 100);
    }
    broker.change(unbind(binding("hashed", "b", "1", table! {})));
    assert!(before.iter().zip(spread(&broker)).all(|(old, new)| (*old == new) == (old != "b")));
    for weight in ["0", "-1", "heavy", ""] {
        assert_eq!(broker.refusal(bind(binding("hashed", "b", weight, table! {}))).0, 406);
    }
}

#[test]
fn a_consistent_hash_is_the_same_in_every_release() {
    assert_eq!(spread(&hashing(&[("a", "1"), ("b", "1"), ("c", "2")]))[..24].concat(), "bcbbacacaccbaccccbbcabca");
}

#[test]
fn a_consistent_hash_can_use_a_header_or_a_property() {
    for arguments in [table! { "hash-header" => "user" }, table! { "hash-property" => "message_id" }] {
        let mut broker = Broker::default();
        broker.exchange("hashed", ConsistentHash, arguments);
        ["a", "b"].iter().for_each(|queue| broker.bind("hashed", queue, "1"));
        let routes = |key| {
            let users = (0..40).map(|number| number.to_string());
            Vec::from_iter(users.map(|user| {
                let properties = Properties { message_id: Some(user.as_bytes()), ..Properties::default() };
                broker.send(&message_with("hashed", key, properties, table! { "user" => &*user }))
            }))
        };
        assert_eq!(routes("one key"), routes("another"));
        assert!(routes("").contains(&"a".into()) && routes("").contains(&"b".into()));
    }
    for arguments in
        [table! { "hash-property" => "app_id" }, table! { "hash-header" => "h", "hash-property" => "timestamp" }]
    {
        let declare = Change::DeclareExchange(crate::broker::exchange("hashed", ConsistentHash, arguments));
        assert_eq!(Broker::default().refusal(declare).0, 406);
    }
}
