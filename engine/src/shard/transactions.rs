//! Hosts transaction coordinators. Each transactional id does one thing at a time.
//!
//! A transaction's writes pass through here on their way to their logs, as its markers do, so they arrive in order:
//! no write can slip in behind the marker and hang, and the next transaction need not wait for the last one's markers.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;

use rustc_hash::FxHashMap;
use tokio::sync::Mutex;
use tokio::task::spawn_local;

use super::markers::Marking;
use super::state::{StateLog, log_for};
use super::{Shard, Slot};
use crate::catalog::TRANSACTION_LOGS;
use crate::group::{Name, Time};
use crate::log::LogId;
use crate::txn::{Action, Coordinator, Description, Marker, Outcome, Owner, Participant, Record, Refusal};
use crate::{Engine, Error, Stopped};

/// The log that holds a transactional id. This is part of the format.
pub fn transaction_log(id: &str) -> LogId {
    log_for(id, TRANSACTION_LOGS)
}

pub(super) struct Host {
    id: LogId,
    log: StateLog,
    coordinator: RefCell<Coordinator>,
    /// Whoever holds an id's lock acts for it. Inside are its last markers.
    turns: RefCell<FxHashMap<Name, Rc<Mutex<Marking>>>>,
}

impl Host {
    fn store(&self, shard: &Rc<Shard>, records: Vec<Record>) {
        self.log.append(shard, &records);
        self.apply(records);
        self.log.compact_if_due(shard, self.coordinator.borrow().snapshot());
    }

    fn apply(&self, records: Vec<Record>) {
        records.into_iter().for_each(|record| self.coordinator.borrow_mut().apply(record));
    }
}

impl Shard {
    pub(super) async fn open_transactions(&self, slot: Rc<Slot>) -> Result<(), Error> {
        let (id, mut coordinator) = (slot.id, Coordinator::new(self.shared.settings.transactions.clone()));
        let log = StateLog::open(self, slot, |record| coordinator.apply(record)).await?;
        let host = Host { id, log, coordinator: RefCell::new(coordinator), turns: RefCell::default() };
        self.transactions.borrow_mut().push(Rc::new(host));
        Ok(())
    }

    fn transaction_host(&self, id: &str) -> Rc<Host> {
        let (log, hosts) = (transaction_log(id), self.transactions.borrow());
        hosts.iter().find(|host| host.id == log).expect("a request goes to its coordinator's owner").clone()
    }

    /// Carries out `action`, and then, before anything else can happen to the id, `follow_up`.
    pub async fn transact<T>(
        self: Rc<Self>,
        engine: &Engine,
        id: Name,
        action: Action,
        follow_up: impl Future<Output = T>,
    ) -> Result<(Owner, T), Refusal> {
        let host = self.transaction_host(&id);
        let turn = host.turns.borrow_mut().entry(id.clone()).or_default().clone();
        let mut marking = turn.lock().await;
        let outcome = match self.take_step(engine, &host, &id, &action, &mut marking).await {
            Ok(owner) => Ok((owner, follow_up.await)),
            Err(refusal) => Err(refusal),
        };
        if Rc::strong_count(&turn) == 2 && !host.coordinator.borrow().knows(&id) {
            host.turns.borrow_mut().remove(&id);
        }
        outcome
    }

    async fn take_step(
        self: &Rc<Self>,
        engine: &Engine,
        host: &Host,
        id: &Name,
        action: &Action,
        marking: &mut Marking,
    ) -> Result<Owner, Refusal> {
        // The state may hold a decision that was never stored, and no answer may tell of it.
        if self.shared.failure.initialized() {
            return Err(Refusal::Stopped);
        }
        let decide = |spare| host.coordinator.borrow().decide(Time(self.shared.clock.steady()), id, action, spare);
        let step = match decide(None)? {
            Some(step) => step,
            None => decide(Some(engine.new_producer_id().await?))?.expect("it has the id that it needs"),
        };
        if step.is_stored {
            marking.finish(engine).await?;
            host.store(self, step.records);
            self.committed().await?;
            *marking = Marking::begin(engine, step.markers).await;
        } else {
            host.apply(step.records);
        }
        Ok(step.owner)
    }

    /// The ids of this shard's coordinators: all of them, or those of `ids` that they have.
    pub fn describe_transactions(&self, ids: Option<&[Name]>) -> Vec<Description> {
        let mut found = Vec::new();
        for host in self.transactions.borrow().iter() {
            let coordinator = host.coordinator.borrow();
            match ids {
                Some(ids) => found.extend(ids.iter().filter_map(|id| coordinator.describe(id))),
                None => found.extend(coordinator.ids().filter_map(|id| coordinator.describe(id))),
            }
        }
        found
    }

    /// Finishes the transactions that were decided, and takes up those that were not. Runs on one shard, for all.
    pub(super) async fn resume_transactions(engine: &Engine) -> Result<(), Stopped> {
        let (mut open, mut offline, mut markers) = (BTreeSet::new(), BTreeSet::new(), Vec::new());
        for found in engine.on_all(async |shard| (shard.open_participants(), shard.offline_logs())).await? {
            open.extend(found.0);
            offline.extend(found.1);
        }
        for index in 0..engine.shards() {
            let resume = async move |shard: Rc<Shard>| {
                for host in shard.transactions.borrow().iter() {
                    let now = Time(shard.shared.clock.steady());
                    markers.extend(host.coordinator.borrow_mut().resume(now, &mut open, &offline));
                }
                (open, offline, markers)
            };
            (open, offline, markers) = engine.on(index, resume).await?;
        }
        markers.extend(open.into_iter().map(|(owner, at)| (at, Marker { owner, outcome: Outcome::Abort })));
        Marking::begin(engine, markers).await.finish(engine).await?;

        let handle = engine.clone();
        engine.on_all(|shard| shard.start_transactions(handle)).await?.into_iter().collect()
    }

    fn open_participants(&self) -> Vec<(Owner, Participant)> {
        let mut open = self.groups_in_transactions();
        for slot in self.logs.borrow().values() {
            open.extend(slot.log.borrow().transactions.owners().map(|owner| (owner, Participant::Log(slot.id))));
        }
        open
    }

    fn offline_logs(&self) -> Vec<LogId> {
        let is_partition = |slot: &&Rc<Slot>| slot.damaged.is_some() && slot.id.queue().is_none();
        self.logs.borrow().values().filter(is_partition).map(|slot| slot.id).collect()
    }

    async fn start_transactions(self: Rc<Self>, engine: Engine) -> Result<(), Stopped> {
        for host in self.transactions.borrow().iter() {
            let records = host.coordinator.borrow().settle_debts();
            host.store(&self, records);
        }
        self.committed().await?;
        spawn_local(self.expire_transactions(engine));
        Ok(())
    }

    async fn expire_transactions(self: Rc<Self>, engine: Engine) {
        loop {
            tokio::time::sleep(self.shared.settings.tuning.tick).await;
            let (now, mut tasks) = (Time(self.shared.clock.steady()), Vec::new());
            for host in self.transactions.borrow().iter() {
                for id in host.coordinator.borrow().overdue(now).cloned() {
                    let (shard, engine) = (self.clone(), engine.clone());
                    tasks.push(spawn_local(async move { shard.transact(&engine, id, Action::Expire, async {}).await }));
                }
            }
            for task in tasks {
                let _ = task.await;
            }
        }
    }
}
