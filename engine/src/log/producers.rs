//! What a log remembers of idempotent producers, so that a batch sent twice is stored once.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::{AppendError, Transactions};
use crate::batch::{Header, Owner};

/// Clients keep at most this many requests in flight.
const BATCHES_REMEMBERED: usize = 5;
const IDLE_MS_MAX: i64 = 24 * 3_600_000;
/// Past this, the half that has been silent longest is forgotten early.
const PRODUCERS_MAX: usize = 100_000;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Producers(FxHashMap<i64, Producer>);

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Producer {
    epoch: i16,
    heard_ms: i64,
    recent: VecDeque<Sent>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Sent {
    sequence: i32,
    count: u32,
    offset: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct ProducerState {
    pub owner: Owner,
    /// Both are -1 if the log remembers only its transaction.
    pub last_sequence: i32,
    pub heard_ms: i64,
    /// Where its open transaction began.
    pub open_since: Option<u64>,
}

impl Sent {
    fn next_sequence(&self) -> i32 {
        self.sequence.wrapping_add_unsigned(self.count) & i32::MAX
    }
}

impl Producers {
    /// Whether the batch is its producer's next. If it is a repeat, the offset that it got the first time.
    pub fn check(&self, header: &Header) -> Result<Option<u64>, AppendError> {
        // As in Kafka, a producer that is unknown, perhaps because it was forgotten, may start anywhere.
        let Some((batch, known)) = header.producer().and_then(|batch| Some((batch, self.0.get(&batch.id)?))) else {
            return Ok(None);
        };
        let expected = match batch.epoch.cmp(&known.epoch) {
            std::cmp::Ordering::Less => return Err(AppendError::StaleEpoch),
            std::cmp::Ordering::Greater => 0,
            std::cmp::Ordering::Equal => {
                let is_repeat = |sent: &&Sent| (sent.sequence, sent.count) == (batch.sequence, header.count());
                if let Some(sent) = known.recent.iter().find(is_repeat) {
                    return Ok(Some(sent.offset));
                }
                known.recent.back().map_or(0, Sent::next_sequence)
            }
        };
        if batch.sequence == expected { Ok(None) } else { Err(AppendError::OutOfOrder { expected }) }
    }

    /// Under KIP-890 each transaction counts from 0, so even an unknown producer's first batch cannot be overtaken.
    pub(super) fn check_start(&self, header: &Header, transactions: &Transactions) -> Result<(), AppendError> {
        let is_unknown = |id| !self.0.contains_key(&id) && transactions.open_since(id).is_none();
        match header.producer() {
            Some(batch) if batch.sequence != 0 && is_unknown(batch.id) => Err(AppendError::OutOfOrder { expected: 0 }),
            _ => Ok(()),
        }
    }

    /// Takes in a batch that has its place in the log.
    pub fn add(&mut self, header: &Header, now_ms: i64) {
        let Some(batch) = header.producer().filter(|_| !header.is_control()) else { return };
        if self.0.len() >= PRODUCERS_MAX {
            self.forget_older_half();
        }
        let fresh = || Producer { epoch: batch.epoch, heard_ms: now_ms, recent: VecDeque::new() };
        let known = self.0.entry(batch.id).or_insert_with(fresh);
        if known.epoch != batch.epoch {
            *known = fresh();
        }
        if known.recent.len() >= BATCHES_REMEMBERED {
            known.recent.pop_front();
        }
        known.heard_ms = now_ms;
        known.recent.reserve_exact(1);
        known.recent.push_back(Sent { sequence: batch.sequence, count: header.count(), offset: header.base_offset() });
    }

    pub fn describe(&self, transactions: &Transactions) -> Vec<ProducerState> {
        let known = self.0.iter().map(|(&id, producer)| {
            let last_sequence =
                producer.recent.back().map_or(-1, |sent| sent.next_sequence().wrapping_sub(1) & i32::MAX);
            (Owner { id, epoch: producer.epoch }, last_sequence, producer.heard_ms)
        });
        let forgotten =
            transactions.owners().filter(|owner| !self.0.contains_key(&owner.id)).map(|owner| (owner, -1, -1));
        let describe = |(owner, last_sequence, heard_ms): (Owner, _, _)| ProducerState {
            owner,
            last_sequence,
            heard_ms,
            open_since: transactions.open_since(owner.id),
        };
        known.chain(forgotten).map(describe).collect()
    }

    pub fn expire(&mut self, now_ms: i64) {
        self.0.retain(|_, producer| now_ms.saturating_sub(producer.heard_ms) < IDLE_MS_MAX);
        self.0.shrink_to(2 * self.0.len());
    }

    fn forget_older_half(&mut self) {
        let last_offset = |producer: &Producer| producer.recent.back().map(|sent| sent.offset);
        let mut offsets: Vec<_> = self.0.values().map(last_offset).collect();
        let median = *offsets.select_nth_unstable(self.0.len() / 2).1;
        self.0.retain(|_, producer| last_offset(producer) >= median);
    }
}
