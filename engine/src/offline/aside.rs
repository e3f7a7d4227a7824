//! Moves the files that a repair has replaced to `damaged/`.
//!
//! They are listed before the manifest changes, and moved after it. Start-up finishes a list that a crash interrupted,
//! so its sweep never takes them for litter.

use std::collections::BTreeSet;
use std::path::{Component, PathBuf};

use super::journals::read_if_there;
use crate::directory::{Directory, Manifest};
use crate::disk::{self, Volume};
use crate::sealed;

const MAGIC: &[u8] = b"MRASIDE1";
const LIST: &str = "aside";

/// Notes, durably, that `paths` are to be moved once `manifest` is the directory's.
pub(super) fn list(volume: &Volume, directory: &Directory, manifest: &Manifest, paths: &[PathBuf]) -> disk::Result<()> {
    let paths: Vec<_> = paths.iter().filter_map(|path| path.strip_prefix(directory.root()).ok()).collect();
    volume.write(&directory.root().join(LIST), sealed::encode(MAGIC, &(manifest, paths)))?.sync()?;
    volume.sync_dir(directory.root())
}

pub fn finish_setting_aside(volume: &Volume, directory: &Directory, live: &Manifest) -> disk::Result<()> {
    let list = directory.root().join(LIST);
    let Some(bytes) = read_if_there(volume, &list)? else { return Ok(()) };
    // A list for another manifest is from a repair that never took effect.
    let listed = sealed::decode::<(Manifest, Vec<PathBuf>)>(MAGIC, &bytes).filter(|(manifest, _)| manifest == live);
    let mut paths = listed.map(|(_, paths)| paths).unwrap_or_default();
    paths.retain(|path| path.components().all(|part| matches!(part, Component::Normal(_))));

    let (from, to) = (directory.root(), directory.damaged(live.run));
    let parents: BTreeSet<_> = paths.iter().filter_map(|path| path.parent()).collect();
    for parent in &parents {
        // An earlier attempt may have made the levels above without syncing them.
        let levels: Vec<_> =
            to.join(parent).ancestors().take_while(|level| *level != from).map(PathBuf::from).collect();
        levels.iter().rev().try_for_each(|level| volume.make_dir(level))?;
    }
    for path in &paths {
        match volume.rename(&from.join(path), &to.join(path)) {
            Err(error) if error.is_not_found() => {}
            outcome => outcome?,
        }
    }
    for parent in parents {
        volume.sync_dir(&to.join(parent))?;
        volume.sync_dir(&from.join(parent))?;
    }
    volume.remove(&list)?;
    volume.sync_dir(from)
}
