//! A transactional producer in either protocol, and what a reader of committed records is told.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::txn_offset_commit_request::{
    TxnOffsetCommitRequestPartition, TxnOffsetCommitRequestTopic,
};
use kafka_protocol::messages::*;
use millrun_engine::batch::{Builder, Outcome, Producer, batches};

use crate::harness::{Broker, Client};
use crate::requests::{Topic, text};

pub type Answer<T = ()> = Result<T, ResponseError>;

pub fn answer(code: i16) -> Answer {
    ResponseError::try_from_code(code).map_or(Ok(()), Err)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Explicit,
    Kip890,
}

pub const BOTH: [Protocol; 2] = [Protocol::Explicit, Protocol::Kip890];

/// A copy stays in the epoch that it was made in, as a zombie or a delayed request does.
#[derive(Clone)]
pub struct Writer {
    pub name: TransactionalId,
    pub protocol: Protocol,
    pub id: i64,
    pub epoch: i16,
    /// By partition.
    pub sequences: [i32; 4],
}

pub fn init_request(name: &str, timeout_ms: i32) -> InitProducerIdRequest {
    InitProducerIdRequest::default().with_transactional_id(Some(text(name))).with_transaction_timeout_ms(timeout_ms)
}

impl Writer {
    pub fn new(client: &mut Client, name: &str, protocol: Protocol) -> Self {
        Self::with_timeout(client, name, protocol, 600_000)
    }

    pub fn with_timeout(client: &mut Client, name: &str, protocol: Protocol, timeout_ms: i32) -> Self {
        let given = client.call(4, &init_request(name, timeout_ms));
        assert_eq!(answer(given.error_code), Ok(()));
        Self { name: text(name), protocol, id: given.producer_id.0, epoch: given.producer_epoch, sequences: [0; 4] }
    }

    fn version(&self, explicit: i16, kip890: i16) -> i16 {
        if self.protocol == Protocol::Explicit { explicit } else { kip890 }
    }

    pub fn add(&self, client: &mut Client, version: i16, topic: &Topic, partitions: &[i32]) -> Vec<Answer> {
        let topic = AddPartitionsToTxnTopic::default().with_name(topic.name.clone()).with_partitions(partitions.into());
        let request = AddPartitionsToTxnRequest::default()
            .with_v3_and_below_transactional_id(self.name.clone())
            .with_v3_and_below_producer_id(self.id.into())
            .with_v3_and_below_producer_epoch(self.epoch)
            .with_v3_and_below_topics(vec![topic]);
        let mut results = client.call(version, &request).results_by_topic_v3_and_below.remove(0).results_by_partition;
        results.sort_by_key(|result| result.partition_index);
        results.iter().map(|result| answer(result.partition_error_code)).collect()
    }

    pub fn add_group(&self, client: &mut Client, version: i16, group: &str) -> Answer {
        let request = AddOffsetsToTxnRequest::default().with_transactional_id(self.name.clone());
        let request = request.with_producer_id(self.id.into()).with_producer_epoch(self.epoch);
        answer(client.call(version, &request.with_group_id(text(group))).error_code)
    }

    /// Sends the partition's next batch, without adding the partition, and returns its offset.
    pub fn produce(
        &mut self,
        client: &mut Client,
        version: i16,
        topic: &Topic,
        partition: i32,
        value: &str,
    ) -> Answer<i64> {
        let (mut builder, sequence) = (Builder::default(), &mut self.sequences[partition as usize]);
        builder.push(2000, None, Some(value.as_bytes()), &[]);
        let batch = builder.finish_transactional(Producer { id: self.id, epoch: self.epoch, sequence: *sequence });
        let request = topic.produce(partition, &[batch.header().as_bytes(), batch.body()].concat());
        let request = request.with_timeout_ms(60_000).with_transactional_id(Some(self.name.clone()));
        let result = &client.call(version, &request).responses[0].partition_responses[0];
        answer(result.error_code).inspect_err(|_| assert_eq!(result.base_offset, -1))?;
        *sequence += 1;
        Ok(result.base_offset)
    }

    #[track_caller]
    pub fn write(&mut self, client: &mut Client, topic: &Topic, partition: i32, value: &str) -> i64 {
        if self.protocol == Protocol::Explicit {
            assert_eq!(self.add(client, 3, topic, &[partition]), [Ok(())]);
        }
        self.write_again(client, topic, partition, value).unwrap()
    }

    pub fn write_again(&mut self, client: &mut Client, topic: &Topic, partition: i32, value: &str) -> Answer<i64> {
        self.produce(client, self.version(9, 12), topic, partition, value)
    }

    /// For the topic's first partition.
    pub fn offset_request(&self, group: &str, topic: &Topic, offset: i64) -> TxnOffsetCommitRequest {
        let partitions = vec![TxnOffsetCommitRequestPartition::default().with_committed_offset(offset)];
        let topic = TxnOffsetCommitRequestTopic::default().with_name(topic.name.clone()).with_partitions(partitions);
        let request = TxnOffsetCommitRequest::default().with_transactional_id(self.name.clone());
        let request = request.with_producer_id(self.id.into()).with_producer_epoch(self.epoch);
        request.with_group_id(text(group)).with_topics(vec![topic])
    }

    pub fn stage(&self, client: &mut Client, request: &TxnOffsetCommitRequest) -> Answer {
        if self.protocol == Protocol::Explicit {
            self.add_group(client, 3, &request.group_id)?;
        }
        client.stage(self.version(3, 5), request)
    }

    pub fn end_request(&self, outcome: Outcome) -> EndTxnRequest {
        let request = EndTxnRequest::default().with_transactional_id(self.name.clone());
        let request = request.with_producer_id(self.id.into()).with_producer_epoch(self.epoch);
        request.with_committed(outcome == Outcome::Commit)
    }

    pub fn end(&mut self, client: &mut Client, outcome: Outcome) -> Answer {
        let ended = client.call(self.version(3, 5), &self.end_request(outcome));
        answer(ended.error_code)?;
        if self.protocol == Protocol::Kip890 {
            (self.id, self.epoch, self.sequences) = (ended.producer_id.0, ended.producer_epoch, [0; 4]);
        }
        Ok(())
    }
}

/// What a consumer makes of a partition's reply, by the rules of Kafka's own.
pub fn committed_values(partition: &PartitionData) -> Vec<String> {
    assert_eq!(answer(partition.error_code), Ok(()));
    let mut listed = partition.aborted_transactions.iter().flatten().peekable();
    let (mut aborting, mut values, mut scratch) = (Vec::new(), Vec::new(), Vec::new());
    for batch in batches(partition.records.as_ref().unwrap()).map(Result::unwrap) {
        batch.verify().unwrap();
        while let Some(aborted) = listed.next_if(|aborted| aborted.first_offset < batch.header.end_offset() as i64) {
            aborting.push(aborted.producer_id.0);
        }
        if let Some(marker) = batch.marker() {
            aborting.retain(|&id| marker.outcome == Outcome::Commit || id != marker.owner.id);
        } else if !batch.header.owner().is_some_and(|owner| aborting.contains(&owner.id)) {
            let records = batch.records(&mut scratch).unwrap();
            values.extend(records.map(|record| String::from_utf8(record.unwrap().value.unwrap().into()).unwrap()));
        }
    }
    values
}

impl Client {
    pub fn fetch_committed(&mut self, topic: &Topic, partition: i32, offset: i64) -> PartitionData {
        let request = topic.fetch(&[(partition, offset)]).with_isolation_level(1);
        self.call(12, &request).responses.remove(0).partitions.remove(0)
    }

    pub fn committed(&mut self, topic: &Topic, partition: i32) -> String {
        committed_values(&self.fetch_committed(topic, partition, 0)).join(" ")
    }

    /// Markers take effect at once, but are revealed like any record, when they are durable.
    pub fn wait_for_offset(&mut self, topic: &Topic, offset: i64) {
        while self.seek(topic, -1).0 <= offset {
            let end = self.seek(topic, -1).0.min(offset);
            self.call(12, &topic.fetch(&[(0, end)]).with_min_bytes(1).with_max_wait_ms(i32::MAX));
        }
    }

    pub fn stage(&mut self, version: i16, request: &TxnOffsetCommitRequest) -> Answer {
        answer(self.call(version, request).topics[0].partitions[0].error_code)
    }

    /// Of the topic's first partition.
    pub fn group_offset(&mut self, group: &str, topic: &Topic, must_be_stable: bool) -> Answer<i64> {
        let topic = OffsetFetchRequestTopic::default().with_name(topic.name.clone()).with_partition_indexes(vec![0]);
        let request = OffsetFetchRequest::default().with_group_id(text(group)).with_topics(Some(vec![topic]));
        let found = &self.call(7, &request.with_require_stable(must_be_stable)).topics[0].partitions[0];
        answer(found.error_code).map(|()| found.committed_offset)
    }
}

/// A broker, a client of it, a topic of four partitions, and a writer whose id is `x`.
pub fn scene(protocol: Protocol) -> (Broker, Client, Topic, Writer) {
    let broker = Broker::start_with(|settings| settings.tuning.tick = std::time::Duration::from_millis(20));
    let mut client = broker.client();
    let (topic, writer) = (client.create("t", 4, &[]), Writer::new(&mut client, "x", protocol));
    (broker, client, topic, writer)
}
