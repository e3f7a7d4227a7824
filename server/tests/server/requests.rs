//! The requests that many tests make.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use kafka_protocol::messages::delete_records_request::{DeleteRecordsPartition, DeleteRecordsTopic};
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::incremental_alter_configs_request::{AlterConfigsResource, AlterableConfig};
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::StrBytes;
use millrun_engine::batch::{Builder, Codec, Producer, batches};
use uuid::Uuid;

use crate::harness::Client;

pub const TOPIC: i8 = 2;
pub const BROKER: i8 = 4;

pub fn text<T: From<StrBytes>>(text: &str) -> T {
    StrBytes::from_string(text.into()).into()
}

#[derive(Clone)]
pub struct Topic {
    pub name: TopicName,
    pub id: Uuid,
}

/// One record for each timestamp, all with this value.
pub fn batch_of(codec: Codec, producer: Option<Producer>, timestamps: &[i64], value: &[u8]) -> Vec<u8> {
    let (mut builder, mut bytes) = (Builder::default(), Vec::new());
    timestamps.iter().for_each(|&timestamp| builder.push(timestamp, None, Some(value), &[]));
    builder.finish(codec, producer, &mut bytes);
    bytes
}

pub fn batch(value: &str) -> Vec<u8> {
    batch_of(Codec::None, None, &[1000], value.as_bytes())
}

pub fn values(partition: &PartitionData) -> Vec<String> {
    let (mut values, mut scratch) = (Vec::new(), Vec::new());
    for batch in batches(partition.records.as_ref().expect("records are never null")).map(Result::unwrap) {
        batch.verify().unwrap();
        let records = batch.records(&mut scratch).unwrap();
        values.extend(records.map(|record| String::from_utf8(record.unwrap().value.unwrap().into()).unwrap()));
    }
    values
}

pub fn creatable(name: &str, partitions: i32, configs: &[(&str, &str)]) -> CreatableTopic {
    let configs = configs
        .iter()
        .map(|(name, value)| CreatableTopicConfig::default().with_name(text(name)).with_value(Some(text(value))));
    let topic = CreatableTopic::default().with_name(text(name)).with_num_partitions(partitions);
    topic.with_replication_factor(-1).with_configs(configs.collect())
}

pub fn resource(kind: i8, name: &str) -> DescribeConfigsResource {
    DescribeConfigsResource::default()
        .with_resource_type(kind)
        .with_resource_name(text(name))
        .with_configuration_keys(None)
}

impl Topic {
    pub fn absent() -> Self {
        Self { name: text("absent"), id: Uuid::from_u128(7) }
    }

    pub fn produce(&self, partition: i32, batch: &[u8]) -> ProduceRequest {
        let data = PartitionProduceData::default().with_index(partition).with_records(Some(batch.to_vec().into()));
        let topic = TopicProduceData::default().with_name(self.name.clone()).with_topic_id(self.id);
        ProduceRequest::default().with_acks(-1).with_topic_data(vec![topic.with_partition_data(vec![data])])
    }

    /// From each partition and offset.
    pub fn fetch(&self, positions: &[(i32, i64)]) -> FetchRequest {
        let partitions = positions.iter().map(|&(partition, offset)| {
            FetchPartition::default()
                .with_partition(partition)
                .with_fetch_offset(offset)
                .with_partition_max_bytes(1 << 23)
        });
        let topic = FetchTopic::default().with_topic(self.name.clone()).with_topic_id(self.id);
        FetchRequest::default().with_topics(vec![topic.with_partitions(partitions.collect())])
    }

    pub fn list_offsets(&self, timestamp: i64) -> ListOffsetsRequest {
        let partitions = vec![ListOffsetsPartition::default().with_timestamp(timestamp)];
        ListOffsetsRequest::default()
            .with_topics(vec![ListOffsetsTopic::default().with_name(self.name.clone()).with_partitions(partitions)])
    }

    pub fn epoch_end(&self) -> OffsetForLeaderEpochRequest {
        let topic = offset_for_leader_epoch_request::OffsetForLeaderTopic::default().with_topic(self.name.clone());
        OffsetForLeaderEpochRequest::default().with_topics(vec![topic.with_partitions(vec![Default::default()])])
    }

    pub fn commit(&self, group: &str, partition: i32, offset: i64) -> OffsetCommitRequest {
        let at = OffsetCommitRequestPartition::default().with_partition_index(partition).with_committed_offset(offset);
        let topic = OffsetCommitRequestTopic::default().with_name(self.name.clone()).with_topic_id(self.id);
        OffsetCommitRequest::default().with_group_id(text(group)).with_topics(vec![topic.with_partitions(vec![at])])
    }

    pub fn trim(&self, offset: i64) -> DeleteRecordsRequest {
        let partitions = vec![DeleteRecordsPartition::default().with_offset(offset)];
        DeleteRecordsRequest::default()
            .with_topics(vec![DeleteRecordsTopic::default().with_name(self.name.clone()).with_partitions(partitions)])
    }

    pub fn grow(&self, count: i32) -> CreatePartitionsRequest {
        let topic = create_partitions_request::CreatePartitionsTopic::default().with_name(self.name.clone());
        CreatePartitionsRequest::default().with_topics(vec![topic.with_count(count).with_assignments(None)])
    }

    /// Each edit is a name, an operation and a value.
    pub fn edit(&self, edits: &[(&str, i8, &str)]) -> IncrementalAlterConfigsRequest {
        let configs = edits.iter().map(|&(name, operation, value)| {
            AlterableConfig::default()
                .with_name(text(name))
                .with_config_operation(operation)
                .with_value(Some(text(value)))
        });
        let resource =
            AlterConfigsResource::default().with_resource_type(TOPIC).with_resource_name(self.name.0.clone());
        IncrementalAlterConfigsRequest::default().with_resources(vec![resource.with_configs(configs.collect())])
    }

    pub fn replace_configs(&self, name: &str, value: &str) -> AlterConfigsRequest {
        let config =
            alter_configs_request::AlterableConfig::default().with_name(text(name)).with_value(Some(text(value)));
        let resource = alter_configs_request::AlterConfigsResource::default().with_resource_type(TOPIC);
        AlterConfigsRequest::default()
            .with_resources(vec![resource.with_resource_name(self.name.0.clone()).with_configs(vec![config])])
    }

    pub fn delete(&self) -> DeleteTopicsRequest {
        DeleteTopicsRequest::default().with_topic_names(vec![self.name.clone()])
    }

    /// Joins a group of the consumer protocol.
    pub fn subscribe(&self, group: &str) -> ConsumerGroupHeartbeatRequest {
        let request =
            ConsumerGroupHeartbeatRequest::default().with_group_id(text(group)).with_member_id(text("member"));
        let request = request.with_rebalance_timeout_ms(60_000).with_topic_partitions(Some(Vec::new()));
        request.with_subscribed_topic_names(Some(vec![self.name.clone()]))
    }
}

impl Client {
    /// Its records never expire, however old their timestamps are.
    pub fn create(&mut self, name: &str, partitions: i32, configs: &[(&str, &str)]) -> Topic {
        let topic = creatable(name, partitions, &[&[("retention.ms", "-1")], configs].concat());
        let created = self.call(7, &CreateTopicsRequest::default().with_topics(vec![topic])).topics.remove(0);
        assert_eq!(created.error_code, 0, "{:?}", created.error_message);
        Topic { name: created.name, id: created.topic_id }
    }

    /// The error code and the offset.
    pub fn append(&mut self, topic: &Topic, partition: i32, batch: &[u8]) -> (i16, i64) {
        let answer = &self.call(12, &topic.produce(partition, batch)).responses[0].partition_responses[0];
        (answer.error_code, answer.base_offset)
    }

    pub fn read(&mut self, topic: &Topic, offset: i64) -> PartitionData {
        self.call(12, &topic.fetch(&[(0, offset)])).responses.remove(0).partitions.remove(0)
    }

    /// The first partition's offset and timestamp.
    pub fn seek(&mut self, topic: &Topic, timestamp: i64) -> (i64, i64) {
        let answer = &self.call(11, &topic.list_offsets(timestamp)).topics[0].partitions[0];
        assert_eq!(answer.error_code, 0);
        (answer.offset, answer.timestamp)
    }

    /// Joins a classic group, asking for a member id first where the version must.
    pub fn join(&mut self, version: i16, group: &str, member: &str, instance: Option<&str>) -> JoinGroupResponse {
        let request = join_request(group, member, instance);
        match self.call(version, &request) {
            first if first.error_code == ResponseError::MemberIdRequired.code() => {
                self.call(version, &request.with_member_id(first.member_id))
            }
            joined => joined,
        }
    }

    /// Assigns `work` to the member itself.
    pub fn sync(&mut self, version: i16, group: &str, joined: &JoinGroupResponse) -> SyncGroupResponse {
        let own = sync_group_request::SyncGroupRequestAssignment::default().with_member_id(joined.member_id.clone());
        let request = SyncGroupRequest::default().with_group_id(text(group)).with_member_id(joined.member_id.clone());
        let request = request.with_generation_id(joined.generation_id).with_protocol_type(joined.protocol_type.clone());
        let request = request.with_protocol_name(joined.protocol_name.clone());
        self.call(version, &request.with_assignments(vec![own.with_assignment("work".into())]))
    }

    pub fn heartbeat(&mut self, version: i16, group: &str, joined: &JoinGroupResponse, instance: Option<&str>) -> i16 {
        let request = HeartbeatRequest::default().with_group_id(text(group)).with_member_id(joined.member_id.clone());
        self.call(version, &request.with_generation_id(joined.generation_id).with_group_instance_id(instance.map(text)))
            .error_code
    }
}

pub fn join_request(group: &str, member: &str, instance: Option<&str>) -> JoinGroupRequest {
    let request = JoinGroupRequest::default().with_group_id(text(group)).with_member_id(text(member));
    let request = request.with_group_instance_id(instance.map(text)).with_protocol_type(text("connect"));
    let request = request.with_session_timeout_ms(120_000).with_rebalance_timeout_ms(120_000);
    request.with_protocols(vec![JoinGroupRequestProtocol::default().with_name(text("only"))])
}
