//! Histograms of how long things take. Each has one thread that writes to it, so counting never waits.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// The buckets' upper bounds. One more takes whatever is slower.
const BOUNDS_US: [u64; 15] = [
    100, 250, 500, 1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000, 1_000_000, 2_500_000,
    10_000_000,
];

/// Aligned so that it shares no cache line with what other threads write.
#[derive(Debug, Default)]
#[repr(align(64))]
pub struct Histogram {
    counts: [AtomicU64; BOUNDS_US.len() + 1],
    total_us: AtomicU64,
}

impl Histogram {
    pub fn record(&self, time: Duration) {
        let time_us = time.as_micros() as u64;
        self.counts[BOUNDS_US.partition_point(|&bound_us| bound_us < time_us)].fetch_add(1, Relaxed);
        self.total_us.fetch_add(time_us, Relaxed);
    }
}

/// What some histograms held, together, when they were read.
#[derive(Clone, Copy, Debug, Default)]
pub struct Latencies {
    counts: [u64; BOUNDS_US.len() + 1],
    total_us: u64,
}

impl<'a> FromIterator<&'a Histogram> for Latencies {
    fn from_iter<I: IntoIterator<Item = &'a Histogram>>(histograms: I) -> Self {
        let mut sum = Self::default();
        for histogram in histograms {
            sum.counts.iter_mut().zip(&histogram.counts).for_each(|(sum, count)| *sum += count.load(Relaxed));
            sum.total_us += histogram.total_us.load(Relaxed);
        }
        sum
    }
}

impl Latencies {
    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    pub fn total_seconds(&self) -> f64 {
        self.total_us as f64 / 1e6
    }

    /// Each bucket's upper bound in seconds, and how many fell in it and in none before.
    pub fn buckets(&self) -> impl Iterator<Item = (f64, u64)> {
        BOUNDS_US.into_iter().map(|bound_us| bound_us as f64 / 1e6).chain([f64::INFINITY]).zip(self.counts)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bound_belongs_to_its_own_bucket() {
        let [one, other] = [[100, 101], [0, 60_000_000]].map(|times_us| {
            let histogram = Histogram::default();
            times_us.into_iter().for_each(|time_us| histogram.record(Duration::from_micros(time_us)));
            histogram
        });
        let both = Latencies::from_iter([&one, &other]);
        let filled = Vec::from_iter(both.buckets().filter(|(_, count)| *count > 0));
        assert_eq!(filled, [(0.0001, 2), (0.00025, 1), (f64::INFINITY, 1)]);
        assert_eq!((both.count(), both.total_seconds()), (4, 60.000201));
    }
}
