//! Reads the journals of the last run, and sorts what they hold by log. It changes nothing.

use std::collections::BTreeMap;
use std::path::PathBuf;

use bytes::Bytes;

use super::{Append, Entry, Frame, Seed};
use crate::Error;
use crate::directory::{Directory, Manifest};
use crate::disk::{Access, Volume};
use crate::log::{Ledger, LogId};

/// An append with the bytes that the journal holds of it.
#[derive(Clone, Debug)]
pub struct Piece {
    pub append: Append,
    pub bytes: Bytes,
    /// Whether a later frame shows that the commit finished. If not, its writes to segments may be torn.
    pub proven: bool,
}

/// All that the journal says of one log.
#[derive(Clone, Debug, Default)]
pub struct Remains {
    /// The latest image, encoded. Without one the log started out empty.
    pub image: Option<Bytes>,
    /// In order. The image may already cover some of them.
    pub pieces: Vec<Piece>,
    pub start: u64,
    /// All its notes together.
    pub ledger: Ledger,
}

impl Remains {
    /// A copy that does not keep the journal's file mapped.
    pub fn detached(mut self) -> Self {
        let all = self.image.iter_mut().chain(self.pieces.iter_mut().map(|piece| &mut piece.bytes));
        all.for_each(|bytes| *bytes = Bytes::copy_from_slice(bytes));
        self
    }

    /// Entries that say the same again.
    pub fn entries(&self, log: LogId) -> impl Iterator<Item = (Entry, Bytes)> {
        let image = self.image.iter().map(move |image| (Entry::Image(log), image.clone()));
        let pieces = self.pieces.iter().map(|piece| (Entry::Append(piece.append), piece.bytes.clone()));
        let note = (self.ledger != Ledger::default()).then(|| (Entry::Note(log), self.ledger.encode()));
        image.chain(pieces).chain(note).chain([(Entry::Start { log, offset: self.start }, Bytes::new())])
    }
}

/// The live frames of one shard.
#[derive(Debug)]
pub struct Journal {
    pub paths: [PathBuf; 2],
    /// The intact frames from the oldest that is needed, in order.
    pub frames: Vec<Frame>,
    /// A last commit that never finished.
    pub torn: Option<Frame>,
    /// A commit that is known from outside the journal to have finished.
    pub witnessed: Option<u64>,
}

impl Journal {
    pub fn read(volume: &Volume, directory: &Directory, manifest: &Manifest, shard: u32) -> Result<Self, Error> {
        let paths = directory.journal(manifest.run, shard);
        let load = |path| volume.open(path, Access::Read)?.map(0..u64::MAX);
        let files = [load(&paths[0])?, load(&paths[1])?];
        Ok(Self {
            witnessed: Self::ask_witness(volume, directory, manifest, shard),
            ..Self::parse(paths, &files, manifest.salt, shard)
        })
    }

    pub fn ask_witness(volume: &Volume, directory: &Directory, manifest: &Manifest, shard: u32) -> Option<u64> {
        let note = volume.read(&directory.witness(manifest.run, shard)).ok()?.freeze();
        Frame::parse(&note, Seed::of_witness(manifest.salt, shard)).map(|frame| frame.sequence)
    }

    pub fn parse(paths: [PathBuf; 2], files: &[Bytes; 2], salt: u64, shard: u32) -> Self {
        // Looking at every block, rather than stopping at the first bad one, is what tells damage from a torn end.
        let mut frames = Vec::new();
        for (side, file) in files.iter().enumerate() {
            frames.extend(Frame::all(file, Seed { salt, shard, side, position: 0 }));
        }
        frames.sort_by_key(|frame| frame.sequence);
        let torn = frames.pop_if(|last| last.body.is_none());
        frames.retain(|frame| frame.body.is_some());
        let oldest = frames.last().map_or(0, |last| last.oldest);
        frames.retain(|frame| frame.sequence >= oldest);
        Self { paths, frames, torn, witnessed: None }
    }

    /// The first commit of each stretch that is known to have been durable and cannot be read.
    pub fn gaps(&self) -> Vec<Error> {
        let gap =
            |side: usize, position, sequence| Error::Journal { path: self.paths[side].clone(), position, sequence };
        // The manifest names a journal only once it has a frame.
        let (Some(first), Some(last)) = (self.frames.first(), self.frames.last()) else { return vec![gap(0, 0, 0)] };
        let mut gaps = Vec::new();
        if first.sequence != last.oldest {
            gaps.push(gap(first.seed.side, 0, last.oldest));
        }
        for (frame, next) in self.frames.iter().zip(self.frames[1..].iter().chain(&self.torn)) {
            if next.sequence - frame.sequence > 1 {
                let switched = next.seed.side != frame.seed.side && next.seed.position > 0;
                gaps.push(gap(
                    if switched { next.seed.side } else { frame.seed.side },
                    if switched { 0 } else { frame.end() },
                    frame.sequence + 1,
                ));
            }
        }
        if self.witnessed > Some(last.sequence) {
            let (side, position) =
                self.torn.as_ref().map_or((last.seed.side, last.end()), |torn| (torn.seed.side, torn.seed.position));
            gaps.push(gap(side, position, last.sequence + 1));
        }
        gaps
    }
}

#[derive(Debug, Default)]
pub struct Replay {
    pub logs: BTreeMap<LogId, Remains>,
}

impl Replay {
    /// Fails if any acknowledged commit is missing, since there is no telling which logs it touched.
    pub fn read(volume: &Volume, directory: &Directory, manifest: &Manifest) -> Result<Self, Error> {
        let mut replay = Self::default();
        for shard in 0..manifest.shards {
            let journal = Journal::read(volume, directory, manifest, shard)?;
            if let Some(gap) = journal.gaps().into_iter().next() {
                return Err(gap);
            }
            if let Some(Frame { seed, .. }) = &journal.torn {
                let path = journal.paths[seed.side].display();
                tracing::warn!("{path}: cut a torn tail at byte {}: a commit that never finished", seed.position);
            }
            replay.add(&journal)?;
        }
        Ok(replay)
    }

    /// Takes in the frames that `journal` has, whether or not it has gaps.
    pub fn add(&mut self, journal: &Journal) -> Result<(), Error> {
        for (index, frame) in journal.frames.iter().enumerate() {
            let proven =
                index + 1 < journal.frames.len() || journal.torn.is_some() || journal.witnessed >= Some(frame.sequence);
            let unreadable = || Error::Journal {
                path: journal.paths[frame.seed.side].clone(),
                position: frame.seed.position,
                sequence: frame.sequence,
            };
            for (entry, bytes) in frame.entries().ok_or_else(unreadable)? {
                match entry {
                    Entry::Note(log) => {
                        let note = postcard::from_bytes(&bytes).map_err(|_| unreadable())?;
                        self.logs.entry(log).or_default().ledger.merge(&note);
                    }
                    Entry::Image(log) => self.logs.entry(log).or_default().image = Some(bytes),
                    Entry::Start { log, offset } => self.logs.entry(log).or_default().start = offset,
                    Entry::Append(append) => {
                        self.logs.entry(append.log).or_default().pieces.push(Piece { append, bytes, proven })
                    }
                }
            }
        }
        Ok(())
    }
}
