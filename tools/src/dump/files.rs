//! Shows the files that hold no records of their own: journals and indexes.

use std::path::Path;

use anyhow::anyhow;
use millrun_engine::journal::Entry;
use millrun_engine::log::{Image, Index};
use millrun_engine::offline::{Fault, JournalFile};

use super::Dump;
use super::lines::Line;
use super::partition::failed;
use crate::failure::{Failure, Result};

impl Dump {
    fn whole_file(&self, path: &Path) -> Result<bytes::Bytes> {
        if self.args.records || self.args.from.is_some() || self.args.until.is_some() {
            return Err(Failure::Usage("--records, --from and --until need a directory or a segment".into()));
        }
        Ok(self.volume.read(path).map_err(failed)?.freeze())
    }

    pub(super) fn journal(&mut self, path: &Path) -> Result<()> {
        let journal = JournalFile::parse(path, &self.whole_file(path)?);
        let journal = journal
            .ok_or_else(|| anyhow!("{}: a journal must keep its name, such as 1-0-a.journal", path.display()))?;
        let shown = if self.lists_batches() { &journal.frames[..] } else { &[] };
        for frame in shown {
            let (sequence, oldest, position) = (frame.sequence, frame.oldest, frame.seed.position);
            let bytes = frame.body.as_ref().map(|body| body.len());
            self.printer.print(&Line::Frame { sequence, oldest, position, bytes })?;
            for (entry, payload) in frame.entries().unwrap_or_default() {
                let bytes = payload.len();
                self.printer.print(&match entry {
                    Entry::Append(append) => Line::Append { append, bytes },
                    Entry::Start { log, offset } => Line::Start { log, offset },
                    Entry::Note(log) => Line::Note { log, bytes },
                    Entry::Image(log) => {
                        let image = Image::decode(&payload).unwrap_or_default();
                        Line::Image {
                            log,
                            start: image.start,
                            end: image.active.end,
                            segments: image.closed.len() + 1,
                            bytes,
                        }
                    }
                })?;
            }
        }
        journal.faults.iter().try_for_each(|fault| self.printer.fault(fault))
    }

    pub(super) fn index(&mut self, path: &Path) -> Result<()> {
        let Some((start, end, index)) = Index::unseal(&self.whole_file(path)?) else {
            return self.printer.fault(&Fault::new(path, "the index is damaged, or is not Millrun's"));
        };
        self.printer.print(&Line::Index { start: start.offset, end: end.offset, segment_bytes: end.position })?;
        let lists = self.lists_batches();
        let mut marks = index.entries().filter(|_| lists);
        marks.try_for_each(|(mark, timestamp_before)| self.printer.print(&Line::Mark { mark, timestamp_before }))
    }
}
