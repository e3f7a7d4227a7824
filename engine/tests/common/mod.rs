//! What the tests that run an engine on a simulated machine share. None of them needs all of it.
#![allow(dead_code)]

use std::time::Duration;

use millrun_engine::Engine;
use millrun_engine::catalog::Change;
use millrun_engine::disk::sim::Machine;
use millrun_engine::log::{Bounds, LogId};

pub const EPOCH_MS: i64 = 1_800_000_000_000;

/// Runs in virtual time until `life` ends, and then drops every task, as a crash does.
pub fn simulate<T>(life: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    tokio::task::LocalSet::new().block_on(&runtime, life)
}

pub async fn pass_seconds(seconds: u64) {
    tokio::time::sleep(Duration::from_secs(seconds)).await;
}

/// Of two configs with one name, the later counts.
pub fn create<'a>(name: &str, partitions: u32, configs: impl IntoIterator<Item = &'a (&'a str, &'a str)>) -> Change {
    let overrides = configs.into_iter().map(|&(name, value)| (name.into(), value.into())).collect();
    Change::Create { name: name.into(), partitions: Some(partitions), overrides }
}

pub async fn bounds(engine: &Engine, log: LogId) -> Bounds {
    engine.status(vec![log]).await.unwrap().remove(0).unwrap().bounds
}

/// The size of the files whose names end so.
pub fn bytes_of(machine: &Machine, ending: &str) -> u64 {
    let files = machine.files().into_iter();
    files.filter(|(path, _)| path.to_string_lossy().ends_with(ending)).map(|(_, length)| length).sum()
}
