//! A shard's journal: valid frames around any entries, and valid entries in damaged files.
#![no_main]

use std::path::Path;

use bytes::Bytes;
use libfuzzer_sys::arbitrary::{Result, Unstructured};
use millrun_engine::disk::BLOCK;
use millrun_engine::journal::{Append, Entry, Frame, FrameBuilder, Journal, Replay, Seed};
use millrun_engine::log::{Image, LogId, Outline};
use millrun_engine::offline::JournalFile;
use millrun_fuzz::{edit, some};

millrun_fuzz::target!(run);

fn run(input: &mut Unstructured<'_>) -> Result<()> {
    let mut seed = Seed { salt: input.arbitrary()?, shard: 0, side: 0, position: 0 };
    let (mut files, mut written) = ([Vec::new(), Vec::new()], Vec::new());
    let mut append = Append { log: LogId(100), base: 0, size: 0, end_offset: 0 };
    for sequence in 0..input.int_in_range(1..=5)? {
        let entries = (0..input.int_in_range(0..=3)?).map(|_| entry(input, &mut append)).collect::<Result<Vec<_>>>()?;
        let mut frame = FrameBuilder::with_capacity(0);
        entries.iter().for_each(|(entry, payload)| frame.push(*entry, payload.len(), [&payload[..]]));
        seed.side |= usize::from(input.arbitrary::<bool>()?);
        seed.position = files[seed.side].len() as u64;
        files[seed.side].extend_from_slice(&frame.finish(seed, sequence, 0));
        let fitted = Seed { salt: 0, ..seed }.fitted_to(&files[seed.side]).unwrap();
        assert!(Frame::parse(&files[seed.side].clone().into(), fitted).is_some(), "a fitted salt does not fit");
        written.push(entries);
    }

    let is_edited = edit(input, &mut files[0])? | edit(input, &mut files[1])?;
    let files = files.map(Bytes::from);
    let journal = Journal::parse(["a".into(), "b".into()], &files, seed.salt, 0);
    for frame in &journal.frames {
        assert_eq!(frame.entries().as_ref(), Some(&written[frame.sequence as usize]));
    }
    let is_prefix = journal.frames.iter().map(|frame| frame.sequence).eq(0..journal.frames.len() as u64);
    assert!(is_prefix || !journal.gaps().is_empty(), "a lost commit went unnoticed");
    assert!(is_edited || journal.frames.len() == written.len() && journal.gaps().is_empty());
    let alone = JournalFile::parse(Path::new("1-0-a.journal"), &files[0]).unwrap();
    assert!(is_edited || alone.faults.is_empty());

    let mut replay = Replay::default();
    replay.add(&journal).unwrap();
    for (&log, remains) in &replay.logs {
        let Some(outline) = Outline::new(log, remains, input.arbitrary()?) else { continue };
        assert!(!outline.unfinished.is_empty());
        for segment in &outline.unfinished {
            assert!(segment.journalled_from.is_multiple_of(BLOCK));
            assert_eq!(segment.journalled_from + segment.journalled.len() as u64, segment.end.position);
        }
        // Only what a queue has settled may be missing between two segments.
        let is_settled = |from, to| from < to && outline.ledger.covers(from..to);
        let follows = |from, to| from == to || is_settled(from, to);
        assert!(outline.unfinished.is_sorted_by(|a, b| follows(a.end.offset, b.summary.base)));
    }
    Ok(())
}

/// Mostly one that follows from `last`.
fn entry(input: &mut Unstructured<'_>, last: &mut Append) -> Result<(Entry, Bytes)> {
    let (log, payload) = (last.log, Bytes::copy_from_slice(some(input, 40)?));
    match input.int_in_range(0..=5)? {
        0 => last.size += payload.len() as u64,
        1 => last.size = (last.size / BLOCK).wrapping_add(2).wrapping_mul(BLOCK) + payload.len() as u64,
        2 => (last.base, last.size) = (last.end_offset, payload.len() as u64),
        3 => {
            let (base, size, end_offset) = input.arbitrary()?;
            return Ok((Entry::Append(Append { log, base, size, end_offset }), payload));
        }
        4 => return Ok((Entry::Start { log, offset: input.int_in_range(0..=last.end_offset + 1)? }, Bytes::new())),
        _ => {
            let mut image = Image { remainder: vec![0; (last.size % BLOCK) as usize].into(), ..Image::default() };
            (image.active.base, image.active.end, image.active.size) = (last.base, last.end_offset, last.size);
            let mut bytes = image.encode().to_vec();
            let is_edited = edit(input, &mut bytes)?;
            assert!(Image::decode(&bytes).is_some() || is_edited, "a valid image was refused");
            return Ok((Entry::Image(log), bytes.into()));
        }
    }
    last.end_offset += 1;
    Ok((Entry::Append(*last), payload))
}
