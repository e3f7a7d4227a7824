//! When each message left, or was due to, and so how long it took. The clock is read for a write, not for a message.

use std::cell::RefCell;
use std::ops::Range;
use std::time::{Duration, Instant};

use crate::bench::phase::Tally;

pub struct Departures {
    start: Instant,
    first: u64,
    rate: Option<u64>,
    /// Without a rate: the serial numbers in each write, and its time.
    writes: RefCell<Vec<(Range<u64>, Instant)>>,
}

/// Times the messages that arrive at one moment. Those that also left together are recorded together.
pub struct Stopwatch<'a> {
    departures: &'a Departures,
    tally: &'a Tally,
    now: Instant,
    together: (Range<u64>, Instant),
    count: u64,
}

impl Departures {
    /// The message numbered `first` is due at `start`.
    pub fn new(start: Instant, first: u64, rate: Option<u64>) -> Self {
        Self { start, first, rate, writes: RefCell::default() }
    }

    /// With a rate, every message has its time on a fixed schedule.
    pub fn due(&self, serial: u64) -> Option<Instant> {
        self.rate.map(|rate| self.start + Duration::from_secs_f64((serial - self.first) as f64 / rate as f64))
    }

    pub fn add(&self, serials: Range<u64>, now: Instant) {
        if self.rate.is_none() {
            self.writes.borrow_mut().push((serials, now));
        }
    }

    pub fn stopwatch<'a>(&'a self, tally: &'a Tally, now: Instant) -> Stopwatch<'a> {
        Stopwatch { departures: self, tally, now, together: (0..0, now), count: 0 }
    }

    fn find(&self, serial: u64) -> (Range<u64>, Instant) {
        if let Some(due) = self.due(serial) {
            return (serial..serial + 1, due);
        }
        let writes = self.writes.borrow();
        writes[writes.partition_point(|(serials, _)| serials.end <= serial)].clone()
    }
}

impl Stopwatch<'_> {
    /// The message must have been sent in this phase.
    pub fn arrived(&mut self, serial: u64) {
        if !self.together.0.contains(&serial) {
            self.record();
            self.together = self.departures.find(serial);
        }
        self.count += 1;
    }

    fn record(&mut self) {
        if self.count > 0 {
            self.tally.time(self.now - self.together.1, std::mem::take(&mut self.count));
        }
    }
}

impl Drop for Stopwatch<'_> {
    fn drop(&mut self) {
        self.record();
    }
}
