//! A connection's socket and its bytes in both directions. A silent connection holds no buffer.

use std::future::poll_fn;
use std::io::ErrorKind;

use bytes::{Buf, Bytes, BytesMut};
use futures_util::FutureExt;
use millrun_engine::message::Message;
use tokio::io::{AsyncReadExt, Interest};

use super::codec::{Frame, Header, Kind, Method, put_body, put_header};
use super::fault::End;
use crate::net::{Outgoing, Socket};

/// A read grows with the traffic, between these.
const READ_BYTES_MIN: usize = 4 << 10;
const READ_BYTES_MAX: usize = 256 << 10;
/// A smaller piece of a body is cheaper to copy than to share.
const SHARED_BYTES_MIN: usize = 4 << 10;

pub struct Link {
    pub socket: Socket,
    /// Received and not yet taken. Messages share it.
    pub input: Bytes,
    read_bytes: usize,
}

impl Link {
    pub fn new(socket: Socket) -> Self {
        Self { socket, input: Bytes::new(), read_bytes: READ_BYTES_MIN }
    }

    /// Adds to the input what the socket has now, and says how much that was.
    pub fn read(&mut self) -> Result<usize, End> {
        let mut buffer = std::mem::take(&mut self.input).try_into_mut().unwrap_or_else(|shared| {
            let mut buffer = BytesMut::with_capacity(shared.len() + self.read_bytes);
            buffer.extend_from_slice(&shared);
            buffer
        });
        buffer.reserve(self.read_bytes);
        // Unlike `try_read`, this learns from a short read that the socket is drained, which saves a call.
        let outcome = self.socket.split().0.read_buf(&mut buffer).now_or_never();
        if !buffer.is_empty() {
            self.input = buffer.freeze();
        }
        let count = match outcome {
            None => return Ok(0),
            Some(Ok(0) | Err(_)) => return Err(End::Gone),
            Some(Ok(count)) => count,
        };
        self.read_bytes =
            (2 * count).max(self.read_bytes / 2).next_power_of_two().clamp(READ_BYTES_MIN, READ_BYTES_MAX);
        Ok(count)
    }

    /// For the handshake and the farewell. These reads stay small, since the client may not have logged in.
    pub async fn read_more(&mut self) -> Result<(), End> {
        self.read_bytes = READ_BYTES_MIN;
        tokio::task::consume_budget().await;
        poll_fn(|context| self.socket.poll_read_ready(context)).await.map_err(|_| End::Gone)?;
        self.read().map(drop)
    }

    pub fn consume(&mut self, count: usize) {
        if count == self.input.len() { self.input = Bytes::new() } else { self.input.advance(count) }
    }

    /// The payload of the connection's own next method. Other frames are passed over.
    pub async fn next_method(&mut self, frame_max: usize) -> Result<Bytes, End> {
        loop {
            let Some(frame) = Frame::parse(&self.input, frame_max)? else {
                self.read_more().await?;
                continue;
            };
            let is_wanted = frame.kind == Kind::Method && frame.channel == 0;
            let payload = is_wanted.then(|| self.input.slice_ref(frame.payload));
            self.consume(frame.size());
            if let Some(payload) = payload {
                return Ok(payload);
            }
        }
    }

    /// Whether the client has hung up, even if what it sent before is unread.
    pub fn is_hung_up(&self) -> bool {
        let ready = self.socket.tcp.ready(Interest::READABLE).now_or_never();
        ready.is_some_and(|ready| ready.map_or(true, |ready| ready.is_read_closed()))
    }

    /// Sends what the socket takes now, and says how much that was.
    pub fn write(&mut self, out: &mut Output) -> Result<usize, End> {
        match out.bytes.try_send(&self.socket.split().1) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(0),
            outcome => outcome.map_err(|_| End::Gone),
        }
    }

    pub async fn write_all(&mut self, out: &mut Output) -> Result<(), End> {
        out.bytes.send(&self.socket.split().1).await.map_err(|_| End::Gone)
    }
}

/// Frames on their way to the client.
pub struct Output {
    pub bytes: Outgoing,
    pub frame_max: usize,
}

impl Output {
    #[inline]
    pub fn method(&mut self, channel: u16, method: Method<'_>) {
        method.put(&mut self.bytes.tail, channel);
    }

    /// Adds all that follows a method with content.
    #[inline]
    pub fn content(&mut self, channel: u16, message: &Message) {
        let (parts, out) = (message.parts(), &mut self.bytes);
        put_header(&mut out.tail, channel, Header { body_size: parts.body.len() as u64, properties: parts.properties });
        put_body(channel, parts.body, self.frame_max, |piece| match piece.len() {
            ..SHARED_BYTES_MIN => out.tail.extend_from_slice(piece),
            _ => out.push(message.shared_body().slice_ref(piece).into()),
        });
    }

    /// Makes room at once for messages that are about to be added.
    pub fn reserve<'a>(&mut self, messages: impl Iterator<Item = &'a Message>) {
        const FRAMING_BYTES: usize = 96;
        let copied = |message: &Message| if message.size() < SHARED_BYTES_MIN { message.size() } else { 0 };
        self.bytes.tail.reserve(messages.map(|message| FRAMING_BYTES + copied(message)).sum());
    }
}
