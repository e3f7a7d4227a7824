//! The half of a connection that receives: whole methods with their content, borrowed from one buffer.

use std::io;

use bytes::{Buf, BytesMut};
use millrun_server::amqp::codec::{Frame, Header, Kind, Method};
use tokio::io::AsyncReadExt;

use super::connection::FRAME_BYTES_MAX;
use super::{Error, PATIENCE, Result};
use crate::client::security::ReadHalf;

/// Small enough to stay in the processor's cache, and for a consumer to acknowledge well within its prefetch.
const READ_BYTES: usize = 64 << 10;
/// No RabbitMQ can be set to take a larger message.
const BODY_BYTES_MAX: u64 = 512 << 20;

pub struct Receiver {
    socket: ReadHalf,
    buffer: BytesMut,
    /// How much of the buffer has been handed out.
    taken: usize,
    /// Where a body of several frames is joined.
    joined: Vec<u8>,
    /// Why the broker has blocked publishing, while it has.
    blocked: Option<String>,
}

/// A method, and its content if it is of a kind that has any.
#[derive(Clone, Copy)]
pub struct Incoming<'a> {
    pub method: Method<'a>,
    pub properties: &'a [u8],
    pub body: &'a [u8],
}

impl Incoming<'_> {
    pub fn unexpected(&self) -> Error {
        match self.method {
            Method::BasicCancel { .. } => Error::Refused { code: 404, text: "the queue was deleted".into() },
            method => Error::Protocol(format!("{} was not expected", method.name())),
        }
    }
}

impl Receiver {
    pub(super) fn new(socket: ReadHalf) -> Self {
        Self { socket, buffer: BytesMut::new(), taken: 0, joined: Vec::new(), blocked: None }
    }

    /// Waits for more bytes. Cancelling it loses nothing.
    pub async fn fill(&mut self) -> Result<()> {
        self.buffer.advance(std::mem::take(&mut self.taken));
        self.buffer.reserve(READ_BYTES);
        match tokio::time::timeout(PATIENCE, self.socket.read_buf(&mut self.buffer)).await {
            Err(_) => Err(self.blocked.clone().map_or(Error::Silent, Error::Blocked)),
            Ok(Ok(0)) => Err(Error::Lost(io::Error::new(io::ErrorKind::UnexpectedEof, "the broker closed it"))),
            Ok(read) => read.map(drop).map_err(Error::Lost),
        }
    }

    /// The next method that has arrived whole. The broker's closing of the channel or connection is an error.
    #[inline]
    pub fn take(&mut self) -> Result<Option<Incoming<'_>>> {
        let mut rest = &self.buffer[self.taken..];
        loop {
            let Some(payload) = frame(&mut rest, Kind::Method)? else { return Ok(None) };
            let method = Method::decode(payload).map_err(Error::protocol)?;
            let (properties, body) = match method {
                Method::BasicDeliver { .. } | Method::BasicGetOk { .. } | Method::BasicReturn { .. } => {
                    let Some(content) = content(&mut rest, &mut self.joined)? else { return Ok(None) };
                    content
                }
                Method::ConnectionClose { code, text, .. } | Method::ChannelClose { code, text, .. } => {
                    return Err(Error::Refused { code, text: printable(text) });
                }
                Method::ConnectionBlocked { .. } | Method::ConnectionUnblocked => {
                    self.blocked =
                        if let Method::ConnectionBlocked { reason } = method { Some(printable(reason)) } else { None };
                    self.taken = self.buffer.len() - rest.len();
                    continue;
                }
                _ => Default::default(),
            };
            self.taken = self.buffer.len() - rest.len();
            return Ok(Some(Incoming { method, properties, body }));
        }
    }
}

/// The payload of the next frame that is not a heartbeat.
#[inline]
fn frame<'a>(rest: &mut &'a [u8], expected: Kind) -> Result<Option<&'a [u8]>> {
    while let Some(frame) = Frame::parse(rest, FRAME_BYTES_MAX).map_err(Error::protocol)? {
        *rest = &rest[frame.size()..];
        match frame.kind {
            Kind::Heartbeat => {}
            kind if kind == expected => return Ok(Some(frame.payload)),
            kind => return Err(Error::Protocol(format!("a {kind:?} frame came in place of a {expected:?} frame"))),
        }
    }
    Ok(None)
}

/// Properties and body.
#[inline]
fn content<'a>(rest: &mut &'a [u8], joined: &'a mut Vec<u8>) -> Result<Option<(&'a [u8], &'a [u8])>> {
    let Some(payload) = frame(rest, Kind::Header)? else { return Ok(None) };
    let header = Header::decode(payload).filter(|header| header.body_size <= BODY_BYTES_MAX);
    let Header { body_size, properties } = header.ok_or_else(|| Error::protocol("a content header is malformed"))?;
    let size = body_size as usize;
    // Without this, a large body would be joined again after every read.
    if rest.len() < size {
        return Ok(None);
    }
    joined.clear();
    while joined.len() < size {
        let Some(piece) = frame(rest, Kind::Body)? else { return Ok(None) };
        if joined.len() + piece.len() > size {
            return Err(Error::protocol("a body is longer than its header says"));
        } else if piece.len() == size {
            return Ok(Some((properties, piece)));
        }
        joined.extend_from_slice(piece);
    }
    Ok(Some((properties, joined)))
}

fn printable(text: &[u8]) -> String {
    String::from_utf8_lossy(text).replace(char::is_control, " ")
}
