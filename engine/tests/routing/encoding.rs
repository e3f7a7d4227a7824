use millrun_engine::message::{EncodedTable, Malformed, NESTING_MAX, Properties, Table, Value};

use crate::broker::{message, message_with, texts};

fn every_type() -> Table {
    let mut table = table! { "same" => true, "same" => "żółw", "long" => i64::MIN, "array" => texts(&["a", ""]) };
    let narrow = [Value::I8(-1), Value::U8(255), Value::I16(-2), Value::U16(65_535), Value::I32(-3), Value::U32(7)];
    let others = [Value::F32(0.5), Value::F64(-1e300), Value::Timestamp(9), Value::Decimal { scale: 2, digits: 5 }];
    table.extend(narrow.into_iter().chain(others).map(|value| (value.kind().1, value)));
    table.push(b"\xff\xfe", Value::Bytes(b"\0\xff"[..].into()));
    table.push("", Value::Table(table! { "void" => Value::Void }));
    table
}

fn every_property(headers: &[u8]) -> Properties<'_> {
    Properties {
        content_type: Some(b"a"),
        content_encoding: Some(b"b"),
        headers: Some(EncodedTable::parse(headers).unwrap()),
        delivery_mode: Some(2),
        priority: Some(7),
        correlation_id: Some(b"c"),
        reply_to: Some(b"d"),
        expiration: Some(b"9"),
        message_id: Some(b""),
        timestamp: Some(258),
        kind: Some(b"e"),
        user_id: Some(b"f"),
        app_id: Some(b"g"),
        cluster_id: Some(b"h"),
    }
}

#[test]
fn a_table_keeps_its_order_widths_and_names() {
    assert_eq!(Table::decode_entries(&every_type().to_bytes()), Ok(every_type()));
    assert_eq!(postcard::from_bytes(&postcard::to_stdvec(&every_type()).unwrap()), Ok(every_type()));
}

#[test]
fn types_have_rabbitmqs_letters() {
    let table = table! { "a" => Value::I16(1), "b" => 2, "c" => "x", "d" => Value::U32(3) };
    assert_eq!(table.to_bytes(), b"\x01as\0\x01\x01bl\0\0\0\0\0\0\0\x02\x01cS\0\0\0\x01x\x01di\0\0\0\x03");
    assert_eq!(Table::decode_entries(b"\x01aZ"), Err(Malformed::Type(b'Z')));
}

#[test]
fn nesting_is_bounded() {
    let nested = |depth| (1..depth).fold(table! {}, |inner, _| table! { "" => Value::Table(inner) }).to_bytes();
    assert!(Table::decode_entries(&nested(NESTING_MAX)).is_ok());
    assert_eq!(Table::decode_entries(&nested(NESTING_MAX + 1)), Err(Malformed::Nesting));
}

#[test]
fn properties_come_in_the_order_of_the_specification() {
    let wire = b"\xff\xfc\x01a\x01b\0\0\0\x03\x01kV\x02\x07\x01c\x01d\x019\0\0\0\0\0\0\0\x01\x02\x01e\x01f\x01g\x01h";
    let (properties, mut encoded) = (every_property(b"\x01kV"), Vec::new());
    properties.encode(&mut encoded);
    assert_eq!(encoded, wire);
    assert_eq!(Properties::parse(wire), Ok(properties));
    assert!(Properties::parse(b"\x10\0\x02").unwrap().is_persistent());
    assert_eq!(Properties::parse(b"\0\0\0"), Err(Malformed::Trailing));
}

#[test]
fn damaged_properties_are_refused_or_can_be_read_whole() {
    let (headers, mut sound) = (every_type().to_bytes(), Vec::new());
    every_property(&headers).encode(&mut sound);
    assert!((0..sound.len()).all(|length| Properties::parse(&sound[..length]).is_err()));
    let mut dice = fastrand::Rng::with_seed(1);
    for _ in 0..5000 {
        let mut damaged = sound.clone();
        damaged[dice.usize(..sound.len())] = dice.u8(..);
        let Ok(properties @ Properties { headers: Some(_), .. }) = Properties::parse(&damaged) else { continue };
        let mut again = Vec::new();
        properties.encode_with(&properties.header_table(), &mut again);
        assert_eq!(again.len(), damaged.len());
    }
}

#[test]
fn expiration_is_a_number_of_milliseconds_up_to_ten_years() {
    let read = |text: &str| Properties { expiration: Some(text.as_bytes()), ..Properties::default() }.expiration_ms();
    assert_eq!((read("0"), read("315360000000")), (Ok(Some(0)), Ok(Some(315_360_000_000))));
    assert_eq!(read("soon").unwrap_err().to_string(), "invalid expiration 'soon': no_integer");
    assert!(["", "-1", "1.5", " 1", "315360000001"].iter().all(|text| read(text).is_err()));
}

#[test]
fn copies_must_be_named_in_an_array() {
    let check = |headers| message("", "", headers).properties().check().is_ok();
    assert!(check(table! { "CC" => texts(&["a"]), "cc" => "a" }));
    assert!(!check(table! { "CC" => "a" }) && !check(table! { "BCC" => 1 }));
}

#[test]
fn adding_a_header_replaces_its_namesake_and_keeps_the_rest() {
    let with = |headers| message_with("x", "k", every_property(b""), headers);
    let changed = with(table! { "n" => 1, "kept" => true }).with_header("n", 2.into());
    assert_eq!(changed.parts(), with(table! { "kept" => true, "n" => 2 }).parts());
}
