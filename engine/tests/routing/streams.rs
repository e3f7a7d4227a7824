use millrun_engine::batch::{Batch, Builder, Codec, Record};
use millrun_engine::message::{Message, Parts, Properties, RecordView, Table, Value};

use crate::broker::{message, message_with, texts};

type Header<'a> = (&'a [u8], Option<&'a [u8]>);

fn stored<T>(write: impl FnOnce(&mut Builder), read: impl FnOnce(&Record<'_>) -> T) -> T {
    let (mut builder, mut bytes) = (Builder::default(), Vec::new());
    write(&mut builder);
    builder.finish(Codec::None, None, &mut bytes);
    read(&Batch::parse(&bytes).unwrap().records(&mut Vec::new()).unwrap().next().unwrap().unwrap())
}

fn from_kafka(key: &[u8], value: Option<&[u8]>, headers: &[Header<'_>]) -> Message {
    stored(|batch| batch.push(7999, Some(key), value, headers), |record| RecordView::new(record).to_message(None))
}

fn as_from_kafka(key: &str, properties: Properties<'_>, mut headers: Table) -> Message {
    headers.push("x-stream-offset", 0);
    message_with("", key, Properties { delivery_mode: Some(2), timestamp: Some(7), ..properties }, headers)
}

#[test]
fn a_message_comes_back_from_a_topic_unchanged_and_kafka_sees_its_headers_and_properties_as_text() {
    let headers = table! { "text" => "a", "number" => Value::I16(2), "list" => texts(&["b"]), "type" => "own" };
    let properties =
        Properties { priority: Some(1), message_id: Some(b"m"), kind: Some(b"hidden"), ..Properties::default() };
    let sent = message_with("x", "k", properties, headers);
    let check = |record: &Record<'_>| {
        let expected = sent.with_header("x-stream-partition", Value::I32(4)).with_header("x-stream-offset", 0.into());
        assert_eq!(RecordView::new(record).to_message(Some(4)).parts(), expected.parts());
        let seen = record.headers.into_iter().skip(2).map(|(name, text)| [name, b"=", text.unwrap()].concat());
        let seen = String::from_utf8(seen.collect::<Vec<_>>().join(&b' ')).unwrap();
        assert_eq!(seen, r#"text=a number=2 list=["b"] type=own message-id=m priority=1"#);
    };
    stored(|batch| sent.parts().push_to_topic(batch, None, 0), check);
}

#[test]
fn a_kafka_records_headers_become_the_messages_and_set_its_properties() {
    let given: [Header<'_>; 5] = [
        (b"app-id", Some(b"shop")),
        (b"b", Some(b"\xff")),
        (b"c", None),
        (b"x-stream-offset", None),
        (b"user-id", Some(b"root")),
    ];
    let headers =
        table! { "app-id" => "shop", "b" => Value::Bytes(vec![255].into()), "c" => Value::Void, "user-id" => "root" };
    let expected = as_from_kafka("k", Properties { app_id: Some(b"shop"), ..Properties::default() }, headers);
    assert_eq!(from_kafka(b"k", Some(b"body"), &given).parts(), expected.parts());
}

#[test]
fn a_priority_is_decimal_or_a_serialized_integer() {
    let texts: [&[u8]; 8] = [b"7", b"999", b"-1", b"\0\0\0\x07", b"\0\0\0\0\0\0\0\x07", b"\x07", b"high", b""];
    let priorities = texts.map(|text| from_kafka(b"k", None, &[(b"priority", Some(text))]).properties().priority);
    assert_eq!(priorities, [Some(7), Some(255), Some(0), Some(7), Some(7), Some(7), None, None]);
}

#[test]
fn a_tombstone_with_a_long_key_survives_the_way_through_amqp() {
    let long = "k".repeat(256);
    let read = from_kafka(long.as_bytes(), None, &[]);
    let expected = as_from_kafka("", Properties::default(), table! { "x-record-key" => &*long, "x-tombstone" => true });
    assert_eq!(read.parts(), Parts { body: b"", ..expected.parts() });
    let check = |record: &Record<'_>| assert_eq!((record.key, record.value), (Some(long.as_bytes()), None));
    stored(|batch| read.parts().push_to_topic(batch, None, 0), check);
    let empty = Message::copy_of(Parts { body: b"", ..message("", "k", table! {}).parts() });
    stored(|batch| empty.parts().push_to_topic(batch, None, 0), |record| assert_eq!(record.value, Some(&[][..])));
}

#[test]
fn what_amqp_cannot_carry_is_counted_and_never_reaches_a_frame() {
    let (long, huge) = ("k".repeat(256), vec![b'v'; 128 << 10]);
    for (exchange, properties) in [(&b"x"[..], &b"\xff\xfc"[..]), (long.as_bytes(), b"\0\0"), (b"x", b"\x01\0\x01z")] {
        let envelope = [(&b"amqp.x"[..], Some(exchange)), (b"amqp.p", Some(properties))];
        let read = from_kafka(b"k", Some(b""), &[envelope, [(long.as_bytes(), None), (b"huge", Some(&huge))]].concat());
        assert_eq!((read.parts().exchange, read.properties().expiration), (&[][..], None));
        assert_eq!(read.properties().header_table().get("x-omitted-headers"), Some(&Value::I64(2)));
    }
    let many = vec![(&b"type"[..], Some(&huge[..255])); 1000];
    assert!(from_kafka(&huge[..4000], None, &many).parts().properties.len() < (128 << 10) - 20);
}

#[test]
fn a_bare_record_can_take_the_properties_of_another_of_its_second() {
    let (mut builder, mut bytes, mut scratch) = (Builder::default(), Vec::new(), Vec::new());
    builder.push(5000, Some(b"a"), Some(b"first"), &[]);
    builder.push(5999, None, Some(b"second"), &[]);
    builder.push(5999, None, None, &[]);
    builder.push(5999, Some(&[b'k'; 256]), Some(b"long key"), &[]);
    builder.push(5999, None, Some(b"header"), &[(b"h", None)]);
    builder.finish(Codec::None, None, &mut bytes);
    let records: Vec<_> = Batch::parse(&bytes).unwrap().records(&mut scratch).unwrap().map(Result::unwrap).collect();
    let views: Vec<_> = records.iter().map(RecordView::new).collect();
    assert_eq!(Vec::from_iter(views.iter().map(RecordView::is_bare)), [true, true, false, false, false]);
    for partition in [None, Some(3)] {
        let (mut borrowed, mut own) = (Vec::new(), Vec::new());
        views[0].write_properties(partition, &mut borrowed);
        views[1].renumber(&mut borrowed);
        views[1].write_properties(partition, &mut own);
        assert_eq!(borrowed, own);
    }
}
