//! What the targets share: valid inputs made from the fuzzer's bytes, and edits to them.

use libfuzzer_sys::arbitrary::{Result, Unstructured};
use millrun_engine::batch::{Builder, Codec, Header, Producer};

/// Some bytes, as many as the input says.
pub fn some<'a>(input: &mut Unstructured<'a>, most: usize) -> Result<&'a [u8]> {
    let count = input.int_in_range(0..=most)?;
    input.bytes(count.min(input.len()))
}

/// A valid batch that starts at `offset`.
pub fn batch(input: &mut Unstructured<'_>, codec: Codec, offset: u64) -> Result<Vec<u8>> {
    let (mut builder, mut bytes) = (Builder::default(), Vec::new());
    for _ in 0..input.int_in_range(1..=4)? {
        let (timestamp, key, value) = (input.arbitrary()?, some(input, 8)?, some(input, 200)?);
        let headers = [(key, None), (b"name", Some(key))];
        builder.push(timestamp, Some(key).filter(|key| !key.is_empty()), Some(value), &headers[..value.len() % 3]);
    }
    builder.finish(codec, input.arbitrary::<bool>()?.then_some(Producer { id: 1, epoch: 0, sequence: 0 }), &mut bytes);
    bytes[..8].copy_from_slice(&offset.to_be_bytes());
    Ok(bytes)
}

/// Overwrites, inserts and removes bytes. Returns whether anything changed.
pub fn edit(input: &mut Unstructured<'_>, bytes: &mut Vec<u8>) -> Result<bool> {
    let before = bytes.clone();
    for _ in 0..input.int_in_range(0..=4)? {
        let start = input.int_in_range(0..=bytes.len())?;
        let (new, kind) = (some(input, 255)?, input.int_in_range(0..=4)?);
        let (removed, new) = match kind {
            0 => (1, &new[..new.len().min(1)]),
            1 => (new.len(), new),
            2 => (0, new),
            3 => (new.len(), &[][..]),
            _ => (bytes.len(), new),
        };
        bytes.splice(start..bytes.len().min(start + removed), new.iter().copied());
    }
    Ok(*bytes != before)
}

/// Makes a batch's length and checksum fit its bytes again.
pub fn reseal(batch: &mut [u8]) {
    if batch.len() >= size_of::<Header>() {
        let (length, checksum) = (batch.len() as u32 - 12, crc_fast::crc32_iscsi(&batch[21..]));
        batch[8..12].copy_from_slice(&length.to_be_bytes());
        batch[17..21].copy_from_slice(&checksum.to_be_bytes());
    }
}

/// Defines a target from a function of the fuzzer's bytes.
#[macro_export]
macro_rules! target {
    ($run:ident) => {
        libfuzzer_sys::fuzz_target!(|data: &[u8]| {
            // An error only means that the input ran out.
            let _ = $run(&mut libfuzzer_sys::arbitrary::Unstructured::new(data));
        });
    };
}
