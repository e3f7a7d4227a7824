//! The bytes of a frame and of the entries in it.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::disk::{BLOCK, Buffer};
use crate::log::LogId;

const MAGIC: u64 = u64::from_le_bytes(*b"MRFRAME1");
const HEADER_BYTES: usize = 40;

/// A segment grew. The entry's payload is its last bytes; any before those were synced in the segment itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Append {
    pub log: LogId,
    /// The segment's base offset.
    pub base: u64,
    pub size: u64,
    pub end_offset: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Entry {
    Append(Append),
    /// The payload is the log's [`crate::log::Image`].
    Image(LogId),
    /// The log's records below `offset` are deleted.
    Start {
        log: LogId,
        offset: u64,
    },
    /// The payload is what has changed in the log's [`crate::log::Ledger`].
    Note(LogId),
}

/// Ties a frame to its run, file and position, so that it is valid nowhere else.
#[derive(Clone, Copy, Debug)]
pub struct Seed {
    pub salt: u64,
    pub shard: u32,
    pub side: usize,
    pub position: u64,
}

impl Seed {
    pub(super) fn of_witness(salt: u64, shard: u32) -> Self {
        Self { salt, shard, side: 2, position: 0 }
    }

    /// A seed for this place under which `file` has an intact header there, for when the manifest is lost.
    /// A CRC keeps 32 bits of the salt, so the salt found this way serves for every frame of the run.
    pub fn fitted_to(self, file: &[u8]) -> Option<Self> {
        const POLYNOMIAL: u32 = 0x82f6_3b78;
        let header = file.get(self.position as usize..)?.first_chunk::<HEADER_BYTES>()?;
        let stored = u32::from_le_bytes(*header.strip_prefix(&MAGIC.to_le_bytes())?.last_chunk()?);
        // The difference is the CRC of the salt followed by zeros. Running the register backwards undoes it.
        let difference = stored ^ Self { salt: 0, ..self }.checksum(header);
        let back = |crc: u32, _| if crc >> 31 == 1 { (crc ^ POLYNOMIAL) << 1 | 1 } else { crc << 1 };
        Some(Self { salt: (0..8 * (4 * 8 + HEADER_BYTES - 4)).fold(difference, back).into(), ..self })
    }

    fn checksum(&self, header: &[u8]) -> u32 {
        let mut digest = crc_fast::Digest::new(crc_fast::CrcAlgorithm::Crc32Iscsi);
        let place = [self.salt, self.shard.into(), self.side as u64, self.position];
        digest.update(place.map(u64::to_le_bytes).as_flattened());
        digest.update(&header[..HEADER_BYTES - 4]);
        digest.finalize() as u32
    }
}

/// A frame's checksum keeps up with it in steps of this, while the bytes are still in the processor's cache.
const SUMMED_BYTES: usize = 32 << 10;

pub struct FrameBuilder {
    bytes: Buffer,
    /// Of the body up to `summed`.
    digest: crc_fast::Digest,
    summed: usize,
}

impl FrameBuilder {
    pub fn with_capacity(bytes: usize) -> Self {
        let mut buffer = Buffer::with_capacity(HEADER_BYTES + bytes);
        buffer.extend_from_slice(&[0; HEADER_BYTES]);
        Self { bytes: buffer, digest: crc_fast::Digest::new(crc_fast::CrcAlgorithm::Crc32Iscsi), summed: HEADER_BYTES }
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.len() == HEADER_BYTES
    }

    /// The room that the frame will take in its file.
    pub fn size(&self) -> u64 {
        (self.bytes.len() as u64).next_multiple_of(BLOCK)
    }

    pub fn push<'a>(&mut self, entry: Entry, length: usize, payload: impl IntoIterator<Item = &'a [u8]>) {
        let mut head = [0; 64];
        self.bytes
            .extend_from_slice(postcard::to_slice(&(entry, length), &mut head).expect("an entry's head is short"));
        let end = self.bytes.len() + length;
        payload.into_iter().for_each(|part| self.bytes.extend_from_slice(part));
        assert_eq!(self.bytes.len(), end, "a payload has the length that its entry declares");
        if end - self.summed >= SUMMED_BYTES {
            self.sum();
        }
    }

    fn sum(&mut self) {
        self.digest.update(&self.bytes[self.summed..]);
        self.summed = self.bytes.len();
    }

    pub fn finish(mut self, seed: Seed, sequence: u64, oldest: u64) -> Bytes {
        self.sum();
        let (header, body) = self.bytes.split_at_mut(HEADER_BYTES);
        let words = [MAGIC, sequence, oldest, body.len() as u64, self.digest.finalize()];
        header.copy_from_slice(words.map(u64::to_le_bytes).as_flattened());
        let checksum = seed.checksum(header);
        header[HEADER_BYTES - 4..].copy_from_slice(&checksum.to_le_bytes());
        self.bytes.pad();
        self.bytes.freeze()
    }
}

/// A frame whose header is intact.
#[derive(Clone, Debug)]
pub struct Frame {
    pub seed: Seed,
    pub sequence: u64,
    /// The first commit that recovery still needs.
    pub oldest: u64,
    /// `None` if the body is torn, damaged or partly overwritten.
    pub body: Option<Bytes>,
}

impl Frame {
    /// The frame at the seed's position in `file`.
    pub fn parse(file: &Bytes, seed: Seed) -> Option<Self> {
        let start = seed.position as usize + HEADER_BYTES;
        let header = file.get(seed.position as usize..start)?;
        let word = |index: usize| u64::from_le_bytes(header.as_chunks().0[index]);
        if word(0) != MAGIC || (word(4) >> 32) as u32 != seed.checksum(header) {
            return None;
        }
        let body = file[start..].get(..word(3) as usize).filter(|body| crc_fast::crc32_iscsi(body) == word(4) as u32);
        Some(Self { seed, sequence: word(1), oldest: word(2), body: body.map(|body| file.slice_ref(body)) })
    }

    /// Every frame from the seed's position on, whatever lies between them.
    pub fn all(file: &Bytes, mut seed: Seed) -> Vec<Self> {
        let mut frames = Vec::new();
        while seed.position < file.len() as u64 {
            let frame = Self::parse(file, seed);
            seed.position = frame.as_ref().map_or(seed.position + BLOCK, Self::end);
            frames.extend(frame);
        }
        frames
    }

    /// Where the next frame may start. Nothing is known of a damaged frame past its first block.
    pub fn end(&self) -> u64 {
        self.seed.position
            + (HEADER_BYTES + self.body.as_ref().map_or(0, Bytes::len)).next_multiple_of(BLOCK as usize) as u64
    }

    /// Each entry with its payload, or `None` if the frame is damaged.
    pub fn entries(&self) -> Option<Vec<(Entry, Bytes)>> {
        let body = self.body.as_ref()?;
        let (mut rest, mut entries) = (&body[..], Vec::new());
        while !rest.is_empty() {
            let ((entry, length), after) = postcard::take_from_bytes::<(Entry, usize)>(rest).ok()?;
            let (payload, after) = after.split_at_checked(length)?;
            entries.push((entry, body.slice_ref(payload)));
            rest = after;
        }
        Some(entries)
    }
}
