//! The four codecs, each in the framing that Kafka's clients use. Every expansion has a limit.

use std::cell::RefCell;
use std::fmt;
use std::io::{self, Read, Write};

use serde::{Deserialize, Serialize};
use zstd::zstd_safe::{CCtx, DCtx, InBuffer, OutBuffer, ResetDirective};

use super::Malformed;

/// The most that one batch's records may take once decompressed.
pub const EXPANDED_BYTES_MAX: usize = 128 << 20;

/// What the Java client's snappy library puts before its blocks. librdkafka sends one bare block instead.
const XERIAL_HEADER: &[u8; 16] = b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01";
const XERIAL_BLOCK_BYTES: usize = 32 << 10;

thread_local! {
    // Setting up a context costs more than a small batch does.
    static ZSTD_DECODER: RefCell<DCtx<'static>> = RefCell::new(DCtx::create());
    static ZSTD_ENCODER: RefCell<CCtx<'static>> = RefCell::new(CCtx::create());
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Codec {
    #[default]
    None,
    Gzip,
    Snappy,
    Lz4,
    Zstd,
}

impl Codec {
    /// In the order of their ids.
    pub const ALL: [Self; 5] = [Self::None, Self::Gzip, Self::Snappy, Self::Lz4, Self::Zstd];

    pub fn name(self) -> &'static str {
        ["none", "gzip", "snappy", "lz4", "zstd"][self as usize]
    }

    /// The plain form of `body`: itself, or at most `limit` bytes in `scratch`.
    pub(super) fn expand<'a>(
        self,
        body: &'a [u8],
        scratch: &'a mut Vec<u8>,
        limit: usize,
    ) -> Result<&'a [u8], Malformed> {
        scratch.clear();
        let room = limit as u64 + 1;
        let fits = |length: usize| length <= limit;
        let outcome = match self {
            Self::None => return Ok(body),
            Self::Gzip => flate2::bufread::MultiGzDecoder::new(body).take(room).read_to_end(scratch).map(fits),
            Self::Lz4 => lz4_flex::frame::FrameDecoder::new(body).take(room).read_to_end(scratch).map(fits),
            Self::Snappy => expand_snappy(body, scratch, limit),
            Self::Zstd => expand_zstd(body, scratch, limit),
        };
        match outcome {
            Ok(true) => Ok(scratch),
            Ok(false) => Err(Malformed::Expands(limit)),
            Err(error) => Err(Malformed::Compression(self, error.to_string())),
        }
    }

    /// Appends the compressed form of `plain` to `out`. Only gzip and zstd have levels.
    pub(super) fn compress(self, plain: &[u8], level: Option<i32>, out: &mut Vec<u8>) {
        self.try_compress(plain, level, out).expect("compressing into memory cannot fail");
    }

    fn try_compress(self, plain: &[u8], level: Option<i32>, out: &mut Vec<u8>) -> io::Result<()> {
        match self {
            Self::None => out.extend_from_slice(plain),
            Self::Gzip => {
                let level = level.and_then(|level| level.try_into().ok()).map(flate2::Compression::new);
                let mut encoder = flate2::write::GzEncoder::new(out, level.unwrap_or_default());
                encoder.write_all(plain)?;
                encoder.finish()?;
            }
            Self::Snappy => {
                out.extend_from_slice(XERIAL_HEADER);
                let mut encoder = snap::raw::Encoder::new();
                for block in plain.chunks(XERIAL_BLOCK_BYTES) {
                    let packed = encoder.compress_vec(block)?;
                    out.extend_from_slice(&(packed.len() as u32).to_be_bytes());
                    out.extend_from_slice(&packed);
                }
            }
            Self::Lz4 => {
                let blocks = lz4_flex::frame::FrameInfo::new().block_size(lz4_flex::frame::BlockSize::Max64KB);
                let mut encoder = lz4_flex::frame::FrameEncoder::with_frame_info(blocks, out);
                encoder.write_all(plain)?;
                encoder.finish()?;
            }
            Self::Zstd => {
                out.reserve(zstd::zstd_safe::compress_bound(plain.len()));
                let mut end = io::Cursor::new(out);
                end.set_position(end.get_ref().len() as u64);
                let level = level.unwrap_or(zstd::DEFAULT_COMPRESSION_LEVEL);
                ZSTD_ENCODER.with_borrow_mut(|encoder| encoder.compress(&mut end, plain, level)).map_err(zstd_error)?;
            }
        }
        Ok(())
    }
}

impl fmt::Display for Codec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl std::str::FromStr for Codec {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        Self::ALL.into_iter().find(|codec| codec.name() == name).ok_or("expected none, gzip, snappy, lz4 or zstd")
    }
}

/// False if the output would pass `limit`.
fn expand_snappy(body: &[u8], out: &mut Vec<u8>, limit: usize) -> io::Result<bool> {
    let mut expand_block = |block: &[u8]| {
        let (start, length) = (out.len(), snap::raw::decompress_len(block)?);
        // Snappy's densest element makes 64 bytes of 3, so a greater claim is false and earns no memory.
        if length > block.len() * 22 {
            return Err(io::Error::other("a block claims an impossible length"));
        }
        if start + length > limit {
            return Ok(false);
        }
        out.resize(start + length, 0);
        snap::raw::Decoder::new().decompress(block, &mut out[start..])?;
        Ok(true)
    };
    let Some(mut rest) = body.get(XERIAL_HEADER.len()..).filter(|_| body.starts_with(&XERIAL_HEADER[..8])) else {
        return expand_block(body);
    };
    while !rest.is_empty() {
        let (length, blocks) = rest.split_first_chunk().ok_or(io::ErrorKind::UnexpectedEof)?;
        let (block, blocks) =
            blocks.split_at_checked(u32::from_be_bytes(*length) as usize).ok_or(io::ErrorKind::UnexpectedEof)?;
        if !expand_block(block)? {
            return Ok(false);
        }
        rest = blocks;
    }
    Ok(true)
}

/// False if the output would pass `limit`.
fn expand_zstd(body: &[u8], out: &mut Vec<u8>, limit: usize) -> io::Result<bool> {
    ZSTD_DECODER.with_borrow_mut(|decoder| {
        // Decoding in one call needs no window buffer and no copy out of it, but needs room for everything.
        out.reserve((body.len() * 16).min(limit));
        if let Ok(length) = decoder.decompress(out, body) {
            return Ok(length <= limit);
        }
        out.clear();
        decoder.reset(ResetDirective::SessionOnly).map_err(zstd_error)?;
        let mut input = InBuffer::around(body);
        while out.len() <= limit {
            out.reserve_exact(out.len().max(1 << 16).min(limit + 1 - out.len()));
            let length = out.len();
            let wanted = decoder.decompress_stream(&mut OutBuffer::around_pos(out, length), &mut input);
            match (wanted.map_err(zstd_error)?, input.pos() == body.len()) {
                (0, true) => return Ok(out.len() <= limit),
                (_, true) if out.len() < out.capacity() => return Err(io::ErrorKind::UnexpectedEof.into()),
                _ => {}
            }
        }
        Ok(false)
    })
}

fn zstd_error(code: usize) -> io::Error {
    io::Error::other(zstd::zstd_safe::get_error_name(code))
}
