//! `topic`.

use serde_json::json;

use crate::harness::Broker;

#[test]
fn a_topic_is_created_and_edited_or_left_as_it_was() {
    let broker = Broker::start();
    let created = broker.run("topic create t --partitions 2 --topic-config segment.ms=777").text();
    assert!(created.lines().any(|line| line.split_whitespace().eq(["segment.ms", "777", "topic"])), "{created}");
    broker.run("topic create t").fails(1, "already exists");
    broker.run("topic create a/b").fails(2, "ASCII letters");
    broker.run("topic edit t").fails(2, "--partitions");
    broker.run("topic edit t --partitions 1 --unset segment.ms").fails(1, "greater than 2");
    broker.run("topic edit t --partitions 3 --topic-config no.such=1").fails(1, "no.such");
    assert_eq!(broker.run("topic show t").text(), created);

    assert!(!broker.run("topic edit t --partitions 3 --unset segment.ms").text().contains("segment.ms"));
    assert_eq!(broker.run("topic list --json").json()[0]["partitions"], 3);
}

#[test]
fn records_and_topics_go_only_with_consent() {
    let broker = Broker::start();
    broker.run("produce t a b c").text();
    broker.feed("topic trim t --until 2", b"y\n").fails(2, "--yes");
    broker.run("topic delete t").fails(2, "3 records");
    broker.run("topic trim t --until 4 --yes").fails(1, "ends at 3");
    assert_eq!(
        broker.run("topic trim t --until 2 --yes --json").json(),
        json!([{"partition": 0, "start": 2, "deleted": 2}])
    );
    assert_eq!(broker.run("consume t --until end").text(), "c\n");
    broker.run("topic delete t --yes").text();
    broker.run("topic show t").fails(1, "no topic");
}

#[test]
fn nothing_is_done_if_the_kafka_address_leads_to_another_broker() {
    let other = Broker::start();
    let broker = Broker::start_with(|serve| serve.args(["--advertise", other.ready["kafka"].as_str().unwrap()]));
    broker.run("topic create t").fails(1, "is not the broker");
    assert_eq!(other.run("topic list --json").json(), json!([]));
}
