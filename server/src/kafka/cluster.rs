//! What admin clients ask about the layout: the cluster, its partitions page by page, and its data directory.

use std::collections::{BTreeMap, BTreeSet};

use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_cluster_response::DescribeClusterBroker;
use kafka_protocol::messages::describe_log_dirs_response::{
    DescribeLogDirsPartition, DescribeLogDirsResult, DescribeLogDirsTopic,
};
use kafka_protocol::messages::describe_topic_partitions_response::{
    Cursor, DescribeTopicPartitionsResponsePartition, DescribeTopicPartitionsResponseTopic,
};
use kafka_protocol::messages::{
    DescribeClusterRequest, DescribeClusterResponse, DescribeLogDirsRequest, DescribeLogDirsResponse,
    DescribeTopicPartitionsRequest, DescribeTopicPartitionsResponse, ListPartitionReassignmentsRequest,
    ListPartitionReassignmentsResponse, TopicName,
};
use millrun_engine::access::{Action, Resource};

use super::metadata::{CLUSTER_OPERATIONS, TOPIC_OPERATIONS, refine};
use super::offsets::ask_logs;
use super::{Call, LEADER_EPOCH, NODE, encode_id, text};

/// Kafka's own limit on the partitions in one page.
const PAGE_PARTITIONS_MAX: i32 = 2000;
const BROKER_ENDPOINTS: i8 = 1;
const CONTROLLER_ENDPOINTS: i8 = 2;

pub(super) async fn describe_cluster(call: &Call, request: DescribeClusterRequest) -> DescribeClusterResponse {
    let refuse = |error: ResponseError| {
        let message = Some("This is a broker's endpoint, and Millrun has no other kind.".into());
        DescribeClusterResponse::default().with_error_code(error.code()).with_error_message(message)
    };
    match request.endpoint_type {
        BROKER_ENDPOINTS => {}
        CONTROLLER_ENDPOINTS => return refuse(ResponseError::MismatchedEndpointType),
        _ => return refuse(ResponseError::UnsupportedEndpointType),
    }
    let broker = DescribeClusterBroker::default().with_broker_id(NODE).with_rack(None);
    let allowed = call.pass.operations(Resource::Broker, CLUSTER_OPERATIONS);
    let operations = if request.include_cluster_authorized_operations { allowed } else { i32::MIN };
    DescribeClusterResponse::default()
        .with_cluster_id(encode_id(call.engine.catalog().cluster).into())
        .with_controller_id(NODE)
        .with_brokers(vec![broker.with_host(text(&call.advertised.host)).with_port(call.advertised.port.into())])
        .with_cluster_authorized_operations(operations)
}

pub(super) async fn describe_topic_partitions(
    call: &Call,
    request: DescribeTopicPartitionsRequest,
) -> DescribeTopicPartitionsResponse {
    let (catalog, mut response) = (call.engine.catalog(), DescribeTopicPartitionsResponse::default());
    let named = |name: &str| DescribeTopicPartitionsResponseTopic::default().with_name(Some(TopicName(text(name))));
    let asked: BTreeSet<_> = request.topics.iter().map(|topic| topic.name.as_str()).collect();
    let cursor = request.cursor.as_ref().map(|cursor| (cursor.topic_name.as_str(), cursor.partition_index));
    if cursor.is_some_and(|(name, partition)| partition < 0 || !(asked.is_empty() || asked.contains(name))) {
        let refused = |name| named(name).with_error_code(ResponseError::InvalidRequest.code());
        return response.with_topics(asked.into_iter().map(refused).collect());
    }
    let (first_name, first_partition) = cursor.unwrap_or_default();
    let all = catalog.topics().map(|topic| &*topic.name).take_while(|_| asked.is_empty());
    let all = all.filter(|name| call.pass.sees_topic(name));
    let mut room = request.response_partition_limit.clamp(1, PAGE_PARTITIONS_MAX);
    for name in all.chain(asked.iter().copied()).skip_while(|&name| name < first_name) {
        let topic = match call.pass.topic(Action::See, &catalog, name) {
            Ok(topic) => topic,
            Err(error) => {
                response.topics.push(named(name).with_error_code(refine(error, name).code()));
                continue;
            }
        };
        let (start, count) = (if name == first_name { first_partition } else { 0 }, topic.logs.len() as i32);
        let page = start..count.min(start.saturating_add(room));
        if room > 0 {
            let allowed = call.pass.operations(Resource::Topic(name), TOPIC_OPERATIONS);
            let found = named(name).with_topic_id(topic.id).with_topic_authorized_operations(allowed);
            response.topics.push(found.with_partitions(page.clone().map(partition).collect()));
        }
        if page.end < count {
            let next = Cursor::default().with_topic_name(text(name).into()).with_partition_index(page.end);
            return response.with_next_cursor(Some(next));
        }
        room -= page.len() as i32;
    }
    response
}

fn partition(index: i32) -> DescribeTopicPartitionsResponsePartition {
    DescribeTopicPartitionsResponsePartition::default()
        .with_partition_index(index)
        .with_leader_id(NODE)
        .with_leader_epoch(LEADER_EPOCH)
        .with_replica_nodes(vec![NODE])
        .with_isr_nodes(vec![NODE])
        .with_eligible_leader_replicas(Some(Vec::new()))
        .with_last_known_elr(Some(Vec::new()))
}

/// With one node there is nowhere for a partition to move to.
pub(super) async fn list_partition_reassignments(
    _: &Call,
    _: ListPartitionReassignmentsRequest,
) -> ListPartitionReassignmentsResponse {
    ListPartitionReassignmentsResponse::default().with_error_message(None)
}

/// Partitions that do not exist are left out, and so are those that are damaged.
pub(super) async fn describe_log_dirs(call: &Call, request: DescribeLogDirsRequest) -> DescribeLogDirsResponse {
    if let Err(error) = call.pass.allow(Action::See, Resource::Broker) {
        return DescribeLogDirsResponse::default().with_error_code(error.code());
    }
    let (catalog, mut asked) = (call.engine.catalog(), BTreeMap::<&str, BTreeSet<i32>>::new());
    for topic in request.topics.iter().flatten() {
        asked.entry(&topic.topic).or_default().extend(&topic.partitions);
    }
    let is_asked = |name, index| request.topics.is_none() || asked.get(name).is_some_and(|set| set.contains(&index));
    let mut wanted = Vec::new();
    for topic in catalog.topics() {
        let partitions = (0..).zip(&topic.logs).filter(|(index, _)| is_asked(&*topic.name, *index));
        wanted.extend(partitions.map(|(index, log)| (topic, index, *log)));
    }
    let logs = wanted.iter().map(|(.., log)| Ok(*log)).collect();
    let mut next = ask_logs(logs, async |logs| call.engine.status(logs).await).await;
    let topics = wanted.chunk_by(|a, b| a.0.id == b.0.id).map(|run| {
        let partitions = run.iter().filter_map(|&(_, index, _)| {
            let sized = DescribeLogDirsPartition::default().with_partition_size(next().ok()?.size_bytes as i64);
            Some(sized.with_partition_index(index))
        });
        DescribeLogDirsTopic::default().with_name(text(&run[0].0.name).into()).with_partitions(partitions.collect())
    });
    let directory = call.engine.settings().directory.clone();
    let mut result =
        DescribeLogDirsResult::default().with_log_dir(text(directory.display())).with_topics(topics.collect());
    if let Ok(Ok(volume)) = tokio::task::spawn_blocking(move || rustix::fs::statvfs(directory)).await {
        let bytes = |blocks: u64| (blocks * volume.f_frsize) as i64;
        (result.total_bytes, result.usable_bytes) = (bytes(volume.f_blocks), bytes(volume.f_bavail));
    }
    DescribeLogDirsResponse::default().with_results(vec![result])
}
