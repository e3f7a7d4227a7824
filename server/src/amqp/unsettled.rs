//! A channel's deliveries that await an acknowledgement. Settling in order costs a step for each, and in any other
//! order a search; memory follows the number that are unsettled, however old the oldest.

use std::collections::VecDeque;

use millrun_engine::queue::Place;
use millrun_engine::routing::QueueId;

#[derive(Clone, Copy, Debug)]
pub struct Held {
    pub tag: u64,
    pub queue: QueueId,
    pub place: Place,
    /// Whether it went to a consumer, and so counts against the channel's prefetch.
    pub was_pushed: bool,
    pub sent_ms: i64,
    pub timeout_ms: i64,
}

impl Held {
    pub fn due_ms(&self) -> i64 {
        self.sent_ms.saturating_add(self.timeout_ms)
    }
}

#[derive(Default)]
pub struct Unsettled {
    /// In order of tag. One that is settled out of turn leaves a gap, until gaps are the most of it.
    slots: VecDeque<(u64, Option<Held>)>,
    gaps: usize,
}

impl Unsettled {
    #[inline]
    pub fn push(&mut self, held: Held) {
        self.slots.push_back((held.tag, Some(held)));
    }

    pub fn iter(&self) -> impl Iterator<Item = &Held> {
        self.slots.iter().filter_map(|slot| slot.1.as_ref())
    }

    /// Gives `each` what an acknowledgement names, or says that its tag is unknown. With `multiple`, 0 names all.
    #[inline]
    pub fn take(&mut self, tag: u64, multiple: bool, mut each: impl FnMut(Held)) -> bool {
        let count = if multiple && tag == 0 {
            self.slots.len()
        } else {
            let is_first = self.slots.front().is_some_and(|slot| slot.0 == tag);
            let index = if is_first { Ok(0) } else { self.slots.binary_search_by_key(&tag, |slot| slot.0) };
            let Some(index) = index.ok().filter(|&index| self.slots[index].1.is_some()) else { return false };
            if !multiple && !is_first {
                self.slots[index].1.take().map(each);
                self.gaps += 1;
                if self.gaps > self.slots.len() / 2 {
                    self.close_gaps();
                }
                return true;
            }
            index + 1
        };
        for _ in 0..count {
            match self.slots.pop_front() {
                Some((_, Some(held))) => each(held),
                _ => self.gaps -= 1,
            }
        }
        while self.slots.pop_front_if(|slot| slot.1.is_none()).is_some() {
            self.gaps -= 1;
        }
        true
    }

    /// Takes back deliveries whose acknowledgements were rolled back.
    pub fn restore(&mut self, deliveries: impl Iterator<Item = Held>) {
        self.close_gaps();
        deliveries.for_each(|held| self.push(held));
        self.slots.make_contiguous().sort_by_key(|slot| slot.0);
    }

    fn close_gaps(&mut self) {
        self.slots.retain(|slot| slot.1.is_some());
        self.gaps = 0;
    }
}
