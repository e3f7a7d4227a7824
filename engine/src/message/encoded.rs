//! Field tables read in place, without allocating. An [`EncodedTable`] has been checked whole, so reading cannot fail.

use bytes::{Buf, Bytes};

use super::{Table, Value};

/// How deep tables and arrays may lie inside one another.
pub const NESTING_MAX: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    #[error("a field runs past the end of what holds it")]
    Truncated,
    #[error("unknown field type {0:#04x}")]
    Type(u8),
    #[error("tables and arrays are nested more than {NESTING_MAX} deep")]
    Nesting,
    #[error("there are bytes after the last property")]
    Trailing,
}

/// A table's entries, without the length before them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct EncodedTable<'a>(&'a [u8]);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EncodedValue<'a> {
    letter: u8,
    /// Without any length before it.
    content: &'a [u8],
}

#[inline]
pub(super) fn take<'a>(input: &mut &'a [u8], count: usize) -> Result<&'a [u8], Malformed> {
    input.split_off(..count).ok_or(Malformed::Truncated)
}

#[inline]
pub(super) fn take_short<'a>(input: &mut &'a [u8]) -> Result<&'a [u8], Malformed> {
    let length = take(input, 1)?[0];
    take(input, length.into())
}

#[inline]
pub(super) fn take_long<'a>(input: &mut &'a [u8]) -> Result<&'a [u8], Malformed> {
    let length = take(input, 4)?.get_u32();
    take(input, length as usize)
}

#[inline]
fn take_value<'a>(input: &mut &'a [u8]) -> Result<EncodedValue<'a>, Malformed> {
    let letter = take(input, 1)?[0];
    let content = match letter {
        b'V' => &[],
        b't' | b'b' | b'B' => take(input, 1)?,
        b's' | b'u' => take(input, 2)?,
        b'I' | b'i' | b'f' => take(input, 4)?,
        b'D' => take(input, 5)?,
        b'l' | b'L' | b'd' | b'T' => take(input, 8)?,
        b'S' | b'x' | b'A' | b'F' => take_long(input)?,
        _ => return Err(Malformed::Type(letter)),
    };
    Ok(EncodedValue { letter, content })
}

/// Checks the entries of a table, which are named, or of an array.
fn check(mut entries: &[u8], named: bool, depth: usize) -> Result<(), Malformed> {
    if depth > NESTING_MAX {
        return Err(Malformed::Nesting);
    }
    while !entries.is_empty() {
        if named {
            take_short(&mut entries)?;
        }
        if let EncodedValue { letter: letter @ (b'A' | b'F'), content } = take_value(&mut entries)? {
            check(content, letter == b'F', depth + 1)?;
        }
    }
    Ok(())
}

impl<'a> EncodedTable<'a> {
    pub fn parse(entries: &'a [u8]) -> Result<Self, Malformed> {
        check(entries, true, 1).map(|()| Self(entries))
    }

    pub fn as_bytes(self) -> &'a [u8] {
        self.0
    }

    pub fn iter(self) -> impl Iterator<Item = (&'a [u8], EncodedValue<'a>)> + Clone {
        let mut rest = self.0;
        std::iter::from_fn(move || Some((take_short(&mut rest).ok()?, take_value(&mut rest).ok()?)))
    }

    /// The first entry of that name.
    pub fn get(self, name: impl AsRef<[u8]>) -> Option<EncodedValue<'a>> {
        self.iter().find(|entry| entry.0 == name.as_ref()).map(|entry| entry.1)
    }

    pub fn to_table(self) -> Table {
        self.iter().map(|(name, value)| (name, value.to_value())).collect()
    }
}

impl<'a> EncodedValue<'a> {
    /// Its type, as RabbitMQ letters them.
    pub fn letter(self) -> u8 {
        self.letter
    }

    /// Its bytes, without the type or a length.
    pub fn content(self) -> &'a [u8] {
        self.content
    }

    pub fn as_text(self) -> Option<&'a [u8]> {
        (self.letter == b'S').then_some(self.content)
    }

    pub fn as_table(self) -> Option<EncodedTable<'a>> {
        (self.letter == b'F').then_some(EncodedTable(self.content))
    }

    pub fn as_array(self) -> Option<impl Iterator<Item = Self> + Clone> {
        let mut rest = self.content;
        (self.letter == b'A').then(|| std::iter::from_fn(move || take_value(&mut rest).ok()))
    }

    /// Allocates only for strings, arrays and tables.
    pub fn to_value(self) -> Value {
        let mut content = self.content;
        match self.letter {
            b't' => Value::Bool(content.get_u8() != 0),
            b'b' => Value::I8(content.get_i8()),
            b'B' => Value::U8(content.get_u8()),
            b's' => Value::I16(content.get_i16()),
            b'u' => Value::U16(content.get_u16()),
            b'I' => Value::I32(content.get_i32()),
            b'i' => Value::U32(content.get_u32()),
            b'l' | b'L' => Value::I64(content.get_i64()),
            b'f' => Value::F32(content.get_f32()),
            b'd' => Value::F64(content.get_f64()),
            b'D' => Value::Decimal { scale: content.get_u8(), digits: content.get_u32() },
            b'T' => Value::Timestamp(content.get_u64()),
            b'S' => Value::text(content),
            b'x' => Value::Bytes(Bytes::copy_from_slice(content)),
            b'A' => Value::Array(self.as_array().into_iter().flatten().map(Self::to_value).collect()),
            b'F' => Value::Table(EncodedTable(content).to_table()),
            _ => Value::Void,
        }
    }
}
