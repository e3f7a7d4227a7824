//! The same for queues, whose logs have gaps where segments were settled.

use std::collections::{BTreeMap, BTreeSet};

use millrun_engine::Engine;
use millrun_engine::log::LogId;
use millrun_engine::message::{Message, Parts, Properties, Table, Value};
use millrun_engine::offline::{Repair, Survey};
use millrun_engine::queue::{Command, Delivery, Holder, Publication, Verdict};
use millrun_engine::routing::{Change, Declaration, QueueId};

use crate::common::EPOCH_MS;
use crate::{Case, Records, seeds};

const HOLDER: Holder = Holder(1);

struct Queues {
    case: Case,
    /// Every message that was confirmed.
    confirmed: Records,
    unsettled: BTreeSet<(LogId, u64)>,
}

async fn declare(engine: &Engine, vhost: &str, name: &str) -> QueueId {
    let arguments = Table::from_iter([("x-max-priority", Value::I64(1))]);
    let declaration =
        Declaration { vhost: vhost.into(), name: name.into(), durable: true, arguments, ..<_>::default() };
    engine.change_topology(Change::DeclareQueue(declaration)).await.unwrap().unwrap().unwrap().id
}

async fn publish(engine: &Engine, queue: QueueId, priority: u8, body: &[u8]) {
    let (catalog, mut publication, mut encoded) = (engine.catalog(), Publication::default(), Vec::new());
    let queue = catalog.topology.queue(queue).unwrap();
    let properties = Properties { delivery_mode: Some(2), priority: Some(priority), ..Properties::default() };
    properties.encode(&mut encoded);
    let message =
        Message::copy_of(Parts { exchange: b"", routing_key: queue.name.as_bytes(), properties: &encoded, body });
    assert_eq!(publication.add(catalog.topology.vhost(&queue.vhost).unwrap(), message, &properties), Ok(true));
    assert_eq!(engine.publish(publication).await.wait().await.unwrap(), [0; 0]);
}

async fn hold(engine: &Engine, queue: QueueId) -> Option<Delivery> {
    let next = engine.ask_queue(queue, |reply| Command::Get(Some(HOLDER), reply)).await.unwrap().unwrap();
    next.map(|(delivery, _)| delivery)
}

/// Takes every ready message without settling it, and checks the queue's counts against them.
async fn hold_all(engine: &Engine, queue: QueueId) -> Vec<Delivery> {
    let inspect = |reply| Command::Inspect { is_use: false, with_oldest: true, reply };
    let (status, mut held) = (engine.ask_queue(queue, inspect).await.unwrap().unwrap(), Vec::new());
    while let Some(delivery) = hold(engine, queue).await {
        held.push(delivery);
    }
    let bytes = held.iter().map(|delivery| delivery.message.parts().body.len() as u64).sum();
    assert_eq!((status.ready, status.bytes), (held.len() as u64, bytes));
    held
}

impl Queues {
    /// Two runs, in each of which long stretches are settled around messages that are not.
    fn new(seed: u64) -> Self {
        let (mut case, mut confirmed, mut unsettled) = (Case::empty(seed), Records::new(), BTreeSet::new());
        for _ in 0..2 {
            case.live(async |case, engine| {
                // The long name takes the catalog past its first block, and so into a file.
                let mut queues = Vec::new();
                for number in 0..16 {
                    queues.push(declare(engine, "/", &format!("{number}{}", "q".repeat(240))).await);
                }
                for &queue in &queues[..2] {
                    hold_all(engine, queue).await;
                    for step in 0..30 {
                        // Segments stay small only while little is unsettled.
                        let is_kept = step == 0 || step > 15 && case.dice.u8(..4) > 0;
                        let mut body =
                            vec![0; if step == 0 { 100 } else { case.dice.choice([100, 3000, 9000]).unwrap() }];
                        case.dice.fill(&mut body);
                        publish(engine, queue, u8::from(step % 7 == 6), &body).await;
                        let place = hold(engine, queue).await.unwrap().place;
                        confirmed.insert((queue.log(place.level), place.offset), body);
                        if is_kept {
                            unsettled.insert((queue.log(place.level), place.offset));
                        } else {
                            engine.tell_queue(queue, Command::Settle(HOLDER, vec![place], Verdict::Ack)).await;
                        }
                    }
                }
                engine.change_topology(Change::CreateVhost("gone".into())).await.unwrap().unwrap();
                let doomed = [declare(engine, "/", "gone").await, declare(engine, "gone", "gone").await];
                for queue in doomed {
                    publish(engine, queue, 0, &[0; 9000]).await;
                }
                for change in [Change::DeleteQueue(doomed[0]), Change::DeleteVhost("gone".into())] {
                    engine.change_topology(change).await.unwrap().unwrap();
                }
            });
        }
        Self { case, confirmed, unsettled }
    }

    /// Repairs through power cuts, and checks what must hold after any repair.
    /// Returns how many unsettled messages were lost, and how many settled ones came back.
    fn repair(&mut self) -> (usize, usize) {
        let Repair { faults, skips, survey, .. } = self.case.examine().unwrap();
        self.case.repair_through_power_cuts(&faults);
        let found = self.case.live(async |_, engine| {
            let mut found = BTreeMap::new();
            for queue in engine.catalog().topology.queues().map(|queue| queue.id) {
                publish(engine, queue, 0, b"new").await;
                for Delivery { place, message, .. } in hold_all(engine, queue).await {
                    found.insert((queue.log(place.level), place.offset), message.parts().body.to_vec());
                }
            }
            found
        });
        for (place, body) in &found {
            let is_doomed = body[..] == [0; 9000];
            assert_eq!(self.confirmed.get(place), Some(body).filter(|body| *body != b"new" && !is_doomed), "{place:?}");
        }
        let lost = Vec::from_iter(self.unsettled.iter().filter(|place| !found.contains_key(place)));
        for &&place in &lost {
            self.case.assert_was_told(place, &faults, &skips, &survey);
        }
        self.case.assert_is_healthy();
        let back = found.keys().filter(|place| self.confirmed.contains_key(place) && !self.unsettled.contains(place));
        (lost.len(), back.count())
    }
}

#[test]
fn a_survey_counts_what_is_unsettled_and_finds_no_fault_in_gaps_or_deleted_queues() {
    let mut has_gaps = false;
    for mut queues in seeds().map(Queues::new) {
        let survey = Survey::take(&queues.case.machine.volume(), &queues.case.directory, EPOCH_MS).unwrap();
        let logs = Vec::from_iter(survey.queue_logs.iter().map(|&log| survey.log(log).unwrap()));
        has_gaps |= logs.iter().any(|log| log.segments.windows(2).any(|pair| pair[0].end.offset < pair[1].id.base));
        assert_eq!(logs.iter().map(|log| log.unsettled()).sum::<u64>(), queues.unsettled.len() as u64);
        queues.case.assert_is_healthy();
        assert_eq!(queues.repair(), (0, 0));
    }
    assert!(has_gaps);
}

#[test]
fn a_damaged_or_missing_segment_costs_a_queue_only_its_own_messages() {
    let mut all_lost = 0;
    for mut queues in seeds().map(Queues::new) {
        let is_flipped = queues.case.seed.is_multiple_of(2);
        if is_flipped {
            queues.case.flip("logs/1000", ".log")
        } else {
            queues.case.remove("logs/1000", ".log")
        };
        let (lost, back) = queues.repair();
        assert!(back == 0 && lost <= if is_flipped { 1 } else { queues.unsettled.len() / 2 }, "{lost} {back}");
        all_lost += lost;
    }
    assert!(all_lost > 0);
}

#[test]
fn after_damage_to_the_journal_a_queue_serves_what_is_intact_and_reuses_no_offset() {
    for mut queues in seeds().map(Queues::new) {
        let is_flipped = queues.case.seed.is_multiple_of(2);
        if is_flipped {
            queues.case.flip("journal/", ".journal")
        } else {
            queues.case.remove("journal/", ".journal")
        };
        assert!(queues.repair().0 < queues.unsettled.len());
    }
}

#[test]
fn a_queue_that_the_catalog_has_lost_comes_back_with_its_unsettled_messages() {
    for mut queues in seeds().map(Queues::new) {
        queues.case.remove("logs/0/", "00000.log");
        assert_eq!(queues.repair(), (0, 0));
        let catalog = queues.case.examine().unwrap().survey.catalog;
        let queue = catalog.topology.queue(QueueId(100)).unwrap();
        assert_eq!((&*queue.name, queue.durable, queue.rules.max_priority), ("recovered-100", true, 1));
    }
}
