//! Makes batches: new ones from records, thinner ones from old batches, and empty ones to fill a gap.

use std::ops::Range;

use super::{Batch, Codec, HEADER_BYTES, Header, Producer, Record, Valid};

/// Gathers records into a batch whose base offset is 0. It can be used again after each `finish`.
#[derive(Default)]
pub struct Builder {
    plain: Vec<u8>,
    count: u32,
    base_timestamp: i64,
    max_timestamp: i64,
}

impl Builder {
    pub fn with_capacity(bytes: usize) -> Self {
        Self { plain: Vec::with_capacity(bytes), ..Self::default() }
    }

    pub fn count(&self) -> u32 {
        self.count
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// The batch's size so far, before compression.
    pub fn size(&self) -> usize {
        HEADER_BYTES + self.plain.len()
    }

    pub fn push(
        &mut self,
        timestamp: i64,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: &[(&[u8], Option<&[u8]>)],
    ) {
        if self.is_empty() {
            (self.base_timestamp, self.max_timestamp) = (timestamp, timestamp);
        }
        self.max_timestamp = self.max_timestamp.max(timestamp);
        let (time_delta, offset_delta) = (timestamp.wrapping_sub(self.base_timestamp), i64::from(self.count));
        let length = 1
            + varint_size(time_delta)
            + varint_size(offset_delta)
            + field_size(key)
            + field_size(value)
            + varint_size(headers.len() as i64)
            + headers.iter().map(|&(name, value)| field_size(Some(name)) + field_size(value)).sum::<usize>();

        let out = &mut self.plain;
        out.reserve(length + 5);
        put_varint(out, length as i64);
        out.push(0);
        put_varint(out, time_delta);
        put_varint(out, offset_delta);
        put_field(out, key);
        put_field(out, value);
        put_varint(out, headers.len() as i64);
        for &(name, value) in headers {
            put_field(out, Some(name));
            put_field(out, value);
        }
        self.count += 1;
    }

    /// Appends the batch to `out`, as a producer would send it.
    ///
    /// # Panics
    /// If there are no records.
    pub fn finish(&mut self, codec: Codec, producer: Option<Producer>, out: &mut Vec<u8>) {
        let mut header = self.take_header();
        header.set_codec(codec);
        if let Some(producer) = producer {
            header.set_producer(producer);
        }
        assemble(header, codec, &self.plain, out);
        self.plain.clear();
    }

    /// The batch, uncompressed and ready to append without another check.
    ///
    /// # Panics
    /// If there are no records.
    pub fn finish_valid(&mut self) -> Valid {
        let mut header = self.take_header();
        header.seal(&self.plain);
        Valid { header, body: std::mem::take(&mut self.plain).into() }
    }

    /// The same, as part of `producer`'s transaction.
    pub fn finish_transactional(&mut self, producer: Producer) -> Valid {
        let mut header = self.take_header();
        header.set_producer(producer);
        header.set_transactional();
        header.seal(&self.plain);
        Valid { header, body: std::mem::take(&mut self.plain).into() }
    }

    fn take_header(&mut self) -> Header {
        let count = std::mem::take(&mut self.count);
        let mut header = Header::blank();
        header.set_last_offset_delta(count.checked_sub(1).expect("a new batch has a record"));
        header.set_count(count);
        header.set_base_timestamp(self.base_timestamp);
        header.set_max_timestamp(self.max_timestamp);
        header
    }
}

impl Batch<'_> {
    /// Appends this batch to `out` with only `kept`, which are some of its own records, in order.
    /// The offsets that it spans and its producer's sequence stay as they were, even if it is left empty.
    pub fn thin<'r>(&self, kept: impl IntoIterator<Item = Record<'r>>, out: &mut Vec<u8>) {
        let (mut header, mut plain, mut count, mut newest) = (self.header, Vec::new(), 0, None);
        for record in kept {
            plain.extend_from_slice(record.encoded);
            (count, newest) = (count + 1, newest.max(Some(record.timestamp)));
        }
        let codec = if count == 0 { Codec::None } else { header.codec().unwrap_or_default() };
        header.set_codec(codec);
        header.set_count(count);
        header.set_max_timestamp(newest.unwrap_or(header.max_timestamp()));
        assemble(header, codec, &plain, out);
    }
}

/// Appends batches with no records, no producer and no timestamp that together span `offsets`.
pub fn fillers(offsets: Range<u64>, out: &mut Vec<u8>) {
    // Clients read a batch's span as a signed 32-bit number.
    const SPAN_MAX: u64 = i32::MAX as u64;
    for base in offsets.clone().step_by(SPAN_MAX as usize) {
        let mut header = Header::blank();
        header.place(base);
        header.set_last_offset_delta((offsets.end - base).min(SPAN_MAX) as u32 - 1);
        header.set_base_timestamp(-1);
        header.set_max_timestamp(-1);
        assemble(header, Codec::None, &[], out);
    }
}

fn assemble(mut header: Header, codec: Codec, plain: &[u8], out: &mut Vec<u8>) {
    let (start, body) = (out.len(), out.len() + HEADER_BYTES);
    out.resize(body, 0);
    codec.compress(plain, None, out);
    header.seal(&out[body..]);
    out[start..body].copy_from_slice(header.as_bytes());
}

fn zigzag(value: i64) -> u64 {
    ((value << 1) ^ (value >> 63)) as u64
}

fn varint_size(value: i64) -> usize {
    (zigzag(value) | 1).ilog2() as usize / 7 + 1
}

fn field_size(field: Option<&[u8]>) -> usize {
    field.map_or(1, |bytes| varint_size(bytes.len() as i64) + bytes.len())
}

fn put_varint(out: &mut Vec<u8>, value: i64) {
    let mut raw = zigzag(value);
    while raw >= 0x80 {
        out.push(raw as u8 | 0x80);
        raw >>= 7;
    }
    out.push(raw as u8);
}

fn put_field(out: &mut Vec<u8>, field: Option<&[u8]>) {
    put_varint(out, field.map_or(-1, |bytes| bytes.len() as i64));
    out.extend_from_slice(field.unwrap_or_default());
}
