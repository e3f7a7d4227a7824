//! A message's properties, read in place, and messages made from others by changing them.

use bytes::{Buf, BufMut};

use super::encoded::{take, take_long, take_short};
use super::table::{put_long, put_short};
use super::{EncodedTable, EncodedValue, Malformed, Message, Parts, Table, Value};

/// The longest time to live, or to stay unused: ten years.
pub const EXPIRY_MS_MAX: u64 = 315_360_000_000;

/// Well formed, but refused with 406. The wording is RabbitMQ's.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unacceptable {
    #[error("invalid expiration '{0}': {1}")]
    Expiration(String, &'static str),
    #[error("invalid message: {{unacceptable_type_in_header,\"{0}\",{1}}}")]
    Header(&'static str, &'static str),
}

/// The strings are short ones: encoding panics if one has been given more than 255 bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Properties<'a> {
    pub content_type: Option<&'a [u8]>,
    pub content_encoding: Option<&'a [u8]>,
    pub headers: Option<EncodedTable<'a>>,
    pub delivery_mode: Option<u8>,
    pub priority: Option<u8>,
    pub correlation_id: Option<&'a [u8]>,
    pub reply_to: Option<&'a [u8]>,
    pub expiration: Option<&'a [u8]>,
    pub message_id: Option<&'a [u8]>,
    /// In seconds.
    pub timestamp: Option<u64>,
    /// AMQP's `type`.
    pub kind: Option<&'a [u8]>,
    pub user_id: Option<&'a [u8]>,
    pub app_id: Option<&'a [u8]>,
    pub cluster_id: Option<&'a [u8]>,
}

/// Properties come in a fixed order, each one there only if the next flag from the top is set.
struct Reader<'a> {
    flags: u16,
    rest: &'a [u8],
}

impl<'a> Reader<'a> {
    #[inline(always)]
    fn next<T>(&mut self, read: impl FnOnce(&mut &'a [u8]) -> Result<T, Malformed>) -> Result<Option<T>, Malformed> {
        let present = self.flags & 0x8000 != 0;
        self.flags <<= 1;
        present.then(|| read(&mut self.rest)).transpose()
    }
}

struct Writer<'a> {
    flags: u16,
    out: &'a mut Vec<u8>,
}

impl Writer<'_> {
    fn next<T>(&mut self, property: Option<T>, write: impl FnOnce(&mut Vec<u8>, T)) {
        self.flags = self.flags << 1 | u16::from(property.is_some());
        if let Some(property) = property {
            write(self.out, property);
        }
    }
}

impl<'a> Properties<'a> {
    /// Checks and reads the property flags and list of a content header.
    #[inline]
    pub fn parse(mut encoded: &'a [u8]) -> Result<Self, Malformed> {
        let mut list = Reader { flags: take(&mut encoded, 2)?.get_u16(), rest: encoded };
        let octet = |rest: &mut &[u8]| Ok(take(rest, 1)?[0]);
        let properties = Self {
            content_type: list.next(take_short)?,
            content_encoding: list.next(take_short)?,
            headers: list.next(|rest| EncodedTable::parse(take_long(rest)?))?,
            delivery_mode: list.next(octet)?,
            priority: list.next(octet)?,
            correlation_id: list.next(take_short)?,
            reply_to: list.next(take_short)?,
            expiration: list.next(take_short)?,
            message_id: list.next(take_short)?,
            timestamp: list.next(|rest| Ok(take(rest, 8)?.get_u64()))?,
            kind: list.next(take_short)?,
            user_id: list.next(take_short)?,
            app_id: list.next(take_short)?,
            cluster_id: list.next(take_short)?,
        };
        if list.rest.is_empty() { Ok(properties) } else { Err(Malformed::Trailing) }
    }

    pub fn encode(&self, out: &mut Vec<u8>) {
        self.encode_around(out, self.headers.map(|table| move |out: &mut Vec<u8>| out.put_slice(table.as_bytes())));
    }

    /// Encodes them with `headers` in place of their own.
    pub fn encode_with(&self, headers: &Table, out: &mut Vec<u8>) {
        self.encode_around(out, Some(|out: &mut Vec<u8>| headers.encode_entries(out)));
    }

    pub(super) fn encode_around(&self, out: &mut Vec<u8>, headers: Option<impl FnOnce(&mut Vec<u8>)>) {
        let start = out.len();
        out.put_u16(0);
        let mut list = Writer { flags: 0, out };
        list.next(self.content_type, put_short);
        list.next(self.content_encoding, put_short);
        list.next(headers, put_long);
        list.next(self.delivery_mode, Vec::push);
        list.next(self.priority, Vec::push);
        for text in [self.correlation_id, self.reply_to, self.expiration, self.message_id] {
            list.next(text, put_short);
        }
        list.next(self.timestamp, Vec::put_u64);
        for text in [self.kind, self.user_id, self.app_id, self.cluster_id] {
            list.next(text, put_short);
        }
        let flags = list.flags << 2;
        out[start..start + 2].copy_from_slice(&flags.to_be_bytes());
    }

    #[inline]
    pub fn header(&self, name: impl AsRef<[u8]>) -> Option<EncodedValue<'a>> {
        self.headers?.get(name)
    }

    /// A copy of the headers, to change.
    pub fn header_table(&self) -> Table {
        self.headers.unwrap_or_default().to_table()
    }

    pub fn is_persistent(&self) -> bool {
        self.delivery_mode == Some(2)
    }

    #[inline]
    pub fn expiration_ms(&self) -> Result<Option<u64>, Unacceptable> {
        let Some(text) = self.expiration else { return Ok(None) };
        let fault = match str::from_utf8(text).ok().and_then(|text| text.parse::<i128>().ok()) {
            None => "no_integer",
            Some(..0) => "value_negative",
            Some(ms) if ms > EXPIRY_MS_MAX.into() => "value_too_large",
            Some(ms) => return Ok(Some(ms as u64)),
        };
        Err(Unacceptable::Expiration(String::from_utf8_lossy(text).into(), fault))
    }

    /// What a publisher's message must pass: its expiration is a time, and `CC` and `BCC` are arrays.
    #[inline]
    pub fn check(&self) -> Result<(), Unacceptable> {
        self.expiration_ms()?;
        for (name, value) in self.headers.unwrap_or_default().iter() {
            let name = match name {
                b"CC" => "CC",
                b"BCC" => "BCC",
                _ => continue,
            };
            if value.as_array().is_none() {
                return Err(Unacceptable::Header(name, value.to_value().kind().1));
            }
        }
        Ok(())
    }

    /// The further routing keys in a header, `CC` or `BCC`. What could not be a routing key is passed over.
    pub fn copy_keys(&self, header: &str) -> impl Iterator<Item = &'a [u8]> + Clone + use<'a> {
        let items = self.header(header).and_then(EncodedValue::as_array).into_iter().flatten();
        items.filter_map(EncodedValue::as_text).filter(|key| key.len() <= super::SHORT_BYTES_MAX)
    }
}

impl Message {
    /// The properties, which were checked when the message came in.
    pub fn properties(&self) -> Properties<'_> {
        Properties::parse(self.parts().properties).unwrap_or_default()
    }

    /// A copy with this header, in place of any of that name.
    pub fn with_header(&self, name: &str, value: Value) -> Self {
        let properties = self.properties();
        let mut headers = properties.header_table();
        headers.set(name, value);
        Self::rebuilt(self.parts(), &properties, &headers)
    }

    /// A copy of `parts` with other properties, and other headers in those.
    pub fn rebuilt(parts: Parts<'_>, properties: &Properties<'_>, headers: &Table) -> Self {
        let mut encoded = Vec::with_capacity(parts.properties.len() + 64);
        properties.encode_with(headers, &mut encoded);
        Self::copy_of(Parts { properties: &encoded, ..parts })
    }
}
