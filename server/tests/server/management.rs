//! RabbitMQ's management API, and the bounds on the HTTP listener.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};

use crate::harness::{Broker, PATIENCE};
use crate::http::{GUEST, HOST, Reply, call, get};

const NONE: Value = Value::Null;

/// Takes a method and a path below `/api`.
pub fn send(broker: &Broker, request: &str, body: &str) -> Reply {
    call(broker, &request.replacen(' ', " /api", 1), &[HOST, GUEST], body)
}

#[track_caller]
pub fn expect<const N: usize>(broker: &Broker, steps: [(&str, Value, u16); N]) {
    for (request, body, status) in steps {
        let reply = send(broker, request, &if body.is_null() { String::new() } else { body.to_string() });
        assert_eq!(reply.status, status, "{request} {body}: {}", reply.body);
    }
}

pub fn column(broker: &Broker, path: &str, name: &str) -> Value {
    get(broker, path).as_array().unwrap().iter().map(|row| row[name].clone()).collect()
}

#[test]
fn queues_are_declared_listed_and_deleted_with_rabbitmqs_statuses() {
    let broker = Broker::start();
    let arguments = json!({ "x-max-length": 5, "note": ["é", -1.5, null, { "deep": true }] });
    expect(
        &broker,
        [
            ("PUT /queues/%2F/a%2Fb", json!({ "durable": true, "arguments": arguments, "node": "any" }), 201),
            ("PUT /queues/%2F/a%2Fb", json!({ "durable": "true", "arguments": arguments }), 204),
            ("PUT /queues/%2F/a%2Fb", json!({ "durable": false }), 400),
            ("PUT /queues/%2F/amq.mine", NONE, 401),
            ("PUT /queues/other/q", NONE, 404),
            ("PUT /vhosts/other", NONE, 201),
            ("PUT /vhosts/other", NONE, 204),
            ("PUT /queues/other/q", json!({ "durable": true, "type": "quorum" }), 201),
        ],
    );
    let queue = get(&broker, "/api/queues/%2F/a%2Fb");
    assert_eq!(json!([queue["arguments"], queue["messages"], queue["state"]]), json!([arguments, 0, "running"]));
    assert_eq!(column(&broker, "/api/queues", "type"), json!(["classic", "quorum"]));
    assert_eq!(column(&broker, "/api/queues/other", "name"), json!(["q"]));
    assert_eq!(column(&broker, "/api/vhosts", "name"), json!(["/", "other"]));
    assert_eq!(get(&broker, "/api/overview")["object_totals"]["queues"], 2);
    expect(
        &broker,
        [
            ("DELETE /queues/%2F/a%2Fb/contents", NONE, 204),
            ("DELETE /queues/%2F/a%2Fb?if_empty=true", NONE, 400),
            ("DELETE /queues/%2F/a%2Fb?if-empty=true&if-unused=true", NONE, 204),
            ("DELETE /queues/%2F/a%2Fb", NONE, 404),
            ("DELETE /vhosts/other", NONE, 204),
            ("GET /queues/other", NONE, 404),
        ],
    );
    assert_eq!(get(&broker, "/api/queues"), json!([]));
}

#[test]
fn a_body_that_cannot_be_honoured_is_refused_and_changes_nothing() {
    let broker = Broker::start();
    let nested = (0..64).fold(json!(1), |inner, _| json!([inner]));
    for body in [
        json!([]),
        json!({ "durable": "yes" }),
        json!({ "exclusive": true }),
        json!({ "arguments": { "x-max-length": "many" } }),
        json!({ "arguments": { "n".repeat(256): 1 } }),
        json!({ "arguments": { "n": u64::MAX } }),
        json!({ "arguments": { "n": nested } }),
    ] {
        expect(&broker, [("PUT /queues/%2F/q", body, 400)]);
    }
    assert_eq!(send(&broker, "PUT /queues/%2F/q", "{").status, 400);
    assert_eq!(send(&broker, "PUT /queues/%2F/q", "\u{feff}{\"arguments\": []}\r\n").status, 201);
}

#[test]
fn a_binding_is_found_again_by_its_properties_key() {
    let broker = Broker::start();
    expect(
        &broker,
        [
            ("PUT /queues/%2F/q", NONE, 201),
            ("PUT /exchanges/%2F/x", json!({ "type": "topic" }), 201),
            ("PUT /exchanges/%2F/x", json!({ "type": "fanout" }), 400),
            ("POST /bindings/%2F/e/x/q/q", NONE, 201),
            ("POST /bindings/%2F/e/x/q/q", json!({ "routing_key": "a.#" }), 201),
            ("POST /bindings/%2F/e/amq.topic/e/x", json!({ "routing_key": "~" }), 201),
            ("POST /bindings/%2F/e/x/q/absent", NONE, 404),
            ("POST /bindings/%2F/e/amq.default/q/q", NONE, 401),
        ],
    );
    assert_eq!(column(&broker, "/api/bindings", "properties_key"), json!(["q", "%7E", "~", "a.%23"]));
    assert_eq!(column(&broker, "/api/queues/%2F/q/bindings", "source"), json!(["", "x", "x"]));
    assert_eq!(column(&broker, "/api/exchanges/%2F/amq.default/bindings/source", "routing_key"), json!(["q"]));
    assert_eq!(column(&broker, "/api/exchanges/%2F/x/bindings/destination", "source"), json!(["amq.topic"]));

    let reply = send(&broker, "POST /bindings/%2F/e/x/q/q", r#"{"routing_key": "a.#", "arguments": {"b": 1}}"#);
    let location = reply.head.lines().find_map(|line| line.strip_prefix("location: ")).unwrap();
    assert_eq!(get(&broker, &format!("/api/bindings/%2F/e/x/q/{location}"))["arguments"], json!({ "b": 1 }));
    expect(
        &broker,
        [
            (&format!("DELETE /bindings/%2F/e/x/q/{location}"), NONE, 204),
            ("DELETE /bindings/%2F/e/x/q/q/a.%2523", NONE, 204),
            ("DELETE /bindings/%2F/e/x/q/q/a.%2523", NONE, 404),
            ("DELETE /exchanges/%2F/x?if-unused=true", NONE, 400),
            ("DELETE /bindings/%2F/e/x/q/q/~", NONE, 204),
            ("DELETE /exchanges/%2F/x?if-empty=true", NONE, 400),
            ("DELETE /exchanges/%2F/x?if-unused=true", NONE, 204),
            ("DELETE /exchanges/%2F/amq.topic", NONE, 401),
        ],
    );
    assert_eq!(column(&broker, "/api/bindings/%2F", "destination"), json!(["q"]));
    assert_eq!(get(&broker, "/api/exchanges/%2F/x/bindings/source"), json!([]));
}

#[test]
fn lists_are_filtered_sorted_and_paged() {
    let broker = Broker::start();
    for (name, length) in [("a.1", 10), ("a.2", 9), ("ab3", 1), ("z", 5)] {
        let body = json!({ "arguments": { "x-max-length": length } });
        expect(&broker, [(&format!("PUT /queues/%2F/{name}"), body, 201)]);
    }
    let names = |query: &str| column(&broker, &format!("/api/queues?{query}"), "name");
    assert_eq!(names("sort=arguments.x-max-length&sort_reverse=true"), json!(["a.1", "a.2", "z", "ab3"]));
    assert_eq!(names("name=A."), json!(["a.1", "a.2"]));
    let page = get(&broker, "/api/queues?name=A.&use_regex=true&page=2&page_size=2");
    let counts = ["item_count", "filtered_count", "total_count", "page_count"].map(|count| &page[count]);
    assert_eq!(json!([page["items"][0]["name"], counts]), json!(["ab3", [1, 3, 4, 2]]));
    assert_eq!(get(&broker, "/api/queues?name=none&page=1")["items"], json!([]));
    for query in ["page=0", "page=2", "page=1&page_size=0", "page=x", "name=(&use_regex=true"] {
        expect(&broker, [(&format!("GET /queues?{query}"), NONE, 400)]);
    }
    for (length, status) in [(1024, 200), (1025, 400)] {
        expect(&broker, [(&format!("GET /queues?use_regex=true&name={}", "a".repeat(length)), NONE, status)]);
    }
}

#[test]
fn only_bindings_and_policies_come_without_pages_whatever_a_virtual_host_is_called() {
    let broker = Broker::start();
    expect(&broker, [("PUT /vhosts/policies", NONE, 201), ("PUT /queues/policies/q", NONE, 201)]);
    assert_eq!(get(&broker, "/api/queues/policies?page=1")["item_count"], 1);
    for list in ["bindings", "queues/policies/q/bindings", "exchanges/policies/amq.default/bindings/source"] {
        assert_eq!(column(&broker, &format!("/api/{list}?page=1"), "destination"), json!(["q"]));
        assert_eq!(get(&broker, &format!("/api/{list}?page=1&pagination=true"))["item_count"], 1);
    }
}

#[test]
fn a_policy_shows_on_the_queues_that_it_matches() {
    let broker = Broker::start();
    let policy = json!({
        "vhost": "/", "name": "p", "pattern": "^a", "apply-to": "queues", "priority": 2, "definition": { "max-length": 1 }
    });
    expect(
        &broker,
        [
            ("PUT /queues/%2F/a", NONE, 201),
            ("PUT /queues/%2F/b", NONE, 201),
            ("PUT /policies/%2F/p", json!({ "pattern": "(", "definition": { "max-length": 1 } }), 400),
            ("PUT /policies/%2F/p", policy.clone(), 201),
            ("PUT /policies/%2F/p", policy.clone(), 204),
        ],
    );
    assert_eq!(get(&broker, "/api/policies"), json!([policy]));
    assert_eq!(column(&broker, "/api/queues", "effective_policy_definition"), json!([{ "max-length": 1 }, {}]));
    expect(&broker, [("DELETE /policies/%2F/p", NONE, 204), ("GET /policies/%2F/p", NONE, 404)]);
}

#[test]
fn a_connection_past_the_limit_waits_until_silent_ones_have_been_closed() {
    let broker = Broker::start();
    let mut silent = Vec::from_iter((0..256).map(|_| TcpStream::connect(broker.addresses.http).unwrap()));
    silent[1].write_all(b"GET /healthz HTTP/1.1\r\nHost: loc").unwrap();
    expect(&broker, [("GET /vhosts", NONE, 200)]);
    silent[0].set_nonblocking(true).unwrap();
    assert!(silent[0].read(&mut [0]).is_ok(), "it was answered while all the places were taken");
    silent[1].set_read_timeout(Some(PATIENCE)).unwrap();
    silent[1].read_to_end(&mut Vec::new()).unwrap();
}
