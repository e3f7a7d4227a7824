//! The workloads of `millrun bench`.

use crate::harness::{Broker, Outcome, directory, millrun};

fn bench(words: &str, input: &[u8]) -> Outcome {
    Outcome::of(&mut millrun(&format!("bench {words} --warmup 0 --json")), input)
}

#[test]
fn every_message_is_confirmed_consumed_and_compared() {
    let broker = Broker::start();
    let url = format!("amqp://{}", broker.ready["amqp"].as_str().unwrap());
    for (words, messages, bytes) in [
        ("queue --duration 1m", 5000, 500_000),
        ("queue --duration 1m --size 300KiB --queue-type quorum", 10, 3_072_000),
        ("queue --duration 1m --input - --rate 1000", 30, 40),
        ("backlog --queues 7 --in-flight 100", 3000, 300_000),
    ] {
        let report = bench(&format!("{words} --count {messages} --amqp {url}"), b"one\n\n2\n").json();
        for flow in [&report["produce"], &report["consume"]] {
            assert!(flow["messages"] == messages && flow["payload_bytes"] == bytes, "{words}: {report}");
        }
        assert_eq!(report["check"]["passed"], true);
    }
    bench(&format!("--amqp {url}/nowhere"), b"").fails(1, "(530)");
}

#[test]
fn what_goes_via_a_topic_is_compared_too() {
    let place = directory();
    for (shape, copies) in [
        ("queue --queues 3 --duration 1m", 3000),
        ("routed --queues 10 --bindings 150 --duration 1m", 15_000),
        ("backlog", 3000),
    ] {
        let words = format!("bench {shape} --via-topic --in-flight 500 --count 3000 --warmup 0 --json");
        let report = Outcome::of(millrun(&words).env("TMPDIR", place.path()), b"").json();
        assert!(report["produce"]["messages"] == 3000 && report["consume"]["messages"] == copies, "{report}");
    }
}

#[test]
fn a_routed_message_reaches_each_of_its_queues_and_a_request_gets_its_reply() {
    let broker = Broker::start();
    let flags = format!("--duration 1m --count 300 --amqp amqp://{}", broker.ready["amqp"].as_str().unwrap());
    for (shape, copies) in [("--queues 10 --bindings 150", 1500), ("--queues 7 --bindings 42 --fan-out 6", 1800)] {
        let report = bench(&format!("routed {shape} {flags}"), b"").json();
        assert!(report["produce"]["messages"] == 300 && report["consume"]["messages"] == copies, "{report}");
    }
    assert_eq!(bench(&format!("rpc {flags}"), b"").json()["call"]["messages"], 300);
}

#[test]
fn a_pipelines_two_groups_read_and_commit_everything_at_a_fixed_rate() {
    let broker = Broker::start();
    let flags = "--partitions 2 --producers 1 --rate 1600 --bytes 320KiB --duration 1m --commit-interval 50ms --keep";
    let report = bench(&format!("pipeline {flags} --kafka {}", broker.ready["kafka"].as_str().unwrap()), b"").json();
    assert!(report["consume"]["messages"] == 640 && report["held_up_seconds"].is_f64(), "{report}");
    let groups = broker.run("lag --json").json();
    assert_eq!(Vec::from_iter(groups.as_array().unwrap().iter().map(|group| &group["lag"])), [0, 0]);
}

#[test]
fn each_record_is_processed_once_and_an_aborted_transaction_leaves_no_trace() {
    let broker = Broker::start();
    let flags = "--partitions 3 --size 100 --commit-every 10 --bytes 30000 --duration 1m";
    let report =
        bench(&format!("exactly-once {flags} --kafka {}", broker.ready["kafka"].as_str().unwrap()), b"").json();
    assert!(report["produce"]["messages"] == 300 && report["transactions"]["committed"] == 30, "{report}");
    assert!(report["transactions"]["protocol"] == 2 && report["check"]["passed"] == true, "{report}");
}

#[test]
fn flags_that_would_have_no_effect_are_refused() {
    for (words, cause) in [
        ("bulk --queues 2", "for the AMQP workloads"),
        ("backlog --via-topic --queues 2", "a backlog in one queue"),
        ("queue --fan-out 2", "are for routed"),
        ("routed --queues 7", "a multiple of --queues"),
        ("routed --queues 2", "more than --queues"),
        ("rpc --in-flight 2", "rpc takes no"),
        ("typical --commit-every 5", "for the exactly-once workload"),
        ("exactly-once --codec zstd", "takes --size and --bytes"),
        ("drain --commit-interval 1s", "consumers at the tail"),
        ("typical --kafka 127.0.0.1:0 --tls-ca ca.pem", "needs --tls"),
        ("queue --password-file secret", "need --kafka or --amqp"),
        ("queue --codec zstd", "takes --size"),
        ("backlog --duration 1s", "not --duration"),
        ("typical --in-flight 6", "up to 5"),
    ] {
        bench(words, b"").fails(2, cause);
    }
}
