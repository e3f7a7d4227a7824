//! Publications on their way to the disk, and the confirms that each of them owes.
//!
//! They are confirmed in the order that they were made, so one `basic.ack` covers a channel's whole run of them.

use std::collections::VecDeque;
use std::ops::Range;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use millrun_engine::queue::{Confirms, Holder, Publication};
use millrun_engine::{Engine, Stopped};

use super::channel::Channel;
use super::codec::Method;
use super::link::Output;
use super::pressure::weight;
use crate::census::Seat;
use crate::net::{Budget, Charge};

/// A connection is not read while this much of what it published waits for the disk.
const IN_FLIGHT_BYTES_MAX: usize = 16 << 20;
/// What a publication costs beyond its messages.
const PUBLICATION_BYTES: usize = 512;

/// Publishes in a row on one channel.
struct Run {
    holder: Holder,
    tags: Range<u64>,
    /// Where the first is in the publication. A direct reply is in none.
    index: Option<u32>,
}

struct Flight<T> {
    outcome: BoxFuture<'static, T>,
    runs: Vec<Run>,
    bytes: usize,
    charge: Charge,
    since: Instant,
}

#[derive(Default)]
pub struct Pipeline {
    /// What the read that is being parsed has brought.
    pub publication: Publication,
    runs: Vec<Run>,
    /// Not yet in the queues' mailboxes, because the disk is behind.
    posting: Option<Flight<Confirms>>,
    flights: VecDeque<Flight<Result<Vec<u32>, Stopped>>>,
    bytes: usize,
    window: Window,
}

/// What a client has shown of how many messages it sends before it stops to wait for confirms.
#[derive(Default)]
struct Window {
    unconfirmed: u64,
    widest: u64,
    /// The channel of the latest.
    holder: Option<Holder>,
}

impl Window {
    /// Notes messages that await confirms. True if the client has never asked for one, or is far from having to stop.
    fn send(&mut self, runs: &[Run]) -> bool {
        let mut is_streaming = self.unconfirmed > 0;
        for run in runs {
            // One channel may wait for each confirm while another streams.
            is_streaming &= self.holder.replace(run.holder) == Some(run.holder);
        }
        self.unconfirmed += count(runs);
        self.widest = self.widest.max(self.unconfirmed);
        self.widest == 0 || (is_streaming && 4 * self.unconfirmed <= self.widest)
    }

    fn confirm(&mut self, count: u64) {
        self.unconfirmed -= count;
        // It may have been waiting for just this.
        if self.unconfirmed == 0 {
            self.widest = self.widest.div_ceil(2);
        }
    }
}

fn count(runs: &[Run]) -> u64 {
    runs.iter().map(|run| run.tags.end - run.tags.start).sum()
}

/// One `basic.ack` or `basic.nack`.
struct Answer {
    holder: Holder,
    tags: Range<u64>,
    is_taken: bool,
}

#[derive(Default)]
pub struct Answers(Vec<Answer>);

impl Pipeline {
    #[inline]
    pub fn owe_confirm(&mut self, holder: Holder, tag: u64, index: Option<u32>) {
        if let Some(run) = self.runs.last_mut()
            && run.holder == holder
            && run.index.map(|first| first + (tag - run.tags.start) as u32) == index
        {
            return run.tags.end += 1;
        }
        self.runs.push(Run { holder, tags: tag..tag + 1, index });
    }

    pub fn has_gathered(&self) -> bool {
        !self.publication.is_empty() || !self.runs.is_empty()
    }

    pub fn is_posting(&self) -> bool {
        self.posting.is_some()
    }

    pub fn is_idle(&self) -> bool {
        self.bytes == 0
    }

    pub fn has_room(&self) -> bool {
        !self.is_posting() && self.bytes < IN_FLIGHT_BYTES_MAX
    }

    /// Starts what has gathered on its way. [`Self::poll_posted`] takes it there.
    pub fn post(&mut self, engine: &Engine, budget: &Budget) {
        if !self.has_gathered() {
            return;
        }
        assert!(!self.is_posting(), "nothing is parsed while a publication waits");
        let (engine, mut publication) = (engine.clone(), std::mem::take(&mut self.publication));
        publication.is_unhurried = self.window.send(&self.runs);
        let bytes = PUBLICATION_BYTES + weight(publication.len(), publication.bytes());
        self.bytes += bytes;
        let outcome = async move { engine.publish(publication).await }.boxed();
        self.posting = Some(Flight {
            outcome,
            runs: std::mem::take(&mut self.runs),
            bytes,
            charge: budget.charge(bytes),
            since: Instant::now(),
        });
    }

    pub fn poll_posted(&mut self, context: &mut Context<'_>) -> Poll<()> {
        if let Some(posting) = &mut self.posting {
            let outcome = ready!(posting.outcome.poll_unpin(context)).wait().boxed();
            let Flight { runs, bytes, charge, since, .. } = self.posting.take().expect("it was just polled");
            self.flights.push_back(Flight { outcome, runs, bytes, charge, since });
        }
        Poll::Ready(())
    }

    /// The confirms of every publication that has become durable. Pending for as long as there is none.
    pub fn poll_landed(&mut self, context: &mut Context<'_>, seat: &Seat) -> Poll<Result<Answers, Stopped>> {
        let mut answers = None;
        while let Some(flight) = self.flights.front_mut()
            && let Poll::Ready(refused) = flight.outcome.poll_unpin(context)?
        {
            let (flight, answers) = (self.flights.pop_front(), answers.get_or_insert_with(Answers::default));
            let Flight { runs, bytes, since, .. } = flight.expect("it was just polled");
            seat.published(since);
            self.bytes -= bytes;
            self.window.confirm(count(&runs));
            runs.into_iter().for_each(|run| answers.add_run(run, &refused));
        }
        answers.map_or(Poll::Pending, |answers| Poll::Ready(Ok(answers)))
    }
}

impl Answers {
    fn add_run(&mut self, Run { holder, tags, index }: Run, refused: &[u32]) {
        let mut next = tags.start;
        if let Some(first) = index {
            let position = |index: u64| refused.partition_point(|&refused| u64::from(refused) < index);
            for index in &refused[position(first.into())..position(u64::from(first) + tags.end - tags.start)] {
                let tag = tags.start + u64::from(index - first);
                self.add(holder, next..tag, true);
                next = tag + 1;
                self.add(holder, tag..next, false);
            }
        }
        self.add(holder, next..tags.end, true);
    }

    fn add(&mut self, holder: Holder, tags: Range<u64>, is_taken: bool) {
        match self.0.last_mut() {
            _ if tags.is_empty() => {}
            Some(last) if last.holder == holder && last.is_taken == is_taken => last.tags.end = tags.end,
            _ => self.0.push(Answer { holder, tags, is_taken }),
        }
    }

    pub fn put(self, out: &mut Output, is_open: impl Fn(Holder) -> bool) {
        for Answer { holder, tags, is_taken } in self.0.into_iter().filter(|answer| is_open(answer.holder)) {
            let (delivery_tag, multiple) = (tags.end - 1, tags.end - tags.start > 1);
            let method = match is_taken {
                true => Method::BasicAck { delivery_tag, multiple },
                false => Method::BasicNack { delivery_tag, multiple, requeue: false },
            };
            out.method(Channel::number_of(holder), method);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Holder, Run, Window};

    fn one_on(channel: u64) -> [Run; 1] {
        [Run { holder: Holder(channel), tags: 1..2, index: None }]
    }

    #[test]
    fn only_a_client_that_is_far_from_its_window_is_kept_waiting() {
        let mut window = Window::default();
        assert!(window.send(&[]), "it waits for nothing");
        assert!((0..100).all(|_| !window.send(&one_on(1))), "a window that has never been wider may be full");
        window.confirm(99);
        assert_eq!((0..99).filter(|_| window.send(&one_on(1))).count(), 24);
    }

    #[test]
    fn a_client_that_waits_for_each_batch_is_never_kept_waiting() {
        let mut window = Window::default();
        for size in [1, 1, 10, 10, 1, 50, 50] {
            let kept = (0..size).map(|_| window.send(&one_on(1))).last();
            assert_eq!(kept, Some(false), "the last of {size}");
            window.confirm(size);
        }
    }

    #[test]
    fn a_channel_that_waits_for_each_confirm_is_not_kept_waiting_beside_one_that_streams() {
        let mut window = Window::default();
        (0..100).for_each(|_| _ = window.send(&one_on(1)));
        window.confirm(99);
        assert_eq!([1, 2, 1, 1].map(|channel| window.send(&one_on(channel))), [true, false, false, true]);
    }
}
