//! What is malformed costs its own connection, and nothing else.

use std::io::{Read, Write};

use bytes::BytesMut;
use millrun_server::amqp::codec::{Header, Method, PROTOCOL_HEADER, put_body, put_content, put_header};

use super::client::{Client, FRAME_MAX, declare, publish_to};
use crate::harness::Broker;

fn frames(write: impl FnOnce(&mut BytesMut)) -> Vec<u8> {
    let mut out = BytesMut::new();
    write(&mut out);
    out.into()
}

fn after_publish(write: impl FnOnce(&mut BytesMut)) -> Vec<u8> {
    [frames(|out| publish_to("q").put(out, 1)), frames(write)].concat()
}

#[test]
fn a_malformed_frame_closes_its_connection_and_requeues_what_that_held() {
    let broker = Broker::start();
    let mut bystander = Client::with_queue(&broker, "q", b"", &["held"]);
    let nested =
        (0..100).fold(Vec::new(), |inner, _| [b"\0F", &(inner.len() as u32).to_be_bytes()[..], &inner].concat());
    let header = |out: &mut BytesMut| put_header(out, 1, Header { body_size: 1, properties: &[0, 0] });
    let body = |out: &mut BytesMut| put_body(1, b"ab", FRAME_MAX, |bytes| out.extend_from_slice(bytes));
    let cases = [
        ("oversized frame", 501, b"\x01\0\x01\xff\xff\xff\xff".to_vec()),
        ("wrong end marker", 501, b"\x08\0\0\0\0\0\0\0".to_vec()),
        ("unknown method", 501, b"\x01\0\x01\0\0\0\x04\0\x3c\0\xff\xce".to_vec()),
        ("short method", 501, b"\x01\0\x01\0\0\0\x05\0\x3c\0\x50\0\xce".to_vec()),
        ("unknown field type", 501, frames(|out| declare("new", false, b"\x01k?").put(out, 1))),
        ("string past its table", 501, frames(|out| declare("new", false, b"\x01kS\xff\xff\xff\xff").put(out, 1))),
        ("deep table", 501, frames(|out| declare("new", false, &nested).put(out, 1))),
        ("short properties", 501, after_publish(|out| put_content(out, 1, &[0x80, 0], b"x", FRAME_MAX))),
        ("long body", 501, [after_publish(header), frames(body)].concat()),
        ("body for header", 505, after_publish(body)),
        ("method for header", 505, after_publish(|out| Method::TxSelect.put(out, 1))),
        ("two headers", 505, [after_publish(header), frames(header)].concat()),
        ("heartbeat on a channel", 505, b"\x08\0\x01\0\0\0\0\xce".to_vec()),
        ("the broker's method", 503, frames(|out| Method::BasicQosOk.put(out, 1))),
        ("channel method on channel 0", 504, frames(|out| Method::TxSelect.put(out, 0))),
    ];
    for (case, code, bytes) in cases {
        let mut client = Client::open(&broker);
        assert_eq!(client.get("q").expect(case).body, b"held");
        client.out.extend_from_slice(&bytes);
        let close = client.method();
        assert!(matches!(close, Method::ConnectionClose { code: given, .. } if given == code), "{case}: {close:?}");
    }
    assert_eq!(bystander.drain("q"), ["held*"]);
}

#[test]
fn another_protocol_is_told_which_one_is_spoken() {
    let broker = Broker::start();
    let (mut socket, mut answer) = (Client::connect(&broker).socket, Vec::new());
    socket.write_all(b"AMQP\x00\x01\x00\x00").unwrap();
    socket.read_to_end(&mut answer).unwrap();
    assert_eq!(answer, PROTOCOL_HEADER);
}

#[test]
fn a_large_frame_is_refused_before_login() {
    let broker = Broker::start();
    let mut client = Client::connect(&broker);
    assert!(matches!(client.method(), Method::ConnectionStart { .. }));
    client.out.extend_from_slice(b"\x01\0\0\0\x01\0\0");
    assert_eq!(client.close_code(), 501);
}

#[test]
fn an_oversized_message_closes_only_its_channel_and_what_came_before_it_is_kept() {
    let broker = Broker::start_serving(|server| server.message_bytes_max = 10, |_| {});
    let mut client = Client::open(&broker);
    client.call(declare("q", false, b""));
    ["just right", "one too big", "discarded"].iter().for_each(|body| client.publish("q", body.as_bytes()));
    assert_eq!(client.close_code(), 406);
    client.send(Method::ChannelCloseOk);
    assert_eq!(client.call(Method::ChannelOpen), Method::ChannelOpenOk);
    assert_eq!(client.drain("q"), ["just right"]);
}
