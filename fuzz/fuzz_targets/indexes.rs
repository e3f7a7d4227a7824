//! An index file with any contents and a valid seal.
#![no_main]

use libfuzzer_sys::arbitrary::{Result, Unstructured};
use millrun_engine::log::{Index, Mark, Summary};
use millrun_fuzz::edit;

millrun_fuzz::target!(run);

fn run(input: &mut Unstructured<'_>) -> Result<()> {
    let start = Mark { offset: input.arbitrary::<u32>()?.into(), position: 0 };
    let (mut end, mut entries) = (start, Vec::<(Mark, i64)>::new());
    for _ in 0..input.int_in_range(0..=40)? {
        end.offset += input.int_in_range(1..=200)?;
        end.position += input.int_in_range(61..=60_000)?;
        entries.push((end, input.arbitrary::<i8>()?.into()));
    }
    end = Mark { offset: end.offset + 1, position: end.position + 61 };
    let summary = Summary { end: end.offset, size: end.position, ..Summary::empty(start.offset) };

    let mut file = postcard::to_extend(&(start, end, &entries, 0u8), b"MRINDEX1".to_vec()).unwrap();
    let is_edited = edit(input, &mut file)?;
    file.extend(crc_fast::crc32_iscsi(&file).to_le_bytes());
    let Some(index) = Index::decode(&file, &summary) else {
        assert!(is_edited, "a valid index was refused");
        return Ok(());
    };
    assert!(is_edited || index.entries().eq(entries));
    assert_eq!(Index::decode(&index.encode(&summary), &summary).as_ref(), Some(&index));

    let offset = input.int_in_range(start.offset..=end.offset - 1)?;
    let (before, after) = index.around(&summary, offset);
    assert!(
        start.offset <= before.offset && before.offset <= offset && offset < after.offset && after.offset <= end.offset
    );
    assert!(before.position <= after.position && after.position <= end.position);
    let mark = index.before_time(&summary, input.arbitrary::<i8>()?.into());
    assert!((start.offset..=end.offset).contains(&mark.offset) && mark.position <= end.position);
    Ok(())
}
