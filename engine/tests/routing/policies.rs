use millrun_engine::message::{Table, Value};
use millrun_engine::routing::{ApplyTo, Change, ExchangeKind, Overflow, Policy, Rules};

use crate::broker::Broker;

pub fn set(name: &str, pattern: &str, priority: i64, definition: Table) -> Change {
    let policy = Policy { name: name.into(), pattern: pattern.into(), apply_to: ApplyTo::All, priority, definition };
    Change::SetPolicy { vhost: "/".into(), policy }
}

pub fn delete(name: &str) -> Change {
    Change::DeletePolicy { vhost: "/".into(), name: name.into() }
}

fn merged(kind: &str, mut arguments: Table, definition: Table) -> Rules {
    let mut broker = Broker::default();
    broker.change(set("p", "", 0, definition));
    arguments.push("x-queue-type", kind);
    broker.declare("q", arguments);
    broker.rules("q").clone()
}

#[test]
fn the_best_policy_applies_alone_and_changes_are_reported() {
    let mut broker = Broker::default();
    for name in ["jobs.a", "other"] {
        broker.declare(name, table! {});
    }
    let mut updated = |change| {
        Vec::from_iter(
            broker
                .change(change)
                .updated
                .iter()
                .map(|queue| (queue.name.to_string(), queue.rules.max_length, queue.rules.expires_ms)),
        )
    };
    assert_eq!(updated(set("high", r"^jobs\.", 1, table! { "max-length" => 1 })), [("jobs.a".into(), Some(1), None)]);
    assert_eq!(updated(set("low", "", 0, table! { "expires" => 9 })), [("other".into(), None, Some(9))]);
    assert_eq!(updated(delete("high")), [("jobs.a".into(), None, Some(9))]);
    assert_eq!(updated(set("low", "jobs", 0, table! { "expires" => 9 })), [("other".into(), None, None)]);
}

#[test]
fn limits_take_the_lower_value_and_the_rest_follow_the_kind_of_queue() {
    let arguments = table! { "x-message-ttl" => 5, "x-max-length" => 9, "x-dead-letter-exchange" => "own", "x-overflow" => "drop-head" };
    let definition = table! { "message-ttl" => 7, "max-length" => 3, "dead-letter-exchange" => "given", "overflow" => "reject-publish" };
    for (kind, overflow) in [("classic", Overflow::DropHead), ("quorum", Overflow::RejectPublish)] {
        let rules = merged(kind, arguments.clone(), definition.clone());
        assert_eq!((rules.message_ttl_ms, rules.max_length, rules.overflow), (Some(5), Some(3), overflow));
        assert_eq!(&*rules.dead_letter.unwrap().exchange, "own");
    }
    let stream =
        merged("stream", table! { "x-max-age" => "1s", "x-max-length-bytes" => 4 }, table! { "max-age" => "2D" });
    assert_eq!((stream.max_age_ms, stream.max_length_bytes), (Some(172_800_000), Some(4)));
}

#[test]
fn a_policy_passes_over_a_queue_that_cannot_follow_all_of_it() {
    let definition = || table! { "delivery-limit" => 3, "max-length" => 1 };
    assert_eq!(merged("classic", table! {}, definition()), Rules::default());
    assert_eq!(merged("quorum", table! { "x-delivery-limit" => -1 }, definition()).delivery_limit, Some(3));
}

#[test]
fn quorum_queues_have_a_delivery_limit_two_priorities_and_a_guarantee_only_with_reject_publish() {
    let quorum = |arguments| {
        merged("quorum", arguments, table! { "dead-letter-exchange" => "x", "dead-letter-strategy" => "at-least-once" })
    };
    let plain = quorum(table! {});
    assert_eq!(
        (plain.max_priority, [None, Some(4), Some(5), Some(255)].map(|priority| plain.level(priority))),
        (1, [0, 0, 1, 1])
    );
    assert_eq!((plain.delivery_limit, plain.dead_letter.unwrap().at_least_once), (Some(20), false));
    let tuned = quorum(table! { "x-delivery-limit" => -1, "x-overflow" => "reject-publish" });
    assert_eq!((tuned.delivery_limit, tuned.dead_letter.unwrap().at_least_once), (None, true));
}

#[test]
fn a_priority_above_the_highest_counts_as_the_highest() {
    let rules = merged("classic", table! { "x-max-priority" => 5 }, table! { "queue-mode" => "lazy" });
    assert_eq!((rules.max_priority, [None, Some(3), Some(200)].map(|priority| rules.level(priority))), (5, [0, 3, 5]));
}

#[test]
fn a_policy_can_give_an_exchange_an_alternate() {
    let mut broker = Broker::default();
    broker.bind("amq.fanout", "rest", "");
    broker.exchange("own", ExchangeKind::Direct, table! { "alternate-exchange" => "absent" });
    broker.change(set("p", "", 0, table! { "alternate-exchange" => "amq.fanout" }));
    assert_eq!(["amq.direct", "own", ""].map(|exchange| broker.route(exchange, "k")), ["rest", "", ""]);
    broker.change(delete("p"));
    assert_eq!(broker.route("amq.direct", "k"), "");
}

#[test]
fn a_policy_that_could_not_be_followed_is_refused() {
    let definitions =
        [table! {}, table! { "ha-mode" => "all" }, table! { "max-priority" => 1 }, table! { "expires" => 0 }];
    let patterns = ["(", "(?!amq)", "a{1000}{1000}"].map(|pattern| (pattern, table! { "expires" => 1 }));
    for (pattern, definition) in definitions.map(|definition| ("", definition)).into_iter().chain(patterns) {
        assert_eq!(Broker::default().refusal(set("p", pattern, 0, definition)).0, 406);
    }
}
