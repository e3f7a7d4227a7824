//! Reads the manifest and the journals, and makes do with whatever is left of them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use bytes::Bytes;

use super::Fault;
use crate::Error;
use crate::directory::{Directory, Manifest};
use crate::disk::{self, BLOCK, Volume};
use crate::journal::{Entry, Frame, Journal, Remains, Replay, Seed};
use crate::log::LogId;

/// So many frames at the front of each file vote on a lost salt.
const VOTING_FRAMES: usize = 3;

#[derive(Default)]
pub(super) struct Journals {
    /// `None` if it is missing, damaged, or names a run that has been replaced.
    pub manifest: Option<Manifest>,
    pub newest_run: u64,
    pub logs: BTreeMap<LogId, Remains>,
    pub faults: Vec<Fault>,
    has_gaps: bool,
    /// The logs that a whole journal speaks of. A log has one owner, so no other journal did.
    whole: BTreeSet<LogId>,
    /// The logs that were appended to after the last commit that is lost.
    ended: BTreeSet<LogId>,
}

impl Journals {
    pub fn read(volume: &Volume, directory: &Directory) -> Result<Self, Error> {
        let mut runs = BTreeMap::<u64, BTreeSet<u32>>::new();
        let names = volume.list(&directory.journals())?;
        for (run, shard, _) in names.iter().filter_map(|name| Directory::parse_journal_name(name)) {
            runs.entry(run).or_default().insert(shard);
        }
        let newest_run = runs.keys().last().copied().unwrap_or(0);
        let mut all = Self { newest_run, ..Self::default() };
        let cause = match directory.read_manifest(volume) {
            Ok(stale) if stale.shards > 0 && newest_run > stale.run && !runs.contains_key(&stale.run) => {
                "the manifest is older than the journals"
            }
            Ok(manifest) => {
                for shard in 0..manifest.shards {
                    // Asked first, since a running broker's journal only gets further ahead of it.
                    let witnessed = Journal::ask_witness(volume, directory, &manifest, shard);
                    let files = load(volume, directory, manifest.run, shard)?;
                    all.add(directory.journal(manifest.run, shard), files, manifest.salt, shard, witnessed);
                }
                return Ok(Self { newest_run: newest_run.max(manifest.run), manifest: Some(manifest), ..all });
            }
            Err(Error::Unreadable { .. }) => "the manifest is damaged",
            Err(Error::Disk(error)) if error.is_not_found() => "the manifest is missing",
            Err(error) => return Err(error),
        };

        // A later run, even one that never went live, says all that an earlier one does of the logs that it has.
        let mut has_frames = false;
        for (&run, shards) in &runs {
            let (mut later, is_first) = (Self::default(), !has_frames);
            let count = shards.last().map_or(0, |&last| last.saturating_add(1)).min(2 * shards.len() as u32 + 1);
            for shard in 0..count {
                let files = load(volume, directory, run, shard)?;
                let salt =
                    guess_salt(files.iter().enumerate().filter_map(|(side, file)| Some((side, file.as_ref()?))), shard);
                has_frames |= salt.is_some();
                if salt.is_some() || is_first {
                    later.add(directory.journal(run, shard), files, salt.unwrap_or(0), shard, None);
                }
            }
            if is_first || !later.logs.is_empty() || later.has_gaps {
                all.logs.append(&mut later.logs);
                all = Self { logs: all.logs, newest_run, ..later };
            }
        }
        all.has_gaps |= !has_frames;
        all.faults.insert(0, Fault::new(&directory.manifest(), cause));
        Ok(all)
    }

    fn add(
        &mut self,
        paths: [std::path::PathBuf; 2],
        files: [Option<Bytes>; 2],
        salt: u64,
        shard: u32,
        witnessed: Option<u64>,
    ) {
        let missing = paths.iter().zip(&files).filter(|(_, file)| file.is_none());
        let mut faults: Vec<_> = missing.map(|(path, _)| Fault::new(path, "the file is missing")).collect();
        // The commits from this one on are all here. Without one of the files, the last ones may not be.
        let mut whole_from = if faults.is_empty() { 0 } else { u64::MAX };
        let mut journal =
            Journal { witnessed, ..Journal::parse(paths, &files.map(Option::unwrap_or_default), salt, shard) };
        journal.frames.retain(|frame| frame.entries().is_some());
        for gap in journal.gaps() {
            if let Error::Journal { path, position, sequence } = gap {
                whole_from = whole_from.max(sequence);
                faults.push(Fault::at(&path, position, format!("commit {sequence} is damaged or missing")));
            }
        }

        let mut replay = Replay::default();
        replay.add(&journal).expect("the frames that cannot be decoded are gone");
        if faults.is_empty() {
            self.whole.extend(replay.logs.keys());
        } else {
            let late = journal.frames.iter().filter(|frame| frame.sequence > whole_from);
            for (entry, _) in late.filter_map(Frame::entries).flatten() {
                if let Entry::Append(append) = entry {
                    self.ended.insert(append.log);
                }
            }
            self.has_gaps = true;
        }
        self.logs.extend(replay.logs.into_iter().map(|(log, remains)| (log, remains.detached())));
        self.faults.append(&mut faults);
    }

    /// Whether no lost commit can have touched this log.
    pub fn is_whole(&self, log: LogId) -> bool {
        !self.has_gaps || self.whole.contains(&log)
    }

    pub fn knows_end(&self, log: LogId) -> bool {
        self.is_whole(log) || self.ended.contains(&log)
    }
}

/// Copied and not mapped, because a broker may be writing to them.
fn load(volume: &Volume, directory: &Directory, run: u64, shard: u32) -> disk::Result<[Option<Bytes>; 2]> {
    let [a, b] = directory.journal(run, shard).map(|path| read_if_there(volume, &path));
    Ok([a?, b?])
}

pub(super) fn read_if_there(volume: &Volume, path: &Path) -> disk::Result<Option<Bytes>> {
    match volume.read(path) {
        Err(error) if error.is_not_found() => Ok(None),
        bytes => Ok(Some(bytes?.freeze())),
    }
}

fn guess_salt<'a>(files: impl Iterator<Item = (usize, &'a Bytes)>, shard: u32) -> Option<u64> {
    let mut votes = Vec::new();
    for (side, file) in files {
        let (mut position, enough) = (0, votes.len() + VOTING_FRAMES);
        while position < file.len() as u64 && votes.len() < enough {
            let frame =
                Seed { salt: 0, shard, side, position }.fitted_to(file).and_then(|seed| Frame::parse(file, seed));
            position = frame.as_ref().map_or(position + BLOCK, Frame::end);
            votes.extend(frame.map(|frame| frame.seed.salt));
        }
    }
    votes.iter().rev().copied().max_by_key(|salt| votes.iter().filter(|vote| *vote == salt).count())
}

/// One journal file, read without its manifest.
#[derive(Debug)]
pub struct JournalFile {
    /// Those written since the file was last reused, in order.
    pub frames: Vec<Frame>,
    pub faults: Vec<Fault>,
}

impl JournalFile {
    /// `None` unless the file still has its name, on which the checksums depend.
    pub fn parse(path: &Path, file: &Bytes) -> Option<Self> {
        let (_, shard, side) = Directory::parse_journal_name(path.file_name()?.to_str()?)?;
        let salt = guess_salt([(side, file)].into_iter(), shard).unwrap_or(0);
        let mut frames = Frame::all(file, Seed { salt, shard, side, position: 0 });
        let first = frames.first().map_or(0, |frame| frame.sequence);
        frames.retain(|frame| frame.sequence >= first);

        // The last frame may be torn, which is no fault.
        let (mut position, mut faults) = (0, Vec::new());
        for frame in &frames {
            if frame.seed.position != position {
                faults.push(Fault::at(path, position, format!("a commit before {} is damaged", frame.sequence)));
            }
            position = if frame.body.is_some() { frame.end() } else { frame.seed.position };
        }
        Some(Self { frames, faults })
    }
}
