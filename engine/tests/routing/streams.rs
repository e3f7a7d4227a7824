use millrun_engine::batch::{Batch, Builder, Codec, Record};
use millrun_engine::message::{Message, Parts, Properties, Value};

use crate::broker::{message, message_with, texts};

fn stored<T>(write: impl FnOnce(&mut Builder), read: impl FnOnce(&Record<'_>) -> T) -> T {
    let (mut builder, mut bytes) = (Builder::default(), Vec::new());
    write(&mut builder);
    builder.finish(Codec::None, None, &mut bytes);
    read(&Batch::parse(&bytes).unwrap().records(&mut Vec::new()).unwrap().next().unwrap().unwrap())
}

fn from_kafka(key: &[u8], headers: &[(&[u8], Option<&[u8]>)]) -> Message {
    stored(|batch| batch.push(0, Some(key), Some(b"body"), headers), |record| Message::of_topic_record(record, 3))
}

#[test]
fn a_message_comes_back_from_a_topic_with_its_offset_and_kafka_sees_its_headers() {
    let headers = table! { "text" => "a", "number" => Value::I16(2), "list" => texts(&["b"]) };
    let sent = message_with("x", "k", Properties { priority: Some(1), ..Properties::default() }, headers);
    let check = |record: &Record<'_>| {
        assert_eq!(Parts::of_topic_record(record), sent.parts());
        assert_eq!(Message::of_topic_record(record, 9).parts(), sent.with_header("x-stream-offset", 9.into()).parts());
        let seen: Vec<_> = record.headers.into_iter().skip(2).collect();
        assert_eq!(seen, [(&b"text"[..], Some(&b"a"[..])), (b"number", Some(b"2"))]);
    };
    stored(|batch| sent.parts().push_to_topic(batch, 0), check);
}

#[test]
fn a_kafka_records_headers_become_the_messages() {
    let read =
        from_kafka(b"k", &[(b"a", Some(b"text")), (b"b", Some(b"\xff")), (b"c", None), (b"x-stream-offset", None)]);
    let headers =
        table! { "a" => "text", "b" => Value::Bytes(vec![255].into()), "c" => Value::Void, "x-stream-offset" => 3 };
    assert_eq!(read.parts(), message("", "k", headers).parts());
}

#[test]
fn what_amqp_cannot_carry_never_reaches_a_frame() {
    let (long, huge) = ("k".repeat(256), vec![b'v'; 128 << 10]);
    let expected = message("", "", table! { "x-record-key" => &*long, "x-stream-offset" => 3 });
    for (exchange, properties) in [(&b"x"[..], &b"\xff\xfc"[..]), (long.as_bytes(), b"\0\0"), (b"x", b"\x01\0\x01z")] {
        let envelope = [(&b"amqp.x"[..], Some(exchange)), (b"amqp.p", Some(properties))];
        let headers = [envelope, [(long.as_bytes(), None), (b"huge", Some(&huge))]].concat();
        assert_eq!(from_kafka(long.as_bytes(), &headers).parts(), expected.parts());
    }
}
