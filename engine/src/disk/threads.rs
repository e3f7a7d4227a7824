//! The portable disk: every call blocks one of the runtime's spare threads.

use super::{Disk, Volume};

pub struct Threads(pub Volume);

impl Disk for Threads {
    fn name(&self) -> &'static str {
        "threads"
    }

    fn volume(&self) -> &Volume {
        &self.0
    }

    fn spawn(&self, job: Box<dyn FnOnce() + Send>) {
        tokio::task::spawn_blocking(job);
    }
}
