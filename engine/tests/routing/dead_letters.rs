use millrun_engine::message::Reason::{Expired, MaxLength, Rejected};
use millrun_engine::message::{Message, Properties, Reason, Value, dead_letter, without_bcc, would_cycle};
use millrun_engine::routing::DeadLetter;

use crate::broker::{message, message_with, texts};

fn target(routing_key: Option<&'static str>) -> DeadLetter {
    DeadLetter { exchange: "dlx".into(), routing_key: routing_key.map(Into::into), at_least_once: false }
}

fn after(message: Message, deaths: &[(&str, Reason)]) -> Message {
    deaths.iter().fold(message, |message, (queue, reason)| dead_letter(&message, queue, *reason, &target(None), 0))
}

fn history(message: &Message) -> Vec<String> {
    let deaths = message.properties().header("x-death").unwrap().as_array().unwrap();
    let deaths = deaths.map(|death| death.as_table().unwrap().to_table());
    deaths
        .map(|death| ["queue", "reason", "count"].map(|name| death.get(name).unwrap().to_string()).join(" "))
        .collect()
}

#[test]
fn a_dead_letter_says_where_and_why_and_loses_its_expiration() {
    let properties = Properties { expiration: Some(b"50"), message_id: Some(b"m"), ..Properties::default() };
    let sent = message_with("source", "k", properties, table! { "CC" => texts(&["copy"]), "trace" => "t" });
    let death = table! {
        "count" => 1, "reason" => "expired", "queue" => "q", "time" => Value::Timestamp(7), "exchange" => "source",
        "routing-keys" => texts(&["k", "copy"]), "original-expiration" => "50",
    };
    let headers = table! {
        "x-death" => Value::Array(vec![Value::Table(death)]),
        "x-first-death-reason" => "expired", "x-first-death-queue" => "q", "x-first-death-exchange" => "source",
        "x-last-death-reason" => "expired", "x-last-death-queue" => "q", "x-last-death-exchange" => "source",
        "trace" => "t",
    };
    let expected = message_with("dlx", "new", Properties { expiration: None, ..properties }, headers);
    assert_eq!(dead_letter(&sent, "q", Expired, &target(Some("new")), 7_999).parts(), expected.parts());

    let same_keys = dead_letter(&sent, "q", Expired, &target(None), 0);
    assert_eq!((same_keys.parts().routing_key, same_keys.properties().copy_keys("CC").count()), (&b"k"[..], 1));
}

#[test]
fn each_lap_is_counted_and_the_latest_death_comes_first() {
    let laps = [("work", Rejected), ("wait", Expired), ("work", MaxLength), ("work", Rejected), ("wait", Expired)];
    let dead = after(message("", "k", table! {}), &laps);
    assert_eq!(history(&dead), ["wait expired 2", "work rejected 2", "work maxlen 1"]);
    let headers = dead.properties().header_table();
    let queues = ["x-first-death-queue", "x-last-death-queue"].map(|name| headers.get(name).unwrap().to_string());
    assert_eq!((queues, headers.len()), (["work".into(), "wait".into()], 7));
}

#[test]
fn a_cycle_is_one_with_no_rejection_in_it() {
    let dead = after(message("", "k", table! {}), &[("a", Expired), ("b", Rejected), ("c", Expired), ("d", MaxLength)]);
    let cycles = ["a", "b", "c", "d", "new"].map(|queue| would_cycle(&dead.properties(), queue));
    assert_eq!(cycles, [false, false, true, true, false]);
}

#[test]
fn a_republished_history_is_passed_on_but_not_believed() {
    let dead = after(message("", "k", table! {}), &[("a", Expired), ("a", Expired)]);
    let republished = without_bcc(&dead, &dead.properties()).unwrap();
    assert_eq!(history(&republished), ["a expired 2"]);
    let again = after(republished, &[("b", Expired)]);
    assert_eq!(history(&again), ["b expired 1"]);
    assert_eq!(again.properties().header("x-first-death-queue").unwrap().as_text(), Some(&b"b"[..]));
    assert!(!would_cycle(&again.properties(), "a"));
}

#[test]
fn blind_copies_are_hidden() {
    let sent = message("x", "k", table! { "BCC" => texts(&["b"]), "CC" => texts(&["c"]) });
    let expected = message("x", "k", table! { "CC" => texts(&["c"]) });
    assert_eq!(without_bcc(&sent, &sent.properties()).unwrap().parts(), expected.parts());
}
