//! AMQP frames, and the methods, tables and properties in them.
#![no_main]

use bytes::BytesMut;
use libfuzzer_sys::arbitrary::{Result, Unstructured};
use millrun_engine::message::{Properties, Table, Value};
use millrun_fuzz::{edit, some};
use millrun_server::amqp::codec::{Frame, Header, Kind, Method, put_content};

millrun_fuzz::target!(run);

const FRAME_MAX: usize = 1 << 20;

fn run(input: &mut Unstructured<'_>) -> Result<()> {
    let (entries, name) = (table(input, 3)?.to_bytes(), some(input, 20)?);
    let (mut out, mut properties) = (BytesMut::new(), Vec::new());
    Method::QueueBind { queue: name, exchange: name, routing_key: name, no_wait: false, arguments: &entries }
        .put(&mut out, 1);
    Method::BasicPublish { exchange: name, routing_key: name, mandatory: true, immediate: false }.put(&mut out, 1);
    Properties { expiration: Some(name), priority: input.arbitrary()?, ..Properties::default() }
        .encode_with(&Table::decode_entries(&entries).unwrap(), &mut properties);
    put_content(&mut out, 1, &properties, some(input, 50)?, FRAME_MAX);
    let mut bytes = Vec::from(out);
    assert_eq!(check_frames(&bytes), bytes.len(), "a valid frame was refused");

    edit(input, &mut bytes)?;
    check_frames(&bytes);
    // An edit that changes a length seldom leaves a whole frame, so the decoders also get bytes directly.
    let rest = input.bytes(input.len())?;
    check_method(rest);
    check_table(rest);
    check_properties(rest);
    Ok(())
}

fn table(input: &mut Unstructured<'_>, depth: u8) -> Result<Table> {
    (0..input.int_in_range(0..=3)?).map(|_| Ok((some(input, 4)?.to_vec(), value(input, depth)?))).collect()
}

fn value(input: &mut Unstructured<'_>, depth: u8) -> Result<Value> {
    Ok(match input.int_in_range(0..=if depth == 0 { 3 } else { 5 })? {
        0 => Value::Void,
        1 => Value::I64(input.arbitrary()?),
        2 => Value::F32(input.arbitrary()?),
        3 => Value::text(some(input, 20)?),
        4 => Value::Array(vec![value(input, depth - 1)?, value(input, depth - 1)?]),
        _ => Value::Table(table(input, depth - 1)?),
    })
}

/// Says how many bytes were whole frames.
fn check_frames(bytes: &[u8]) -> usize {
    let mut at = 0;
    while let Ok(Some(frame)) = Frame::parse(&bytes[at..], FRAME_MAX) {
        assert_eq!(Frame::parse(&bytes[at..at + frame.size() - 1], FRAME_MAX), Ok(None));
        match (frame.kind, Header::decode(frame.payload)) {
            (Kind::Method, _) => check_method(frame.payload),
            (Kind::Header, Some(header)) => check_properties(header.properties),
            _ => {}
        }
        at += frame.size();
    }
    at
}

fn check_method(payload: &[u8]) {
    let Ok(method) = Method::decode(payload) else { return };
    let mut out = BytesMut::new();
    method.put(&mut out, 1);
    assert_eq!(Method::decode(Frame::parse(&out, usize::MAX).unwrap().unwrap().payload), Ok(method));
    if let Method::QueueBind { arguments, .. } = method {
        check_table(arguments);
    }
}

/// Tables are compared encoded, since a float need not equal itself.
fn check_table(entries: &[u8]) {
    let Ok(table) = Table::decode_entries(entries) else { return };
    let encoded = table.to_bytes();
    assert_eq!(encoded.len(), entries.len());
    assert_eq!(Table::decode_entries(&encoded).unwrap().to_bytes(), encoded);
}

fn check_properties(encoded: &[u8]) {
    let Ok(properties) = Properties::parse(encoded) else { return };
    let mut again = Vec::new();
    properties.encode(&mut again);
    assert_eq!(Properties::parse(&again), Ok(properties));
    assert!(properties.check().is_err() || properties.copy_keys("CC").all(|key| key.len() <= 255));
    check_table(properties.headers.unwrap_or_default().as_bytes());
}
