use millrun_engine::message::{NESTING_MAX, Value};
use millrun_engine::routing::Change::{self, DeclareExchange, DeclareQueue, DeleteQueue};
use millrun_engine::routing::ExchangeKind::{Direct, Fanout, Topic};
use millrun_engine::routing::{Declaration, ExchangeRecord, Topology};

use crate::broker::{Broker, bind, binding, delete_exchange, exchange, queue, snapshot, unbind};

#[test]
fn redeclaring_ignores_widths_and_unknown_arguments() {
    let mut broker = Broker::default();
    let id = broker.declare("q", table! { "x-message-ttl" => 5, "note" => "a" });
    let same = table! { "x-message-ttl" => Value::U8(5), "x-queue-type" => "classic", "x-novel" => 1 };
    let changed = broker.change(DeclareQueue(queue("q", same)));
    assert_eq!((changed.queue.unwrap().id, changed.records.len(), changed.updated.len()), (id, 0, 0));

    let mut text = |arguments| broker.refusal(DeclareQueue(queue("q", arguments))).1;
    let start = "inequivalent arg 'x-message-ttl' for queue 'q' in vhost '/': received";
    assert_eq!(text(table! { "x-message-ttl" => 6 }), format!("{start} '6' but current is '5'"));
    assert_eq!(text(table! {}), format!("{start} none but current is the value '5' of type 'long'"));
}

#[test]
fn bad_arguments_are_406() {
    let deep = (0..NESTING_MAX).fold(Value::Void, |inner, _| Value::Array(vec![inner]));
    let cases = [
        table! { "x-message-ttl" => -1 },
        table! { "x-message-ttl" => "1000" },
        table! { "x-expires" => 0 },
        table! { "x-max-priority" => 256 },
        table! { "x-overflow" => "explode" },
        table! { "x-single-active-consumer" => 1 },
        table! { "x-dead-letter-routing-key" => "k" },
        table! { "x-dead-letter-exchange" => &*"x".repeat(256) },
        table! { "x-delivery-limit" => 1 },
        table! { "x-queue-type" => "novel" },
        table! { "x-queue-type" => "quorum", "x-max-priority" => 1 },
        table! { "x-queue-type" => "stream", "x-message-ttl" => 1 },
        table! { "x-queue-type" => "stream", "x-max-age" => "7d" },
        table! { "deep" => deep },
    ];
    for arguments in cases {
        assert_eq!(Broker::default().refusal(DeclareQueue(queue("q", arguments))).0, 406);
    }
}

#[test]
fn misuse_gets_rabbitmqs_reply_code() {
    let mut broker = Broker::default();
    broker.change(Change::CreateVhost("other".into()));
    broker.exchange("x", Direct, table! {});
    broker.bind("x", "q", "k");
    let of_kind = |name, kind: &str| queue(name, table! { "x-queue-type" => kind });
    let cases = [
        (403, DeclareQueue(queue("amq.q", table! {}))),
        (403, DeclareExchange(exchange("amq.x", Direct, table! {}))),
        (403, DeclareExchange(exchange("", Direct, table! {}))),
        (403, delete_exchange("amq.topic", false)),
        (403, bind(binding("", "q", "k", table! {}))),
        (403, bind(binding("x", ">", "k", table! {}))),
        (404, bind(binding("x", "absent", "k", table! {}))),
        (404, bind(binding("absent", "q", "k", table! {}))),
        (404, DeclareQueue(Declaration { vhost: "absent".into(), ..queue("q", table! {}) })),
        (405, DeclareQueue(Declaration { owner: Some(1), ..queue("q", table! {}) })),
        (406, DeclareQueue(Declaration { durable: false, ..queue("q", table! {}) })),
        (406, DeclareQueue(of_kind("q", "quorum"))),
        (406, DeclareQueue(Declaration { durable: false, ..of_kind("new", "quorum") })),
        (406, DeclareQueue(Declaration { owner: Some(1), ..of_kind("new", "stream") })),
        (406, DeclareQueue(Declaration { vhost: "other".into(), ..of_kind("new", "stream") })),
        (406, DeclareQueue(of_kind("not/a/topic", "stream"))),
        (406, DeclareQueue(queue(&"q".repeat(256), table! {}))),
        (406, DeclareExchange(exchange("x", Topic, table! {}))),
        (406, DeclareExchange(exchange("x", Direct, table! { "alternate-exchange" => "y" }))),
        (406, delete_exchange("x", true)),
        (406, bind(binding("x", "q", &"k".repeat(256), table! {}))),
    ];
    for (code, change) in cases {
        assert_eq!(broker.refusal(change.clone()).0, code, "{change:?}");
    }
}

#[test]
fn making_what_exists_or_removing_what_does_not_has_no_records() {
    let mut broker = Broker::default();
    broker.bind_with("amq.direct", "q", "k", table! { "a" => 1, "b" => 2 });
    let gone = broker.declare("gone", table! {});
    broker.change(DeleteQueue(gone));
    let changes = [
        Change::CreateVhost("/".into()),
        DeclareExchange(exchange("amq.topic", Topic, table! { "note" => 1 })),
        bind(binding("amq.direct", "q", "k", table! { "b" => 2, "a" => 1 })),
        unbind(binding("amq.direct", "q", "k", table! {})),
        unbind(binding("absent", "gone", "k", table! {})),
        delete_exchange("absent", true),
        DeleteQueue(gone),
    ];
    changes.into_iter().for_each(|change| assert_eq!(broker.change(change).records, []));
}

#[test]
fn an_exclusive_queue_belongs_to_its_connection() {
    let mut broker = Broker::default();
    let declare = |owner| DeclareQueue(Declaration { owner, server_named: true, ..queue("amq.gen-1", table! {}) });
    let bind = |connection| Change::Bind {
        vhost: "/".into(),
        binding: binding("amq.direct", "amq.gen-1", "", table! {}),
        connection,
    };
    for change in [declare(Some(1)), declare(Some(1)), bind(Some(1))] {
        broker.change(change);
    }
    for change in [declare(Some(2)), declare(None), bind(Some(2)), bind(None)] {
        assert_eq!(broker.refusal(change).0, 405);
    }
}

#[test]
fn auto_delete_exchanges_go_with_their_last_bindings_in_a_chain() {
    let mut broker = Broker::default();
    for name in ["front", "back", "unused"] {
        broker.change(DeclareExchange(ExchangeRecord { auto_delete: true, ..exchange(name, Fanout, table! {}) }));
    }
    broker.bind("front", ">back", "");
    ["a", "b", "c"].iter().for_each(|key| broker.bind("back", "q", key));
    let left = |broker: &Broker| ["front", "back", "unused"].map(|name| broker.vhost().exchange(name).is_some());
    broker.change(unbind(binding("back", "q", "a", table! {})));
    assert_eq!(left(&broker), [true; 3]);
    let changed = broker.change(DeleteQueue(broker.vhost().queue("q").unwrap().id));
    assert_eq!((left(&broker), changed.deleted.len()), ([false, false, true], 1));
}

#[test]
fn only_durable_things_outlive_a_restart() {
    let (mut broker, mut expected) = (Broker::default(), Broker::default());
    expected.bind("amq.direct", "kept", "k");
    broker.bind("amq.direct", "kept", "k");
    broker.change(DeclareQueue(Declaration { durable: false, ..queue("transient", table! {}) }));
    broker.change(DeclareQueue(Declaration { owner: Some(1), ..queue("exclusive", table! {}) }));
    broker.change(DeclareExchange(ExchangeRecord { durable: false, ..exchange("x", Direct, table! {}) }));
    broker.change(bind(binding("amq.direct", "transient", "k", table! {})));
    broker.bind("x", "kept", "k");
    assert_eq!(broker.change(Change::DropTransient).deleted.len(), 2);
    assert_eq!(snapshot(&broker.topology), snapshot(&expected.topology));
}

#[test]
fn a_deleted_virtual_host_takes_its_queues_and_stays_deleted() {
    let mut broker = Broker::default();
    broker.bind("amq.direct", "q", "k");
    assert_eq!(broker.change(Change::DeleteVhost("/".into())).deleted.len(), 1);
    assert_eq!((broker.topology.queue_count(), broker.topology.binding_count()), (0, 0));
    let mut restored = Topology::default();
    broker.topology.snapshot().for_each(|record| restored.apply(record));
    assert!(restored.vhost("/").is_none());
}
