//! Messages as a topic's records, and back. Any Kafka producer may have written a record, so nothing in it is trusted.
//!
//! The body is the value and the routing key is the key. The first two record headers, the envelope, hold the exchange
//! and the properties exactly; the message's own headers and its properties follow as text, for Kafka consumers.

use std::borrow::Cow;
use std::collections::HashSet;

use super::json::value_to_json;
use super::table::{put_long, put_short};
use super::{EncodedValue, Message, NO_PROPERTIES, Parts, Properties, SHORT_BYTES_MAX, first_two};
use crate::batch::{Builder, Record};

const EXCHANGE: &[u8] = b"amqp.x";
const PROPERTIES: &[u8] = b"amqp.p";
/// The topics from which feeds have brought a record, with commas between them.
const TRAIL: &[u8] = b"amqp.via";

const OFFSET: &[u8] = b"x-stream-offset";
const PARTITION: &[u8] = b"x-stream-partition";
/// Holds a key that is too long for a routing key.
const LONG_KEY: &[u8] = b"x-record-key";
/// Tells a null value from an empty one.
const TOMBSTONE: &[u8] = b"x-tombstone";
/// Counts the record's headers that AMQP cannot carry.
const OMITTED: &[u8] = b"x-omitted-headers";
const PRIORITY: &[u8] = b"priority";

/// Properties travel in one frame, and a frame is at most 128 KiB. This leaves room for the headers above.
const PROPERTIES_BYTES_MAX: usize = (128 << 10) - 128;
/// The most that the properties take which a record's headers can set.
const DERIVED_BYTES_MAX: usize = 2 << 10;
/// A header's type and two lengths.
const HEADER_OVERHEAD_BYTES: usize = 6;

/// The property that a record header of this name stands for, both ways.
fn text_property<'p, 'a>(properties: &'p mut Properties<'a>, name: &[u8]) -> Option<&'p mut Option<&'a [u8]>> {
    Some(match name {
        b"content-type" => &mut properties.content_type,
        b"content-encoding" => &mut properties.content_encoding,
        b"correlation-id" => &mut properties.correlation_id,
        b"reply-to" => &mut properties.reply_to,
        b"message-id" => &mut properties.message_id,
        b"type" => &mut properties.kind,
        b"app-id" => &mut properties.app_id,
        _ => return None,
    })
}

/// The properties as a Kafka consumer sees them.
fn property_texts<'a>(properties: &Properties<'a>) -> impl Iterator<Item = (&'static [u8], Cow<'a, [u8]>)> + use<'a> {
    let texts = [
        ("content-type", properties.content_type),
        ("content-encoding", properties.content_encoding),
        ("correlation-id", properties.correlation_id),
        ("reply-to", properties.reply_to),
        ("message-id", properties.message_id),
        ("type", properties.kind),
        ("app-id", properties.app_id),
        ("user-id", properties.user_id),
        ("expiration", properties.expiration),
    ];
    let numbers = [("priority", properties.priority.map(u64::from)), ("timestamp", properties.timestamp)];
    let texts = texts.into_iter().filter_map(|(name, text)| Some((name.as_bytes(), Cow::from(text?))));
    let digits = |number: u64| Cow::from(number.to_string().into_bytes());
    texts.chain(numbers.into_iter().filter_map(move |(name, number)| Some((name.as_bytes(), digits(number?)))))
}

fn header_text(value: EncodedValue<'_>) -> Option<Cow<'_, [u8]>> {
    match value.letter() {
        b'V' => None,
        b'S' | b'x' => Some(value.content().into()),
        b'A' | b'F' | b'D' => Some(value_to_json(&value.to_value()).to_string().into_bytes().into()),
        _ => Some(value.to_value().to_string().into_bytes().into()),
    }
}

impl<'a> Parts<'a> {
    /// The key of the message's record.
    pub fn record_key(self, properties: &Properties<'a>) -> &'a [u8] {
        let long_key = properties.header(LONG_KEY).filter(|_| self.routing_key.is_empty()).map(EncodedValue::content);
        long_key.filter(|key| key.len() > SHORT_BYTES_MAX).unwrap_or(self.routing_key)
    }

    /// Adds the message to a batch for a stream's topic. A feed gives a `trail`.
    pub fn push_to_topic(self, batch: &mut Builder, trail: Option<&[u8]>, now_ms: i64) {
        let properties = Properties::parse(self.properties).unwrap_or_default();
        let own = properties.headers.unwrap_or_default();
        // Kafka's clients decode a header's name as UTF-8.
        let named = own.iter().filter(|(name, _)| str::from_utf8(name).is_ok());
        let mut texts: Vec<_> = named.map(|(name, value)| (name, header_text(value))).collect();
        let unshadowed = property_texts(&properties).filter(|(name, _)| own.get(name).is_none());
        texts.extend(unshadowed.map(|(name, text)| (name, Some(text))));

        let mut headers = vec![(EXCHANGE, Some(self.exchange)), (PROPERTIES, Some(self.properties))];
        headers.extend(trail.map(|trail| (TRAIL, Some(trail))));
        headers.extend(texts.iter().map(|(name, text)| (*name, text.as_deref())));
        let is_marked = || own.get(TOMBSTONE).is_some_and(|mark| mark.to_value().as_bool() == Some(true));
        let value = Some(self.body).filter(|body| !(body.is_empty() && is_marked()));
        batch.push(now_ms, Some(self.record_key(&properties)), value, &headers);
    }
}

/// A topic's record, seen as a message.
pub struct RecordView<'r, 'a> {
    record: &'r Record<'a>,
    /// What can be had without copying: not the headers that a Kafka producer gave it.
    pub parts: Parts<'a>,
    /// The properties, if the record begins with a sound envelope.
    enveloped: Option<Properties<'a>>,
}

impl<'r, 'a> RecordView<'r, 'a> {
    pub fn new(record: &'r Record<'a>) -> Self {
        let routing_key = record.key.filter(|key| key.len() <= SHORT_BYTES_MAX).unwrap_or_default();
        let mut parts =
            Parts { exchange: &[], routing_key, properties: NO_PROPERTIES, body: record.value.unwrap_or_default() };
        let mut enveloped = None;
        if let [Some((EXCHANGE, Some(exchange))), Some((PROPERTIES, Some(properties)))] = first_two(record)
            && exchange.len() <= SHORT_BYTES_MAX
            && properties.len() <= PROPERTIES_BYTES_MAX
            && let Ok(parsed) = Properties::parse(properties)
            && parsed.check().is_ok()
        {
            (parts.exchange, parts.properties, enveloped) = (exchange, properties, Some(parsed));
        }
        Self { record, parts, enveloped }
    }

    fn header(&self, name: &[u8]) -> Option<&'a [u8]> {
        self.record.headers.into_iter().find(|header| header.0 == name)?.1
    }

    /// In decimal, or as the big-endian integer that Kafka's serializers write.
    pub fn priority_header(&self) -> Option<u8> {
        let bytes = self.header(PRIORITY)?;
        let decimal = str::from_utf8(bytes).ok().and_then(|text| text.parse::<i64>().ok());
        let is_binary = matches!(bytes.len(), 1 | 2 | 4 | 8) && bytes[0] < b' ';
        let binary = || is_binary.then(|| bytes.iter().fold(0, |number, &byte| number << 8 | i64::from(byte)));
        decimal.or_else(binary).map(|priority| priority.clamp(0, 255) as u8)
    }

    /// The record's trail once a feed has taken it from `topic`.
    pub fn trail_through(&self, topic: &str) -> Vec<u8> {
        self.header(TRAIL).into_iter().chain([topic.as_bytes()]).collect::<Vec<_>>().join(&b',')
    }

    /// The properties of a record that a Kafka producer wrote.
    fn derived(&self) -> Properties<'a> {
        let timestamp = u64::try_from(self.record.timestamp).ok().map(|ms| ms / 1000);
        let mut properties =
            Properties { delivery_mode: Some(2), priority: self.priority_header(), timestamp, ..Properties::default() };
        for (name, value) in self.record.headers {
            if let Some(property) = text_property(&mut properties, name) {
                *property = property.or(value.filter(|value| value.len() <= SHORT_BYTES_MAX));
            }
        }
        properties
    }

    /// Encodes the message's properties. Among its headers are the record's offset, and `partition` if that is given.
    pub fn write_properties(&self, partition: Option<u32>, out: &mut Vec<u8>) {
        let properties = self.enveloped.unwrap_or_else(|| self.derived());
        properties.encode_around(out, Some(|out: &mut Vec<u8>| self.write_headers(partition, out)));
    }

    /// Whether its properties follow from its offset, partition and time alone.
    pub fn is_bare(&self) -> bool {
        let Record { key, value, headers, .. } = self.record;
        value.is_some() && key.is_none_or(|key| key.len() <= SHORT_BYTES_MAX) && headers.into_iter().next().is_none()
    }

    /// Gives its offset to the encoded properties of another bare record, of the same partition and second.
    pub fn renumber(&self, properties: &mut [u8]) {
        // The offset ends the headers, which the flags and their length precede.
        let end = 6 + u32::from_be_bytes(*properties[2..].first_chunk().expect("there are headers")) as usize;
        properties[end - 8..end].copy_from_slice(&self.record.offset.to_be_bytes());
    }

    fn write_headers(&self, partition: Option<u32>, out: &mut Vec<u8>) {
        let is_tombstone = self.record.value.is_none();
        let is_replaced = |name: &[u8]| matches!(name, OFFSET | PARTITION) || (is_tombstone && name == TOMBSTONE);
        let (mut known, mut room_bytes, mut omitted) = (HashSet::new(), PROPERTIES_BYTES_MAX - DERIVED_BYTES_MAX, 0i64);
        if let Some(properties) = &self.enveloped {
            room_bytes = PROPERTIES_BYTES_MAX - self.parts.properties.len();
            known
                .extend([EXCHANGE, PROPERTIES, TRAIL].into_iter().chain(property_texts(properties).map(|text| text.0)));
            for (name, value) in properties.headers.unwrap_or_default().iter().filter(|own| !is_replaced(own.0)) {
                known.insert(name);
                put_header(out, name, value.letter(), value.content());
            }
        }
        let long_key = self.record.key.filter(|key| key.len() > SHORT_BYTES_MAX).map(|key| (LONG_KEY, Some(key)));
        let all = long_key.into_iter().chain(self.record.headers);
        for (name, value) in all.filter(|header| !is_replaced(header.0) && !known.contains(header.0)) {
            let size = name.len() + value.map_or(0, <[u8]>::len) + HEADER_OVERHEAD_BYTES;
            if name.len() > SHORT_BYTES_MAX || size > room_bytes {
                omitted += 1;
                continue;
            }
            room_bytes -= size;
            let letter = value.map_or(b'V', |value| if str::from_utf8(value).is_ok() { b'S' } else { b'x' });
            put_header(out, name, letter, value.unwrap_or_default());
        }
        if omitted > 0 {
            put_header(out, OMITTED, b'l', &omitted.to_be_bytes());
        }
        if is_tombstone {
            put_header(out, TOMBSTONE, b't', &[1]);
        }
        partition.inspect(|partition| put_header(out, PARTITION, b'I', &partition.to_be_bytes()));
        put_header(out, OFFSET, b'l', &self.record.offset.to_be_bytes());
    }

    pub fn to_message(&self, partition: Option<u32>) -> Message {
        let mut properties = Vec::with_capacity(self.parts.properties.len() + 128);
        self.write_properties(partition, &mut properties);
        Message::copy_of(Parts { properties: &properties, ..self.parts })
    }
}

fn put_header(out: &mut Vec<u8>, name: &[u8], letter: u8, content: &[u8]) {
    put_short(out, name);
    out.push(letter);
    match letter {
        b'S' | b'x' | b'A' | b'F' => put_long(out, |out| out.extend_from_slice(content)),
        _ => out.extend_from_slice(content),
    }
}
