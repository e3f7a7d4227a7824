//! Reading: the shape of replies, long polls and sessions.

use kafka_protocol::ResponseError::*;
use kafka_protocol::messages::fetch_request::ForgottenTopic;
use kafka_protocol::messages::{FetchRequest, FetchResponse};

use crate::harness::Broker;
use crate::requests::{batch, values};

/// Longer than a test will wait, so a poll that returns has been woken.
fn waiting(request: FetchRequest) -> FetchRequest {
    request.with_min_bytes(1).with_max_wait_ms(i32::MAX)
}

/// Each partition, with its error code and its values.
fn contents(response: &FetchResponse) -> Vec<(i32, i16, String)> {
    let partitions = response.responses.iter().flat_map(|topic| &topic.partitions);
    partitions.map(|partition| (partition.partition_index, partition.error_code, values(partition).join(" "))).collect()
}

#[test]
fn full_empty_and_failed_partitions_decode_at_every_version() {
    let broker = Broker::start();
    let mut client = broker.client();
    let topic = client.create("t", 4, &[]);
    for (partition, value) in [(0, "a"), (0, "b"), (3, "c")] {
        client.append(&topic, partition, &batch(value));
    }
    let expected = [
        (0, 0, "a b"),
        (1, 0, ""),
        (2, OffsetOutOfRange.code(), ""),
        (3, 0, "c"),
        (4, UnknownTopicOrPartition.code(), ""),
    ];
    for (version, isolation) in (4..=18).flat_map(|version| [(version, 0), (version, 1)]) {
        let response = client
            .call(version, &topic.fetch(&[(0, 0), (1, 0), (2, 9), (3, 0), (4, 0)]).with_isolation_level(isolation));
        assert_eq!(contents(&response), expected.map(|(partition, code, values)| (partition, code, values.into())));
        let first = &response.responses[0].partitions[0];
        assert_eq!((first.high_watermark, first.last_stable_offset, first.preferred_read_replica.0), (2, 2, -1));
        assert_eq!(first.aborted_transactions, (isolation == 1).then(Vec::new));
    }
}

#[test]
fn the_first_batch_comes_whole_however_little_was_asked_for() {
    let broker = Broker::start();
    let mut client = broker.client();
    let topic = client.create("t", 2, &[]);
    (0..2).for_each(|partition| assert_eq!(client.append(&topic, partition, &batch("v")), (0, 0)));
    let response = client.call(12, &topic.fetch(&[(0, 0), (1, 0)]).with_max_bytes(1));
    assert_eq!(contents(&response), [(0, 0, "v".into()), (1, 0, String::new())]);
}

#[test]
fn a_long_poll_ends_with_a_record_an_error_or_its_time() {
    let broker = Broker::start();
    let (mut client, mut poller) = (broker.client(), broker.client());
    let topic = client.create("t", 2, &[]);
    let brief = waiting(topic.fetch(&[(0, 0)])).with_max_wait_ms(50);
    for partition in 0..2 {
        poller.send(13, &waiting(topic.fetch(&[(partition, 0)])));
        client.call(13, &waiting(topic.fetch(&[(partition, 0)])).with_max_wait_ms(50));
        client.append(&topic, partition, &batch("news"));
        assert_eq!(contents(&poller.receive::<FetchRequest>(13)), [(partition, 0, "news".into())]);
    }
    assert_eq!(contents(&poller.call(13, &waiting(topic.fetch(&[(0, 1), (1, 9)]))))[1].1, OffsetOutOfRange.code());

    poller.send(13, &waiting(topic.fetch(&[(0, 1)])));
    assert_eq!(contents(&client.call(13, &brief.with_min_bytes(1 << 20))), [(0, 0, "news".into())]);
    client.call(5, &topic.delete());
    assert_eq!(contents(&poller.receive::<FetchRequest>(13))[0].1, UnknownTopicId.code());
}

#[test]
fn a_session_tells_only_of_what_has_changed() {
    let broker = Broker::start();
    let mut client = broker.client();
    let topic = client.create("t", 3, &[]);
    let opened = client.call(13, &topic.fetch(&[(0, 0), (1, 0), (2, 0)]).with_session_epoch(0));
    assert_eq!(contents(&opened).len(), 3);
    let next =
        |epoch, positions: &[_]| topic.fetch(positions).with_session_id(opened.session_id).with_session_epoch(epoch);
    assert_eq!(contents(&client.call(13, &next(1, &[]))), []);

    client.append(&topic, 1, &batch("a"));
    assert_eq!(contents(&client.call(13, &next(2, &[]))), [(1, 0, "a".into())]);
    client.append(&topic, 2, &batch("b"));
    let forgotten = vec![ForgottenTopic::default().with_topic_id(topic.id).with_partitions(vec![2])];
    assert_eq!(contents(&client.call(13, &next(3, &[(1, 1)]).with_forgotten_topics_data(forgotten))), []);

    assert_eq!(client.call(13, &next(9, &[])).error_code, InvalidFetchSessionEpoch.code());
    assert_eq!(broker.client().call(13, &next(4, &[])).error_code, FetchSessionIdNotFound.code());
}

#[test]
fn an_old_topic_id_never_reads_the_topic_that_took_its_name() {
    let broker = Broker::start();
    let mut client = broker.client();
    let old = client.create("t", 1, &[]);
    let session = client.call(13, &old.fetch(&[(0, 0)]).with_session_epoch(0)).session_id;
    client.call(5, &old.delete());
    let new = client.create("t", 1, &[]);
    client.append(&new, 0, &batch("new"));
    let in_session = old.fetch(&[]).with_session_id(session).with_session_epoch(1);
    for (request, error) in [(in_session, InconsistentTopicId), (old.fetch(&[(0, 0)]), UnknownTopicId)] {
        assert_eq!(contents(&client.call(13, &request)), [(0, error.code(), String::new())]);
    }
}
