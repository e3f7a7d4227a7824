//! The time, in milliseconds since the Unix epoch.

use std::time::{Duration, SystemTime};

use tokio::time::Instant;

#[derive(Clone, Copy, Debug)]
pub struct Clock {
    started: Instant,
    started_ms: i64,
    follows_system: bool,
}

impl Clock {
    pub fn system() -> Self {
        Self { started: Instant::now(), started_ms: system_ms(), follows_system: true }
    }

    /// A clock that reads `now_ms` now, and moves with the runtime's time, which a test can pause.
    pub fn starting_at(now_ms: i64) -> Self {
        Self { started: Instant::now(), started_ms: now_ms, follows_system: false }
    }

    /// For comparing with records' timestamps. It jumps when the system's clock is set.
    pub fn wall(&self) -> i64 {
        if self.follows_system { system_ms() } else { self.steady() }
    }

    /// For timeouts. It agrees with [`Self::wall`] at start-up, and never jumps.
    pub fn steady(&self) -> i64 {
        self.started_ms + self.started.elapsed().as_millis() as i64
    }

    /// When [`Self::steady`] will read `steady_ms`, or a year from now if that is sooner.
    pub fn instant(&self, steady_ms: i64) -> Instant {
        const YEAR_MS: i64 = 365 * 24 * 3_600_000;
        let ahead = steady_ms.min(self.steady() + YEAR_MS).saturating_sub(self.started_ms);
        self.started + Duration::from_millis(ahead.max(0) as u64)
    }
}

fn system_ms() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_millis() as i64)
}
