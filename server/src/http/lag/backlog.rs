//! The arithmetic of lag. It reads no clock and asks the engine nothing.

use std::ops::Range;

use millrun_engine::log::Bounds;

use crate::http::report::Backlog;

/// What is left to read. A commit below the log's start counts from the start, and one past its end leaves nothing.
pub fn unread(bounds: Bounds, committed: u64) -> Range<u64> {
    committed.clamp(bounds.start, bounds.end)..bounds.end
}

/// None for a record without a timestamp. A producer's clock may be ahead of ours.
pub fn age_seconds(timestamp_ms: i64, now_ms: i64) -> Option<f64> {
    (timestamp_ms >= 0).then(|| (now_ms - timestamp_ms).max(0) as f64 / 1000.0)
}

pub fn total(lags: impl Iterator<Item = Option<u64>>) -> Option<u64> {
    lags.flatten().reduce(u64::saturating_add)
}

impl Backlog {
    pub(in crate::http) fn new(
        lag: Option<u64>,
        oldest_seconds: Option<f64>,
        produce_rate: f64,
        consume_rate: f64,
    ) -> Self {
        // Sums of equal rates can differ in their last bits.
        const GAIN_MIN: f64 = 1e-6;
        let gain = consume_rate - produce_rate;
        let recovery_seconds = lag.filter(|_| gain > GAIN_MIN).map(|lag| lag as f64 / gain);
        Self { lag, oldest_seconds, produce_rate, consume_rate, recovery_seconds }
    }

    pub(in crate::http) fn sum(parts: impl Iterator<Item = Self> + Clone) -> Self {
        let rate = |rate: fn(Self) -> f64| parts.clone().map(rate).fold(0.0, |sum, rate| sum + rate);
        Self::new(
            total(parts.clone().map(|part| part.lag)),
            parts.clone().filter_map(|part| part.oldest_seconds).reduce(f64::max),
            rate(|part| part.produce_rate),
            rate(|part| part.consume_rate),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_commit_outside_the_log_counts_from_its_nearer_end() {
        let unread = [3, 15, 25].map(|committed| unread(Bounds { start: 10, end: 20 }, committed));
        assert_eq!(unread, [10..20, 15..20, 20..20]);
    }

    #[test]
    fn only_a_shrinking_lag_has_a_time_to_recover() {
        let recovery = |produce, consume| Backlog::new(Some(600), None, produce, consume).recovery_seconds;
        assert_eq!(recovery(40.0, 100.0), Some(10.0));
        assert_eq!([recovery(100.0, 40.0), recovery(0.0, 0.0), recovery(0.3, 0.1 + 0.2)], [None; 3]);
    }

    #[test]
    fn a_sum_has_the_oldest_age_and_recovers_at_the_summed_rates() {
        let uncommitted = Backlog::default();
        let parts =
            [Backlog::new(Some(90), Some(5.0), 0.0, 30.0), Backlog::new(Some(10), Some(7.0), 10.0, 0.0), uncommitted];
        let sum = Backlog::sum(parts.into_iter());
        assert_eq!((sum.lag, sum.oldest_seconds, sum.recovery_seconds), (Some(100), Some(7.0), Some(5.0)));
        assert_eq!(Backlog::sum([uncommitted].into_iter()).lag, None);
    }

    #[test]
    fn an_age_is_never_negative() {
        assert_eq!([500, 9000, -1].map(|stamp| age_seconds(stamp, 2000)), [Some(1.5), Some(0.0), None]);
    }
}
