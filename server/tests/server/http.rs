//! The HTTP API.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant, SystemTime};

use millrun_engine::batch::Codec;
use serde_json::{Value, json};

use crate::harness::{Broker, PATIENCE};
use crate::requests::{batch, batch_of};

pub const HOST: &str = "Host: localhost";
pub const GUEST: &str = "Authorization: Basic Z3Vlc3Q6Z3Vlc3Q=";

pub struct Reply {
    pub status: u16,
    pub head: String,
    pub body: String,
}

/// `request` is a method and a path.
pub fn call(broker: &Broker, request: &str, headers: &[&str], body: &str) -> Reply {
    let (mut socket, mut reply) = (TcpStream::connect(broker.addresses.http).unwrap(), String::new());
    let (headers, length) = (headers.join("\r\n"), body.len());
    let text = format!("{request} HTTP/1.0\r\n{headers}\r\nContent-Length: {length}\r\n\r\n{body}");
    socket.write_all(text.as_bytes()).unwrap();
    socket.read_to_string(&mut reply).unwrap();
    let (head, body) = reply.split_once("\r\n\r\n").unwrap();
    Reply { status: head[9..12].parse().unwrap(), head: head.into(), body: body.into() }
}

pub fn get(broker: &Broker, path: &str) -> Value {
    serde_json::from_str(&call(broker, &format!("GET {path}"), &[HOST, GUEST], "").body).unwrap()
}

#[test]
fn all_but_the_health_check_needs_the_login_from_this_machine() {
    let broker = Broker::start();
    let health = call(&broker, "GET /healthz", &[HOST], "");
    assert_eq!((health.status, &*health.body), (200, "ok\n"));
    for (headers, status) in [
        (&["Host: localhost:1", GUEST][..], 200),
        (&["Host: [::1]:1", "Origin: http://[::1]:1", GUEST], 200),
        (&[HOST], 401),
        (&[HOST, "Authorization: Basic Z3Vlc3Q6"], 401),
        (&["Host: localhost.example", GUEST], 403),
        (&[GUEST], 403),
        (&[HOST, "Origin: http://site.example", GUEST], 403),
        (&[HOST, "Origin: null", GUEST], 403),
    ] {
        assert_eq!(call(&broker, "GET /api/overview", headers, "").status, status, "{headers:?}");
    }
    for path in ["/api/topics/t", "/api/groups/g", "/api/other"] {
        assert_eq!(get(&broker, path)["error"], "not_found");
    }
    assert_eq!(get(&broker, "/api/overview")["listeners"][0]["port"], broker.addresses.kafka.port());
}

#[test]
fn headers_that_do_not_end_are_refused_at_64_kib() {
    let broker = Broker::start();
    let (mut socket, mut status) = (TcpStream::connect(broker.addresses.http).unwrap(), [0; 12]);
    let mut head = b"GET /healthz HTTP/1.1\r\nCookie: ".to_vec();
    head.resize(64 << 10, b'a');
    socket.write_all(&head).unwrap();
    socket.read_exact(&mut status).unwrap();
    assert_eq!(&status, b"HTTP/1.1 431");
    assert_eq!(call(&broker, "GET /healthz", &[&format!("Cookie: {}", "a".repeat(60 << 10))], "").status, 200);
}

#[test]
fn lag_counts_from_the_commit_or_the_log_start_and_has_the_first_unread_records_age() {
    let broker = Broker::start();
    let mut client = broker.client();
    let (topic, now_ms) =
        (client.create("orders", 4, &[]), SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64);
    let days_old = [9, 8, 7, 6, 5].map(|days| now_ms - days * 86_400_000);
    for partition in 0..4 {
        client.append(&topic, partition, &batch_of(Codec::Zstd, None, &days_old, b"v"));
    }
    client.call(2, &topic.trim(2));
    for (partition, offset) in [(0, 1), (1, 4), (2, 99)] {
        client.call(9, &topic.commit("a/b c", partition, offset));
    }
    client.call(1, &topic.subscribe("a/b c"));

    let row = &get(&broker, "/api/lag?by_partition=true")[0];
    let figures =
        |row: &Value| (row["lag"].as_u64(), row["oldest_seconds"].as_f64().map(|seconds| seconds as u64 / 86_400));
    let partitions: Vec<_> = row["by_partition"].as_array().unwrap().iter().map(figures).collect();
    assert_eq!(partitions, [(Some(3), Some(7)), (Some(1), Some(5)), (Some(0), None), (None, None)]);
    assert_eq!(figures(row), (Some(4), Some(7)));
    assert_eq!(
        json!([row["kind"], row["name"], row["source"], row["consumers"]]),
        json!(["group", "a/b c", "orders", 1])
    );

    let found = ["a/*", "or?ers", "order", "a.b*"]
        .map(|glob| get(&broker, &format!("/api/lag?glob={glob}")).as_array().unwrap().len());
    assert_eq!(found, [1, 1, 0, 0]);
    assert_eq!(get(&broker, &format!("/api/lag?glob={}", "a".repeat(1025)))["error"], "bad_request");
    assert_eq!(get(&broker, "/api/groups")[0]["lag"], 4);
    assert_eq!(get(&broker, "/api/groups/a%2Fb%20c")["members"][0]["partitions"], 4);
    assert_eq!(get(&broker, "/api/topics")[0]["records"], 18);
    assert_eq!(get(&broker, "/api/topics/orders")["by_partition"][0]["start"], 2);
}

#[test]
fn a_group_that_gains_on_its_producer_gets_a_time_to_recover() {
    let broker = Broker::start();
    let mut client = broker.client();
    let (topic, started) = (client.create("t", 1, &[]), Instant::now());
    client.append(&topic, 0, &batch_of(Codec::None, None, &[1; 50_000], b""));
    for offset in (0..).step_by(10) {
        client.append(&topic, 0, &batch("v"));
        client.call(9, &topic.commit("g", 0, offset));
        let row = &get(&broker, "/api/lag")[0];
        if let Some(seconds) = row["recovery_seconds"].as_f64() {
            let [lag, consumed, produced] =
                ["lag", "consume_rate", "produce_rate"].map(|name| row[name].as_f64().unwrap());
            return assert!(produced > 0.0 && (seconds * (consumed - produced) - lag).abs() < 0.01, "{row}");
        }
        assert!(started.elapsed() < PATIENCE, "{row}");
        std::thread::sleep(Duration::from_millis(50));
    }
}
