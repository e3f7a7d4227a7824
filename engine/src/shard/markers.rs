//! Takes a transaction's markers to its participants.
//!
//! The decision is durable by then, so a marker takes effect at once, and rides in whichever commit comes next.

use std::rc::Rc;

use tokio::sync::oneshot;

use super::Shard;
use crate::log::Isolation;
use crate::txn::{Marker, Participant};
use crate::{Engine, Stopped};

/// Markers that may not be durable yet, by shard.
#[derive(Default)]
pub(super) struct Marking(Vec<(usize, oneshot::Receiver<()>)>);

impl Marking {
    /// Returns once they are in their shards' mailboxes.
    pub async fn begin(engine: &Engine, mut markers: Vec<(Participant, Marker)>) -> Self {
        let mut marking = Self::default();
        while let Some((first, _)) = markers.first() {
            let (index, (done, durable)) = (engine.owner(first.log()), oneshot::channel());
            let share: Vec<_> = markers.extract_if(.., |(at, _)| engine.owner(at.log()) == index).collect();
            let mark = move |shard: &Rc<Shard>| {
                share.into_iter().for_each(|(participant, marker)| shard.mark(participant, marker));
                shard.after_lazy_commit(move || _ = done.send(()));
            };
            engine.post(index, mark).await;
            marking.0.push((index, durable));
        }
        marking
    }

    /// Returns once they are durable, hurrying any that are not.
    pub async fn finish(&mut self, engine: &Engine) -> Result<(), Stopped> {
        for (index, _) in self.0.iter().filter(|(_, durable)| durable.is_empty()) {
            engine.post(*index, |shard| shard.after_commit(|| {})).await;
        }
        for (_, durable) in self.0.drain(..) {
            durable.await.map_err(|_| Stopped)?;
        }
        Ok(())
    }
}

impl Shard {
    /// A participant that has nothing of the transaction, or has been deleted, needs no marker.
    fn mark(self: &Rc<Self>, participant: Participant, marker: Marker) {
        match participant {
            Participant::Group(group) => self.mark_group(&group, marker),
            Participant::Log(log) => {
                let Some(slot) = self.slot(log) else { return };
                let stable = slot.log.borrow().stable();
                let Some(bytes) = slot.log.borrow_mut().mark(marker, self.shared.clock.wall()) else { return };
                self.enlist_lazily(&slot, bytes);
                if slot.log.borrow().stable() > stable {
                    slot.tell_watches(u64::MAX, |isolation| isolation == Isolation::Committed);
                }
            }
        }
    }
}
