//! A queue's message, and how it is stored as a record.
//!
//! Properties stay in the encoding that they came in, and are looked into only where routing or a queue needs to.

mod death;
mod encoded;
mod json;
mod properties;
mod stream;
mod table;

use std::ops::Range;

use bytes::Bytes;

pub use death::{Reason, dead_letter, revived, without_bcc, would_cycle};
pub use encoded::{EncodedTable, EncodedValue, Malformed, NESTING_MAX};
pub use json::{bytes_to_json, table_to_json};
pub use properties::{EXPIRY_MS_MAX, Properties, Unacceptable};
pub use stream::RecordView;
pub use table::{SHORT_BYTES_MAX, Table, Value};

use crate::batch::{Builder, Record};

const NO_PROPERTIES: &[u8] = &[0, 0];

/// Its four parts lie in one shared buffer, so it is cheap to clone and to hand to another thread.
#[derive(Clone, Debug)]
pub struct Message {
    bytes: Bytes,
    spans: [Range<u32>; 4],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Parts<'a> {
    pub exchange: &'a [u8],
    pub routing_key: &'a [u8],
    /// The property flags and list of a content header. They must be well formed.
    pub properties: &'a [u8],
    pub body: &'a [u8],
}

impl<'a> Parts<'a> {
    fn list(self) -> [&'a [u8]; 4] {
        [self.exchange, self.routing_key, self.properties, self.body]
    }

    pub fn of_record(record: &Record<'a>) -> Self {
        let (routing_key, body) = (record.key.unwrap_or_default(), record.value.unwrap_or_default());
        let mut parts = Self { exchange: &[], routing_key, properties: NO_PROPERTIES, body };
        if let [Some((b"x", Some(exchange))), Some((b"p", Some(properties)))] = first_two(record) {
            (parts.exchange, parts.properties) = (exchange, properties);
        }
        parts
    }

    /// Adds the message to a batch for a queue's log.
    pub fn push_to_queue(self, batch: &mut Builder, now_ms: i64) {
        let headers = [(&b"x"[..], Some(self.exchange)), (b"p", Some(self.properties))];
        batch.push(now_ms, Some(self.routing_key), Some(self.body), &headers);
    }
}

type RecordHeader<'a> = (&'a [u8], Option<&'a [u8]>);

fn first_two<'a>(record: &Record<'a>) -> [Option<RecordHeader<'a>>; 2] {
    let mut headers = record.headers.into_iter();
    [headers.next(), headers.next()]
}

impl Message {
    pub fn copy_of(parts: Parts<'_>) -> Self {
        let mut end = 0;
        let spans = parts.list().map(|part| {
            end += part.len() as u32;
            end - part.len() as u32..end
        });
        Self { bytes: parts.list().concat().into(), spans }
    }

    /// Shares `buffer` if the parts lie in it, and otherwise copies them.
    pub fn within(buffer: &Bytes, parts: Parts<'_>) -> Self {
        let span = |part: &[u8]| {
            let start = if part.is_empty() { 0 } else { part.as_ptr().addr().checked_sub(buffer.as_ptr().addr())? };
            let end = u32::try_from(start + part.len()).ok().filter(|&end| end as usize <= buffer.len())?;
            Some(start as u32..end)
        };
        match parts.list().map(span) {
            [Some(a), Some(b), Some(c), Some(d)] => Self { bytes: buffer.clone(), spans: [a, b, c, d] },
            _ => Self::copy_of(parts),
        }
    }

    pub fn parts(&self) -> Parts<'_> {
        let part = |index: usize| &self.bytes[self.spans[index].start as usize..self.spans[index].end as usize];
        Parts { exchange: part(0), routing_key: part(1), properties: part(2), body: part(3) }
    }

    /// The body, for sending without a copy.
    pub fn shared_body(&self) -> Bytes {
        self.bytes.slice_ref(self.parts().body)
    }

    /// The size of all its parts.
    pub fn size(&self) -> usize {
        self.spans.iter().map(ExactSizeIterator::len).sum()
    }
}
