//! Publications on their way to the disk, and the confirms that each of them owes.
//!
//! They are confirmed in the order that they were made, so one `basic.ack` covers a channel's whole run of them.

use std::collections::VecDeque;
use std::ops::Range;
use std::task::{Context, Poll, ready};

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use millrun_engine::queue::{Confirms, Holder, Publication};
use millrun_engine::{Engine, Stopped};

use super::channel::Channel;
use super::codec::Method;
use super::link::Output;
use super::pressure::weight;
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
    outcome: LocalBoxFuture<'static, T>,
    runs: Vec<Run>,
    bytes: usize,
    charge: Charge,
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
}

/// A publication that is durable.
pub struct Landed {
    runs: Vec<Run>,
    refused: Vec<u32>,
}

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

    pub fn has_room(&self) -> bool {
        !self.is_posting() && self.bytes < IN_FLIGHT_BYTES_MAX
    }

    /// Starts what has gathered on its way. [`Self::poll_posted`] takes it there.
    pub fn post(&mut self, engine: &Engine, budget: &Budget) {
        if !self.has_gathered() {
            return;
        }
        assert!(!self.is_posting(), "nothing is parsed while a publication waits");
        let (engine, publication) = (engine.clone(), std::mem::take(&mut self.publication));
        let bytes = PUBLICATION_BYTES + weight(publication.len(), publication.bytes());
        self.bytes += bytes;
        let outcome = async move { engine.publish(publication).await }.boxed_local();
        self.posting =
            Some(Flight { outcome, runs: std::mem::take(&mut self.runs), bytes, charge: budget.charge(bytes) });
    }

    pub fn poll_posted(&mut self, context: &mut Context<'_>) -> Poll<()> {
        if let Some(posting) = &mut self.posting {
            let outcome = ready!(posting.outcome.poll_unpin(context)).wait().boxed_local();
            let Flight { runs, bytes, charge, .. } = self.posting.take().expect("it was just polled");
            self.flights.push_back(Flight { outcome, runs, bytes, charge });
        }
        Poll::Ready(())
    }

    /// Pending for as long as nothing is in flight.
    pub fn poll_landed(&mut self, context: &mut Context<'_>) -> Poll<Result<Landed, Stopped>> {
        let Some(flight) = self.flights.front_mut() else { return Poll::Pending };
        let refused = ready!(flight.outcome.poll_unpin(context));
        let Flight { runs, bytes, .. } = self.flights.pop_front().expect("it was just polled");
        self.bytes -= bytes;
        Poll::Ready(refused.map(|refused| Landed { runs, refused }))
    }
}

impl Landed {
    pub fn confirm(self, out: &mut Output, is_open: impl Fn(Holder) -> bool) {
        for Run { holder, tags, index } in self.runs.into_iter().filter(|run| is_open(run.holder)) {
            let mut answer = |tags: Range<u64>, is_taken| {
                let (delivery_tag, multiple) = (tags.end - 1, tags.end - tags.start > 1);
                let method = match is_taken {
                    true => Method::BasicAck { delivery_tag, multiple },
                    false => Method::BasicNack { delivery_tag, multiple, requeue: false },
                };
                if !tags.is_empty() {
                    out.method(Channel::number_of(holder), method);
                }
            };
            let mut next = tags.start;
            if let Some(first) = index {
                let position = |index: u64| self.refused.partition_point(|&refused| u64::from(refused) < index);
                let refused = &self.refused[position(first.into())..position(u64::from(first) + tags.end - tags.start)];
                for stretch in refused.chunk_by(|before, after| before + 1 == *after) {
                    let start = tags.start + u64::from(stretch[0] - first);
                    answer(next..start, true);
                    next = start + stretch.len() as u64;
                    answer(start..next, false);
                }
            }
            answer(next..tags.end, true);
        }
    }
}
