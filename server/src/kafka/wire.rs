//! The protocol's primitive types, for the messages that carry records and so are coded by hand.
//!
//! `kafka-protocol` would copy a fetch's records, and would let a produce request reserve many times its own size.

use bytes::{Buf, BufMut, Bytes, BytesMut};
use kafka_protocol::protocol::StrBytes;
use millrun_engine::group::TopicKey;
use uuid::Uuid;

use super::Closed;

pub struct Reader {
    pub rest: Bytes,
    /// Whether the version has compact lengths and tagged fields.
    pub flexible: bool,
}

pub fn malformed(cause: impl ToString) -> Closed {
    Closed::Malformed(cause.to_string())
}

impl Reader {
    pub fn i16(&mut self) -> Result<i16, Closed> {
        self.rest.try_get_i16().map_err(malformed)
    }

    pub fn i32(&mut self) -> Result<i32, Closed> {
        self.rest.try_get_i32().map_err(malformed)
    }

    pub fn uuid(&mut self) -> Result<Uuid, Closed> {
        self.rest.try_get_u128().map(Uuid::from_u128).map_err(malformed)
    }

    /// The length of an array or of some bytes. Null counts as empty.
    pub fn length(&mut self) -> Result<usize, Closed> {
        Ok(if self.flexible { self.varint()?.saturating_sub(1) } else { self.i32()?.max(0) as usize })
    }

    pub fn bytes(&mut self) -> Result<Bytes, Closed> {
        let length = self.length()?;
        self.take(length)
    }

    pub fn string(&mut self) -> Result<StrBytes, Closed> {
        let length = if self.flexible { self.length()? } else { self.i16()?.max(0) as usize };
        if length > i16::MAX as usize {
            return Err(malformed("a string is too long"));
        }
        StrBytes::from_utf8(self.take(length)?).map_err(malformed)
    }

    pub fn skip_tags(&mut self) -> Result<(), Closed> {
        for _ in 0..if self.flexible { self.varint()? } else { 0 } {
            let (_tag, length) = (self.varint()?, self.varint()?);
            self.take(length)?;
        }
        Ok(())
    }

    fn take(&mut self, length: usize) -> Result<Bytes, Closed> {
        if length <= self.rest.len() {
            Ok(self.rest.split_to(length))
        } else {
            Err(malformed("a field is longer than the request"))
        }
    }

    fn varint(&mut self) -> Result<usize, Closed> {
        let mut value = 0;
        for shift in (0..32).step_by(7) {
            let byte = self.rest.try_get_u8().map_err(malformed)?;
            value |= usize::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
        }
        Err(malformed("a varint is too long"))
    }
}

/// Writes what differs between flexible versions and earlier ones.
#[derive(Clone, Copy)]
pub struct Style {
    pub flexible: bool,
}

impl Style {
    /// The length of an array or of some bytes, or null.
    pub fn length(self, out: &mut BytesMut, length: Option<usize>) {
        if !self.flexible {
            return out.put_i32(length.map_or(-1, |length| length as i32));
        }
        let mut value = length.map_or(0, |length| length + 1);
        while value >= 0x80 {
            out.put_u8(value as u8 | 0x80);
            value >>= 7;
        }
        out.put_u8(value as u8);
    }

    pub fn string(self, out: &mut BytesMut, text: Option<&str>) {
        match self.flexible {
            true => self.length(out, text.map(str::len)),
            false => out.put_i16(text.map_or(-1, |text| text.len() as i16)),
        }
        out.put_slice(text.unwrap_or_default().as_bytes());
    }

    pub fn topic(self, out: &mut BytesMut, key: &TopicKey) {
        match key {
            TopicKey::Name(name) => self.string(out, Some(name)),
            TopicKey::Id(id) => out.put_u128(id.as_u128()),
        }
    }

    pub fn no_tags(self, out: &mut BytesMut) {
        if self.flexible {
            out.put_u8(0);
        }
    }
}
