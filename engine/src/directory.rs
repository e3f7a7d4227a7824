//! The data directory: where each file lives, the lock, and the manifest that names the live journals.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::disk::{self, Access, Durability, File, Volume};
use crate::log::{LogId, SegmentId};
use crate::{Error, sealed};

const FORMAT: u32 = 1;
const MAGIC: &[u8; 8] = b"MILLRUN\0";

/// One start of the broker. Replacing the manifest retires every journal of the run before, in one step.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    pub cluster: Uuid,
    pub run: u64,
    pub shards: u32,
    /// Goes into each frame's checksum, so that nothing a client sends can pass for a frame.
    pub salt: u64,
}

#[derive(Clone, Debug)]
pub struct Directory(PathBuf);

impl Directory {
    pub fn new(root: impl Into<PathBuf>) -> Self {
        Self(root.into())
    }

    pub fn root(&self) -> &Path {
        &self.0
    }

    pub fn manifest(&self) -> PathBuf {
        self.0.join("manifest")
    }

    pub fn journals(&self) -> PathBuf {
        self.0.join("journal")
    }

    /// A shard writes its two files in turn.
    pub fn journal(&self, run: u64, shard: u32) -> [PathBuf; 2] {
        ["a", "b"].map(|side| self.journals().join(format!("{run}-{shard}-{side}.journal")))
    }

    /// Says how far a shard's journal has got, from outside it.
    pub fn witness(&self, run: u64, shard: u32) -> PathBuf {
        self.journals().join(format!("{run}-{shard}.witness"))
    }

    pub fn logs(&self) -> PathBuf {
        self.0.join("logs")
    }

    /// The logs that have a directory.
    pub(crate) fn list_logs(&self, volume: &Volume) -> disk::Result<Vec<LogId>> {
        Ok(volume.list(&self.logs())?.iter().filter_map(|name| name.parse().ok().map(LogId)).collect())
    }

    pub fn log(&self, log: LogId) -> PathBuf {
        self.logs().join(log.to_string())
    }

    pub fn segment(&self, segment: SegmentId) -> PathBuf {
        self.log(segment.log).join(segment.file_name("log"))
    }

    pub fn index(&self, segment: SegmentId) -> PathBuf {
        self.log(segment.log).join(segment.file_name("index"))
    }

    /// The run, shard and side of the journal file with this name.
    pub fn parse_journal_name(name: &str) -> Option<(u64, u32, usize)> {
        let (run, rest) = name.strip_suffix(".journal")?.split_once('-')?;
        let (shard, side) = rest.split_once('-')?;
        Some((run.parse().ok()?, shard.parse().ok()?, ["a", "b"].iter().position(|known| *known == side)?))
    }

    /// Where the repair that began a run put the files that it replaced.
    pub fn damaged(&self, run: u64) -> PathBuf {
        self.0.join("damaged").join(run.to_string())
    }

    /// Keeps other processes out for as long as the file is open.
    pub fn lock(&self, volume: &Volume) -> Result<File, Error> {
        let path = self.0.join("lock");
        let file = volume.open(&path, Access::Write)?;
        if !file.try_lock()? {
            let pid = String::from_utf8_lossy(&volume.read(&path)?).trim().escape_debug().to_string();
            return Err(Error::Locked { path: self.0.clone(), pid });
        }
        // In place, so that a full disk does not stand in the way.
        file.write(0, &[format!("{:10}\n", std::process::id()).into()], Durability::Cached)?;
        Ok(file)
    }

    /// Locks the directory and reads its manifest. A new or empty directory is given `first`.
    pub(crate) fn open(&self, volume: &Volume, first: Manifest) -> Result<(File, Manifest), Error> {
        let is_new = || -> Result<bool, Error> {
            let names = volume.list(&self.0)?;
            let harmless =
                |name: &String| name.starts_with('.') || ["lock", "lost+found", "manifest.new"].contains(&&**name);
            match names.iter().any(|name| name == "manifest") {
                false if !names.iter().all(harmless) => Err(Error::Foreign { path: self.0.clone() }),
                found => Ok(!found),
            }
        };
        if is_new()? {
            volume.make_dir(&self.0)?;
        }
        let lock = self.lock(volume)?;
        if is_new()? {
            self.write_manifest(volume, &first)?;
        }
        let manifest = self.read_manifest(volume)?;
        // These also sync the root, so the manifest just read is the one that a power cut would leave.
        volume.make_dir(&self.journals())?;
        volume.make_dir(&self.logs())?;
        crate::offline::finish_setting_aside(volume, self, &manifest)?;
        Ok((lock, manifest))
    }

    pub fn read_manifest(&self, volume: &Volume) -> Result<Manifest, Error> {
        let path = self.manifest();
        let bytes = volume.read(&path)?;
        // Every format keeps this much, so that an old build can tell a newer directory from a damaged one.
        match sealed::decode::<u32>(MAGIC, &bytes) {
            Some(found) if found != FORMAT => Err(Error::Format { path: self.0.clone(), found, known: FORMAT }),
            _ => sealed::decode::<(u32, Manifest)>(MAGIC, &bytes)
                .map(|(_, manifest)| manifest)
                .ok_or(Error::Unreadable { path, what: "the manifest is damaged" }),
        }
    }

    /// What stands in the place of the cluster's id in a manifest that cannot be trusted.
    pub(crate) fn cluster_in(manifest: &[u8]) -> Option<Uuid> {
        // After the magic come a byte for the format and one for the id's length.
        Some(Uuid::from_bytes(*manifest.get(MAGIC.len() + 2..)?.first_chunk()?)).filter(|id| !id.is_nil())
    }

    pub fn write_manifest(&self, volume: &Volume, manifest: &Manifest) -> disk::Result<()> {
        let draft = self.0.join("manifest.new");
        volume.write(&draft, sealed::encode(MAGIC, &(FORMAT, manifest)))?.sync()?;
        volume.rename(&draft, &self.manifest())?;
        volume.sync_dir(&self.0)
    }

    /// Removes the journals of every run but the manifest's.
    pub(crate) fn remove_other_journals(&self, volume: &Volume, live: &Manifest) -> disk::Result<()> {
        let kept: Vec<_> = (0..live.shards)
            .flat_map(|shard| self.journal(live.run, shard).into_iter().chain([self.witness(live.run, shard)]))
            .collect();
        let names = volume.list(&self.journals())?;
        let journals = names
            .iter()
            .filter(|name| name.ends_with(".journal") || name.ends_with(".witness"))
            .map(|name| self.journals().join(name));
        journals.filter(|path| !kept.contains(path)).try_for_each(|path| volume.remove(&path))
    }
}
