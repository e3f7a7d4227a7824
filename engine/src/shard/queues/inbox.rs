//! Each queue takes its inputs one at a time, in order.
//!
//! One task serves all the queues that have some. A queue that must wait, as for a read, goes on in a task of its own,
//! and so holds up no other.

use std::collections::VecDeque;
use std::rc::Rc;

use futures_util::FutureExt;
use tokio::task::spawn_local;

use super::Host;
use super::arrival::Arrival;
use crate::queue::{Command, Consumer, Refusal, Reply, Status};
use crate::routing::{Change, QueueId, QueueKind};
use crate::shard::Shard;

/// An empty inbox keeps room for this many, so that most inputs need no allocation.
const INBOX_KEPT: usize = 4;

pub(crate) enum Input {
    Command(Command),
    Publish(Rc<Arrival>, Vec<(u32, u8)>),
    /// Time has passed, or something else has changed that may let the queue go on.
    Look,
}

impl Shard {
    pub fn tell_queue(self: &Rc<Self>, queue: QueueId, input: Input) {
        let Some(host) = self.host(queue) else { return self.refuse(input, Refusal::NotFound) };
        host.inbox.borrow_mut().push_back(input);
        if !host.is_running.replace(true) {
            let start = || {
                spawn_local(self.clone().serve_line());
                VecDeque::new()
            };
            self.queues.line.borrow_mut().get_or_insert_with(start).push_back(host);
        }
    }

    async fn serve_line(self: Rc<Self>) {
        let next = || self.queues.line.borrow_mut().as_mut()?.pop_front();
        while let Some(host) = next() {
            let mut run = Box::pin(self.clone().run_queue(host));
            if run.as_mut().now_or_never().is_none() {
                spawn_local(run);
            }
            tokio::task::consume_budget().await;
        }
        self.queues.line.take();
    }

    async fn run_queue(self: Rc<Self>, host: Rc<Host>) {
        let next = || host.inbox.borrow_mut().pop_front();
        while let Some(input) = next() {
            match (host.closed.get(), input) {
                (Some(Refusal::Damaged | Refusal::Unavailable), Input::Command(Command::Delete { reply, .. })) => {
                    let _ = self.delete_queue(&host).await.map(|()| reply.send(Ok(0)));
                }
                (Some(why), input) => self.refuse(input, why),
                (None, Input::Publish(arrival, entries)) => self.enqueue(&host, arrival, entries).await,
                (None, Input::Command(command)) if host.state.borrow().queue.kind == QueueKind::Stream => {
                    Box::pin(self.command_stream(&host, command)).await;
                }
                (None, Input::Command(command)) => self.command(&host, command).await,
                (None, Input::Look) => self.drive(&host, self.shared.clock.wall()).await,
            }
            tokio::task::consume_budget().await;
        }
        host.inbox.borrow_mut().shrink_to(INBOX_KEPT);
        host.is_running.set(false);
        host.is_active.set(true);
        // Its fair share stays, or many busy queues would read the same messages over and over.
        if self.queues.memory.get() > self.queue_memory_max() && host.memory.get() > 4 * self.read_ahead_bytes() {
            host.state.borrow_mut().unload();
            self.account(&host);
        }
    }

    async fn command(self: &Rc<Self>, host: &Rc<Host>, command: Command) {
        let now_ms = self.shared.clock.wall();
        let state = || host.state.borrow_mut();
        match command {
            Command::Consume(subscription, reply) => drop(reply.send(state().subscribe(subscription))),
            Command::Credit(id, bytes) => state().credit(id, bytes),
            Command::Get(holder, reply) => state().get((holder, reply), now_ms),
            Command::Settle(holder, places, verdict) => state().settle(holder, &places, verdict),
            Command::Sync(reply) => self.answer_durably(reply, ()),
            Command::Survey { from, count, reply } => {
                let places = state().ready_from(from).take(count).collect();
                return self.answer_durably(reply, places);
            }
            Command::Cancel(id) => {
                let gone = state().unsubscribe(|other| other == id, now_ms);
                self.drive(host, now_ms).await;
                return gone.into_iter().for_each(Consumer::end);
            }
            Command::Release(holder, reply) => {
                state().release(holder, now_ms);
                self.drive(host, now_ms).await;
                return drop(reply.send(Ok(())));
            }
            Command::Purge(reply) => {
                let count = state().purge();
                self.record_changes(host);
                self.answer_durably(reply, count);
            }
            Command::Inspect { is_use, with_oldest, reply } => {
                if is_use {
                    state().note_use(now_ms);
                }
                self.drive(host, now_ms).await;
                let oldest_ms = if with_oldest { Box::pin(self.oldest_ms(host)).await } else { None };
                let status = Status { oldest_ms, ..state().status() };
                return drop(reply.send(host.closed.get().map_or(Ok(status), Err)));
            }
            Command::Delete { if_unused, if_empty, reply } => {
                let status = state().status();
                return Box::pin(self.delete_if(host, status, if_unused, if_empty, reply)).await;
            }
        }
        self.drive(host, now_ms).await;
    }

    fn answer_durably<T: 'static>(&self, reply: Reply<T>, value: T) {
        self.after_commit(move || drop(reply.send(Ok(value))));
    }

    pub(super) async fn delete_if(
        &self,
        host: &Host,
        status: Status,
        if_unused: bool,
        if_empty: bool,
        reply: Reply<u64>,
    ) {
        let _ = if if_unused && status.consumers > 0 {
            reply.send(Err(Refusal::InUse))
        } else if if_empty && status.ready > 0 {
            reply.send(Err(Refusal::NotEmpty))
        } else if self.delete_queue(host).await.is_ok() {
            reply.send(Ok(status.ready))
        } else {
            return;
        };
    }

    pub(super) async fn delete_queue(&self, host: &Host) -> Result<(), crate::Stopped> {
        self.engine().change_topology(Change::DeleteQueue(host.id)).await.map(drop)
    }

    pub(super) fn refuse(&self, input: Input, why: Refusal) {
        let command = match input {
            Input::Command(command) => command,
            Input::Publish(arrival, entries) => return self.finish_share(arrival, &entries, Some(why)),
            Input::Look => return,
        };
        match command {
            Command::Consume(_, reply) | Command::Release(_, reply) | Command::Sync(reply) => {
                drop(reply.send(Err(why)))
            }
            Command::Purge(reply) | Command::Delete { reply, .. } => drop(reply.send(Err(why))),
            Command::Get(_, reply) => drop(reply.send(Err(why))),
            Command::Inspect { reply, .. } => drop(reply.send(Err(why))),
            Command::Survey { reply, .. } => drop(reply.send(Err(why))),
            Command::Cancel(_) | Command::Credit(..) | Command::Settle(..) => {}
        }
    }
}
