//! Hosts group coordinators: stores their records, holds their replies until those are durable, and keeps their time.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use rustc_hash::FxHashMap;
use tokio::sync::{Notify, oneshot};

use super::state::{StateLog, log_for};
use super::{Shard, Slot};
use crate::Error;
use crate::catalog::{Catalog, GROUP_LOGS};
use crate::group::{Answer, Coordinator, Effect, Name, Request, RequestId, Time};
use crate::log::LogId;
use crate::txn::{Marker, Owner, Participant};

/// The log that holds a group. This is part of the format.
pub fn group_log(group: &str) -> LogId {
    log_for(group, GROUP_LOGS)
}

pub(super) struct Host {
    id: LogId,
    log: StateLog,
    coordinator: RefCell<Coordinator>,
    askers: RefCell<FxHashMap<u64, oneshot::Sender<Answer>>>,
    requests: Cell<u64>,
    /// When the timer will next fire.
    alarm: Cell<Option<Time>>,
    alarm_moved: Notify,
}

impl Shard {
    pub(super) async fn open_coordinator(&self, slot: Rc<Slot>) -> Result<(), Error> {
        let (id, settings) = (slot.id, self.shared.settings.groups.clone());
        let mut coordinator = Coordinator::new(settings, self.shared.draw("members", id.0));
        let log = StateLog::open(self, slot, |record| coordinator.apply(record)).await?;
        let (askers, requests, alarm, alarm_moved) = Default::default();
        let host = Host { id, log, coordinator: RefCell::new(coordinator), askers, requests, alarm, alarm_moved };
        self.coordinators.borrow_mut().push(Rc::new(host));
        Ok(())
    }

    pub(super) fn start_coordinators(self: &Rc<Self>) {
        for host in self.coordinators.borrow().iter() {
            self.step(host, |coordinator, now, topics, out| coordinator.resume(now, topics, out));
            tokio::task::spawn_local(self.clone().keep_time(host.clone()));
        }
    }

    fn group_host(&self, log: LogId) -> Rc<Host> {
        let hosts = self.coordinators.borrow();
        hosts.iter().find(|host| host.id == log).expect("a request goes to its coordinator's owner").clone()
    }

    pub(super) fn mark_group(self: &Rc<Self>, group: &Name, marker: Marker) {
        let host = self.group_host(group_log(group));
        self.step(&host, |coordinator, now, topics, out| coordinator.mark(now, topics, group, marker, out));
    }

    pub(super) fn groups_in_transactions(&self) -> Vec<(Owner, Participant)> {
        let hosts = self.coordinators.borrow();
        let open = hosts.iter().flat_map(|host| host.coordinator.borrow().in_transactions());
        open.map(|(owner, group)| (owner, Participant::Group(group))).collect()
    }

    pub fn ask_coordinator(self: &Rc<Self>, log: LogId, request: Request, asker: oneshot::Sender<Answer>) {
        let host = &self.group_host(log);
        let id = host.requests.replace(host.requests.get() + 1);
        host.askers.borrow_mut().insert(id, asker);
        self.step(host, |coordinator, now, topics, out| coordinator.handle(now, topics, RequestId(id), request, out));
    }

    pub(super) fn tell_groups_of_topics(self: &Rc<Self>) {
        for host in self.coordinators.borrow().iter() {
            self.step(host, |coordinator, now, topics, out| coordinator.topics_changed(now, topics, out));
        }
    }

    fn step(self: &Rc<Self>, host: &Host, act: impl FnOnce(&mut Coordinator, Time, &Catalog, &mut Vec<Effect>)) {
        let (mut coordinator, mut effects) = (host.coordinator.borrow_mut(), Vec::new());
        act(&mut coordinator, Time(self.shared.clock.steady()), &self.shared.catalog(), &mut effects);

        let (mut records, mut replies) = (Vec::new(), Vec::new());
        for effect in effects {
            match effect {
                Effect::Persist(record) => records.push(record),
                Effect::Reply(id, answer) => {
                    replies.extend(host.askers.borrow_mut().remove(&id.0).map(|asker| (asker, answer)))
                }
            }
        }
        if !records.is_empty() {
            host.log.append(self, records);
            host.log.compact_if_due(self, coordinator.snapshot());
        }
        // Even a reply that stored nothing may tell of a record that is not yet durable.
        let waits = !replies.is_empty() && !host.log.is_durable();
        let send = move || replies.into_iter().for_each(|(asker, answer)| drop(asker.send(answer)));
        if waits {
            self.after_commit(send)
        } else {
            send()
        }

        if coordinator.deadline().is_some_and(|deadline| host.alarm.get().is_none_or(|alarm| deadline.0 < alarm.0)) {
            host.alarm_moved.notify_one();
        }
    }

    async fn keep_time(self: Rc<Self>, host: Rc<Host>) {
        loop {
            host.alarm.set(host.coordinator.borrow().deadline());
            let due = self.shared.clock.instant(host.alarm.get().map_or(i64::MAX, |alarm| alarm.0));
            if tokio::time::timeout_at(due, host.alarm_moved.notified()).await.is_err() {
                self.step(&host, |coordinator, now, topics, out| coordinator.expire(now, topics, out));
            }
        }
    }
}
