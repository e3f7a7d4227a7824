//! Lets published messages into a shard's queues, and answers once for all of them.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use tokio::sync::oneshot;

use super::{Host, Input};
use crate::message::Message;
use crate::queue::{Consignment, Refusal, Share};
use crate::shard::Shard;

/// A consignment whose shares are with their queues. The last to let go of it answers.
pub(crate) struct Arrival {
    messages: Arc<Vec<Message>>,
    refused: RefCell<Vec<u32>>,
    is_durable: bool,
    is_unhurried: bool,
    reply: oneshot::Sender<Vec<u32>>,
}

impl Shard {
    pub fn take_consignment(self: &Rc<Self>, Consignment { messages, shares, is_unhurried, reply }: Consignment) {
        let is_durable = shares.iter().any(|share| share.is_durable);
        let arrival = Rc::new(Arrival { messages, refused: RefCell::default(), is_durable, is_unhurried, reply });
        for Share { queue, messages, .. } in shares {
            self.tell_queue(queue.id, Input::Publish(arrival.clone(), messages));
        }
        self.finish_share(arrival, &[], None);
    }

    /// Each entry is a message's index, and its level in this queue.
    pub(super) async fn enqueue(self: &Rc<Self>, host: &Rc<Host>, arrival: Rc<Arrival>, mut entries: Vec<(u32, u8)>) {
        let mut rest = &mut entries[..];
        let message = |&(index, _): &(u32, u8)| &arrival.messages[index as usize];
        // Consumers may make room, so a queue with a limit takes as many as fit, delivers, and looks again.
        while let (Some(first), None) = (rest.first(), host.closed.get()) {
            let now_ms = self.shared.clock.wall();
            let count = host.state.borrow().admits(rest.iter().map(|entry| message(entry).parts().body.len()));
            if count == 0 {
                host.state.borrow_mut().refuse(message(first));
                arrival.refused.borrow_mut().push(first.0);
            }
            rest[..count].sort_by_key(|&(_, level)| level);
            for run in rest[..count].chunk_by(|a, b| a.1 == b.1) {
                self.append_messages(host, run[0].1, run.iter().map(message), now_ms);
            }
            rest = &mut rest[count.max(1)..];
            self.drive(host, now_ms).await;
        }
        self.finish_share(arrival, rest, host.closed.get());
    }

    /// `left` are the entries that a queue did not take because it is `closed`.
    pub(super) fn finish_share(&self, arrival: Rc<Arrival>, left: &[(u32, u8)], closed: Option<Refusal>) {
        // A queue that has just been deleted is as if it had been deleted just after taking the messages.
        if closed != Some(Refusal::NotFound) {
            arrival.refused.borrow_mut().extend(left.iter().map(|(index, _)| index));
        }
        let Some(Arrival { refused, is_durable, is_unhurried, reply, .. }) = Rc::into_inner(arrival) else { return };
        let confirm = move || drop(reply.send(refused.into_inner()));
        match (is_durable, is_unhurried) {
            (false, _) => confirm(),
            (true, false) => self.after_commit(confirm),
            (true, true) => self.after_unhurried_commit(confirm),
        }
    }
}
