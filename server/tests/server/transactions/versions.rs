//! The transaction requests' part in the test of every version.

use kafka_protocol::ResponseError::{self, *};
use kafka_protocol::messages::write_txn_markers_request::{WritableTxnMarker, WritableTxnMarkerTopic};
use kafka_protocol::messages::*;
use millrun_engine::batch::Outcome::Commit;

use super::client::{Answer, Protocol, Writer, answer};
use crate::harness::Client;
use crate::requests::{Topic, text};

/// The code that came, and the error that is due if the topic is absent. Then the transactional id is unknown too.
pub fn trial(
    client: &mut Client,
    key: ApiKey,
    version: i16,
    topic: &Topic,
    id: &str,
) -> Option<(i16, Option<ResponseError>)> {
    let is_good = topic.name != Topic::absent().name;
    let open = |client: &mut Client| {
        let mut writer = Writer::new(client, id, Protocol::Explicit);
        if !is_good {
            return Writer { name: text("unknown"), ..writer };
        }
        writer.write(client, topic, 0, "v");
        writer.add_group(client, 3, id).unwrap();
        writer
    };
    let (found, error): (Answer, _) = match key {
        ApiKey::AddPartitionsToTxn => {
            (open(client).add(client, version, topic, &[0])[0], Some(UnknownTopicOrPartition))
        }
        ApiKey::AddOffsetsToTxn => (open(client).add_group(client, version, id), Some(InvalidProducerIdMapping)),
        ApiKey::TxnOffsetCommit => {
            let request = open(client).offset_request(id, topic, 1);
            (client.stage(version, &request), Some(InvalidProducerIdMapping))
        }
        ApiKey::EndTxn => {
            let request = open(client).end_request(Commit);
            (answer(client.call(version, &request).error_code), Some(InvalidProducerIdMapping))
        }
        ApiKey::WriteTxnMarkers => {
            let writer = open(client);
            let at = WritableTxnMarkerTopic::default().with_name(topic.name.clone()).with_partition_indexes(vec![0]);
            let marker = WritableTxnMarker::default().with_producer_id(writer.id.into());
            let markers = vec![marker.with_producer_epoch(writer.epoch).with_topics(vec![at])];
            let written = client.call(version, &WriteTxnMarkersRequest::default().with_markers(markers));
            (answer(written.markers[0].topics[0].partitions[0].error_code), Some(UnknownTopicOrPartition))
        }
        ApiKey::DescribeProducers => {
            open(client);
            let at = describe_producers_request::TopicRequest::default().with_name(topic.name.clone());
            let request = DescribeProducersRequest::default().with_topics(vec![at.with_partition_indexes(vec![0])]);
            let found = &client.call(version, &request).topics[0].partitions[0];
            assert_eq!(found.active_producers.len(), usize::from(is_good));
            (answer(found.error_code), Some(UnknownTopicOrPartition))
        }
        ApiKey::DescribeTransactions => {
            let request = DescribeTransactionsRequest::default().with_transactional_ids(vec![open(client).name]);
            (answer(client.call(version, &request).transaction_states[0].error_code), Some(TransactionalIdNotFound))
        }
        ApiKey::ListTransactions => {
            let request = ListTransactionsRequest::default().with_producer_id_filters(vec![open(client).id.into()]);
            let pattern = (version >= 2).then(|| text(if is_good { "List.*" } else { "(" }));
            let request = request.with_state_filters(vec![text("Ongoing")]).with_transactional_id_pattern(pattern);
            let listed = client.call(version, &request);
            assert_eq!(listed.transaction_states.len(), usize::from(is_good));
            (answer(listed.error_code), (version >= 2).then_some(InvalidRegularExpression))
        }
        _ => return None,
    };
    Some((found.map_or_else(|error| error.code(), |()| 0), error))
}
