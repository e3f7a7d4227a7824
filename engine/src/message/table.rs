//! AMQP field tables as values. Order, repeated names, integer widths and names that are not UTF-8 are all kept.

use bytes::{BufMut, Bytes};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{EncodedTable, Malformed};

/// The most that a short string holds: a name, a routing key, or most properties.
pub const SHORT_BYTES_MAX: usize = 255;

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Bool(bool),
    I8(i8),
    U8(u8),
    I16(i16),
    U16(u16),
    I32(i32),
    U32(u32),
    I64(i64),
    F32(f32),
    F64(f64),
    Decimal {
        scale: u8,
        digits: u32,
    },
    /// A long string, which need not be UTF-8.
    Text(Bytes),
    Bytes(Bytes),
    /// In seconds.
    Timestamp(u64),
    Array(Vec<Value>),
    Table(Table),
    Void,
}

/// Adding a name of more than [`SHORT_BYTES_MAX`] bytes panics.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Table(Vec<(Bytes, Value)>);

pub(super) fn put_short(out: &mut Vec<u8>, bytes: &[u8]) {
    out.push(u8::try_from(bytes.len()).expect("a short string holds at most 255 bytes"));
    out.extend_from_slice(bytes);
}

/// Writes something after its length.
pub(super) fn put_long(out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
    out.put_u32(0);
    let start = out.len();
    write(out);
    let length = (out.len() - start) as u32;
    out[start - 4..start].copy_from_slice(&length.to_be_bytes());
}

impl Value {
    pub fn text(text: impl AsRef<[u8]>) -> Self {
        Self::Text(Bytes::copy_from_slice(text.as_ref()))
    }

    pub fn as_text(&self) -> Option<&[u8]> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    pub fn as_str(&self) -> Option<&str> {
        str::from_utf8(self.as_text()?).ok()
    }

    pub fn as_bool(&self) -> Option<bool> {
        if let Self::Bool(flag) = self { Some(*flag) } else { None }
    }

    /// An integer of any width.
    pub fn as_integer(&self) -> Option<i64> {
        match *self {
            Self::I8(number) => Some(number.into()),
            Self::U8(number) => Some(number.into()),
            Self::I16(number) => Some(number.into()),
            Self::U16(number) => Some(number.into()),
            Self::I32(number) => Some(number.into()),
            Self::U32(number) => Some(number.into()),
            Self::I64(number) => Some(number),
            _ => None,
        }
    }

    /// Its type's letter, and the name that RabbitMQ's errors give that type.
    pub fn kind(&self) -> (u8, &'static str) {
        match self {
            Self::Bool(_) => (b't', "bool"),
            Self::I8(_) => (b'b', "byte"),
            Self::U8(_) => (b'B', "unsignedbyte"),
            Self::I16(_) => (b's', "short"),
            Self::U16(_) => (b'u', "unsignedshort"),
            Self::I32(_) => (b'I', "signedint"),
            Self::U32(_) => (b'i', "unsignedint"),
            Self::I64(_) => (b'l', "long"),
            Self::F32(_) => (b'f', "float"),
            Self::F64(_) => (b'd', "double"),
            Self::Decimal { .. } => (b'D', "decimal"),
            Self::Text(_) => (b'S', "longstr"),
            Self::Bytes(_) => (b'x', "binary"),
            Self::Timestamp(_) => (b'T', "timestamp"),
            Self::Array(_) => (b'A', "array"),
            Self::Table(_) => (b'F', "table"),
            Self::Void => (b'V', "void"),
        }
    }

    /// Writes its type's letter, and then itself.
    fn encode(&self, out: &mut Vec<u8>) {
        out.push(self.kind().0);
        match self {
            Self::Bool(flag) => out.push((*flag).into()),
            Self::I8(number) => out.put_i8(*number),
            Self::U8(number) => out.put_u8(*number),
            Self::I16(number) => out.put_i16(*number),
            Self::U16(number) => out.put_u16(*number),
            Self::I32(number) => out.put_i32(*number),
            Self::U32(number) => out.put_u32(*number),
            Self::I64(number) => out.put_i64(*number),
            Self::F32(number) => out.put_f32(*number),
            Self::F64(number) => out.put_f64(*number),
            Self::Decimal { scale, digits } => {
                out.push(*scale);
                out.put_u32(*digits);
            }
            Self::Text(bytes) | Self::Bytes(bytes) => put_long(out, |out| out.extend_from_slice(bytes)),
            Self::Timestamp(seconds) => out.put_u64(*seconds),
            Self::Array(items) => put_long(out, |out| items.iter().for_each(|item| item.encode(out))),
            Self::Table(table) => put_long(out, |out| table.encode_entries(out)),
            Self::Void => {}
        }
    }
}

/// For errors, and for readers that know only strings.
impl std::fmt::Display for Value {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match (self, self.as_integer()) {
            (_, Some(number)) => number.fmt(out),
            (Self::Bool(flag), _) => flag.fmt(out),
            (Self::F32(number), _) => number.fmt(out),
            (Self::F64(number), _) => number.fmt(out),
            (Self::Timestamp(seconds), _) => seconds.fmt(out),
            (Self::Decimal { scale, digits }, _) => write!(out, "{}e-{scale}", *digits as i32),
            (Self::Text(bytes) | Self::Bytes(bytes), _) => String::from_utf8_lossy(bytes).fmt(out),
            _ => write!(out, "({})", self.kind().1),
        }
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::text(text)
    }
}

impl From<i64> for Value {
    fn from(number: i64) -> Self {
        Self::I64(number)
    }
}

impl From<bool> for Value {
    fn from(flag: bool) -> Self {
        Self::Bool(flag)
    }
}

impl Table {
    /// Reads entries that have no length before them, as in an AMQPLAIN response.
    pub fn decode_entries(entries: &[u8]) -> Result<Self, Malformed> {
        EncodedTable::parse(entries).map(EncodedTable::to_table)
    }

    pub fn encode_entries(&self, out: &mut Vec<u8>) {
        for (name, value) in self.iter() {
            put_short(out, name);
            value.encode(out);
        }
    }

    /// Its entries, encoded.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut entries = Vec::new();
        self.encode_entries(&mut entries);
        entries
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&[u8], &Value)> {
        self.0.iter().map(|(name, value)| (&**name, value))
    }

    /// The first entry of that name.
    pub fn get(&self, name: impl AsRef<[u8]>) -> Option<&Value> {
        self.iter().find(|entry| entry.0 == name.as_ref()).map(|entry| entry.1)
    }

    /// Adds an entry at the end, even if there is one of that name.
    pub fn push(&mut self, name: impl AsRef<[u8]>, value: impl Into<Value>) {
        assert!(name.as_ref().len() <= SHORT_BYTES_MAX, "a field's name is a short string");
        self.0.push((Bytes::copy_from_slice(name.as_ref()), value.into()));
    }

    /// Adds an entry at the end, in place of any of that name.
    pub fn set(&mut self, name: impl AsRef<[u8]>, value: impl Into<Value>) {
        self.remove(&name);
        self.push(name, value);
    }

    /// Removes every entry of that name.
    pub fn remove(&mut self, name: impl AsRef<[u8]>) {
        self.0.retain(|entry| entry.0 != name.as_ref());
    }
}

impl<Name: AsRef<[u8]>> Extend<(Name, Value)> for Table {
    fn extend<Entries: IntoIterator<Item = (Name, Value)>>(&mut self, entries: Entries) {
        entries.into_iter().for_each(|(name, value)| self.push(name, value));
    }
}

impl<Name: AsRef<[u8]>> FromIterator<(Name, Value)> for Table {
    fn from_iter<Entries: IntoIterator<Item = (Name, Value)>>(entries: Entries) -> Self {
        let mut table = Self::default();
        table.extend(entries);
        table
    }
}

impl Serialize for Table {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&self.to_bytes())
    }
}

impl<'de> Deserialize<'de> for Table {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::decode_entries(&Bytes::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}
