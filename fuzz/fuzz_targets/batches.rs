//! A producer's batch, in any codec, with a checksum that passes.
#![no_main]

use libfuzzer_sys::arbitrary::{Result, Unstructured};
use millrun_engine::batch::{Batch, Codec, Rules, Valid, validate};
use millrun_fuzz::{batch, edit, reseal};

millrun_fuzz::target!(run);

fn run(input: &mut Unstructured<'_>) -> Result<()> {
    let (codec, stored_as) = (*input.choose(&Codec::ALL)?, *input.choose(&Codec::ALL)?);
    let mut bytes = batch(input, codec, 0)?;
    let is_edited = edit(input, &mut bytes)?;
    reseal(&mut bytes);

    let (bytes, rules) = (bytes.into(), Rules { expanded_size_max: 1 << 19, ..Rules::default() });
    match validate(&bytes, &rules) {
        Err(cause) => assert!(is_edited, "a valid batch was refused: {cause}"),
        Ok(valid) => {
            let again = validate(&bytes, &Rules { recompress: Some((stored_as, None)), ..rules });
            assert_eq!(records(&valid), records(&again.expect("its records are the same")));
        }
    }
    Ok(())
}

/// Each record's bytes, as a consumer would get them.
fn records(valid: &Valid) -> Vec<Vec<u8>> {
    let (bytes, mut scratch) = ([&valid.header().as_bytes()[..], valid.body()].concat(), Vec::new());
    let batch = Batch::parse(&bytes).unwrap();
    batch.verify().unwrap();
    let records: Vec<_> = batch.records(&mut scratch).unwrap().map(|record| record.unwrap()).collect();
    assert!(records.iter().map(|record| record.offset).eq(0..batch.header.end_offset()));
    assert!(records.iter().all(|record| record.timestamp <= batch.header.max_timestamp()));
    records.iter().map(|record| record.encoded.to_vec()).collect()
}
