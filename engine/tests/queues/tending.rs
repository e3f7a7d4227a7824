//! What an operator does to a queue: looking into it, and sending its dead letters back.

use std::collections::BTreeSet;

use millrun_engine::SentBack;
use millrun_engine::queue::Refusal;

use super::*;

const OPERATOR: Holder = Holder(2);

fn dies_into_fanout() -> [(&'static str, Value); 1] {
    [("x-dead-letter-exchange", Value::text("amq.fanout"))]
}

impl Broker {
    /// Every ready message, read three at a time.
    async fn browse(&self) -> Vec<u32> {
        let (mut numbers, mut from) = (Vec::new(), None);
        loop {
            let page = self.engine.browse_queue(self.queue, from, 3).await.unwrap().unwrap();
            let bodies = page.messages.iter().map(|browsed| browsed.message.parts().body);
            numbers.extend(bodies.map(|body| u32::from_le_bytes(*body.first_chunk().unwrap())));
            let Some(next) = page.next else { return numbers };
            from = Some(next);
        }
    }

    /// Publishes and rejects the messages, and returns the queue that has them then.
    async fn kill(&self, numbers: std::ops::Range<u32>, arguments: &[(&str, Value)]) -> Self {
        let dead = self.declare("dead", arguments).await;
        self.bind_to_fanout("dead").await;
        self.publish(numbers, 0).await;
        while let Some(delivery) = self.get().await {
            self.settle(&delivery, Verdict::Reject).await;
        }
        rest().await;
        dead
    }

    async fn send_back(&self, count: u64, is_allowed: bool) -> Option<Result<SentBack, Refusal>> {
        let queue = self.engine.catalog().topology.queue(self.queue).unwrap().clone();
        self.engine.send_back(&queue, OPERATOR, count, |_| is_allowed).await.ok()
    }
}

#[test]
fn browsing_shows_the_ready_messages_in_order_and_changes_nothing() {
    let (machine, arguments) = (Machine::new(11), [("x-max-priority", Value::I64(5))]);
    live(&machine, &arguments, async |broker| {
        broker.publish(0..10, 0).await;
        broker.publish(10..14, 3).await;
        assert_eq!(broker.browse().await, Vec::from_iter((10..14).chain(0..10)));
        for _ in 0..9 {
            let delivery = broker.get().await.unwrap();
            assert!(!delivery.redelivered);
            if number(&delivery) % 2 == 1 {
                broker.settle(&delivery, Verdict::Ack).await;
            }
        }
        assert_eq!(broker.browse().await, [5, 6, 7, 8, 9]);
        broker.engine.ask_queue(broker.queue, |reply| Command::Release(HOLDER, reply)).await.unwrap().unwrap();
        assert_eq!(broker.browse().await, [10, 12, 0, 2, 4, 5, 6, 7, 8, 9]);
    });
    live(&machine, &arguments, async |broker| {
        assert_eq!(broker.browse().await, [10, 12, 0, 2, 4, 5, 6, 7, 8, 9]);
        assert_eq!(broker.drain().await, [10, 12, 0, 2, 4, 5, 6, 7, 8, 9]);
    });
}

#[test]
fn dead_letters_go_back_as_they_were_while_there_is_room() {
    let arguments = [dies_into_fanout()[0].clone(), ("x-max-length", Value::I64(6))];
    live(&Machine::new(12), &arguments, async |broker| {
        let dead = broker.kill(0..6, &[]).await;
        broker.publish(6..8, 0).await;
        assert_eq!(dead.send_back(1, true).await, Some(Ok(SentBack { sent: 1, ..SentBack::default() })));
        assert_eq!(dead.send_back(99, true).await, Some(Ok(SentBack { sent: 3, refused: 2, ..SentBack::default() })));
        assert_eq!((broker.browse().await, dead.browse().await), (vec![6, 7, 0, 1, 2, 3], vec![4, 5]));
        let returned = broker.engine.browse_queue(broker.queue, None, 3).await.unwrap().unwrap().messages.remove(2);
        let Parts { exchange, routing_key, .. } = returned.message.parts();
        assert_eq!((exchange, routing_key), (&b""[..], &b"work"[..]));
        assert!(returned.message.properties().header("x-death").is_some());
    });
}

#[test]
fn letters_that_cannot_go_back_stay_however_often_it_is_tried() {
    live(&Machine::new(13), &dies_into_fanout(), async |broker| {
        let limited = [("x-queue-type", Value::text("quorum")), ("x-delivery-limit", Value::I64(1))];
        let dead = broker.kill(0..3, &limited).await;
        assert_eq!(dead.send_back(9, false).await, Some(Ok(SentBack { forbidden: 3, ..SentBack::default() })));
        broker.publish([3], 0).await;
        assert_eq!(broker.send_back(9, true).await, Some(Ok(SentBack { not_dead: 1, ..SentBack::default() })));
        broker.engine.change_topology(Change::DeleteQueue(broker.queue)).await.unwrap().unwrap();
        for _ in 0..3 {
            assert_eq!(dead.send_back(9, true).await, Some(Ok(SentBack { queue_gone: 3, ..SentBack::default() })));
        }
        assert_eq!(dead.drain().await, [0, 1, 2]);
    });
}

#[test]
fn a_power_cut_while_letters_go_back_loses_none() {
    for seed in 0..8 {
        let (machine, mut is_answered) = (Machine::new(seed), false);
        live(&machine, &dies_into_fanout(), async |broker| {
            let dead = broker.kill(0..20, &[]).await;
            let step = machine.steps() + seed % 4;
            machine.set_faults(|faults| faults.cut_at_step = Some(step));
            let outcome = tokio::time::timeout(Duration::from_secs(60), dead.send_back(99, true)).await;
            is_answered = matches!(outcome, Ok(Some(Ok(_))));
        });
        live(&machine, &dies_into_fanout(), async |broker| {
            let (back, dead) = (broker.drain().await, broker.declare("dead", &[]).await.drain().await);
            assert!(!is_answered || dead.is_empty(), "seed {seed}");
            assert_eq!(BTreeSet::from_iter(back.into_iter().chain(dead)), BTreeSet::from_iter(0..20), "seed {seed}");
        });
    }
}
