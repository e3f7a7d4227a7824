//! A damaged segment, read three ways: by the engine, by salvage, and as one of Kafka's.
#![no_main]

use std::path::Path;

use bytes::Bytes;
use libfuzzer_sys::arbitrary::{Result, Unstructured};
use millrun_engine::batch::{Codec, Header};
use millrun_engine::disk::sim::Machine;
use millrun_engine::log::{Mark, Source, Walk};
use millrun_engine::offline::{Found, Layout, Patched, Scan};
use millrun_fuzz::{batch, edit};

millrun_fuzz::target!(run);

fn run(input: &mut Unstructured<'_>) -> Result<()> {
    let base = u64::from(input.arbitrary::<u16>()?);
    let (mut written, mut offset) = (Vec::new(), base);
    for _ in 0..input.int_in_range(1..=6)? {
        let bytes = batch(input, Codec::None, offset)?;
        offset = Header::parse(&bytes).unwrap().end_offset();
        written.push(bytes);
    }
    let mut file = written.concat();
    let end = Mark { offset, position: file.len() as u64 };
    let gapless = Layout::Gapless { base, end };
    assert_eq!(salvage(&file, gapless), (written.clone(), 0));
    assert_eq!(salvage(&[&file[..], &[0; 100]].concat(), Layout::Loose), (written.clone(), 0));

    let mut flipped = file.clone();
    flipped[input.choose_index(file.len())?] ^= 1 << input.int_in_range(0..=7)?;
    let (kept, faults) = salvage(&flipped, gapless);
    assert!(kept.iter().all(|batch| written.contains(batch)), "a batch was invented");
    assert_eq!((kept.len(), faults), (written.len() - 1, 1), "one flipped bit costs one batch");

    edit(input, &mut file)?;
    let source = Source { file: None, journalled_from: 0, journalled: Bytes::copy_from_slice(&file) };
    let (mut walk, mut walked) =
        (Walk { path: Path::new("/log"), at: Mark { offset: base, position: 0 }, end }, Vec::new());
    let outcome = walk.scan(&source, |batch| {
        walked.push(batch.bytes().to_vec());
        Ok(())
    });
    let (kept, faults) = salvage(&file, gapless);
    assert!(kept.starts_with(&walked) && outcome.is_ok() == (faults == 0), "the engine and salvage disagree");
    assert!(salvage(&file, Layout::Loose).0.starts_with(&walked));
    salvage(&file, Layout::Gapless { base, end: Mark { offset: u64::MAX, position: u64::MAX } });
    Ok(())
}

/// The intact batches, and the number of faults.
fn salvage(file: &[u8], layout: Layout) -> (Vec<Vec<u8>>, usize) {
    let (volume, path) = (Machine::new(0).volume(), Path::new("/log"));
    let bytes = Patched::open(&volume, path, &[(0, Bytes::copy_from_slice(file))]).unwrap();
    let (mut scan, mut kept, mut faults, mut spans) = (Scan::new(path, bytes, layout), Vec::new(), 0, Vec::new());
    while let Some(found) = scan.step().unwrap() {
        match found {
            Found::Batch(position, batch) => {
                assert!(file[position as usize..].starts_with(batch.bytes()) && batch.verify().is_ok());
                spans.push(batch.header.base_offset()..batch.header.end_offset());
                kept.push(batch.bytes().to_vec());
            }
            Found::Fault(fault) => {
                spans.extend(fault.offsets);
                faults += 1;
            }
        }
    }
    if let Layout::Gapless { base, end } = layout {
        let reached = spans.iter().try_fold(base, |next, span| (span.start == next).then_some(span.end));
        assert!(reached.is_some_and(|reached| reached == end.offset || end.offset == u64::MAX), "{spans:?}");
    }
    (kept, faults)
}
