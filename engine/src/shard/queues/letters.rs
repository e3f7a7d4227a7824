//! Moves dead letters. Each stays in its queue until it is durable in every queue that it goes to, so a crash can
//! repeat one but never lose one.

use std::rc::Rc;
use std::time::Duration;

use super::{Host, Input};
use crate::Stopped;
use crate::message::{Properties, dead_letter, would_cycle};
use crate::queue::{Letter, Publication};
use crate::routing::Queue;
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
                let Ok(moved) = shard.move_letters(&queue, &letters).await else { return };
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
    async fn move_letters(&self, queue: &Queue, letters: &[Letter]) -> Result<Vec<bool>, Stopped> {
        let (catalog, now_ms) = (self.shared.catalog(), self.shared.clock.wall());
        let (Some(target), Some(vhost)) = (&queue.rules.dead_letter, catalog.topology.vhost(&queue.vhost)) else {
            return Ok(vec![true; letters.len()]);
        };
        let (mut publication, mut done) = (Publication::default(), Vec::with_capacity(letters.len()));
        for letter in letters {
            let message = dead_letter(&letter.message, &queue.name, letter.reason, target, now_ms);
            let (properties, mut queues) =
                (Properties::parse(message.parts().properties).unwrap_or_default(), Vec::new());
            let is_routed = vhost.route(message.parts(), &properties, &mut queues).is_ok() && !queues.is_empty();
            queues.retain(|next| !would_cycle(&properties, &next.name));
            publication.add_to(&queues, message.clone(), &properties);
            done.push(is_routed || !target.at_least_once);
        }
        // The source may have been durable for a message that does not say so, as in a quorum queue.
        publication.shares.values_mut().for_each(|share| share.is_durable |= queue.durable);
        for refused in self.engine().publish(publication).await.wait().await? {
            done[refused as usize] = !target.at_least_once;
        }
        Ok(done)
    }
}
