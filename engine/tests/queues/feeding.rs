//! What becomes of a feed's records when the full queue that they wait for is deleted.

use millrun_engine::batch::{Builder, Codec, Rules, validate};
use millrun_engine::routing::{ExchangeKind, ExchangeRecord};

use super::*;

const RECORDS: u32 = 50;
const ROOM: u32 = 3;

fn little_room() -> [(&'static str, Value); 1] {
    [("x-max-length", Value::I64(ROOM.into()))]
}

impl Broker {
    async fn change(&self, change: Change) {
        self.engine.change_topology(change).await.unwrap().unwrap();
    }

    async fn bind_to_feed(&self, queue: &str) {
        let (source, destination) = ("fed".into(), Destination::Queue(queue.into()));
        let binding = Binding { source, destination, key: "".into(), arguments: Table::default() };
        self.change(Change::Bind { vhost: "/".into(), binding, connection: None }).await;
    }

    /// Feeds the queue until it is full.
    async fn overfeed(&self) {
        let (vhost, name, kind) = ("/".into(), "fed".into(), ExchangeKind::Fanout);
        let arguments = Table::from_iter([("x-source-topic", Value::text("source"))]);
        let exchange =
            ExchangeRecord { vhost, name, kind, durable: true, auto_delete: false, internal: false, arguments };
        self.change(Change::DeclareExchange(exchange)).await;
        self.bind_to_feed("work").await;

        let topic = self.engine.change_topics(vec![create("source", 1, [])], false).await.unwrap().remove(0).unwrap();
        let (mut builder, mut bytes) = (Builder::default(), Vec::new());
        (0..RECORDS).for_each(|number| builder.push(EPOCH_MS, None, Some(&number.to_le_bytes()), &[]));
        builder.finish(Codec::None, None, &mut bytes);
        let batch = validate(&bytes.into(), &Rules::default()).unwrap();
        self.engine.append(vec![(topic.logs[0], batch)]).await.wait().await.unwrap().remove(0).unwrap();
        rest().await;
        assert_eq!(self.status().await.ready, u64::from(ROOM));
    }

    /// The queue has all that waited, once and in order. It may also have what its forerunner took.
    async fn has_the_rest(&self) {
        rest().await;
        let numbers = self.drain().await;
        assert!((0..=ROOM).any(|first| numbers == Vec::from_iter(first..RECORDS)), "{numbers:?}");
    }
}

#[test]
fn a_queue_that_is_declared_again_gets_what_waited_for_the_old_one() {
    live(&Machine::new(21), &little_room(), async |broker| {
        broker.overfeed().await;
        broker.change(Change::DeleteQueue(broker.queue)).await;
        rest().await;
        let roomy = broker.declare("work", &[]).await;
        broker.bind_to_feed("work").await;
        roomy.has_the_rest().await;
    });
}

#[test]
fn a_queue_that_is_bound_before_the_full_one_goes_gets_what_waited() {
    live(&Machine::new(22), &little_room(), async |broker| {
        broker.overfeed().await;
        let roomy = broker.declare("roomy", &[]).await;
        broker.bind_to_feed("roomy").await;
        broker.change(Change::DeleteQueue(broker.queue)).await;
        roomy.has_the_rest().await;
    });
}
