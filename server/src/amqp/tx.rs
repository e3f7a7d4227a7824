//! Transactions. Publishes and acknowledgements wait in memory, and `tx.commit-ok` means that they are durable.
//! As on RabbitMQ, a crash during a commit may leave part of it done.

use millrun_engine::message::{Message, Parts};
use millrun_engine::queue::{Command, Publication, Verdict};
use millrun_engine::routing::Vhost;
use rustc_hash::FxHashSet;

use super::channel::Channel;
use super::fault::{Outcome, PRECONDITION_FAILED};
use super::pressure::weight;
use super::publish::put_return;
use super::session::Session;
use super::unsettled::Held;

#[derive(Default)]
pub struct Transaction {
    publication: Publication,
    returns: Vec<Message>,
    replies: Vec<Message>,
    pub verdicts: Vec<(Held, Verdict)>,
    pub held_bytes: usize,
}

impl Transaction {
    pub fn add(
        &mut self,
        session: &mut Session,
        vhost: &Vhost,
        parts: Parts,
        is_reply: bool,
        mandatory: bool,
    ) -> Outcome {
        // Copied, so that while it waits it does not keep all of a read's buffer.
        let message = Message::copy_of(parts);
        let bytes = weight(1, message.size());
        if is_reply {
            self.replies.push(message);
        } else if !self.publication.add(vhost, message.clone(), &message.properties())? && mandatory {
            self.returns.push(message);
        }
        self.held_bytes += bytes;
        session.pressure.hold(bytes)
    }
}

impl Channel {
    pub fn select_tx(&mut self) -> Outcome {
        if self.published.is_some() {
            return PRECONDITION_FAILED.refuse("cannot switch from confirm to tx mode");
        }
        self.tx.get_or_insert_default();
        Ok(())
    }

    fn end_tx(&mut self) -> Outcome<Transaction> {
        let tx = self.tx.as_deref_mut().ok_or_else(|| PRECONDITION_FAILED.fault("channel is not transactional"))?;
        Ok(std::mem::take(tx))
    }

    pub async fn commit(&mut self, session: &mut Session) -> Outcome {
        let tx = self.end_tx()?;
        tx.returns.iter().for_each(|message| put_return(&mut session.out, self.number, message));
        tx.replies.iter().for_each(|reply| session.broker.requesters.send(&session.terms.vhost, reply));
        let confirms = session.engine().publish(tx.publication).await;

        let mut queues = FxHashSet::default();
        for (held, verdict) in tx.verdicts {
            queues.insert(held.queue);
            session.settle(self.holder, &mut self.freed, held, verdict);
        }
        session.broker.engine.tell_queues(session.settlements.drain().collect()).await;
        let synced = session.ask_all(queues, Command::Sync).await;
        let refused = confirms.wait().await;
        session.pressure.release(tx.held_bytes);
        if synced.and(refused)?.is_empty() { Ok(()) } else { PRECONDITION_FAILED.refuse("partial tx completion") }
    }

    pub fn roll_back(&mut self, session: &mut Session) -> Outcome {
        let tx = self.end_tx()?;
        session.pressure.release(tx.held_bytes);
        if !tx.verdicts.is_empty() {
            self.unsettled.restore(tx.verdicts.into_iter().map(|(held, _)| held));
        }
        Ok(())
    }
}
