//! What Fetch and ListOffsets show at each isolation level, and what browsing and listing show.

use kafka_protocol::ResponseError::InvalidRegularExpression;
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::{FetchRequest, ListTransactionsRequest};
use millrun_engine::batch::Outcome::{Abort, Commit};
use millrun_engine::batch::batches;

use super::client::Protocol::{Explicit, Kip890};
use super::client::{BOTH, Writer, answer, committed_values, scene};
use crate::harness::Client;
use crate::requests::{Topic, batch, text, values};

/// Each one's producer and first offset.
fn aborted(partition: &PartitionData) -> Vec<(i64, i64)> {
    partition.aborted_transactions.as_ref().unwrap().iter().map(|one| (one.producer_id.0, one.first_offset)).collect()
}

fn seek_committed(client: &mut Client, topic: &Topic, timestamp: i64) -> i64 {
    client.call(7, &topic.list_offsets(timestamp).with_isolation_level(1)).topics[0].partitions[0].offset
}

#[test]
fn nothing_is_shown_from_the_first_open_transaction_on() {
    for (protocol, before) in [(Explicit, &[][..]), (Kip890, &[]), (Explicit, &["before"]), (Kip890, &["before"])] {
        let (_broker, mut client, topic, mut writer) = scene(protocol);
        before.iter().for_each(|value| _ = client.append(&topic, 0, &batch(value)));
        let first = writer.write(&mut client, &topic, 0, "open");
        client.append(&topic, 0, &batch("after"));

        for offset in 0..=first + 2 {
            let found = client.fetch_committed(&topic, 0, offset);
            assert_eq!((found.error_code, found.last_stable_offset, found.high_watermark), (0, first, first + 2));
            assert_eq!(values(&found), before.get(offset as usize..).unwrap_or_default());
        }
        let everything = client.read(&topic, 0);
        assert_eq!(values(&everything), [before, &["open", "after"]].concat());
        assert_eq!((everything.last_stable_offset, everything.aborted_transactions), (first, None));
        // The end, and the time that only the open transaction has reached.
        assert_eq!([-1, 2000].map(|time| seek_committed(&mut client, &topic, time)), [first, -1]);
        assert_eq!([-1, 2000].map(|time| client.seek(&topic, time).0), [first + 2, first]);

        writer.end(&mut client, Commit).unwrap();
        assert_eq!(committed_values(&client.fetch_committed(&topic, 0, 0)), [before, &["open", "after"]].concat());
        client.wait_for_offset(&topic, first + 2);
        assert_eq!([-1, 2000].map(|time| seek_committed(&mut client, &topic, time)), [first + 3, first]);
    }
}

#[test]
fn a_commit_behind_an_open_transaction_waits_for_it() {
    let (_broker, mut client, topic, mut early) = scene(Kip890);
    let mut late = Writer::new(&mut client, "y", Explicit);
    early.write(&mut client, &topic, 0, "early");
    late.write(&mut client, &topic, 0, "late");
    late.end(&mut client, Commit).unwrap();
    assert_eq!(client.committed(&topic, 0), "");
    early.end(&mut client, Abort).unwrap();
    assert_eq!(client.committed(&topic, 0), "late");
}

#[test]
fn every_aborted_transaction_that_overlaps_a_fetch_is_listed() {
    for protocol in BOTH {
        let (_broker, mut client, topic, mut x) = scene(protocol);
        let (mut y, client) = (Writer::new(&mut client, "y", protocol), &mut client);
        // Offsets: x 0, y 1, y's abort 2, y 3, y's commit 4, x 5, x's abort 6, x 7, x's commit 8, y 9, y's abort 10.
        x.write(client, &topic, 0, "0");
        for (is_x, value, outcome) in
            [(false, "1", Abort), (false, "3", Commit), (true, "5", Abort), (true, "7", Commit), (false, "9", Abort)]
        {
            let writer = if is_x { &mut x } else { &mut y };
            assert_eq!(writer.write(client, &topic, 0, value).to_string(), value);
            writer.end(client, outcome).unwrap();
        }
        client.wait_for_offset(&topic, 10);

        let spans = [(x.id, 0..=6), (y.id, 1..=2), (y.id, 9..=10)];
        for offset in 0..=10 {
            let expected =
                spans.iter().filter(|(_, span)| *span.end() >= offset).map(|(id, span)| (*id, *span.start()));
            let found = client.fetch_committed(&topic, 0, offset);
            assert_eq!(aborted(&found), Vec::from_iter(expected), "from {offset}");
            let expected = [3, 7].iter().filter(|&&at| at >= offset).map(i64::to_string);
            assert_eq!(committed_values(&found), Vec::from_iter(expected), "from {offset}");

            let one_batch = topic.fetch(&[(0, offset)]).with_isolation_level(1).with_max_bytes(1);
            let found = &client.call(12, &one_batch).responses[0].partitions[0];
            assert_eq!(committed_values(found).len(), usize::from([3, 7].contains(&offset)), "at {offset}");
        }
        for version in 4..=18 {
            let found = client.call(version, &topic.fetch(&[(0, 0), (1, 0)]).with_isolation_level(1));
            assert_eq!(found.responses[0].partitions.iter().map(|one| aborted(one).len()).collect::<Vec<_>>(), [3, 0]);
        }

        let everything = client.read(&topic, 0);
        assert_eq!(everything.aborted_transactions, None);
        let markers = batches(everything.records.as_ref().unwrap()).filter_map(|batch| batch.unwrap().marker());
        let markers: Vec<_> = markers.map(|marker| (marker.owner.id, marker.outcome)).collect();
        assert_eq!(markers, [(y.id, Abort), (y.id, Commit), (x.id, Abort), (x.id, Commit), (y.id, Abort)]);
    }
}

#[test]
fn an_aborted_transaction_stays_hidden_when_its_start_is_deleted() {
    let (_broker, mut client, topic, mut writer) = scene(Kip890);
    for value in ["deleted", "aborted"] {
        writer.write(&mut client, &topic, 0, value);
    }
    client.call(2, &topic.trim(1).with_timeout_ms(60_000));
    assert_eq!(values(&client.fetch_committed(&topic, 0, 1)), [""; 0]);
    writer.end(&mut client, Abort).unwrap();
    client.append(&topic, 0, &batch("plain"));
    assert_eq!(committed_values(&client.fetch_committed(&topic, 0, 1)), ["plain"]);
}

#[test]
fn a_long_poll_sleeps_through_a_transactions_writes_and_is_woken_by_its_commit() {
    for protocol in BOTH {
        let (broker, mut client, topic, mut writer) = scene(protocol);
        let poll = topic.fetch(&[(0, 0)]).with_isolation_level(1).with_min_bytes(1);
        let mut poller = broker.client();
        poller.send(13, &poll.clone().with_max_wait_ms(i32::MAX));
        for value in ["a", "b"] {
            client.call(13, &poll.clone().with_max_wait_ms(20));
            writer.write(&mut client, &topic, 0, value);
        }
        writer.end(&mut client, Commit).unwrap();
        assert_eq!(committed_values(&poller.receive::<FetchRequest>(13).responses[0].partitions[0]), ["a", "b"]);
    }
}

#[test]
fn browsing_shows_committed_records_only() {
    let (broker, mut client, topic, mut writer) = scene(Kip890);
    let browse = |query: &str| {
        let found = crate::http::get(&broker, &format!("/api/topics/t/records?{query}"));
        let payloads = found["records"].as_array().unwrap().iter().map(|record| record["payload"].as_str().unwrap());
        (Vec::from_iter(payloads).join(" "), [&found["next"], &found["end"]].map(|offset| offset.as_u64().unwrap()))
    };
    for (value, outcome) in [("aborted", Abort), ("committed", Commit)] {
        writer.write(&mut client, &topic, 0, value);
        writer.end(&mut client, outcome).unwrap();
    }
    assert_eq!(writer.write(&mut client, &topic, 0, "open"), 4);
    client.append(&topic, 0, &batch("behind"));
    assert_eq!(browse("count=20"), ("committed".into(), [4, 4]));
    assert_eq!(browse("offset=0&count=1"), ("committed".into(), [3, 4]));
    assert_eq!(browse("offset=5"), (String::new(), [4, 4]));

    writer.end(&mut client, Abort).unwrap();
    client.append(&topic, 0, &batch("last"));
    assert_eq!(browse("count=20"), ("committed behind last".into(), [8, 8]));
}

#[test]
fn a_listing_takes_a_short_expression_that_matches_whole_ids() {
    let (_broker, mut client, ..) = scene(Kip890);
    let [longest, too_long] = [1024, 1025].map(|length| format!("x|{}", "y".repeat(length - 2)));
    for (pattern, expected) in [
        (&*longest, Ok(1)),
        (".y?", Ok(1)),
        ("y?", Ok(0)),
        (&too_long, Err(InvalidRegularExpression)),
        ("x)|(y", Err(InvalidRegularExpression)),
    ] {
        let listed =
            client.call(2, &ListTransactionsRequest::default().with_transactional_id_pattern(Some(text(pattern))));
        assert_eq!(answer(listed.error_code).map(|()| listed.transaction_states.len()), expected, "{pattern}");
    }
}
