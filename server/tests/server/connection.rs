//! One client's faults stay its own.

use std::io::Write;

use kafka_protocol::messages::*;
use millrun_server::kafka::APIS;
use millrun_server::{ListenError, Server, Settings};

use crate::harness::{Broker, on_free_ports};
use crate::requests::{batch, values};

fn head(size: u32, key: i16, version: i16) -> Vec<u8> {
    [&size.to_be_bytes()[..], &key.to_be_bytes(), &version.to_be_bytes()].concat()
}

#[test]
fn a_bad_frame_closes_its_connection_alone() {
    let broker = Broker::start();
    let mut bystander = broker.client();
    let topic = bystander.create("t", 1, &[]);
    let (many, varint_many) = (i32::MAX.to_be_bytes(), [0xff, 0xff, 0xff, 0xff, 0x07]);
    let mut frames = vec![
        b"GET / HTTP/1.1\r\n\r\n".to_vec(),
        0u32.to_be_bytes().to_vec(),
        [&2u32.to_be_bytes()[..], &[0, 18]].concat(),
        head(4, 18, 0),
        head(20, 999, 0),
        head(20, ApiKey::Produce as i16, 2),
        head(u32::MAX, ApiKey::Produce as i16, 9),
        broker.client().frame::<MetadataRequest>(1, &many),
        broker.client().frame::<MetadataRequest>(12, &varint_many),
        broker.client().frame::<DescribeConfigsRequest>(1, &many),
        broker.client().frame::<ProduceRequest>(3, &[&[0xff, 0xff, 0, 1, 0, 0, 0, 0][..], &many].concat()),
    ];
    let oversized = |api: &millrun_server::kafka::Api| {
        head(api.request_bytes_max.min(100 << 20) as u32 + 1, api.key as i16, *api.versions.end())
    };
    frames.extend(APIS.iter().map(oversized));
    for (offset, frame) in (0..).zip(frames) {
        let mut client = broker.client();
        client.socket.write_all(&frame).unwrap();
        assert!(client.is_closed(), "{frame:?}");
        assert_eq!(bystander.append(&topic, 0, &batch("v")), (0, offset));
    }
}

#[test]
fn silent_slow_and_deaf_clients_hold_up_nobody() {
    let broker = Broker::start();
    let mut client = broker.client();
    let (topic, large) = (client.create("t", 1, &[]), batch(&"x".repeat(1_000_000)));
    (0..8).for_each(|offset| assert_eq!(client.append(&topic, 0, &large), (0, offset)));

    // Between them they claim, and leave unread, more than the broker's memory.
    let mut idlers = Vec::new();
    for _ in 0..8 {
        let [silent, mut slow, mut deaf] = [(); 3].map(|()| broker.client());
        slow.socket.write_all(&[head(90 << 20, ApiKey::Produce as i16, 9), vec![0; 1000]].concat()).unwrap();
        (0..4).for_each(|_| deaf.send(12, &topic.fetch(&[(0, 0)])));
        deaf.socket.peek(&mut [0]).unwrap();
        idlers.push([silent, slow, deaf]);
    }
    let mut newcomer = broker.client();
    assert_eq!(newcomer.append(&topic, 0, &large), (0, 8));
    assert_eq!(values(&newcomer.read(&topic, 8))[0].len(), 1_000_000);
}

#[test]
fn a_request_may_arrive_a_byte_at_a_time() {
    let broker = Broker::start();
    let mut client = broker.client();
    for byte in client.frame::<ApiVersionsRequest>(0, &[]) {
        client.socket.write_all(&[byte]).unwrap();
    }
    assert_eq!(client.receive::<ApiVersionsRequest>(0).error_code, 0);
}

#[test]
fn pipelined_requests_take_effect_and_are_answered_in_order() {
    let broker = Broker::start();
    let mut client = broker.client();
    let topic = client.create("t", 2, &[]);
    for turn in 0..200 {
        client.send(9, &topic.produce(turn % 2, &batch("v")));
        if turn % 90 == 0 {
            client.send(7, &topic.list_offsets(-1));
        }
    }
    for turn in 0..200 {
        assert_eq!(client.receive::<ProduceRequest>(9).responses[0].partition_responses[0].base_offset, turn / 2);
        if turn % 90 == 0 {
            assert_eq!(client.receive::<ListOffsetsRequest>(7).topics[0].partitions[0].offset, turn / 2 + 1);
        }
    }
}

#[tokio::test]
async fn listening_beyond_loopback_without_users_is_refused_with_both_ways_out() {
    let directory = tempfile::TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let engine = millrun_engine::Engine::start(millrun_engine::Settings::new(directory.path())).await.unwrap();
    let everywhere = || "0.0.0.0:0".parse().unwrap();
    for settings in [
        Settings { kafka: everywhere(), ..on_free_ports() },
        Settings { amqp: everywhere(), ..on_free_ports() },
        Settings { http: everywhere(), ..on_free_ports() },
    ] {
        let error = Server::bind(settings).unwrap().serve(engine.clone()).unwrap_err();
        assert!(matches!(error, ListenError::Exposed { .. }));
        assert!(["millrun user add", "--allow-anonymous"].iter().all(|way| error.to_string().contains(way)));
    }
    engine.stop().await.unwrap();
}
