//! Which segments make up a log: those that the journal names or, where it has gaps, those that can be pieced together.

use std::collections::BTreeMap;
use std::path::PathBuf;

use bytes::Bytes;

use super::{Found, Layout, Patched, Scan};
use crate::Error;
use crate::directory::Directory;
use crate::disk::{self, Volume, block_floor};
use crate::journal::Remains;
use crate::log::{Bounds, Image, Ledger, LogId, Mark, Outline, Producers, SegmentId, Summary, Transactions};

const UNKNOWN: u64 = u64::MAX;

#[derive(Clone, Debug)]
pub struct StoredSegment {
    pub id: SegmentId,
    pub path: PathBuf,
    /// Its position is `u64::MAX` if the record of it is lost.
    pub end: Mark,
    /// What the journal has of it, by position. A closed segment has nothing there.
    pub(super) patches: Vec<(u64, Bytes)>,
    /// How much its file is known to have held.
    pub(super) stored_bytes: u64,
    pub(super) summary: Option<Summary>,
}

impl StoredSegment {
    pub fn scan(&self, volume: &Volume) -> disk::Result<Scan<'_>> {
        let layout = Layout::Gapless { base: self.id.base, end: self.end };
        Ok(Scan::new(&self.path, Patched::open(volume, &self.path, &self.patches)?, layout))
    }

    fn unbounded(directory: &Directory, id: SegmentId) -> Self {
        let (path, end) = (directory.segment(id), Mark { offset: UNKNOWN, position: UNKNOWN });
        Self { id, path, end, patches: Vec::new(), stored_bytes: 0, summary: None }
    }

    fn closed(directory: &Directory, log: LogId, summary: Summary) -> Self {
        let segment = Self::unbounded(directory, summary.id(log));
        Self { end: summary.end_mark(), stored_bytes: summary.size, summary: Some(summary), ..segment }
    }

    /// How many offsets its intact batches span, and the offset after the last of them.
    fn measure(&self, volume: &Volume) -> disk::Result<(u64, u64)> {
        let (mut scan, mut spanned, mut end) = (self.scan(volume)?, 0, self.id.base);
        while let Some(found) = scan.step()? {
            if let Found::Batch(_, batch) = found {
                end = batch.header.end_offset();
                spanned += end - batch.header.base_offset();
            }
        }
        Ok((spanned, end))
    }
}

#[derive(Clone, Debug)]
pub struct StoredLog {
    pub id: LogId,
    pub bounds: Bounds,
    /// In order, each starting where the last one ends, unless a queue has settled what lay between. None is empty.
    pub segments: Vec<StoredSegment>,
    /// What the journal says of it, less any torn tail, if start-up would accept that.
    pub(super) accepted: Option<Remains>,
    pub(super) producers: Producers,
    /// As they stood at this offset.
    pub(super) transactions: (Transactions, u64),
    /// What is settled, if it is a queue's.
    pub ledger: Ledger,
    /// Whether its segments are known, and not merely pieced together.
    pub(super) is_outlined: bool,
}

impl StoredLog {
    /// The log as a restart would find it. `None` if the journal contradicts itself.
    pub(super) fn outlined(
        volume: &Volume,
        directory: &Directory,
        id: LogId,
        remains: &Remains,
        now_ms: i64,
    ) -> Result<Option<Self>, Error> {
        let (outline, is_accepted) = match Outline::recover(volume, directory, id, remains, now_ms) {
            Ok(outline) => (Some(outline), true),
            Err(Error::Damaged(_) | Error::Unreadable { .. }) => (Outline::new(id, remains, true), false),
            Err(error) => return Err(error),
        };
        let Some(outline) = outline else { return Ok(None) };
        let closed = outline.closed.iter().map(|&summary| StoredSegment::closed(directory, id, summary));
        let unfinished = outline.unfinished.iter().map(|segment| StoredSegment {
            end: segment.end,
            patches: vec![(segment.journalled_from, segment.journalled.clone())],
            stored_bytes: segment.journalled_from,
            ..StoredSegment::closed(directory, id, segment.summary)
        });
        let mut segments: Vec<_> = closed.chain(unfinished).collect();
        let end = segments.last().map_or(outline.start, |last| last.end.offset);
        segments.retain(|segment| segment.end.offset > segment.id.base);
        let accepted = is_accepted.then(|| {
            let pieces = remains.pieces.iter().filter(|piece| piece.append.end_offset <= end).cloned().collect();
            Remains { pieces, image: remains.image.clone(), start: remains.start, ledger: outline.ledger.clone() }
        });
        // Without the batches since the image, a producer's next sequence would look wrong.
        let producers = if is_accepted { outline.producers } else { Producers::default() };
        let bounds = Bounds { start: outline.start, end };
        let transactions = (outline.transactions, if is_accepted { end } else { outline.unfinished[0].summary.end });
        Ok(Some(Self {
            id,
            bounds,
            segments,
            accepted,
            producers,
            transactions,
            ledger: outline.ledger,
            is_outlined: true,
        }))
    }

    /// The log as far as its files and the commits that are left bear it out.
    pub(super) fn pieced(volume: &Volume, directory: &Directory, id: LogId, remains: &Remains) -> disk::Result<Self> {
        let image = remains.image.as_deref().and_then(Image::decode).unwrap_or_default();
        let start = image.start.max(remains.start);
        let mut ledger = image.ledger.clone();
        ledger.merge(&remains.ledger);
        // What follows a segment's intact batches is lost from it, unless it is settled and so may have been deleted.
        let stretch = |segment: &mut StoredSegment, end: u64| {
            if !ledger.covers(segment.end.offset..end) {
                segment.end.offset = end;
            }
        };
        let mut segments = Vec::<StoredSegment>::new();
        for revisions in candidates(volume, directory, id, &image, remains)?.into_values() {
            // An unfinished rewrite leaves a file that has less than the one that it was to replace.
            let mut best = None;
            for segment in revisions.into_values() {
                let (spanned, end) = segment.measure(volume)?;
                if spanned > 0 && end > start && best.as_ref().is_none_or(|(most, _)| spanned >= *most) {
                    best = Some((spanned, StoredSegment { end: Mark { offset: end, position: UNKNOWN }, ..segment }));
                }
            }
            let Some((_, segment)) = best else { continue };
            match segments.last_mut() {
                Some(last) if last.end.offset > segment.id.base => continue,
                Some(last) => stretch(last, segment.id.base),
                None => {}
            }
            segments.push(segment);
        }

        let journalled = remains.pieces.iter().map(|piece| piece.append.end_offset);
        let least = start.max(image.active.end).max(ledger.reach());
        let end = journalled.chain(segments.last().map(|last| last.end.offset)).fold(least, u64::max);
        if let Some(last) = segments.last_mut() {
            stretch(last, end);
        }
        // A topic's first files go only once a commit has trimmed them, and that may be one that is lost.
        // A queue's oldest messages may never have had a file, so there the loss is named.
        let first = segments.first().map_or(end, |first| first.id.base);
        if first > start && (segments.is_empty() || id.queue().is_some()) {
            let base = ledger.settled().find(|settled| settled.contains(&start)).map_or(start, |settled| settled.end);
            let missing = StoredSegment::unbounded(directory, SegmentId { log: id, base, revision: 0 });
            segments.insert(0, StoredSegment { end: Mark { offset: first, position: UNKNOWN }, ..missing });
        }
        segments.retain(|at| at.id.base < at.end.offset && !ledger.covers(at.id.base..at.end.offset));
        let bounds = Bounds { start: segments.first().map_or(end, |first| first.id.base.max(start)), end };
        let (producers, transactions) = Default::default();
        Ok(Self { id, bounds, segments, accepted: None, producers, transactions, ledger, is_outlined: false })
    }

    /// What is known of its transactions, brought up to date with the batches that are intact.
    pub(super) fn mended_transactions(&self, volume: &Volume) -> disk::Result<Transactions> {
        let (mut transactions, known_to) = self.transactions.clone();
        for segment in self.segments.iter().filter(|segment| segment.end.offset > known_to) {
            let mut scan = segment.scan(volume)?;
            while let Some(found) = scan.step()? {
                if let Found::Batch(_, batch) = found
                    && batch.header.base_offset() >= known_to
                {
                    transactions.replay(&batch);
                }
            }
        }
        Ok(transactions)
    }
}

/// Every segment that has a file or has bytes in the journal, by base offset and then by revision.
fn candidates(
    volume: &Volume,
    directory: &Directory,
    log: LogId,
    image: &Image,
    remains: &Remains,
) -> disk::Result<BTreeMap<u64, BTreeMap<u32, StoredSegment>>> {
    let mut all = BTreeMap::<u64, BTreeMap<u32, StoredSegment>>::new();
    let mut add = |id: SegmentId, patch: Option<(u64, Bytes)>| {
        let revisions = all.entry(id.base).or_default();
        revisions.entry(id.revision).or_insert_with(|| StoredSegment::unbounded(directory, id)).patches.extend(patch);
    };
    let names = volume.list(&directory.log(log))?;
    let files = names.iter().filter(|name| name.ends_with(".log"));
    files.filter_map(|name| SegmentId::from_file_name(log, name)).for_each(|id| add(id, None));
    add(image.active.id(log), Some((block_floor(image.active.size), image.remainder.clone())));
    for piece in &remains.pieces {
        let position = piece.append.size.saturating_sub(piece.bytes.len() as u64);
        add(SegmentId { log, base: piece.append.base, revision: 0 }, Some((position, piece.bytes.clone())));
    }
    Ok(all)
}
