//! Moves dead letters. Each stays in its queue until it is durable in every queue that it goes to, so a crash can
//! repeat one but never lose one.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use super::{Host, Input};
use crate::Stopped;
use crate::message::{dead_letter, would_cycle};
use crate::queue::{Letter, Publication};
use crate::routing::{Overflow, Queue};
use crate::shard::Shard;

/// How long a letter that must arrive waits before it is offered again.
const RETRY_PAUSE: Duration = Duration::from_secs(1);

impl Shard {
    /// In a task of its own, because a letter may well come back to the queue that it left.
    pub(super) fn forward_letters(self: &Rc<Self>, host: &Rc<Host>) {
        if !host.state.borrow().has_letters() || host.is_forwarding.replace(true) {
            return;
        }
        let (shard, host) = (self.clone(), host.clone());
        tokio::task::spawn_local(async move {
            let mut letters = host.state.borrow_mut().take_letters();
            while !letters.is_empty() && host.closed.get().is_none() {
                let queue = host.state.borrow().queue.clone();
                let Ok(moved) = shard.move_letters(&queue, &mut letters).await else { return };
                let mut moved = moved.into_iter();
                for Letter { place, message, .. } in letters.extract_if(.., |_| moved.next() == Some(true)) {
                    place.inspect(|&place| host.state.borrow_mut().finish(place, message.parts().body.len() as u64));
                }
                if !letters.is_empty() {
                    shard.tell_queue(host.id, Input::Look);
                    tokio::time::sleep(RETRY_PAUSE).await;
                }
            }
            host.is_forwarding.set(false);
            shard.tell_queue(host.id, Input::Look);
        });
    }

    /// Says of each letter whether it is done with.
    async fn move_letters(&self, queue: &Queue, letters: &mut [Letter]) -> Result<Vec<bool>, Stopped> {
        let (catalog, now_ms) = (self.shared.catalog(), self.shared.clock.wall());
        let (Some(target), Some(vhost)) = (&queue.rules.dead_letter, catalog.topology.vhost(&queue.vhost)) else {
            return Ok(vec![true; letters.len()]);
        };
        // One publication for each queue, so that a retry goes only to those that refused.
        let (mut parcels, mut done) = (BTreeMap::<_, (_, Publication, Vec<usize>)>::new(), Vec::new());
        for (index, letter) in letters.iter().enumerate() {
            let message = dead_letter(&letter.message, &queue.name, letter.reason, target, now_ms);
            let (properties, mut queues) = (message.properties(), Vec::new());
            let is_routed = vhost.route(message.parts(), &properties, &mut queues).is_ok() && !queues.is_empty();
            done.push(is_routed || !target.at_least_once);
            queues.retain(|next| !would_cycle(&properties, &next.name) && !letter.taken_by.contains(&next.id));
            for next in queues {
                let (_, publication, indexes) =
                    parcels.entry(next.id).or_insert_with(|| (next, Publication::default(), Vec::new()));
                publication.add_to(&[next], message.clone(), &properties);
                indexes.push(index);
            }
        }

        let mut sent = Vec::new();
        for (next, mut publication, indexes) in parcels.into_values() {
            // The source may have been durable for a message that does not say so, as in a quorum queue.
            publication.shares.values_mut().for_each(|share| share.is_durable |= queue.durable);
            sent.push((next, self.engine().publish(publication).await, indexes));
        }
        for (next, confirms, indexes) in sent {
            // Only a length limit may turn a letter away for good. A full disk or damage makes it wait.
            let refused = confirms.wait().await?;
            let may_drop = !refused.is_empty()
                && !target.at_least_once
                && next.rules.overflow != Overflow::DropHead
                && self.engine().inspect_queue(next.id, false).await?.is_ok();
            for (at, index) in (0..).zip(indexes) {
                match refused.binary_search(&at) {
                    Ok(_) if !may_drop => done[index] = false,
                    _ => letters[index].taken_by.push(next.id),
                }
            }
        }
        Ok(done)
    }
}
