//! What is appended, what is refused, and finding it again by time.

use kafka_protocol::ResponseError::*;
use kafka_protocol::messages::InitProducerIdRequest;
use millrun_engine::batch::{Codec, Header, Producer};

use crate::harness::Broker;
use crate::requests::{batch, batch_of, values};

const CHECKSUM: usize = 17;
const ATTRIBUTES: usize = 21;
const MAX_TIMESTAMP: usize = 35;
const COUNT: usize = 57;

/// With other bytes at one place, and a checksum to match.
fn altered(mut batch: Vec<u8>, at: usize, bytes: &[u8]) -> Vec<u8> {
    batch[at..][..bytes.len()].copy_from_slice(bytes);
    let checksum = crc_fast::crc32_iscsi(&batch[ATTRIBUTES..]);
    batch[CHECKSUM..ATTRIBUTES].copy_from_slice(&checksum.to_be_bytes());
    batch
}

#[test]
fn a_batch_keeps_its_codec_and_is_found_by_its_records_times() {
    let broker = Broker::start();
    let mut client = broker.client();
    for codec in Codec::ALL {
        let topic = client.create(codec.name(), 1, &[]);
        let unstamped = altered(batch_of(codec, None, &[10, 40, 20, 50, 30], b"v"), MAX_TIMESTAMP, &[0xff; 8]);
        assert_eq!(client.append(&topic, 0, &unstamped), (0, 0));
        let stored = client.read(&topic, 0);
        let header = Header::parse(stored.records.as_ref().unwrap()).unwrap();
        assert_eq!((header.codec(), header.max_timestamp(), values(&stored).len()), (Ok(codec), 50, 5));
        let found = [0, 15, 41, 51, -3].map(|time| client.seek(&topic, time));
        assert_eq!(found, [(0, 10), (1, 40), (3, 50), (-1, -1), (3, 50)], "{codec}");
    }
}

#[test]
fn a_bad_batch_gets_kafkas_error_and_appends_nothing() {
    let broker = Broker::start();
    let mut client = broker.client();
    let (topic, good) = (client.create("t", 1, &[("max.message.bytes", "500")]), batch("value"));
    let mut flipped = good.clone();
    flipped[good.len() - 2] ^= 1;
    for (what, bad, error) in [
        ("a flipped bit", flipped, CorruptMessage),
        ("cut short", good[..good.len() - 1].to_vec(), InvalidRecord),
        ("empty", Vec::new(), InvalidRecord),
        ("two batches", good.repeat(2), InvalidRecord),
        ("an old format", altered(good.clone(), CHECKSUM - 1, &[1]), InvalidRecord),
        ("a wrong count", altered(good.clone(), COUNT, &i32::MAX.to_be_bytes()), InvalidRecord),
        ("a control batch", altered(good.clone(), ATTRIBUTES, &[0, 0x20]), InvalidRecord),
        ("not gzip", altered(good.clone(), ATTRIBUTES, &[0, 1]), InvalidRecord),
        ("in nobody's transaction", altered(good.clone(), ATTRIBUTES, &[0, 0x10]), InvalidRecord),
        ("too large", batch(&"x".repeat(500)), MessageTooLarge),
        ("from the future", batch_of(Codec::None, None, &[1 << 50], b"v"), InvalidTimestamp),
    ] {
        assert_eq!(client.append(&topic, 0, &bad), (error.code(), -1), "{what}");
    }
    let zstd = topic.produce(0, &batch_of(Codec::Zstd, None, &[1], b"v"));
    for (version, request, error) in
        [(6, zstd, UnsupportedCompressionType), (9, topic.produce(0, &good).with_acks(2), InvalidRequiredAcks)]
    {
        assert_eq!(client.call(version, &request).responses[0].partition_responses[0].error_code, error.code());
    }
    assert_eq!(client.append(&topic, 0, &good), (0, 0));
}

#[test]
fn a_record_without_a_key_is_named_when_a_compacted_topic_refuses_it() {
    let broker = Broker::start();
    let mut client = broker.client();
    let topic = client.create("t", 1, &[("cleanup.policy", "compact")]);
    for version in 8..=13 {
        let answer = &client.call(version, &topic.produce(0, &batch("v"))).responses[0].partition_responses[0];
        assert_eq!((answer.error_code, answer.record_errors[0].batch_index), (InvalidRecord.code(), 0));
    }
}

#[test]
fn without_acknowledgements_there_is_no_reply_and_a_refusal_closes_the_connection() {
    let broker = Broker::start();
    let mut client = broker.client();
    let topic = client.create("t", 1, &[]);
    client.send(9, &topic.produce(0, &batch("quiet")).with_acks(0));
    client.received += 1;
    assert_eq!(values(&client.read(&topic, 0)), ["quiet"]);
    client.send(9, &topic.produce(1, &batch("lost")).with_acks(0));
    assert!(client.is_closed());
}

#[test]
fn any_of_the_last_five_batches_can_be_sent_again_even_after_a_crash() {
    let mut broker = Broker::start();
    let mut client = broker.client();
    let (topic, identify) = (client.create("t", 1, &[]), InitProducerIdRequest::default().with_transactional_id(None));
    let id = client.call(5, &identify).producer_id.0;
    let numbered = |epoch, sequence| batch_of(Codec::None, Some(Producer { id, epoch, sequence }), &[1], b"v");
    (0..7).for_each(|sequence| assert_eq!(client.append(&topic, 0, &numbered(0, sequence)), (0, sequence.into())));

    let check = |broker: &Broker| {
        let mut client = broker.client();
        (2..7).for_each(|sequence| assert_eq!(client.append(&topic, 0, &numbered(0, sequence)), (0, sequence.into())));
        for (epoch, sequence) in [(0, 1), (0, 8), (1, 7)] {
            assert_eq!(client.append(&topic, 0, &numbered(epoch, sequence)), (OutOfOrderSequenceNumber.code(), -1));
        }
        assert_eq!(client.call(4, &topic.epoch_end()).topics[0].partitions[0].end_offset, 7);
        assert!(client.call(5, &identify).producer_id.0 > id);
    };
    check(&broker);
    check(&broker.successor());
    broker.stop();
    let restarted = broker.successor();
    check(&restarted);
    let mut client = restarted.client();
    assert_eq!(client.append(&topic, 0, &numbered(1, 0)), (0, 7));
    assert_eq!(client.append(&topic, 0, &numbered(0, 7)), (InvalidProducerEpoch.code(), -1));
}
