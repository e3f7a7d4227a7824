//! `produce` and `consume`.

use std::io::Write;

use serde_json::json;

use crate::harness::{Broker, Running};

#[test]
fn many_lines_come_back_in_order_with_each_codec() {
    let broker = Broker::start();
    let input: String = (0..20_000).map(|number| format!("{number:060}\n")).collect();
    for codec in ["none", "gzip", "snappy", "lz4", "zstd"] {
        let produced = broker.feed(&format!("produce {codec} --codec {codec} --json"), input.as_bytes()).json();
        assert_eq!(produced["records"], 20_000);
        assert!(broker.run(&format!("consume {codec} --until end")).text() == input, "{codec}");
    }
    let mut reader = Running(broker.command("consume none").spawn().unwrap());
    assert_eq!(reader.lines().take(1).count(), 1);
    assert!(reader.0.wait().unwrap().success(), "a closed pipe is no failure");
}

#[test]
fn batches_fit_the_topics_limit_and_go_to_every_partition() {
    let broker = Broker::start();
    broker.run("topic create t --partitions 3 --topic-config max.message.bytes=300").text();
    let input: String = (100..300).map(|number| format!("{number}\n")).collect();
    broker
        .feed("produce t", format!("{input}{}\n", "x".repeat(301)).as_bytes())
        .fails(1, "acknowledged before that: 200");
    let parts = [0, 1, 2].map(|partition| broker.run(&format!("consume t --until end --partition {partition}")).text());
    let mut lines: Vec<_> = parts.iter().flat_map(|part| part.lines()).collect();
    lines.sort_unstable();
    assert!(lines.into_iter().eq(input.lines()) && !parts.contains(&String::new()));
}

#[test]
fn the_way_a_file_was_saved_makes_no_difference() {
    let broker = Broker::start();
    broker.feed("produce t", b"\xef\xbb\xbfa\r\n\r\n\xff\x1b").text();
    assert_eq!(broker.run("consume t --until end").out, b"a\n\n\xff\x1b\n");
    assert_eq!(broker.run("consume t --from 2 --count 1 --json").json()["value"], json!({"base64": "/xs="}));
    broker.feed("produce t", b"\xff\xfea\0\n\0").fails(1, "UTF-16");
}

#[test]
fn keys_and_headers_travel_with_their_records() {
    let broker = Broker::start();
    broker.run("topic create t --partitions 4").text();
    broker.run("produce t v --key abc --header h=1 --header h=2").text();
    let record = broker.run("consume t --count 1 --json").json();
    let headers = json!([["h", "1"], ["h", "2"]]);
    assert_eq!(
        json!([record["partition"], record["key"], record["value"], record["headers"]]),
        json!([3, "abc", "v", headers])
    );
}

#[test]
fn points_choose_the_records() {
    let broker = Broker::start();
    broker.run("produce t a b c d e").text();
    for (flags, expected) in [
        ("--from 1 --until 3", "bc"),
        ("--from end-2 --until end", "de"),
        ("--from 1h-ago --count 2", "ab"),
        ("--until end-4", "a"),
        ("--until 1h-ago", ""),
        ("--from 99 --until end", ""),
        ("--until 0s-ago", "abcde"),
    ] {
        assert_eq!(broker.run(&format!("consume t {flags}")).text().replace('\n', ""), expected, "{flags}");
    }
    broker.run("consume t --from yesterday").fails(2, "15m-ago");
    broker.run("consume t --partition 1").fails(1, "no partition 1");
    broker.run("consume absent").fails(1, "no topic");
    broker.run("consume t --key k").fails(2, "does not apply to a topic");
}

#[test]
fn a_line_from_a_slow_pipe_arrives_before_the_next_is_written() {
    let broker = Broker::start();
    broker.run("topic create t").text();
    let [mut producer, mut consumer] =
        ["produce t --json", "consume t"].map(|words| Running(broker.command(words).spawn().unwrap()));
    let (mut input, mut output) = (producer.0.stdin.take().unwrap(), consumer.lines());
    for line in ["first", "second"] {
        write!(input, "\n{line}\nhalf a line").unwrap();
        assert!(output.any(|found| found == line));
    }
    drop(input);
    assert!(producer.0.wait().unwrap().success());
}
