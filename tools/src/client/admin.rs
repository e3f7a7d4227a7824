//! Changes to topics and groups. Those for partitions and groups must go to their leader or coordinator.

use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use kafka_protocol::messages::delete_records_request::{DeleteRecordsPartition, DeleteRecordsTopic};
use kafka_protocol::messages::incremental_alter_configs_request::{AlterConfigsResource, AlterableConfig};
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::{
    CreatePartitionsRequest, CreateTopicsRequest, DeleteGroupsRequest, DeleteRecordsRequest, DeleteTopicsRequest,
    IncrementalAlterConfigsRequest, MetadataRequest,
};

use super::{Connection, PATIENCE_MS, Position, Result, accepted, only, text};

const TOPIC_RESOURCE: i8 = 2;
const SET: i8 = 0;
const UNSET: i8 = 1;

impl Connection {
    pub async fn cluster_id(&mut self) -> Result<Option<String>> {
        let metadata = self.call(&MetadataRequest::default().with_topics(Some(Vec::new()))).await?;
        Ok(metadata.cluster_id.map(|id| id.to_string()))
    }

    /// Creates a topic with the broker's own replication factor.
    pub async fn create_topic(&mut self, name: &str, partitions: i32, configs: &[(String, String)]) -> Result<()> {
        let config = |(name, value): &(String, String)| {
            CreatableTopicConfig::default().with_name(text(name)).with_value(Some(text(value)))
        };
        let topic = CreatableTopic::default()
            .with_name(text(name))
            .with_num_partitions(partitions)
            .with_replication_factor(-1)
            .with_configs(configs.iter().map(config).collect());
        let request = CreateTopicsRequest::default().with_topics(vec![topic]).with_timeout_ms(PATIENCE_MS);
        let answer = only(self.call(&request).await?.topics)?;
        accepted("create the topic", answer.error_code, answer.error_message.as_deref())
    }

    pub async fn delete_topic(&mut self, name: &str) -> Result<()> {
        let request = DeleteTopicsRequest::default().with_topic_names(vec![text(name)]).with_timeout_ms(PATIENCE_MS);
        let answer = only(self.call(&request).await?.responses)?;
        accepted("delete the topic", answer.error_code, answer.error_message.as_deref())
    }

    /// Creates the topic if it is missing and the broker creates topics on first use.
    pub async fn use_topic(&mut self, name: &str) -> Result<()> {
        let wanted = MetadataRequestTopic::default().with_name(Some(text(name)));
        let metadata = self.call(&MetadataRequest::default().with_topics(Some(vec![wanted]))).await?;
        accepted("use the topic", only(metadata.topics)?.error_code, None)
    }

    pub async fn grow_topic(&mut self, name: &str, partitions: i32, dry_run: bool) -> Result<()> {
        let topic =
            CreatePartitionsTopic::default().with_name(text(name)).with_count(partitions).with_assignments(None);
        let request = CreatePartitionsRequest::default().with_topics(vec![topic]).with_timeout_ms(PATIENCE_MS);
        let answer = only(self.call(&request.with_validate_only(dry_run)).await?.results)?;
        accepted("add partitions", answer.error_code, answer.error_message.as_deref())
    }

    /// A config without a value goes back to its default.
    pub async fn configure_topic(&mut self, name: &str, edits: &[(String, Option<String>)]) -> Result<()> {
        let configs = edits.iter().map(|(name, value)| {
            let config = AlterableConfig::default().with_name(text(name)).with_value(value.as_deref().map(text));
            config.with_config_operation(if value.is_some() { SET } else { UNSET })
        });
        let topic = AlterConfigsResource::default().with_resource_type(TOPIC_RESOURCE).with_resource_name(text(name));
        let request =
            IncrementalAlterConfigsRequest::default().with_resources(vec![topic.with_configs(configs.collect())]);
        let answer = only(self.call(&request).await?.responses)?;
        accepted("configure the topic", answer.error_code, answer.error_message.as_deref())
    }

    /// Deletes the records before each position.
    pub async fn trim(&mut self, topic: &str, starts: &[Position]) -> Result<()> {
        let partitions = starts.iter().map(|at| {
            DeleteRecordsPartition::default().with_partition_index(at.partition).with_offset(at.offset as i64)
        });
        let topic = DeleteRecordsTopic::default().with_name(text(topic)).with_partitions(partitions.collect());
        let request = DeleteRecordsRequest::default().with_topics(vec![topic]).with_timeout_ms(PATIENCE_MS);
        let answers = only(self.call(&request).await?.topics)?.partitions;
        answers.iter().try_for_each(|answer| accepted("delete records", answer.error_code, None))
    }

    pub async fn delete_group(&mut self, name: &str) -> Result<()> {
        let request = DeleteGroupsRequest::default().with_groups_names(vec![text(name)]);
        accepted("delete the group", only(self.call(&request).await?.results)?.error_code, None)
    }
}
