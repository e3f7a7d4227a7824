//! The types of a method's fields. Each has a function of its name on the reader and on the writer.

use bytes::BytesMut;

pub struct Reader<'a> {
    pub rest: &'a [u8],
    /// Bits in a row share an octet. This is what is left of it, under a 1 that marks the end.
    bits: u16,
}

pub struct Writer<'a> {
    out: &'a mut BytesMut,
    /// The next bit of the last octet, or 0 if a bit must begin a new one.
    mask: u8,
}

macro_rules! integers {
    ($($name:ident)*) => {
        impl Reader<'_> {$(
            #[inline]
            pub fn $name(&mut self) -> Option<$name> {
                let (bytes, rest) = self.rest.split_first_chunk()?;
                *self = Self::new(rest);
                Some($name::from_be_bytes(*bytes))
            }
        )*}

        impl Writer<'_> {$(
            #[inline]
            pub fn $name(&mut self, value: $name) {
                self.out.extend_from_slice(&value.to_be_bytes());
                self.mask = 0;
            }
        )*}
    };
}

integers!(u8 u16 u32 u64);

impl<'a> Reader<'a> {
    #[inline]
    pub fn new(rest: &'a [u8]) -> Self {
        Self { rest, bits: 0 }
    }

    #[inline]
    pub fn bit(&mut self) -> Option<bool> {
        let bits = if self.bits > 1 { self.bits } else { u16::from(self.u8()?) | 0x100 };
        self.bits = bits >> 1;
        Some(bits & 1 == 1)
    }

    #[inline]
    pub fn short(&mut self) -> Option<&'a [u8]> {
        let size = self.u8()?;
        self.rest.split_off(..size.into())
    }

    #[inline]
    pub fn long(&mut self) -> Option<&'a [u8]> {
        let size = self.u32()?;
        self.rest.split_off(..size as usize)
    }
}

impl<'a> Writer<'a> {
    #[inline]
    pub fn new(out: &'a mut BytesMut) -> Self {
        Self { out, mask: 0 }
    }

    #[inline]
    pub fn bit(&mut self, value: bool) {
        if self.mask == 0 {
            self.u8(0);
            self.mask = 1;
        }
        if value && let Some(last) = self.out.last_mut() {
            *last |= self.mask;
        }
        self.mask <<= 1;
    }

    /// Cuts what does not fit in 255 bytes.
    #[inline]
    pub fn short(&mut self, value: &[u8]) {
        let size = u8::try_from(value.len()).unwrap_or(u8::MAX);
        self.u8(size);
        self.out.extend_from_slice(&value[..size.into()]);
    }

    #[inline]
    pub fn long(&mut self, value: &[u8]) {
        self.u32(value.len() as u32);
        self.out.extend_from_slice(value);
    }
}
