//! Gathers replies, and sends them in as few calls as it can without copying what is large.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::time::Duration;

use bytes::{Buf, BytesMut};
use millrun_engine::Chunk;
use tokio::io::Interest;
use tokio::time::timeout;

use super::{Charge, Writer};

/// A smaller chunk is cheaper to copy than to describe to the kernel.
const SHARED_BYTES_MIN: usize = 1 << 10;
const SENDFILE_BYTES_MIN: usize = 32 << 10;
const SLICES_MAX: usize = 256;
/// A client that reads nothing for this long is dropped, and its replies' memory with it.
const STALL_MAX: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Outgoing {
    chunks: VecDeque<Chunk>,
    chunked_bytes: usize,
    /// Comes after the chunks.
    pub tail: BytesMut,
    charges: Vec<Charge>,
}

impl Outgoing {
    pub fn len(&self) -> usize {
        self.chunked_bytes + self.tail.len()
    }

    pub fn push(&mut self, mut chunk: Chunk) {
        if chunk.bytes.len() < SHARED_BYTES_MIN {
            return self.tail.extend_from_slice(&chunk.bytes);
        }
        chunk.file.take_if(|_| chunk.bytes.len() < SENDFILE_BYTES_MIN);
        self.close_tail();
        self.chunked_bytes += chunk.bytes.len();
        self.chunks.push_back(chunk);
    }

    pub fn append(&mut self, other: Self) {
        other.chunks.into_iter().chain([other.tail.freeze().into()]).for_each(|chunk| self.push(chunk));
        self.charges.extend(other.charges);
    }

    /// Keeps `charge` until everything here has been sent.
    pub fn hold(&mut self, charge: Charge) {
        self.charges.push(charge);
    }

    fn close_tail(&mut self) {
        if !self.tail.is_empty() {
            self.chunked_bytes += self.tail.len();
            self.chunks.push_back(self.tail.split().freeze().into());
        }
    }

    pub async fn send(&mut self, socket: &Writer<'_>) -> io::Result<()> {
        while self.len() > 0 {
            tokio::task::consume_budget().await;
            match self.try_send(socket) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    timeout(STALL_MAX, socket.writable()).await??
                }
                outcome => drop(outcome?),
            }
        }
        *self = Self::default();
        Ok(())
    }

    /// Sends what the socket takes in one call, and says how much that was. There must be something to send.
    pub fn try_send(&mut self, socket: &Writer<'_>) -> io::Result<usize> {
        self.close_tail();
        let sent = match (&self.chunks[0], socket.plain()) {
            (Chunk { bytes, file: Some((file, position)) }, Some(socket)) => {
                let source = file.descriptor().expect("a server runs on real files");
                let send = || Ok(rustix::fs::sendfile(socket, source, Some(&mut { *position }), bytes.len())?);
                socket.try_io(Interest::WRITABLE, send)?
            }
            (_, plain) => {
                // TLS encrypts a file's bytes from their mapping.
                let in_memory = self.chunks.iter().take_while(|chunk| chunk.file.is_none() || plain.is_none());
                let in_memory = in_memory.take(SLICES_MAX);
                socket.try_write(&in_memory.map(|chunk| IoSlice::new(&chunk.bytes)).collect::<Vec<_>>())?
            }
        };
        if sent == 0 {
            return Err(io::ErrorKind::WriteZero.into());
        }
        self.advance(sent);
        Ok(sent)
    }

    fn advance(&mut self, mut sent: usize) {
        self.chunked_bytes -= sent;
        while let Some(chunk) = self.chunks.pop_front_if(|chunk| chunk.bytes.len() <= sent) {
            sent -= chunk.bytes.len();
        }
        let Some(chunk) = self.chunks.front_mut() else { return *self = Self::default() };
        chunk.bytes.advance(sent);
        chunk.file.iter_mut().for_each(|(_, position)| *position += sent as u64);
    }
}
