//! The records inside a batch, read in place.

use super::{Header, Malformed};

#[derive(Clone, Copy, Debug)]
pub struct Record<'a> {
    pub offset: u64,
    pub timestamp: i64,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    pub headers: Headers<'a>,
    /// The record as its batch encodes it, length included.
    pub encoded: &'a [u8],
}

/// A record's headers, in order and with repeated names kept.
#[derive(Clone, Copy, Debug)]
pub struct Headers<'a>(Cursor<'a>);

impl<'a> IntoIterator for Headers<'a> {
    type Item = (&'a [u8], Option<&'a [u8]>);
    type IntoIter = HeaderIter<'a>;

    fn into_iter(self) -> HeaderIter<'a> {
        HeaderIter(self.0)
    }
}

pub struct HeaderIter<'a>(Cursor<'a>);

impl<'a> Iterator for HeaderIter<'a> {
    type Item = (&'a [u8], Option<&'a [u8]>);

    fn next(&mut self) -> Option<Self::Item> {
        self.0.header()
    }
}

/// Yields exactly the records that the header declares, or ends with an error.
#[derive(Clone)]
pub struct Records<'a> {
    rest: Cursor<'a>,
    plain_bytes: usize,
    base_offset: u64,
    base_timestamp: i64,
    append_time: Option<i64>,
    index: u32,
    count: u32,
}

impl<'a> Records<'a> {
    pub(super) fn new(header: &Header, plain: &'a [u8]) -> Self {
        Self {
            rest: Cursor(plain),
            plain_bytes: plain.len(),
            base_offset: header.base_offset(),
            base_timestamp: header.base_timestamp(),
            append_time: header.has_append_time().then(|| header.max_timestamp()),
            index: 0,
            count: header.count(),
        }
    }

    /// The size of all the batch's records, uncompressed.
    pub fn plain_bytes(&self) -> usize {
        self.plain_bytes
    }

    #[inline(always)]
    fn read(&mut self) -> Option<Record<'a>> {
        let start = self.rest.0;
        let mut fields = Cursor(self.rest.field()??);
        fields.take(1)?; // Attributes, which no version uses.
        let timestamp = self.base_timestamp.wrapping_add(fields.varint()?);
        let offset = self.base_offset.checked_add(fields.count()?)?;
        let (key, value) = (fields.field()?, fields.field()?);
        let count = fields.count()?;
        let headers = Headers(fields);
        for _ in 0..count {
            fields.header()?;
        }
        fields.0.is_empty().then(|| Record {
            offset,
            timestamp: self.append_time.unwrap_or(timestamp),
            key,
            value,
            headers,
            encoded: &start[..start.len() - self.rest.0.len()],
        })
    }
}

impl<'a> Iterator for Records<'a> {
    type Item = Result<Record<'a>, Malformed>;

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        let error = match (self.index == self.count, self.rest.0.is_empty()) {
            (true, true) => return None,
            (true, false) | (false, true) => Malformed::Count,
            (false, false) => match self.read() {
                Some(record) => {
                    self.index += 1;
                    return Some(Ok(record));
                }
                None => Malformed::Record(self.index),
            },
        };
        (self.index, self.rest) = (self.count, Cursor(&[]));
        Some(Err(error))
    }
}

#[derive(Clone, Copy, Debug)]
struct Cursor<'a>(&'a [u8]);

impl<'a> Cursor<'a> {
    #[inline(always)]
    fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    /// Still zigzag-encoded: twice the value, or if that is negative, an odd number.
    #[inline(always)]
    fn raw_varint(&mut self) -> Option<u64> {
        let raw;
        (raw, self.0) = match self.0 {
            [low @ ..0x80, rest @ ..] => (u64::from(*low), rest),
            [low, high @ ..0x80, rest @ ..] => (u64::from(low & 0x7f) | u64::from(*high) << 7, rest),
            bytes => long_varint(bytes)?,
        };
        Some(raw)
    }

    #[inline(always)]
    fn varint(&mut self) -> Option<i64> {
        self.raw_varint().map(|raw| (raw >> 1) as i64 ^ -((raw & 1) as i64))
    }

    /// A varint that may not be negative.
    #[inline(always)]
    fn count(&mut self) -> Option<u64> {
        self.raw_varint().filter(|raw| raw & 1 == 0).map(|raw| raw >> 1)
    }

    /// A length and that many bytes. The outer `None` is an error; the inner is a null.
    #[inline(always)]
    fn field(&mut self) -> Option<Option<&'a [u8]>> {
        // Log lines are about as long as the 64 bytes at which a length needs a second byte, so a branch on that
        // would be mispredicted at every other record.
        let raw = match *self.0 {
            [low, high, ..] if low & high < 0x80 => {
                let is_wide = low >> 7;
                self.0 = &self.0[1 + usize::from(is_wide)..];
                u64::from(low & 0x7f) | u64::from(high & is_wide.wrapping_neg()) << 7
            }
            _ => self.raw_varint()?,
        };
        match raw {
            1 => Some(None),
            // Rotating puts the sign on top, where it makes a negative length too long for any slice.
            raw => self.take(usize::try_from(raw.rotate_right(1)).ok()?).map(Some),
        }
    }

    #[inline(always)]
    fn header(&mut self) -> Option<(&'a [u8], Option<&'a [u8]>)> {
        Some((self.field()??, self.field()?))
    }
}

fn long_varint(bytes: &[u8]) -> Option<(u64, &[u8])> {
    let last = bytes.iter().take(10).position(|&byte| byte < 0x80)?;
    let (encoded, rest) = bytes.split_at(last + 1);
    Some((encoded.iter().rev().fold(0, |raw, byte| raw << 7 | u64::from(byte & 0x7f)), rest))
}
