//! EndTxn, fencing, timeouts and restarts.

use kafka_protocol::ResponseError::*;
use kafka_protocol::messages::{ApiVersionsRequest, FetchRequest};
use millrun_engine::batch::Outcome::{Abort, Commit};

use super::client::Protocol::{Explicit, Kip890};
use super::client::{BOTH, Writer, answer, committed_values, init_request, scene};
use crate::harness::Broker;
use crate::requests::batch;

#[test]
fn clients_are_told_that_kip_890_is_on() {
    let broker = Broker::start();
    let offered = broker.client().call(
        3,
        &ApiVersionsRequest::default().with_client_software_name("a".into()).with_client_software_version("1".into()),
    );
    let feature = offered.finalized_features.iter().find(|feature| feature.name.as_str() == "transaction.version");
    assert_eq!(feature.map(|feature| feature.max_version_level), Some(2));
    assert!(offered.finalized_features_epoch >= 0);
}

#[test]
fn under_kip_890_ending_what_has_ended_follows_kafkas_table() {
    // By how much the answer's epoch is ahead of the stored one, for a retry's epoch and then for the stored one.
    let table = [
        (None, Abort, [Err(ProducerFenced), Ok(1)]),
        (None, Commit, [Err(ProducerFenced), Err(InvalidTxnState)]),
        (Some(Abort), Abort, [Ok(0), Ok(1)]),
        // Kafka 4.4 gives the retry INVALID_TXN_STATE. But it is a commit that lost to a timeout, not a misuse.
        (Some(Abort), Commit, [Err(ProducerFenced), Err(InvalidTxnState)]),
        (Some(Commit), Abort, [Err(InvalidTxnState), Ok(1)]),
        (Some(Commit), Commit, [Ok(0), Err(InvalidTxnState)]),
    ];
    let (_broker, mut client, topic, _) = scene(Kip890);
    for (last, asked, answers) in table {
        for (behind, expected) in [1, 0].into_iter().zip(answers) {
            let mut writer = Writer::new(&mut client, "x", Kip890);
            if let Some(last) = last {
                writer.write(&mut client, &topic, 0, "v");
                writer.end(&mut client, last).unwrap();
            }
            let stored = writer.epoch;
            writer.epoch -= behind;
            let found = writer.end(&mut client, asked).map(|()| writer.epoch - stored);
            assert_eq!(found, expected, "{asked:?} after {last:?}, {behind} behind");
        }
    }
}

#[test]
fn in_the_explicit_protocol_only_the_last_outcome_may_be_asked_for_again() {
    let (_broker, mut client, topic, mut writer) = scene(Explicit);
    assert_eq!([Commit, Abort].map(|outcome| writer.end(&mut client, outcome)), [Err(InvalidTxnState); 2]);
    for (outcome, other) in [(Commit, Abort), (Abort, Commit)] {
        writer.write(&mut client, &topic, 0, &format!("{outcome:?}"));
        let answers = [outcome, outcome, other].map(|outcome| writer.end(&mut client, outcome));
        assert_eq!(answers, [Ok(()), Ok(()), Err(InvalidTxnState)]);
    }
    assert_eq!(client.append(&topic, 0, &batch("next")), (0, 4), "each has one marker");
    assert_eq!(client.committed(&topic, 0), "Commit next");
}

#[test]
fn under_kip_890_an_old_end_that_is_replayed_changes_nothing() {
    for (first, second, expected) in [(Commit, Abort, "first"), (Abort, Commit, "second")] {
        let (broker, mut client, topic, mut writer) = scene(Kip890);
        writer.write(&mut client, &topic, 0, "first");
        let delayed = writer.end_request(first);
        writer.end(&mut client, first).unwrap();
        let offset = writer.write(&mut client, &topic, 0, "second");

        broker.client().call(5, &delayed);
        assert_eq!(client.fetch_committed(&topic, 0, 0).last_stable_offset, offset, "it is still open");
        writer.end(&mut client, second).unwrap();
        assert_eq!(answer(broker.client().call(5, &delayed).error_code), Err(ProducerFenced));
        assert_eq!(client.committed(&topic, 0), expected);
    }
}

#[test]
fn a_newcomer_aborts_the_open_transaction_and_fences_its_producer() {
    for protocol in BOTH {
        let (_broker, mut client, topic, mut zombie) = scene(protocol);
        let client = &mut client;
        zombie.write(client, &topic, 0, "zombie");
        zombie.stage(client, &zombie.offset_request("g", &topic, 5)).unwrap();
        let mut heir = Writer::new(client, "x", protocol);
        assert!(heir.id == zombie.id && heir.epoch > zombie.epoch);
        assert_eq!(client.group_offset("g", &topic, true), Ok(-1));
        heir.write(client, &topic, 0, "heir");

        for partition in [0, 1] {
            assert_eq!(zombie.write_again(client, &topic, partition, "late"), Err(InvalidProducerEpoch));
        }
        assert_eq!([Commit, Abort].map(|outcome| zombie.end(client, outcome)), [Err(ProducerFenced); 2]);
        assert_eq!(client.stage(5, &zombie.offset_request("g", &topic, 6)), Err(InvalidProducerEpoch));
        // Older clients do not know PRODUCER_FENCED.
        for (version, error) in [(1, InvalidProducerEpoch), (2, ProducerFenced)] {
            assert_eq!(zombie.add(client, version, &topic, &[1]), [Err(error)]);
            assert_eq!(zombie.add_group(client, version, "g"), Err(error));
            assert_eq!(answer(client.call(version, &zombie.end_request(Commit)).error_code), Err(error));
            let again = init_request("x", 1000).with_producer_id(zombie.id.into()).with_producer_epoch(zombie.epoch);
            assert_eq!(answer(client.call(version + 2, &again).error_code), Err(error));
        }
        heir.end(client, Commit).unwrap();
        assert_eq!([0, 1].map(|partition| client.committed(&topic, partition)), ["heir", ""]);
    }
}

#[test]
fn a_producer_that_asks_twice_for_its_next_epoch_gets_the_same_one() {
    let (_broker, mut client, _, writer) = scene(Explicit);
    let request = init_request("x", 1000).with_producer_id(writer.id.into()).with_producer_epoch(writer.epoch);
    for _ in 0..2 {
        let given = client.call(4, &request);
        assert_eq!((given.error_code, given.producer_id.0, given.producer_epoch), (0, writer.id, writer.epoch + 1));
    }
}

#[test]
fn an_empty_id_and_a_timeout_out_of_bounds_are_refused() {
    let (_broker, mut client, ..) = scene(Explicit);
    for (name, timeout_ms, expected) in [
        ("", 1000, Err(InvalidRequest)),
        ("y", 0, Err(InvalidTransactionTimeout)),
        ("y", -1, Err(InvalidTransactionTimeout)),
        ("y", 900_001, Err(InvalidTransactionTimeout)),
        ("y", 900_000, Ok(())),
    ] {
        assert_eq!(answer(client.call(4, &init_request(name, timeout_ms)).error_code), expected, "{timeout_ms}");
    }
}

#[test]
fn a_transaction_that_times_out_is_aborted_and_its_commit_is_fenced() {
    for protocol in BOTH {
        let (_broker, mut client, topic, _) = scene(protocol);
        let mut slow = Writer::with_timeout(&mut client, "y", protocol, 1);
        // One request begins the transaction, so that none can come too late.
        slow.produce(&mut client, 12, &topic, 0, "slow").unwrap();
        client.append(&topic, 0, &batch("plain"));
        client.send(12, &topic.fetch(&[(0, 0)]).with_isolation_level(1).with_min_bytes(1).with_max_wait_ms(i32::MAX));
        assert_eq!(committed_values(&client.receive::<FetchRequest>(12).responses[0].partitions[0]), ["plain"]);
        assert_eq!(slow.end(&mut client, Commit), Err(ProducerFenced));
        assert_eq!(slow.write_again(&mut client, &topic, 0, "late"), Err(InvalidProducerEpoch));

        // Nobody has taken its place, so it may go on in a new epoch.
        let again = init_request("y", 1).with_producer_id(slow.id.into()).with_producer_epoch(slow.epoch);
        let given = client.call(4, &again);
        assert!(given.error_code == 0 && given.producer_epoch > slow.epoch, "{given:?}");
    }
}

#[test]
fn a_restart_keeps_decisions_and_lets_open_transactions_go_on() {
    for (protocol, outcome) in BOTH.into_iter().flat_map(|protocol| [(protocol, Commit), (protocol, Abort)]) {
        let (mut broker, mut client, topic, mut decided) = scene(protocol);
        let mut open = Writer::new(&mut client, "y", protocol);
        for (writer, value, offset) in [(&mut decided, "decided", 1), (&mut open, "open", 2)] {
            (0..4).for_each(|partition| _ = writer.write(&mut client, &topic, partition, value));
            writer.stage(&mut client, &writer.offset_request("g", &topic, offset)).unwrap();
        }
        decided.clone().end(&mut client, Commit).unwrap();
        broker.stop();

        let broker = broker.successor();
        let client = &mut broker.client();
        assert_eq!(decided.end(client, Commit), Ok(()), "its reply may have been lost");
        assert_eq!([0, 1, 2, 3].map(|partition| client.committed(&topic, partition)), ["decided"; 4]);
        assert_eq!(
            [false, true].map(|stable| client.group_offset("g", &topic, stable)),
            [Ok(1), Err(UnstableOffsetCommit)]
        );
        open.end(client, outcome).unwrap();
        let (values, offset) = if outcome == Commit { ("decided open", 2) } else { ("decided", 1) };
        assert_eq!([0, 1, 2, 3].map(|partition| client.committed(&topic, partition)), [values; 4]);
        assert_eq!(client.group_offset("g", &topic, true), Ok(offset));
    }
}
