//! A stream's messages as a topic's records, and back. Any Kafka producer may have written a record, so nothing in
//! it is trusted.
//!
//! The body is the value and the routing key is the key. The first two record headers hold the exchange and the
//! properties exactly; the message's own headers follow as text, for Kafka consumers.

use std::collections::HashSet;

use bytes::Bytes;

use super::{Message, NO_PROPERTIES, Parts, Properties, SHORT_BYTES_MAX, Table, Value, first_two};
use crate::batch::{Builder, Record};

const EXCHANGE: &[u8] = b"amqp.x";
const PROPERTIES: &[u8] = b"amqp.p";
/// Holds a key that is too long for a routing key.
const LONG_KEY: &[u8] = b"x-record-key";
/// Properties travel in one frame, and a frame is at most 128 KiB. This leaves room for `x-stream-offset`.
const PROPERTIES_BYTES_MAX: usize = (128 << 10) - 64;
/// A header's type and two lengths.
const HEADER_OVERHEAD_BYTES: usize = 6;

/// The exchange and properties, if the record begins with a sound pair.
fn envelope<'a>(record: &Record<'a>) -> Option<(&'a [u8], &'a [u8])> {
    let [Some((EXCHANGE, Some(exchange))), Some((PROPERTIES, Some(properties)))] = first_two(record) else {
        return None;
    };
    let fits = exchange.len() <= SHORT_BYTES_MAX && properties.len() <= PROPERTIES_BYTES_MAX;
    (fits && Properties::parse(properties).is_ok_and(|parsed| parsed.check().is_ok())).then_some((exchange, properties))
}

impl<'a> Parts<'a> {
    /// Adds the message to a batch for a stream's topic.
    pub fn push_to_topic(self, batch: &mut Builder, now_ms: i64) {
        let own = Properties::parse(self.properties).unwrap_or_default().headers.unwrap_or_default();
        let texts = own.iter().filter_map(|(name, value)| {
            let text = match value.letter() {
                b'A' | b'F' => return None,
                b'V' => None,
                b'S' | b'x' => Some(value.content().to_vec()),
                _ => Some(value.to_value().to_string().into_bytes()),
            };
            // Kafka's clients decode a header's name as UTF-8.
            str::from_utf8(name).is_ok().then_some((name, text))
        });
        let texts: Vec<_> = texts.collect();
        let mut headers = vec![(EXCHANGE, Some(self.exchange)), (PROPERTIES, Some(self.properties))];
        headers.extend(texts.iter().map(|(name, text)| (*name, text.as_deref())));
        batch.push(now_ms, Some(self.routing_key), Some(self.body), &headers);
    }

    /// What can be had of a topic's record without copying: not the headers that a Kafka producer gave it.
    pub fn of_topic_record(record: &Record<'a>) -> Self {
        let (exchange, properties) = envelope(record).unwrap_or((&[], NO_PROPERTIES));
        let routing_key = record.key.filter(|key| key.len() <= SHORT_BYTES_MAX).unwrap_or_default();
        Self { exchange, routing_key, properties, body: record.value.unwrap_or_default() }
    }
}

impl Message {
    /// A topic's record with `offset` in `x-stream-offset`. Record headers that AMQP cannot carry are left out.
    pub fn of_topic_record(record: &Record<'_>, offset: u64) -> Self {
        let parts = Parts::of_topic_record(record);
        let properties = Properties::parse(parts.properties).unwrap_or_default();
        let mut headers = properties.header_table();
        add_record_headers(record, &properties, PROPERTIES_BYTES_MAX - parts.properties.len(), &mut headers);
        headers.set("x-stream-offset", offset as i64);
        Self::rebuilt(parts, &properties, &headers)
    }
}

fn add_record_headers(record: &Record<'_>, properties: &Properties<'_>, mut room_bytes: usize, headers: &mut Table) {
    let known: HashSet<_> = properties.headers.unwrap_or_default().iter().map(|header| header.0).collect();
    let long_key = record.key.filter(|key| key.len() > SHORT_BYTES_MAX).map(|key| (LONG_KEY, Some(key)));
    for (name, value) in long_key.into_iter().chain(record.headers) {
        let size = name.len() + value.map_or(0, <[u8]>::len) + HEADER_OVERHEAD_BYTES;
        let is_new = !matches!(name, EXCHANGE | PROPERTIES) && !known.contains(name);
        if is_new && name.len() <= SHORT_BYTES_MAX && size <= room_bytes {
            room_bytes -= size;
            let value = match value {
                None => Value::Void,
                Some(text) if str::from_utf8(text).is_ok() => Value::text(text),
                Some(bytes) => Value::Bytes(Bytes::copy_from_slice(bytes)),
            };
            headers.push(name, value);
        }
    }
}
