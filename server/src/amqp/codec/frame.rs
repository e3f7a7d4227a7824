//! Frames: a type, a channel, a size, a payload and an end marker.

use bytes::BytesMut;

use super::field::{Reader, Writer};

/// What a client sends first.
pub const PROTOCOL_HEADER: &[u8; 8] = b"AMQP\x00\x00\x09\x01";
/// The bytes of a frame that are not payload. They count towards `frame_max`.
pub const FRAME_OVERHEAD: usize = 8;
const HEAD_BYTES: usize = 7;
const END: u8 = 0xCE;
/// The only class that has content.
const BASIC: u16 = 60;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Method = 1,
    Header = 2,
    Body = 3,
    Heartbeat = 8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame<'a> {
    pub kind: Kind,
    pub channel: u16,
    pub payload: &'a [u8],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FrameError {
    #[error("type {0}: unknown_frame")]
    UnknownKind(u8),
    #[error("{{frame_too_large,{size},{limit}}}")]
    TooLarge { size: usize, limit: usize },
    #[error("{{invalid_frame_end_marker,{0}}}")]
    EndMarker(u8),
}

impl<'a> Frame<'a> {
    /// The frame at the start of `bytes`, or `None` if it has not all come. One that is too large is refused on its
    /// first seven bytes. As on RabbitMQ, the payload alone may be `frame_max` long: some clients count that way.
    #[inline]
    pub fn parse(bytes: &'a [u8], frame_max: usize) -> Result<Option<Self>, FrameError> {
        let Some((&[kind, high, low, size @ ..], rest)) = bytes.split_first_chunk::<HEAD_BYTES>() else {
            return Ok(None);
        };
        let kind = match kind {
            1 => Kind::Method,
            2 => Kind::Header,
            3 => Kind::Body,
            8 => Kind::Heartbeat,
            other => return Err(FrameError::UnknownKind(other)),
        };
        let size = u32::from_be_bytes(size) as usize;
        if size > frame_max {
            return Err(FrameError::TooLarge { size, limit: frame_max.saturating_sub(FRAME_OVERHEAD) });
        }
        match rest.get(size) {
            None => Ok(None),
            Some(&END) => Ok(Some(Self { kind, channel: u16::from_be_bytes([high, low]), payload: &rest[..size] })),
            Some(&other) => Err(FrameError::EndMarker(other)),
        }
    }

    /// How many bytes it takes on the wire.
    #[inline]
    pub fn size(&self) -> usize {
        self.payload.len() + FRAME_OVERHEAD
    }
}

/// The payload of the frame between a method and its body.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header<'a> {
    pub body_size: u64,
    /// The property flags and list, unchecked.
    pub properties: &'a [u8],
}

impl<'a> Header<'a> {
    #[inline]
    pub fn decode(payload: &'a [u8]) -> Option<Self> {
        let mut fields = Reader::new(payload);
        let (class, _weight, body_size) = (fields.u16()?, fields.u16()?, fields.u64()?);
        (class == BASIC).then_some(Self { body_size, properties: fields.rest })
    }
}

#[inline]
fn head(kind: Kind, channel: u16, size: usize) -> [u8; HEAD_BYTES] {
    let ([high, low], [a, b, c, d]) = (channel.to_be_bytes(), (size as u32).to_be_bytes());
    [kind as u8, high, low, a, b, c, d]
}

/// Adds a frame around whatever `payload` writes.
#[inline]
pub(super) fn put_frame(out: &mut BytesMut, kind: Kind, channel: u16, payload: impl FnOnce(&mut BytesMut)) {
    out.extend_from_slice(&[0; HEAD_BYTES]);
    let start = out.len();
    payload(out);
    let size = out.len() - start;
    out[start - HEAD_BYTES..start].copy_from_slice(&head(kind, channel, size));
    out.extend_from_slice(&[END]);
}

pub fn put_heartbeat(out: &mut BytesMut) {
    put_frame(out, Kind::Heartbeat, 0, |_| {});
}

#[inline]
pub fn put_header(out: &mut BytesMut, channel: u16, header: Header<'_>) {
    put_frame(out, Kind::Header, channel, |out| {
        let mut fields = Writer::new(out);
        fields.u32(u32::from(BASIC) << 16);
        fields.u64(header.body_size);
        out.extend_from_slice(header.properties);
    });
}

/// Cuts a body into frames, and gives `put` their bytes in order, so that it can share the large pieces.
/// `frame_max` must be more than [`FRAME_OVERHEAD`].
#[inline]
pub fn put_body(channel: u16, body: &[u8], frame_max: usize, mut put: impl FnMut(&[u8])) {
    for piece in body.chunks(frame_max - FRAME_OVERHEAD) {
        put(&head(Kind::Body, channel, piece.len()));
        put(piece);
        put(&[END]);
    }
}

/// Adds all that follows a method with content.
#[inline]
pub fn put_content(out: &mut BytesMut, channel: u16, properties: &[u8], body: &[u8], frame_max: usize) {
    put_header(out, channel, Header { body_size: body.len() as u64, properties });
    put_body(channel, body, frame_max, |bytes| out.extend_from_slice(bytes));
}
