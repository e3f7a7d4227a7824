//! A transactional producer for one partition, which also commits a group's offsets in its transactions.
//!
//! It makes the requests that the Java client makes, and waits as long before it tries one again: KIP-890's second
//! protocol where the broker has finalized `transaction.version` 2, and otherwise the first.

use std::time::{Duration, Instant};

use kafka_protocol::ResponseError;
use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::txn_offset_commit_request::{
    TxnOffsetCommitRequestPartition, TxnOffsetCommitRequestTopic,
};
use kafka_protocol::messages::{
    AddOffsetsToTxnRequest, AddPartitionsToTxnRequest, ApiKey, ApiVersionsRequest, EndTxnRequest,
    InitProducerIdRequest, TxnOffsetCommitRequest,
};
use millrun_engine::batch::{Batch, Producer};

use super::{
    Connection, Error, Leader, Outgoing, PATIENCE, PATIENCE_MS, Position, Result, accepted, acknowledged, advance,
    only, patiently, text,
};

/// The Java client's `retry.backoff.ms`.
const BACKOFF: Duration = Duration::from_millis(100);
/// Its shorter wait when the first AddPartitionsToTxn finds the last transaction still ending.
const ADD_PARTITIONS_BACKOFF: Duration = Duration::from_millis(20);

pub struct Transactor {
    id: String,
    group: String,
    topic: String,
    partition: i32,
    producer: Producer,
    leader: Connection,
    coordinator: Connection,
    group_coordinator: Connection,
    /// 1 or 2.
    pub protocol: u8,
    /// Requests that were refused for the moment, and sent again.
    pub retries: u64,
}

impl Transactor {
    /// Writes to the first of `leader`'s partitions.
    pub async fn open(cluster: &mut Connection, id: &str, group: &str, topic: &str, leader: &Leader) -> Result<Self> {
        let mut coordinator = Connection::open(&cluster.transaction_coordinator(id).await?).await?;
        let mut group_coordinator = Connection::open(&cluster.coordinator(group).await?).await?;
        let (partition, mut leader) = (leader.partitions[0], Connection::open(&leader.address).await?);
        // A request's version tells the broker which protocol it belongs to.
        let protocol = coordinator.transaction_protocol().await?;
        let [produce, commit_offsets, end] = if protocol == 2 { [12, 5, 5] } else { [11, 4, 4] };
        leader.sender.limit(ApiKey::Produce, produce);
        group_coordinator.sender.limit(ApiKey::TxnOffsetCommit, commit_offsets);
        coordinator.sender.limit(ApiKey::EndTxn, end);
        coordinator.sender.limit(ApiKey::AddPartitionsToTxn, 3);

        let request = InitProducerIdRequest::default().with_transactional_id(Some(text(id)));
        let producer = coordinator.init_producer(&request.with_transaction_timeout_ms(PATIENCE_MS)).await?;
        let (id, group, topic) = (id.into(), group.into(), topic.into());
        Ok(Self { id, group, topic, partition, producer, leader, coordinator, group_coordinator, protocol, retries: 0 })
    }

    /// Begins a transaction with `batch`, whose records share one timestamp.
    pub async fn begin(&mut self, batch: Batch<'_>) -> Result<()> {
        if self.protocol == 1 {
            self.add_partition().await?;
        }
        let mut header = batch.header;
        header.set_transactional();
        header.restamp(self.producer, jiff::Timestamp::now().as_millisecond(), batch.body());
        let outgoing = [Outgoing { partition: self.partition, header: *header.as_bytes(), body: batch.body() }];
        retry(&mut self.retries, BACKOFF, async || {
            let pending = self.leader.sender.produce_as(Some(&self.id), &self.topic, &outgoing).await?;
            only(acknowledged(self.leader.receiver.receive(pending).await?)?).map(drop)
        })
        .await?;
        advance(&mut self.producer, header.count());
        Ok(())
    }

    /// Makes the group's position in `topic` part of the transaction. The group must have no members.
    pub async fn add_offset(&mut self, topic: &str, at: Position) -> Result<()> {
        let Producer { id, epoch, .. } = self.producer;
        if self.protocol == 1 {
            let request = AddOffsetsToTxnRequest::default().with_transactional_id(text(&self.id));
            let request =
                request.with_producer_id(id.into()).with_producer_epoch(epoch).with_group_id(text(&self.group));
            let add = async || accepted("add the group", self.coordinator.call(&request).await?.error_code, None);
            retry(&mut self.retries, BACKOFF, add).await?;
        }
        let partition = TxnOffsetCommitRequestPartition::default().with_partition_index(at.partition);
        let partitions = vec![partition.with_committed_offset(at.offset as i64)];
        let request = TxnOffsetCommitRequest::default()
            .with_transactional_id(text(&self.id))
            .with_group_id(text(&self.group))
            .with_producer_id(id.into())
            .with_producer_epoch(epoch)
            .with_topics(vec![
                TxnOffsetCommitRequestTopic::default().with_name(text(topic)).with_partitions(partitions),
            ]);
        retry(&mut self.retries, BACKOFF, async || {
            let answer = only(only(self.group_coordinator.call(&request).await?.topics)?.partitions)?;
            accepted("commit offsets in a transaction", answer.error_code, None)
        })
        .await
    }

    /// Commits, or aborts.
    pub async fn end(&mut self, commit: bool) -> Result<()> {
        let request = EndTxnRequest::default()
            .with_transactional_id(text(&self.id))
            .with_producer_id(self.producer.id.into())
            .with_producer_epoch(self.producer.epoch)
            .with_committed(commit);
        let answer = retry(&mut self.retries, BACKOFF, async || {
            let answer = self.coordinator.call(&request).await?;
            accepted("end the transaction", answer.error_code, None).map(|()| answer)
        })
        .await?;
        // Under the second protocol each transaction has an epoch of its own.
        if answer.producer_id.0 >= 0 {
            self.producer = Producer { id: answer.producer_id.0, epoch: answer.producer_epoch, sequence: 0 };
        }
        Ok(())
    }

    /// The group's offset in a partition, once no transaction is about to change it; or -1.
    pub async fn committed(&mut self, topic: &str, partition: i32) -> Result<i64> {
        only(
            patiently(async || self.group_coordinator.committed(&self.group, topic, vec![partition], true).await)
                .await?,
        )
    }

    async fn add_partition(&mut self) -> Result<()> {
        let topic = AddPartitionsToTxnTopic::default().with_name(text(&self.topic));
        let request = AddPartitionsToTxnRequest::default()
            .with_v3_and_below_transactional_id(text(&self.id))
            .with_v3_and_below_producer_id(self.producer.id.into())
            .with_v3_and_below_producer_epoch(self.producer.epoch)
            .with_v3_and_below_topics(vec![topic.with_partitions(vec![self.partition])]);
        retry(&mut self.retries, ADD_PARTITIONS_BACKOFF, async || {
            let topic = only(self.coordinator.call(&request).await?.results_by_topic_v3_and_below)?;
            accepted("add the partition", only(topic.results_by_partition)?.partition_error_code, None)
        })
        .await
    }
}

impl Connection {
    async fn transaction_protocol(&mut self) -> Result<u8> {
        self.sender.limit(ApiKey::ApiVersions, 3);
        let request = ApiVersionsRequest::default()
            .with_client_software_name(text("millrun"))
            .with_client_software_version(text(env!("CARGO_PKG_VERSION")));
        let answer = self.call(&request).await?;
        accepted("list its features", answer.error_code, None)?;
        let feature = answer.finalized_features.iter().find(|feature| &*feature.name == "transaction.version");
        let is_second = answer.finalized_features_epoch >= 0 && feature.is_some_and(|f| f.max_version_level >= 2);
        Ok(if is_second { 2 } else { 1 })
    }
}

/// Repeats `attempt` while the answer means "not yet". `if_ending` is the wait for the last transaction to end.
async fn retry<T>(retries: &mut u64, if_ending: Duration, mut attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    let started = Instant::now();
    loop {
        let outcome = attempt().await;
        let refusal = outcome.as_ref().err().and_then(Error::refusal).filter(|_| started.elapsed() < PATIENCE);
        let wait = match refusal {
            Some(ResponseError::ConcurrentTransactions) => if_ending,
            Some(error) if error.is_retriable() => BACKOFF,
            _ => return outcome,
        };
        *retries += 1;
        tokio::time::sleep(wait).await;
    }
}
