//! What the channels of one connection share: the way to the engine, and the way back to the client.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use millrun_engine::access::Action;
use millrun_engine::catalog::Catalog;
use millrun_engine::queue::{self, Command, Event, Reply, Sink};
use millrun_engine::routing::{Change, Queue, QueueId, Refusal, Vhost};
use millrun_engine::{Engine, Stopped};
use rustc_hash::FxHashSet;
use tokio::sync::{mpsc, oneshot};

use super::affinity::Affinity;
use super::confirm::Pipeline;
use super::fault::{ACCESS_REFUSED, CONNECTION_FORCED, INTERNAL_ERROR, NOT_IMPLEMENTED, Outcome, PRECONDITION_FAILED};
use super::handshake::Terms;
use super::link::Output;
use super::pressure::Pressure;
use super::settle::Settlements;
use crate::Broker;
use crate::login::Pass;

pub struct Session {
    pub id: u64,
    pub broker: Arc<Broker>,
    pub terms: Terms,
    pub pass: Pass,
    pub out: Output,
    pub pipeline: Pipeline,
    pub settlements: Settlements,
    /// For the queues, at the end of the turn.
    pub commands: Vec<(QueueId, Command)>,
    pub pressure: Pressure,
    pub affinity: Affinity,
    pub sink: Sink,
    pub events: mpsc::UnboundedReceiver<Event>,
    pub exclusive_queues: QueueSet,
    /// The exchange that this read was last found free to publish to.
    pub open_exchange: Vec<u8>,
    /// Likewise the queue, through the default exchange.
    pub open_queue: Vec<u8>,
    /// The clock is read once for each turn of the connection's loop.
    pub now_ms: i64,
    pub alarm_ms: i64,
}

/// A number that no other connection or channel of this run has.
pub fn fresh_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// A name for a queue or a consumer that the client left unnamed.
pub fn fresh_name(prefix: &str) -> String {
    format!("{prefix}{}", crate::kafka::encode_id(uuid::Uuid::new_v4()))
}

/// A queue, as reply texts name it.
pub fn title(queue: &Queue) -> String {
    format!("queue '{}' in vhost '{}'", queue.name, queue.vhost)
}

/// Queues that will need a last word. Deleted ones are forgotten now and then, so a long life does not add up.
#[derive(Default)]
pub struct QueueSet {
    ids: FxHashSet<QueueId>,
    kept: usize,
}

impl QueueSet {
    pub fn insert(&mut self, engine: &Engine, id: QueueId) {
        if self.ids.len() > 2 * self.kept + 16 {
            let catalog = engine.catalog();
            self.ids.retain(|&id| catalog.topology.queue(id).is_some());
            self.kept = self.ids.len();
        }
        self.ids.insert(id);
    }

    pub fn take(&mut self) -> FxHashSet<QueueId> {
        std::mem::take(&mut self.ids)
    }
}

impl Session {
    pub fn new(broker: Arc<Broker>, terms: Terms, pass: Pass, out: Output) -> Self {
        let ((sink, events), now_ms) = (mpsc::unbounded_channel(), broker.engine.clock().steady());
        Self {
            id: fresh_id(),
            pressure: Pressure::new(&broker),
            affinity: Affinity::default(),
            broker,
            terms,
            pass,
            out,
            pipeline: Pipeline::default(),
            settlements: Settlements::default(),
            commands: Vec::new(),
            sink,
            events,
            exclusive_queues: QueueSet::default(),
            open_exchange: Vec::new(),
            open_queue: Vec::new(),
            now_ms,
            alarm_ms: now_ms,
        }
    }

    pub fn engine(&self) -> &Engine {
        &self.broker.engine
    }

    /// Has the connection look at its timeouts no later than this from now.
    pub fn wake_in(&mut self, delay_ms: i64) {
        self.alarm_ms = self.alarm_ms.min(self.now_ms.saturating_add(delay_ms));
    }

    /// Whether there are publishes or acknowledgements that the engine has not been given.
    pub fn has_gathered(&self) -> bool {
        self.pipeline.has_gathered() || !self.settlements.is_empty()
    }

    pub fn vhost<'a>(&self, catalog: &'a Catalog) -> Outcome<&'a Vhost> {
        let name = &self.terms.vhost;
        catalog.topology.vhost(name).ok_or_else(|| CONNECTION_FORCED.fault(format_args!("vhost '{name}' is deleted")))
    }

    /// The queue of that name, if there is one. Fails if the user may not, or it is another connection's.
    pub fn find_queue(&self, action: Action, name: &str) -> Outcome<Option<Arc<Queue>>> {
        let catalog = self.engine().catalog();
        let vhost = self.vhost(&catalog)?;
        self.check_queue(action, vhost, name)?;
        let queue = vhost.queue(name).cloned();
        queue.iter().try_for_each(|queue| queue.check_access(Some(self.id)))?;
        Ok(queue)
    }

    pub fn queue(&self, action: Action, name: &str) -> Outcome<Arc<Queue>> {
        Ok(self.find_queue(action, name)?.ok_or_else(|| Refusal::no_queue(&self.terms.vhost, name))?)
    }

    pub async fn change(&self, change: Change) -> Outcome<Option<Arc<Queue>>> {
        self.pass.caller().check_change(&self.engine().catalog(), &change)?;
        Ok(self.engine().change_topology(change).await??)
    }

    /// `None` if the queue has been deleted meanwhile.
    pub async fn try_ask<T>(&self, queue: &Queue, command: impl FnOnce(Reply<T>) -> Command) -> Outcome<Option<T>> {
        let (code, state) = match self.engine().ask_queue(queue.id, command).await? {
            Ok(answer) => return Ok(Some(answer)),
            Err(queue::Refusal::NotFound) => return Ok(None),
            Err(queue::Refusal::ExclusiveUse) => (ACCESS_REFUSED, "in exclusive use"),
            Err(queue::Refusal::InUse) => (PRECONDITION_FAILED, "in use"),
            Err(queue::Refusal::NotEmpty) => (PRECONDITION_FAILED, "not empty"),
            Err(queue::Refusal::IsStream) => (NOT_IMPLEMENTED, "is a stream"),
            Err(queue::Refusal::Damaged) => (INTERNAL_ERROR, "is damaged and needs `millrun repair`"),
            Err(queue::Refusal::Unavailable) => (INTERNAL_ERROR, "cannot be read; the broker's log says why"),
        };
        code.refuse(format_args!("{} {state}", title(queue)))
    }

    pub async fn ask<T>(&self, queue: &Queue, command: impl FnOnce(Reply<T>) -> Command) -> Outcome<T> {
        Ok(self.try_ask(queue, command).await?.ok_or_else(|| Refusal::no_queue(&queue.vhost, &queue.name))?)
    }

    /// Asks them all at once, and waits until each has answered, whatever it says.
    pub async fn ask_all<T>(
        &self,
        queues: FxHashSet<QueueId>,
        command: impl Fn(Reply<T>) -> Command,
    ) -> Result<(), Stopped> {
        let mut answers = Vec::with_capacity(queues.len());
        for queue in queues {
            let (reply, answer) = oneshot::channel();
            self.engine().tell_queue(queue, command(reply)).await;
            answers.push(answer);
        }
        futures_util::future::try_join_all(answers).await.map(drop).map_err(|_| Stopped)
    }

    pub async fn delete_exclusive_queues(&mut self) {
        let queues = self.exclusive_queues.take();
        let _ = self.ask_all(queues, |reply| Command::Delete { if_unused: false, if_empty: false, reply }).await;
    }
}
