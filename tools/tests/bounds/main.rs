//! The real binary keeps within its memory, descriptors and disk, and runs on hosts that restrict it.

mod broker;
#[path = "../common/mod.rs"]
mod common;
mod hosts;

use std::io::{Read, Write};

use broker::{Broker, TOPIC, batch, produce};
use futures_util::future::join_all;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use millrun::client::{patiently, text};
use millrun_engine::batch::Codec;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

fn bytes_under(path: &std::path::Path) -> u64 {
    match std::fs::read_dir(path) {
        Ok(entries) => entries.flatten().map(|entry| bytes_under(&entry.path())).sum(),
        Err(_) => path.metadata().map_or(0, |file| file.len()),
    }
}

fn limit_descriptors(count: u64) -> std::io::Result<()> {
    Ok(setrlimit(Resource::Nofile, Rlimit { current: Some(count), maximum: Some(count) })?)
}

#[tokio::test]
async fn memory_holds_under_many_producers_and_consumers_that_do_not_read() {
    let mut broker = Broker::start(&["--memory=64MiB"], || Ok(()));
    let (idle, batch) = (broker.mebibytes("VmHWM"), batch(60_000, Codec::None));
    broker.create(16, &[]).await;
    let producer = async |_| {
        let mut connection = broker.connect().await;
        for _ in 0..2 {
            produce(&mut connection, 0..16, &batch).await.unwrap();
        }
    };
    join_all((0..100).map(producer)).await;
    let producing = broker.mebibytes("VmHWM");

    let from_start = |partition| FetchPartition::default().with_partition(partition).with_partition_max_bytes(1 << 20);
    let topic = FetchTopic::default().with_topic(text(TOPIC)).with_partitions((0..16).map(from_start).collect());
    let fetch = FetchRequest::default().with_max_bytes(50 << 20).with_topics(vec![topic]);
    let mut stalled = join_all((0..50).map(|_| broker.connect())).await;
    for connection in &mut stalled {
        let _unread = connection.sender.send(&fetch).await.unwrap();
    }
    assert_eq!(broker.count().await, 3200);
    let peak = broker.mebibytes("VmHWM");
    let mapped_journals = bytes_under(&broker.data().join("journal")) >> 20;
    broker.kill_and_restart();
    let restart = broker.mebibytes("VmHWM");
    println!("MiB: idle {idle}, producing {producing}, consuming {peak}, restarting {restart}");
    assert!(peak <= idle + 64 && restart <= idle + 64 + mapped_journals);
}

#[tokio::test]
async fn ten_thousand_partitions_fit_in_1024_descriptors_and_idle_ones_have_no_file() {
    let mut broker = Broker::start(&["--memory=64MiB"], || limit_descriptors(1024));
    broker.create(10_000, &[]).await;
    produce(&mut broker.connect().await, 0..10_000, &batch(100, Codec::None)).await.unwrap();
    broker.kill_and_restart();
    assert_eq!(broker.count().await, 10_000);
    assert_eq!(bytes_under(&broker.data().join("logs")), bytes_under(&broker.data().join("logs/0")));
}

#[tokio::test]
async fn one_fetch_reads_more_closed_segments_than_there_are_descriptors() {
    let mut broker = Broker::start(&[], || limit_descriptors(128));
    broker.create(150, &[("internal.segment.bytes".into(), "50000".into())]).await;
    for _ in 0..2 {
        produce(&mut broker.connect().await, 0..150, &batch(40_000, Codec::None)).await.unwrap();
    }
    broker.kill_and_restart();
    assert_eq!(broker.count().await, 300);
}

#[tokio::test]
async fn ten_thousand_connections_are_served_if_descriptors_allow() {
    let allowed = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX).min(20_000);
    limit_descriptors(allowed).unwrap();
    let broker = Broker::start(&[], || Ok(()));
    let (idle, mut connections) = (broker.mebibytes("VmRSS"), Vec::new());
    for _ in 0..allowed / 2 {
        connections.push(broker.connect().await);
    }
    let each = ((broker.mebibytes("VmRSS") - idle) << 20) / connections.len() as u64;
    println!("{} connections, {each} bytes each", connections.len());
    assert!(each < 32 << 10);
    broker.create(1, &[]).await;
    produce(&mut connections[0], 0..1, &batch(100, Codec::None)).await.unwrap();
}

#[tokio::test]
async fn at_the_disk_limit_producers_are_told_to_retry_and_a_deletion_lets_them_in() {
    let mut broker = Broker::start(&["--disk=128MiB"], || Ok(()));
    broker.create(4, &[]).await;
    let (mut connection, batch, mut sent) = (broker.connect().await, batch(500_000, Codec::None), 0);
    let refusal = loop {
        match produce(&mut connection, sent % 4..sent % 4 + 1, &batch).await {
            Ok(()) => sent += 1,
            Err(error) => break error.refusal().unwrap(),
        }
        assert!(bytes_under(&broker.data()) <= 128 << 20);
    };
    assert!(refusal == ResponseError::KafkaStorageError && refusal.is_retriable());
    assert!(sent > 80, "only {sent} batches fitted");
    broker.kill_and_restart();
    assert_eq!(broker.count().await, sent as u64);

    broker.connect().await.delete_topic(TOPIC).await.unwrap();
    broker.create(1, &[]).await;
    let mut connection = broker.connect().await;
    patiently(async || produce(&mut connection, 0..1, &batch).await).await.unwrap();
}

#[tokio::test]
async fn a_bomb_in_any_codec_is_refused_within_the_budget() {
    let broker = Broker::start(&["--memory=32MiB"], || Ok(()));
    broker.create(1, &[("max.message.bytes".into(), "4000000".into())]).await;
    let (idle, mut connection) = (broker.mebibytes("VmHWM"), broker.connect().await);
    for codec in [Codec::Gzip, Codec::Snappy, Codec::Lz4, Codec::Zstd] {
        let error = produce(&mut connection, 0..1, &batch(12 << 20, codec)).await.unwrap_err();
        assert_eq!(error.refusal(), Some(ResponseError::MessageTooLarge));
        assert!(error.to_string().contains("expands to more than 4194304 bytes"), "{error}");
    }
    println!("idle {idle} MiB, peak {}", broker.mebibytes("VmHWM"));
    assert!(broker.mebibytes("VmHWM") <= idle + 32);
}

#[tokio::test]
async fn a_request_that_claims_a_huge_array_or_size_only_closes_its_connection() {
    let broker = Broker::start(&["--memory=32MiB"], || Ok(()));
    let (idle, huge) = (broker.mebibytes("VmHWM"), i32::MAX.to_be_bytes());
    let frame = |key: u8, version: u8, fields: &[u8]| {
        let request = [&[0, key, 0, version, 0, 0, 0, 1, 0, 0], fields, &huge].concat();
        [&(request.len() as u32).to_be_bytes()[..], &request].concat()
    };
    let (produce, fetch, metadata, create) =
        (frame(0, 3, &[0; 8]), frame(1, 4, &[0; 17]), frame(3, 1, &[]), frame(19, 2, &[]));
    for request in [produce, fetch, metadata, create, [huge, [0, 0, 0, 3]].concat()] {
        let mut socket = std::net::TcpStream::connect(&broker.address).unwrap();
        socket.write_all(&request).unwrap();
        assert_eq!(socket.read(&mut [0]).unwrap(), 0);
    }
    broker.create(1, &[]).await;
    let log = broker.log();
    assert_eq!((log.matches("is malformed").count(), log.matches("the limit for its kind").count()), (4, 1), "{log}");
    assert!(broker.mebibytes("VmHWM") <= idle + 32);
}
