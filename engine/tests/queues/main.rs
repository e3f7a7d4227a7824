//! What queues cost in memory and on disk, on a simulated machine.

#[path = "../common/mod.rs"]
mod common;
mod feeding;
mod tending;

use std::sync::Arc;
use std::time::Duration;

use millrun_engine::batch::Header;
use millrun_engine::clock::Clock;
use millrun_engine::disk::sim::Machine;
use millrun_engine::log::Isolation;
use millrun_engine::message::{Message, Parts, Properties, Table, Value};
use millrun_engine::queue::{Command, ConsumerId, Delivery, Event, Holder, Publication, Status, Subscription, Verdict};
use millrun_engine::routing::{Binding, Change, Declaration, Destination, QueueId};
use millrun_engine::{Engine, Settings, Tuning, Want};
use tokio::sync::mpsc;

use crate::common::{EPOCH_MS, bytes_of, create, pass_seconds, simulate};

const HOLDER: Holder = Holder(1);

struct Broker {
    engine: Engine,
    queue: QueueId,
}

fn declaration(name: &str, arguments: &[(&str, Value)]) -> Change {
    let mut table = Table::default();
    arguments.iter().for_each(|(name, value)| table.push(name, value.clone()));
    Change::DeclareQueue(Declaration {
        vhost: "/".into(),
        name: name.into(),
        durable: true,
        arguments: table,
        ..Default::default()
    })
}

/// Runs one life of a broker with one queue, and ends it with a power cut.
fn live(machine: &Machine, arguments: &[(&str, Value)], body: impl AsyncFnOnce(Broker)) {
    live_tuned(machine, Tuning { write_bytes: 4096, direct_bytes: 4096, ..Tuning::default() }, arguments, body);
}

fn live_tuned(machine: &Machine, tuning: Tuning, arguments: &[(&str, Value)], body: impl AsyncFnOnce(Broker)) {
    let settings = Settings { cores: vec![0, 1], tuning, ..Settings::new("/data") };
    simulate(async {
        let engine = Engine::simulate(settings, machine, Clock::starting_at(EPOCH_MS), 1).await.unwrap();
        let queue = engine.change_topology(declaration("work", arguments)).await.unwrap().unwrap().unwrap().id;
        body(Broker { engine, queue }).await;
    });
    machine.restart();
}

impl Broker {
    /// Each message is 1,000 bytes that begin with its number.
    fn publication(&self, numbers: impl IntoIterator<Item = u32>, priority: u8) -> Publication {
        let properties = Properties { delivery_mode: Some(2), priority: Some(priority), ..Properties::default() };
        let (catalog, mut publication, mut encoded) = (self.engine.catalog(), Publication::default(), Vec::new());
        properties.encode(&mut encoded);
        let routing_key = catalog.topology.queue(self.queue).unwrap().name.as_bytes();
        for number in numbers {
            let body = number.to_le_bytes().repeat(250);
            let message = Message::copy_of(Parts { exchange: b"", routing_key, properties: &encoded, body: &body });
            publication.add(catalog.topology.vhost("/").unwrap(), message, &properties).unwrap();
        }
        publication
    }

    async fn publish(&self, numbers: impl IntoIterator<Item = u32>, priority: u8) {
        assert_eq!(self.engine.publish(self.publication(numbers, priority)).await.wait().await, Ok(vec![]));
    }

    /// As a consumer that does not acknowledge.
    async fn consume(&self) -> (ConsumerId, mpsc::UnboundedReceiver<Event>) {
        let (sink, events) = mpsc::unbounded_channel();
        let (id, shared_prefetch) = (ConsumerId { holder: HOLDER, number: 1 }, Arc::default());
        let subscription = Subscription {
            id,
            sink,
            acknowledges: false,
            exclusive: false,
            priority: 0,
            prefetch: 0,
            shared_prefetch,
            from: None,
        };
        self.engine.ask_queue(self.queue, |reply| Command::Consume(subscription, reply)).await.unwrap().unwrap();
        (id, events)
    }

    async fn get(&self) -> Option<Delivery> {
        let answer = self.engine.ask_queue(self.queue, |reply| Command::Get(Some(HOLDER), reply)).await;
        answer.unwrap().unwrap().map(|(delivery, _)| delivery)
    }

    async fn settle(&self, delivery: &Delivery, verdict: Verdict) {
        self.engine.tell_queue(self.queue, Command::Settle(HOLDER, vec![delivery.place], verdict)).await;
    }

    async fn drain(&self) -> Vec<u32> {
        let mut numbers = Vec::new();
        while let Some(delivery) = self.get().await {
            numbers.push(number(&delivery));
            self.settle(&delivery, Verdict::Ack).await;
        }
        numbers
    }

    async fn status(&self) -> Status {
        let inspect = |reply| Command::Inspect { is_use: false, with_oldest: false, reply };
        self.engine.ask_queue(self.queue, inspect).await.unwrap().unwrap()
    }
}

fn number(delivery: &Delivery) -> u32 {
    u32::from_le_bytes(*delivery.message.parts().body.first_chunk().unwrap())
}

async fn rest() {
    pass_seconds(3).await;
}

#[test]
fn a_message_left_unacknowledged_keeps_only_its_own_segment() {
    let machine = Machine::new(1);
    live(&machine, &[], async |broker| {
        for first in (0..3000).step_by(20) {
            broker.publish(first..first + 20, 0).await;
        }
        rest().await;
        assert!(bytes_of(&machine, ".log") > 2_900_000);
        let _stuck = broker.get().await;
        assert_eq!(broker.drain().await, Vec::from_iter(1..3000));
        rest().await;
        assert!(bytes_of(&machine, ".log") < 300_000, "{}", bytes_of(&machine, ".log"));
    });
    live(&machine, &[], async |broker| {
        let status = broker.status().await;
        assert_eq!((status.ready, status.bytes), (1, 1000));
        broker.publish([7], 0).await;
        assert_eq!(broker.drain().await, [0, 7]);
        rest().await;
        assert_eq!(bytes_of(&machine, ".log"), 0);
    });
}

#[test]
fn a_read_of_what_was_settled_behind_a_stuck_message_goes_on_from_the_next() {
    live(&Machine::new(8), &[], async |broker| {
        for first in (0..1000).step_by(20) {
            broker.publish(first..first + 20, 0).await;
        }
        let _stuck = broker.get().await;
        broker.drain().await;
        rest().await;
        broker.publish([7], 0).await;
        let want = Want { log: broker.queue.log(0), offset: 900, max_bytes: 0, isolation: Isolation::Uncommitted };
        let read = tokio::time::timeout(Duration::from_secs(5), broker.engine.read(vec![want], 0, None));
        let bytes = read.await.expect("the read never ends").unwrap().remove(0).unwrap().into_bytes();
        assert_eq!(Header::parse(&bytes).unwrap().base_offset(), 1000);
    });
}

#[test]
fn a_queue_that_keeps_up_writes_no_segment() {
    let machine = Machine::new(2);
    live(&machine, &[], async |broker| {
        let (id, mut events) = broker.consume().await;
        for first in (0..2000).step_by(10) {
            broker.publish(first..first + 10, 0).await;
            let Some(Event::Deliveries(_, deliveries)) = events.recv().await else { panic!("no delivery") };
            assert!(deliveries.iter().map(number).eq(first..first + 10));
            let bytes = deliveries.iter().map(|delivery| delivery.message.size() as u64).sum();
            broker.engine.tell_queue(broker.queue, Command::Credit(id, bytes)).await;
            assert_eq!(bytes_of(&machine, ".log"), 0);
        }
    });
}

#[test]
fn many_busy_queues_that_keep_up_write_no_segment_at_a_checkpoint() {
    let (machine, tuning) = (Machine::new(9), Tuning { checkpoint_bytes_max: 100_000, ..Tuning::default() });
    live_tuned(&machine, tuning, &[], async |broker| {
        let mut queues = Vec::new();
        for index in 0..40 {
            let queue = broker.declare(&index.to_string(), &[]).await;
            queues.push((queue.consume().await.1, queue));
        }
        let work = async |(index, (events, queue)): (usize, &mut (mpsc::UnboundedReceiver<Event>, Broker))| {
            for _ in 0..20 {
                // Some publications are smaller than a block, and some larger.
                let numbers = 0..=index as u32 % 6;
                queue.publish(numbers.clone(), 0).await;
                let Some(Event::Deliveries(_, deliveries)) = events.recv().await else { panic!("no delivery") };
                assert!(deliveries.iter().map(number).eq(numbers));
            }
        };
        futures_util::future::join_all(queues.iter_mut().enumerate().map(work)).await;
        // A log keeps its directory when its files have gone.
        let logs = machine.volume().list("/data/logs".as_ref()).unwrap();
        assert_eq!(queues.iter().filter(|(_, it)| logs.contains(&it.queue.log(0).to_string())).count(), 0);
    });
    live(&machine, &[], async |broker| {
        for index in 0..40 {
            assert_eq!(broker.declare(&index.to_string(), &[]).await.drain().await, [0; 0]);
        }
    });
}

#[test]
fn a_restart_writes_many_logs_at_once() {
    let machine = Machine::new(15);
    live_tuned(&machine, Tuning::default(), &[], async |broker| {
        for index in 0..200 {
            broker.declare(&index.to_string(), &[]).await.publish(0..8, 0).await;
        }
    });
    live(&machine, &[], async |broker| {
        assert!(bytes_of(&machine, ".log") >= 200 * 8192);
        let start_ms = broker.engine.clock().wall() - EPOCH_MS;
        assert!(start_ms < 800, "{start_ms}");
    });
}

#[test]
fn an_unhurried_publication_on_a_quiet_shard_is_soon_durable() {
    let machine = Machine::new(10);
    live(&machine, &[], async |broker| {
        let mut waits = Vec::new();
        for next in 0..21 {
            rest().await;
            let (mut publication, began) = (broker.publication([next], 0), tokio::time::Instant::now());
            publication.is_unhurried = true;
            assert_eq!(broker.engine.publish(publication).await.wait().await, Ok(vec![]));
            waits.push(began.elapsed());
        }
        // The disk takes up to 3 ms, but now and then as long as the 50 after which an idle shard commits anyway.
        waits.sort();
        assert!(waits[10] <= Duration::from_millis(10), "{waits:?}");
    });
    live(&machine, &[], async |broker| assert_eq!(broker.drain().await, Vec::from_iter(0..21)));
}

#[test]
fn delivery_counts_survive_a_restart() {
    let (machine, quorum) =
        (Machine::new(3), [("x-queue-type", Value::text("quorum")), ("x-delivery-limit", Value::I64(2))]);
    live(&machine, &quorum, async |broker| {
        broker.publish([1], 0).await;
        for _ in 0..2 {
            broker.settle(&broker.get().await.unwrap(), Verdict::Requeue).await;
        }
        rest().await;
    });
    live(&machine, &quorum, async |broker| {
        let delivery = broker.get().await.unwrap();
        assert_eq!(delivery.message.properties().header("x-delivery-count").unwrap().to_value().as_integer(), Some(2));
        broker.settle(&delivery, Verdict::Requeue).await;
        assert!(broker.get().await.is_none());
    });
}

#[test]
fn a_quorum_queue_does_not_starve_normal_messages() {
    live(&Machine::new(4), &[("x-queue-type", Value::text("quorum"))], async |broker| {
        broker.publish(1..3, 0).await;
        broker.publish(11..16, 9).await;
        assert_eq!(broker.drain().await, [11, 12, 1, 13, 14, 2, 15]);
    });
}

#[test]
fn a_purge_is_durable_and_spares_what_is_unacknowledged() {
    let machine = Machine::new(5);
    live(&machine, &[], async |broker| {
        broker.publish(0..200, 0).await;
        let (_held, returned) = (broker.get().await, broker.get().await.unwrap());
        broker.settle(&returned, Verdict::Requeue).await;
        assert_eq!(broker.engine.ask_queue(broker.queue, Command::Purge).await, Ok(Ok(199)));
    });
    live(&machine, &[], async |broker| assert_eq!(broker.drain().await, [0]));
}

impl Broker {
    async fn declare(&self, name: &str, arguments: &[(&str, Value)]) -> Self {
        let declared = self.engine.change_topology(declaration(name, arguments)).await;
        Self { engine: self.engine.clone(), queue: declared.unwrap().unwrap().unwrap().id }
    }

    async fn bind_to_fanout(&self, name: &str) {
        let (source, destination) = ("amq.fanout".into(), Destination::Queue(name.into()));
        let binding = Binding { source, destination, key: Default::default(), arguments: Table::default() };
        self.engine
            .change_topology(Change::Bind { vhost: "/".into(), binding, connection: None })
            .await
            .unwrap()
            .unwrap();
    }
}

#[test]
fn a_dead_letter_is_offered_again_only_to_the_queue_that_refused_it() {
    let arguments = [
        ("x-queue-type", Value::text("quorum")),
        ("x-overflow", Value::text("reject-publish")),
        ("x-dead-letter-exchange", Value::text("amq.fanout")),
        ("x-dead-letter-strategy", Value::text("at-least-once")),
    ];
    live(&Machine::new(6), &arguments, async |broker| {
        let roomy = broker.declare("roomy", &[]).await;
        let tight = broker
            .declare("tight", &[("x-max-length", Value::I64(1)), ("x-overflow", Value::text("reject-publish"))])
            .await;
        broker.bind_to_fanout("roomy").await;
        broker.bind_to_fanout("tight").await;
        broker.publish(0..2, 0).await;
        while let Some(delivery) = broker.get().await {
            broker.settle(&delivery, Verdict::Reject).await;
        }
        for expected in [0, 1] {
            rest().await;
            assert_eq!(tight.drain().await, [expected]);
        }
        assert_eq!(roomy.drain().await, [0, 1]);
    });
}

#[test]
fn a_dead_letter_for_a_stream_waits_out_a_full_disk() {
    let machine = Machine::new(7);
    live(&machine, &[("x-dead-letter-exchange", Value::text("amq.fanout"))], async |broker| {
        let stream = broker.declare("history", &[("x-queue-type", Value::text("stream"))]).await;
        broker.bind_to_fanout("history").await;
        broker.publish([1], 0).await;
        let used = bytes_of(&machine, "");
        machine.set_faults(|faults| faults.capacity_bytes = Some(used + (1 << 20)));
        rest().await;
        broker.settle(&broker.get().await.unwrap(), Verdict::Reject).await;
        rest().await;
        assert_eq!(stream.status().await.ready, 0);
        machine.set_faults(|faults| faults.capacity_bytes = None);
        rest().await;
        assert_eq!(stream.status().await.ready, 1);
    });
}

#[test]
fn a_dead_letter_waits_for_a_damaged_queue_but_not_for_a_full_one() {
    let (machine, dies) = (Machine::new(14), [("x-dead-letter-exchange", Value::text("amq.fanout"))]);
    let tight = [("x-max-length", Value::I64(20)), ("x-overflow", Value::text("reject-publish"))];
    let kill = async |broker: &Broker, number| {
        broker.publish([number], 0).await;
        broker.settle(&broker.get().await.unwrap(), Verdict::Reject).await;
        rest().await;
    };
    live(&machine, &dies, async |broker| {
        broker.declare("tight", &tight).await.publish(0..20, 0).await;
        broker.bind_to_fanout("tight").await;
        kill(&broker, 100).await;
    });
    live(&machine, &dies, async |broker| {
        let queue = broker.declare("tight", &tight).await.queue;
        machine.flip_bit(format!("/data/logs/{}/{:020}.log", queue.log(0), 0).as_ref(), 500, 0);
        let read = broker.engine.ask_queue(queue, |reply| Command::Get(None, reply)).await.unwrap();
        assert_eq!(read.err(), Some(millrun_engine::queue::Refusal::Damaged));
        assert_eq!(broker.drain().await, [0; 0]);
        kill(&broker, 101).await;
    });
    live(&machine, &dies, async |broker| assert_eq!(broker.drain().await, [101]));
}
