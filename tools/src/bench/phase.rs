//! One stretch of load: when it must stop, what it achieved, and the progress line that shows both.

use std::cell::{Cell, RefCell};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use anyhow::Context;
use hdrhistogram::Histogram;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::report::{Flow, Interval, Latency};
use crate::failure::Result;
use crate::units;

/// A wake-up that is later than this was held up.
const WAKE_UP_MAX: Duration = Duration::from_millis(1);

pub struct Phase {
    label: &'static str,
    pub start: Instant,
    duration: Duration,
    bytes_max: u64,
    bytes: Cell<u64>,
    pub written: Tally,
    pub read: Tally,
    /// For how long in all some alarm was overdue, and when the last one was heard.
    held_up: Cell<(Duration, Instant)>,
}

/// Work that has been completed.
pub struct Tally {
    flow: Cell<Flow>,
    last: Cell<Option<Instant>>,
    microseconds: RefCell<Histogram<u64>>,
    intervals: Option<Intervals>,
}

/// Latencies again, by the stretch of the phase in which the work was completed.
struct Intervals {
    start: Instant,
    length: Duration,
    microseconds: RefCell<Vec<Histogram<u64>>>,
}

impl Phase {
    pub fn begin(label: &'static str, duration: Duration, bytes_max: u64) -> Self {
        let (written, read, start) = (Tally::new(), Tally::new(), Instant::now());
        let held_up = Cell::new((Duration::ZERO, start));
        Self { label, start, duration, bytes_max, bytes: Cell::new(0), written, read, held_up }
    }

    pub fn with_intervals(mut self, length: Option<Duration>) -> Self {
        for tally in [&mut self.written, &mut self.read] {
            tally.intervals =
                length.map(|length| Intervals { start: self.start, length, microseconds: RefCell::default() });
        }
        self
    }

    /// Whether work that starts at `time` belongs to the phase.
    pub fn is_open_at(&self, time: Instant) -> bool {
        time.saturating_duration_since(self.start) < self.duration && self.bytes.get() < self.bytes_max
    }

    pub fn spend(&self, bytes: u64) {
        self.bytes.set(self.bytes.get() + bytes);
    }

    /// How long the generator's own thread, busy or without a core, kept messages from leaving on schedule.
    pub fn held_up(&self) -> Duration {
        self.held_up.get().0
    }

    /// Alarms that are overdue together count once.
    fn woke(&self, due: Instant, now: Instant) {
        self.held_up.update(|(total, last)| (total + now.saturating_duration_since(last.max(due + WAKE_UP_MAX)), now));
    }

    /// Runs `work`, with a progress line if standard error is a terminal.
    pub async fn show<T>(&self, work: impl Future<Output = T>) -> T {
        const STEPS: f64 = 1000.0;
        let style = ProgressStyle::with_template("{prefix:>8} {bar:30} {elapsed:>3}  {wide_msg}");
        let bar = ProgressBar::new(STEPS as u64).with_style(style.expect("a valid template")).with_prefix(self.label);
        let bar = bar.with_finish(ProgressFinish::AndClear);
        let mut work = std::pin::pin!(work);
        loop {
            if let Ok(outcome) = tokio::time::timeout(Duration::from_millis(250), &mut work).await {
                return outcome;
            }
            let elapsed = self.start.elapsed();
            let done = elapsed.div_duration_f64(self.duration).max(self.bytes.get() as f64 / self.bytes_max as f64);
            let rates = [("written", &self.written), ("read", &self.read)].map(|(verb, tally)| {
                let rate = tally.flow.get().messages as f64 / elapsed.as_secs_f64();
                if rate > 0.0 { format!("{}/s {verb}  ", units::count(rate as u64)) } else { String::new() }
            });
            bar.set_message(rates.concat());
            bar.set_position((done * STEPS) as u64);
        }
    }
}

impl Tally {
    fn new() -> Self {
        let histogram = Histogram::new(3).expect("three figures are allowed");
        Self { flow: Cell::default(), last: Cell::new(None), microseconds: RefCell::new(histogram), intervals: None }
    }

    pub fn add(&self, now: Instant, messages: u64, payload_bytes: u64, batch_bytes: u64) {
        self.last.set(Some(now));
        self.flow.update(|flow| Flow {
            messages: flow.messages + messages,
            payload_bytes: flow.payload_bytes + payload_bytes,
            batch_bytes: flow.batch_bytes + batch_bytes,
            ..flow
        });
    }

    pub fn time(&self, latency: Duration, messages: u64) {
        let record = |histogram: &mut Histogram<u64>| {
            histogram.record_n(latency.as_micros() as u64, messages).expect("the histogram grows");
        };
        record(&mut self.microseconds.borrow_mut());
        if let Some(Intervals { start, length, microseconds }) = &self.intervals {
            let (index, mut all) = (start.elapsed().div_duration_f64(*length) as usize, microseconds.borrow_mut());
            all.resize_with(index + 1, || Histogram::new(2).expect("two figures are allowed"));
            record(&mut all[index]);
        }
    }

    /// None unless they were asked for, and something was timed.
    pub fn intervals(&self) -> Option<Vec<Interval>> {
        let all = self.intervals.as_ref()?.microseconds.borrow();
        let interval =
            |histogram: &Histogram<u64>| Interval { messages: histogram.len(), latency_ms: latency(histogram) };
        (!all.is_empty()).then(|| all.iter().map(interval).collect())
    }

    /// The totals, over the time from `start` to the last completion.
    pub fn since(&self, start: Instant) -> Option<Flow> {
        let (flow, seconds) = (self.flow.get(), (self.last.get()? - start).as_secs_f64());
        Some(Flow {
            seconds,
            messages_per_second: flow.messages as f64 / seconds,
            payload_bytes_per_second: flow.payload_bytes as f64 / seconds,
            latency_ms: latency(&self.microseconds.borrow()),
            ..flow
        })
    }
}

fn latency(microseconds: &Histogram<u64>) -> Option<Latency> {
    let at = |quantile| microseconds.value_at_quantile(quantile) as f64 / 1e3;
    (!microseconds.is_empty()).then(|| Latency {
        p50: at(0.5),
        p90: at(0.9),
        p99: at(0.99),
        p999: at(0.999),
        max: at(1.0),
    })
}

/// Tokio's timers round up to a millisecond, which would be charged to the broker as latency. This one does not.
pub struct Alarm(AsyncFd<OwnedFd>);

impl Alarm {
    pub fn new() -> Result<Self> {
        let timer =
            rustix::time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::NONBLOCK | TimerfdFlags::CLOEXEC);
        let timer = timer.context("could not make a timer")?;
        // SAFETY: an `OwnedFd` stays open, as one descriptor, for as long as the `AsyncFd` owns it.
        let timer = unsafe { AsyncFd::register(timer) };
        Ok(Self(timer.map_err(std::io::Error::from).context("could not watch a timer")?))
    }

    pub async fn sleep_until(&self, time: Instant, phase: &Phase) {
        let wait = time.saturating_duration_since(Instant::now());
        if !wait.is_zero() {
            let once =
                Itimerspec { it_interval: Timespec::default(), it_value: wait.try_into().expect("a short wait") };
            rustix::time::timerfd_settime(&self.0, TimerfdTimerFlags::empty(), &once).expect("a valid timer");
            let rung = self.0.async_io(Interest::READABLE, |timer| Ok(rustix::io::read(timer, &mut [0; 8])?));
            rung.await.expect("a valid timer");
            phase.woke(time, Instant::now());
        }
    }
}

/// Runs the tasks together, until all have ended or one has failed.
pub async fn all<'a>(tasks: impl IntoIterator<Item = impl Future<Output = Result<()>> + 'a>) -> Result<()> {
    use futures_util::stream::{FuturesUnordered, TryStreamExt};
    tasks.into_iter().collect::<FuturesUnordered<_>>().try_collect().await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stall_counts_once_however_many_alarms_it_delays() {
        let phase = Phase::begin("timed", Duration::MAX, u64::MAX);
        let at = |ms| phase.start + Duration::from_millis(ms);
        for (due, now) in [(5, 5), (10, 20), (12, 20), (15, 21), (30, 31)] {
            phase.woke(at(due), at(now));
        }
        assert_eq!(phase.held_up(), Duration::from_millis(10));
    }
}
