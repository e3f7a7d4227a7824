//! Which writes a transaction takes.

use kafka_protocol::ResponseError::*;
use millrun_engine::batch::Outcome::{Abort, Commit};
use millrun_engine::batch::{Codec, Producer};

use super::client::Protocol::{Explicit, Kip890};
use super::client::{BOTH, Writer, scene};
use crate::requests::{batch_of, text};

#[test]
fn a_write_to_a_partition_that_was_not_added_is_refused() {
    let (_broker, mut client, topic, mut writer) = scene(Explicit);
    let refuse = |client: &mut _, mut writer: Writer, partition| {
        assert_eq!(writer.produce(client, 10, &topic, partition, "stray"), Err(InvalidTxnState));
        assert_eq!(writer.produce(client, 11, &topic, partition, "stray"), Err(TransactionAbortable));
    };
    refuse(&mut client, writer.clone(), 0);
    writer.write(&mut client, &topic, 0, "added");
    refuse(&mut client, writer.clone(), 1);
    writer.end(&mut client, Commit).unwrap();
    // Such a latecomer would open a transaction that nothing ends.
    refuse(&mut client, writer.clone(), 0);
    assert_eq!(client.committed(&topic, 0), "added");
    assert_eq!(client.fetch_committed(&topic, 1, 0).high_watermark, 0);
}

#[test]
fn partitions_are_added_all_or_none() {
    let (_broker, mut client, topic, mut writer) = scene(Explicit);
    let answers = writer.add(&mut client, 3, &topic, &[0, 9]);
    assert_eq!(answers, [Err(OperationNotAttempted), Err(UnknownTopicOrPartition)]);
    assert_eq!(writer.write_again(&mut client, &topic, 0, "v"), Err(InvalidTxnState));
}

#[test]
fn under_kip_890_a_write_that_comes_after_the_end_is_not_part_of_the_next_transaction() {
    let (_broker, mut client, topic, mut writer) = scene(Kip890);
    writer.write(&mut client, &topic, 0, "aborted");
    let mut delayed = writer.clone();
    writer.end(&mut client, Abort).unwrap();
    writer.write(&mut client, &topic, 1, "next");
    for partition in 0..3 {
        assert_eq!(delayed.write_again(&mut client, &topic, partition, "late"), Err(InvalidProducerEpoch));
    }
    writer.end(&mut client, Commit).unwrap();
    assert_eq!([0, 1, 2].map(|partition| client.committed(&topic, partition)), ["", "next", ""]);
}

#[test]
fn under_kip_890_a_producers_first_batch_cannot_be_overtaken() {
    let (_broker, mut client, topic, mut writer) = scene(Kip890);
    let mut second = Writer { sequences: [1; 4], ..writer.clone() };
    assert_eq!(second.write_again(&mut client, &topic, 0, "second"), Err(OutOfOrderSequenceNumber));
    assert_eq!(writer.write_again(&mut client, &topic, 0, "first"), Ok(0));
    assert_eq!(second.write_again(&mut client, &topic, 0, "second"), Ok(1));
}

#[test]
fn a_batch_that_is_sent_again_is_stored_once() {
    for protocol in BOTH {
        let (_broker, mut client, topic, mut writer) = scene(protocol);
        let mut again = writer.clone();
        for writer in [&mut writer, &mut again] {
            assert_eq!(["a", "b"].map(|value| writer.write(&mut client, &topic, 0, value)), [0, 1]);
        }
        writer.end(&mut client, Commit).unwrap();
        assert_eq!(client.committed(&topic, 0), "a b");
    }
}

#[test]
fn a_producer_id_counts_only_with_its_own_transactional_id() {
    for protocol in BOTH {
        let (_broker, mut client, topic, mut writer) = scene(protocol);
        Writer::new(&mut client, "y", protocol);
        writer.write(&mut client, &topic, 0, "own");
        for name in ["y", "unknown"] {
            let mut confused = Writer { name: text(name), ..writer.clone() };
            assert_eq!(confused.write_again(&mut client, &topic, 1, "stray"), Err(InvalidProducerIdMapping));
            assert_eq!(confused.end(&mut client, Abort), Err(InvalidProducerIdMapping));
        }
        let plain =
            batch_of(Codec::None, Some(Producer { id: writer.id, epoch: writer.epoch, sequence: 1 }), &[1], b"v");
        assert_eq!(client.append(&topic, 0, &plain), (InvalidTxnState.code(), -1));
        writer.end(&mut client, Commit).unwrap();
        assert_eq!(client.committed(&topic, 0), "own");
    }
}

#[test]
fn a_transaction_outlives_a_topic_that_it_wrote() {
    for protocol in BOTH {
        let (_broker, mut client, topic, mut writer) = scene(protocol);
        let doomed = client.create("u", 2, &[]);
        writer.write(&mut client, &topic, 0, "kept");
        writer.write(&mut client, &doomed, 1, "gone");
        client.call(5, &doomed.delete());
        let heir = client.create("u", 2, &[]);
        writer.end(&mut client, Commit).unwrap();
        assert_eq!([client.committed(&topic, 0), client.committed(&heir, 1)], ["kept", ""]);
    }
}
