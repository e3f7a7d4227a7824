//! The body of each message, as a function of its serial number, so that the check needs no copy of what was sent.
//!
//! Bodies are used in turn, round and round. A generated one starts with its serial number, so no two are alike.

use bytes::BytesMut;
use millrun_server::amqp::codec::{FRAME_OVERHEAD, Header, put_content, put_header};

use crate::bench::plan::{Payload, REQUEST_BYTES_MAX};
use crate::client::amqp::CHANNEL;
use crate::failure::{Result, refuse};
use crate::lines::Lines;

/// Properties with nothing but a delivery mode of 2.
pub const PERSISTENT: &[u8] = &[0x10, 0, 2];
const GENERATED_BYTES: u64 = 256 << 10;
const STAMP_BYTES: usize = 8;

pub struct Bodies {
    bodies: Pieces,
    stamp_bytes: usize,
}

/// The frames that follow `basic.publish`, for each body.
pub struct Contents<'a> {
    bodies: &'a Bodies,
    frames: Pieces,
    stamp_at: usize,
}

/// Byte strings, end to end.
struct Pieces {
    bytes: BytesMut,
    bounds: Vec<usize>,
}

impl Bodies {
    pub fn new(payload: &Payload) -> Result<Self> {
        let (mut bodies, mut stamp_bytes) = (Pieces::new(), 0);
        match *payload {
            Payload::Size(size) => {
                let (mut random, mut body) = (fastrand::Rng::with_seed(0), vec![0; size as usize]);
                for _ in 0..GENERATED_BYTES.div_ceil(size) {
                    random.fill(&mut body);
                    bodies.push(|out| out.extend_from_slice(&body));
                }
                stamp_bytes = body.len().min(STAMP_BYTES);
            }
            Payload::Input(ref path) => {
                let mut lines = Lines::open(path, REQUEST_BYTES_MAX)?;
                while let Some(line) = lines.next_line()? {
                    bodies.push(|out| out.extend_from_slice(line));
                }
                refuse(bodies.bytes.is_empty(), &format!("{}: there are no lines to send", path.display()))?;
            }
        }
        Ok(Self { bodies, stamp_bytes })
    }

    pub fn is(&self, serial: u64, found: &[u8]) -> bool {
        let (sent, width) = (self.bodies.get(self.bodies.index(serial)), self.stamp_bytes);
        found.len() == sent.len() && found[..width] == stamp(serial)[..width] && found[width..] == sent[width..]
    }

    pub fn make(&self, serial: u64) -> Vec<u8> {
        let (sent, width) = (self.bodies.get(self.bodies.index(serial)), self.stamp_bytes);
        [&stamp(serial)[..width], &sent[width..]].concat()
    }

    pub fn encode(&self, frame_max: usize) -> Contents<'_> {
        let (mut frames, mut header) = (Pieces::new(), BytesMut::new());
        for index in 0..self.bodies.bounds.len() - 1 {
            frames.push(|out| put_content(out, CHANNEL, PERSISTENT, self.bodies.get(index), frame_max));
        }
        put_header(&mut header, CHANNEL, Header { body_size: 0, properties: PERSISTENT });
        // All of a frame's overhead but the end marker comes before its payload.
        Contents { bodies: self, frames, stamp_at: header.len() + FRAME_OVERHEAD - 1 }
    }
}

impl Contents<'_> {
    /// Returns the size of the body.
    pub fn put(&self, serial: u64, out: &mut BytesMut) -> u64 {
        let (index, width, at) = (self.frames.index(serial), self.bodies.stamp_bytes, out.len() + self.stamp_at);
        out.extend_from_slice(self.frames.get(index));
        if width > 0 {
            out[at..][..width].copy_from_slice(&stamp(serial)[..width]);
        }
        self.bodies.bodies.get(index).len() as u64
    }
}

/// An odd multiplier keeps serial numbers distinct and makes them look random.
fn stamp(serial: u64) -> [u8; STAMP_BYTES] {
    serial.wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes()
}

impl Pieces {
    fn new() -> Self {
        Self { bytes: BytesMut::new(), bounds: vec![0] }
    }

    fn push(&mut self, write: impl FnOnce(&mut BytesMut)) {
        write(&mut self.bytes);
        self.bounds.push(self.bytes.len());
    }

    fn index(&self, serial: u64) -> usize {
        serial as usize % (self.bounds.len() - 1)
    }

    fn get(&self, index: usize) -> &[u8] {
        &self.bytes[self.bounds[index]..self.bounds[index + 1]]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_body_is_taken_only_for_its_own_serial_number_and_only_intact() {
        for size in [2, 8, 100] {
            let (bodies, mut out) = (Bodies::new(&Payload::Size(size as u64)).unwrap(), BytesMut::new());
            bodies.encode(4096).put(7, &mut out);
            let mut body = out[out.len() - 1 - size..][..size].to_vec();
            assert!(bodies.is(7, &body));
            assert!(!bodies.is(8, &body) && !bodies.is(7, &body[..size - 1]));
            body[size - 1] ^= 1;
            assert!(!bodies.is(7, &body));
        }
    }
}
