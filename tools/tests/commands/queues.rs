//! `queue`, `exchange` and `policy`, and queues in `produce`, `consume`, `lag` and `dump`.

use serde_json::{Value, json};

use crate::harness::{Broker, Outcome, Running, millrun, until};

fn with_jobs() -> Broker {
    let broker = Broker::start();
    broker.run("queue create jobs").text();
    broker
}

fn rows(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn consume_takes_each_message_once_and_no_more_than_it_was_asked_for() {
    let broker = with_jobs();
    let input: String = (0..2500).map(|number| format!("{number}\n")).collect();
    assert_eq!(
        broker.feed("produce queue:jobs --json", input.as_bytes()).json(),
        json!({ "queue": "jobs", "messages": 2500 })
    );
    let first = broker.run("consume queue:jobs --count 1200").text();
    assert_eq!(first + &broker.run("consume queue:jobs --until end").text(), input);
    assert_eq!(broker.run("consume queue:jobs --until end").text(), "");

    broker.run("produce queue:jobs a b --header h=v").text();
    assert_eq!(broker.run("consume queue:jobs --count 1").text(), "a\n");
    let properties = json!({ "delivery_mode": 2, "headers": { "h": "v" } });
    assert_eq!(
        broker.run("consume queue:jobs --count 1 --json").json(),
        json!({ "exchange": "", "routing_key": "jobs", "properties": properties, "body": "b", "redelivered": false })
    );
}

#[test]
fn what_could_not_be_written_out_stays_in_the_queue() {
    let broker = with_jobs();
    broker.run("produce queue:jobs a b").text();
    let full = std::fs::File::create("/dev/full").unwrap();
    Outcome::of(broker.command("consume queue:jobs").stdout(full), b"").fails(1, "could not write");
    assert_eq!(broker.run("consume queue:jobs --count 2").text(), "a\nb\n");
}

#[test]
fn a_message_that_no_queue_takes_is_a_failure() {
    let broker = Broker::start();
    broker.run("produce queue:absent v").fails(1, "no queue 'absent'");
    broker.run("produce exchange:amq.topic v --key k").fails(1, "reached no queue\nMessages confirmed: 0.");
    broker.run("queue create small --argument x-max-length=1 --argument x-overflow=reject-publish").text();
    broker.run("produce queue:small a b c").fails(1, "refused 2 of the messages\nMessages confirmed: 1.");
    for words in ["produce queue:small v --key k", "consume queue:small --group g", "consume queue:small --until 3"] {
        broker.run(words).fails(2, "does not apply to a queue");
    }
}

#[test]
fn an_exchange_is_consumed_without_taking_from_its_queues() {
    let broker = with_jobs();
    broker.run("exchange create events --type topic").text();
    broker.run("queue bind jobs events --key #").text();
    let mut watcher = Running(broker.command("consume exchange:events --key eu.* --count 1").spawn().unwrap());
    until(|| broker.run("exchange show events --json").json()["bindings"].as_array().unwrap().len() == 2);
    broker.run("produce exchange:events west --key us.1").text();
    broker.run("produce exchange:events east --key eu.1").text();
    assert_eq!(Vec::from_iter(watcher.lines()), ["east"]);
    until(|| broker.run("queue list --json").json().as_array().unwrap().len() == 1);
    assert_eq!(broker.run("consume queue:jobs --until end").text(), "west\neast\n");

    broker.run("exchange delete events --if-unused --yes").fails(1, "in use");
    broker.run("queue unbind jobs events").fails(1, "no binding");
    assert!(!broker.run("queue unbind jobs events --key #").text().contains("events"));
    broker.run("exchange delete events --if-unused --yes").text();
    assert!(!broker.run("exchange list").text().contains("events"));
}

#[test]
fn messages_are_destroyed_only_with_consent() {
    let broker = with_jobs();
    broker.run("produce queue:jobs a b c").text();
    broker.run("queue purge jobs").fails(2, "3 ready messages");
    broker.run("queue delete jobs").fails(2, "--yes");
    broker.run("queue delete jobs --if-empty --yes").fails(1, "not empty");
    broker.run("policy set short ^jo max-length=2 --apply-to queues").text();
    assert_eq!(broker.run("queue show jobs --json").json()["messages"], 2);
    assert!(broker.run("policy list").text().contains("max-length=2"));
    broker.run("policy delete short --yes").text();
    broker.run("queue purge jobs --yes").text();
    broker.run("queue delete jobs --if-empty --yes").text();
    broker.run("queue show jobs").fails(1, "no queue");
    broker.run("queue list --vhost absent").fails(1, "absent");
}

#[test]
fn lag_has_a_row_for_each_queue() {
    let broker = with_jobs();
    broker.run("produce queue:jobs a b c").text();
    let row = &broker.run("lag jo* --json").json()[0];
    assert_eq!(json!([row["kind"], row["name"], row["source"], row["lag"]]), json!(["queue", "jobs", "/", 3]));
    assert!(row["oldest_seconds"].is_f64() && broker.run("lag").text().starts_with("QUEUE"));
    broker.run("lag --fail-above 2").fails(4, "queue jobs is 3 behind");
    until(|| {
        broker.run("produce queue:jobs d").text();
        broker.run("consume queue:jobs --count 1").text();
        let row = &broker.run("lag --json").json()[0];
        row["produce_rate"].as_f64() > Some(0.0) && row["consume_rate"].as_f64() > Some(0.0)
    });
}

#[test]
fn dump_shows_the_messages_that_are_not_settled() {
    let mut broker = with_jobs();
    broker.run("produce queue:jobs a bb ccc").text();
    broker.run("consume queue:jobs --count 1").text();
    // Its commit has the acknowledgement too.
    broker.run("produce queue:jobs dddd").text();
    broker.run("queue create idle").text();
    broker.process.0.kill().and_then(|()| broker.process.0.wait()).unwrap();
    let data = broker.ready["data_dir"].as_str().unwrap();
    let dump = |flags: &str| Outcome::of(millrun(&format!("dump {flags}")).arg(data), b"");

    let all = rows(&dump("--verify --json").text());
    let counts = all.iter().map(|row| json!([row["kind"], row["queue"], row["unsettled"], row["unsettled_bytes"]]));
    assert_eq!(Value::from_iter(counts), json!([["queue", "idle", 0, 0], ["queue", "jobs", 3, 9]]));
    let listed = rows(&dump("--queue jobs --records --json").text());
    assert_eq!(Value::from_iter(listed.iter().map(|row| row["body"].clone())), json!(["bb", "ccc", "dddd", null]));
    let text = dump("--queue jobs --records").text();
    assert!(text.contains(r#"exchange="" routing_key="jobs" properties={"delivery_mode":2} body="bb""#), "{text}");
    dump("--queue absent").fails(1, "no queue");
}
