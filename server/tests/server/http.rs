//! The HTTP API.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant, SystemTime};

use millrun_engine::batch::Codec;
use serde_json::{Value, json};

use crate::harness::{Broker, PATIENCE};
use crate::requests::{batch, batch_of};

pub const GUEST: &str = "Authorization: Basic Z3Vlc3Q6Z3Vlc3Q=";

fn request(broker: &Broker, path: &str, headers: &[&str]) -> (u16, String) {
    let (mut socket, mut reply) = (TcpStream::connect(broker.addresses.http).unwrap(), String::new());
    write!(socket, "GET {path} HTTP/1.0\r\n{}\r\n\r\n", headers.join("\r\n")).unwrap();
    socket.read_to_string(&mut reply).unwrap();
    (reply[9..12].parse().unwrap(), reply.split_once("\r\n\r\n").unwrap().1.into())
}

pub fn get(broker: &Broker, path: &str) -> Value {
    serde_json::from_str(&request(broker, path, &["Host: localhost", GUEST]).1).unwrap()
}

#[test]
fn all_but_the_health_check_needs_the_login_from_this_machine() {
    let broker = Broker::start();
    assert_eq!(request(&broker, "/healthz", &["Host: localhost"]), (200, "ok\n".into()));
    for (headers, status) in [
        (&["Host: localhost:1", GUEST][..], 200),
        (&["Host: [::1]:1", "Origin: http://[::1]:1", GUEST], 200),
        (&["Host: localhost"], 401),
        (&["Host: localhost", "Authorization: Basic Z3Vlc3Q6"], 401),
        (&["Host: localhost.example", GUEST], 403),
        (&[GUEST], 403),
        (&["Host: localhost", "Origin: http://site.example", GUEST], 403),
        (&["Host: localhost", "Origin: null", GUEST], 403),
    ] {
        assert_eq!(request(&broker, "/api/overview", headers).0, status, "{headers:?}");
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
    assert_eq!(request(&broker, "/healthz", &[&format!("Cookie: {}", "a".repeat(60 << 10))]).0, 200);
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
