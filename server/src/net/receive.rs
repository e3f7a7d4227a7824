//! Receives frames. A silent connection holds no buffer, and a large frame is paid for as it arrives.

use std::io;
use std::time::Duration;

use bytes::{BufMut, Bytes, BytesMut};
use tokio::io::AsyncReadExt;
use tokio::time::timeout;

use super::{Budget, Charge, Reader};

/// Frames up to this size share a buffer and need no budget, so small requests get through whatever else waits.
const SMALL_BYTES: usize = 16 << 10;
/// The most that is set aside on a client's word alone. Beyond it a buffer grows with what has really come.
const TRUSTED_BYTES: usize = 2 << 20;
/// How long a client may pause within a large frame: while memory is short, and otherwise.
const PAUSE_UNDER_PRESSURE: Duration = Duration::from_secs(2);
const PAUSE_MAX: Duration = Duration::from_secs(60);

pub struct Receiver<'a> {
    socket: Reader<'a>,
    budget: &'a Budget,
    buffer: BytesMut,
}

struct Charged {
    bytes: Vec<u8>,
    _charge: Charge,
}

impl AsRef<[u8]> for Charged {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl<'a> Receiver<'a> {
    pub fn new(socket: Reader<'a>, budget: &'a Budget) -> Self {
        Self { socket, budget, buffer: BytesMut::new() }
    }

    /// The next `count` bytes, which are few, without taking them. It can be cancelled without losing any.
    pub async fn peek(&mut self, count: usize) -> io::Result<&[u8]> {
        while self.buffer.len() < count {
            if self.buffer.is_empty() {
                self.buffer = BytesMut::new();
                self.socket.readable().await?;
            }
            self.buffer.reserve(SMALL_BYTES.max(count) - self.buffer.len());
            if self.socket.read_buf(&mut self.buffer).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(&self.buffer[..count])
    }

    pub async fn take(&mut self, count: usize) -> io::Result<Bytes> {
        if count <= SMALL_BYTES.max(self.buffer.len()) {
            timeout(PAUSE_MAX, self.peek(count)).await??;
            return Ok(self.buffer.split_to(count).freeze());
        }
        // Asking for a little more than the frame makes the last read a short one, which shows that the socket is
        // drained without another call, or else brings the next frame's header.
        let wanted = count + 64;
        // A connection that waits its turn holds no buffer for the frame.
        let (mut charge, mut paused) = (self.budget.charge(0), Duration::ZERO);
        charge.make_room().await;
        let mut bytes = Vec::with_capacity(wanted.min(TRUSTED_BYTES));
        bytes.extend_from_slice(&std::mem::take(&mut self.buffer));
        charge.add(bytes.len());
        while bytes.len() < count {
            let receive = async {
                // Room is looked for once there is something to read, or all who wait would count on the same room.
                if let Err(error) = timeout(PAUSE_UNDER_PRESSURE, self.socket.readable()).await? {
                    return Ok(Err(error));
                }
                charge.make_room().await;
                if bytes.len() == bytes.capacity() {
                    bytes.reserve_exact((3 * bytes.len()).min(wanted - bytes.len()));
                }
                timeout(PAUSE_UNDER_PRESSURE, self.socket.read_buf(&mut (&mut bytes).limit(TRUSTED_BYTES))).await
            };
            match receive.await {
                Ok(Ok(0)) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(received) => {
                    charge.add(received?);
                    paused = Duration::ZERO;
                }
                Err(elapsed) if self.budget.is_spent() || paused >= PAUSE_MAX => return Err(elapsed.into()),
                Err(_) => paused += PAUSE_UNDER_PRESSURE,
            }
        }
        self.buffer.extend_from_slice(&bytes[count..]);
        bytes.truncate(count);
        Ok(Bytes::from_owner(Charged { bytes, _charge: charge }))
    }
}
