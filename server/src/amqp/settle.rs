//! Acknowledgements, gathered so that each queue hears once of all that a read brought.

use millrun_engine::queue::{Command, Holder, Place, Verdict};
use millrun_engine::routing::QueueId;
use rustc_hash::FxHashMap;

use super::channel::Channel;
use super::fault::{Outcome, PRECONDITION_FAILED};
use super::session::Session;
use super::unsettled::Held;

struct Batch {
    queue: QueueId,
    holder: Holder,
    verdict: Verdict,
    places: Vec<Place>,
}

#[derive(Default)]
pub struct Settlements {
    batches: Vec<Batch>,
    latest: FxHashMap<(QueueId, Holder), usize>,
    /// Whether one of them puts a message in a queue, which a later publish must not overtake.
    pub moves_messages: bool,
    /// The channels that have settled something.
    pub channels: Vec<u16>,
}

impl Settlements {
    pub fn is_empty(&self) -> bool {
        self.batches.is_empty()
    }

    #[inline]
    fn add(&mut self, queue: QueueId, holder: Holder, verdict: Verdict, place: Place) {
        let fits = |batch: &&mut Batch| batch.queue == queue && batch.holder == holder && batch.verdict == verdict;
        if let Some(batch) = self.batches.last_mut().filter(fits) {
            return batch.places.push(place);
        }
        if let Some(batch) = self.latest.get(&(queue, holder)).map(|&index| &mut self.batches[index]).filter(fits) {
            return batch.places.push(place);
        }
        self.moves_messages |= verdict != Verdict::Ack;
        self.latest.insert((queue, holder), self.batches.len());
        self.batches.push(Batch { queue, holder, verdict, places: vec![place] });
    }

    pub fn drain(&mut self) -> impl Iterator<Item = (QueueId, Command)> {
        self.latest.clear();
        self.moves_messages = false;
        self.batches.drain(..).map(|batch| (batch.queue, Command::Settle(batch.holder, batch.places, batch.verdict)))
    }
}

impl Channel {
    /// `basic.ack`, `basic.nack` and `basic.reject`.
    #[inline]
    pub fn acknowledge(&mut self, session: &mut Session, tag: u64, multiple: bool, verdict: Verdict) -> Outcome {
        let is_known = match &mut self.tx {
            Some(tx) => self.unsettled.take(tag, multiple, |held| tx.verdicts.push((held, verdict))),
            None => self.settle(session, tag, multiple, verdict),
        };
        if is_known { Ok(()) } else { PRECONDITION_FAILED.refuse(format_args!("unknown delivery tag {tag}")) }
    }

    #[inline]
    pub fn settle(&mut self, session: &mut Session, tag: u64, multiple: bool, verdict: Verdict) -> bool {
        let (holder, freed) = (self.holder, &mut self.freed);
        self.unsettled.take(tag, multiple, |held| session.settle(holder, freed, held, verdict))
    }

    /// Gives the prefetch that settling has freed back to the queues. They must have had the settlements first.
    pub fn refill_prefetch(&mut self, session: &mut Session) {
        self.shared_prefetch.give_back(std::mem::take(&mut self.freed));
        if self.has_shared_prefetch {
            self.wake_consumers(session);
        }
    }
}

impl Session {
    /// `freed` is the holding channel's.
    #[inline]
    pub fn settle(&mut self, holder: Holder, freed: &mut u32, held: Held, verdict: Verdict) {
        self.settlements.add(held.queue, holder, verdict, held.place);
        if held.was_pushed {
            if *freed == 0 {
                self.settlements.channels.push(Channel::number_of(holder));
            }
            *freed += 1;
        }
    }
}
