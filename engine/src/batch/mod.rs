//! Record batches in Kafka's v2 format: what producers send, segments hold and consumers receive.
//!
//! Nothing here panics on bytes from outside, and no allocation is sized by a length that the input merely claims.

mod build;
mod codec;
mod header;
mod marker;
mod record;
mod validate;

pub use build::{Builder, fillers};
pub use codec::{Codec, EXPANDED_BYTES_MAX};
pub use header::{HEADER_BYTES, Header, Producer};
pub use marker::{Marker, Outcome, Owner};
pub use record::{Headers, Record, Records};
pub use validate::{Invalid, Rules, Valid, validate};

/// Why some bytes are not a record batch.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    #[error("the batch is cut short")]
    Truncated,
    #[error("the batch's length is less than a header's")]
    Length,
    #[error("message format {0} is not supported; only format 2 is")]
    Magic(i8),
    #[error("checksum mismatch")]
    Checksum,
    #[error("unknown compression codec {0}")]
    UnknownCodec(u8),
    #[error("the {0} data is damaged: {1}")]
    Compression(Codec, String),
    #[error("the batch expands to more than {0} bytes")]
    Expands(usize),
    #[error("record {0} is malformed")]
    Record(u32),
    #[error("the batch does not hold the number of records that it declares")]
    Count,
}

/// One whole batch. Its framing has been checked; its checksum and records have not.
#[derive(Clone, Copy, Debug)]
pub struct Batch<'a> {
    pub header: Header,
    bytes: &'a [u8],
}

impl<'a> Batch<'a> {
    /// The batch at the front of `bytes`.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Malformed> {
        let header = Header::parse(bytes)?;
        let bytes = bytes.get(..header.size()).ok_or(Malformed::Truncated)?;
        Ok(Self { header, bytes })
    }

    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// The records as stored, which may be compressed.
    pub fn body(&self) -> &'a [u8] {
        &self.bytes[HEADER_BYTES..]
    }

    /// The checksum leaves out the base offset, length and leader epoch: check those against the neighbours.
    pub fn verify(&self) -> Result<(), Malformed> {
        let found = crc_fast::crc32_iscsi(&self.bytes[header::CHECKED_FROM..]);
        if found == self.header.checksum() { Ok(()) } else { Err(Malformed::Checksum) }
    }

    /// The records, decompressed into `scratch` if need be.
    pub fn records<'b>(&self, scratch: &'b mut Vec<u8>) -> Result<Records<'b>, Malformed>
    where
        'a: 'b,
    {
        let plain = self.header.codec()?.expand(self.body(), scratch, EXPANDED_BYTES_MAX)?;
        Ok(Records::new(&self.header, plain))
    }
}

/// The batches that lie back to back in `bytes`. An error is the last item.
pub fn batches(mut bytes: &[u8]) -> impl Iterator<Item = Result<Batch<'_>, Malformed>> {
    std::iter::from_fn(move || {
        if bytes.is_empty() {
            return None;
        }
        let batch = Batch::parse(bytes);
        bytes = batch.as_ref().map_or(&[], |batch| &bytes[batch.bytes.len()..]);
        Some(batch)
    })
}
