//! What a client asks before it starts: where things are, and who it is.

use base64::Engine as _;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::find_coordinator_response::Coordinator;
use kafka_protocol::messages::metadata_response::{
    MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
};
use kafka_protocol::messages::{
    FindCoordinatorRequest, FindCoordinatorResponse, MetadataRequest, MetadataResponse, TopicName,
};
use millrun_engine::access::{Action, Resource};
use millrun_engine::catalog::{Change, Overrides, Topic, check_name, is_reserved};
use millrun_engine::group::TopicKey;
use rustc_hash::FxHashMap;
use uuid::Uuid;

use super::errors::{Refusal, code_and_message};
use super::topics;
use super::{Call, LEADER_EPOCH, NODE, text};

/// Every operation that Kafka's access control knows for a topic, and for the cluster, as bits.
pub(super) const TOPIC_OPERATIONS: i32 = 0b1101_1111_1000;
pub(super) const CLUSTER_OPERATIONS: i32 = 0b1_1111_1010_0000;

/// A topic's or the cluster's id, as Kafka writes it.
pub fn encode_id(id: Uuid) -> String {
    base64::engine::general_purpose::URL_SAFE_NO_PAD.encode(id)
}

pub(super) async fn metadata(call: &Call, request: MetadataRequest) -> MetadataResponse {
    let mut topics = match request.topics.filter(|topics| call.version > 0 || !topics.is_empty()) {
        None => {
            let catalog = call.engine.catalog();
            catalog.topics().filter(|topic| call.pass.sees_topic(&topic.name)).map(|topic| describe(topic)).collect()
        }
        Some(topics) => {
            let keys = topics.iter().map(|topic| match &topic.name {
                Some(name) if topic.topic_id.is_nil() => TopicKey::Name(super::name(name)),
                None if call.version < 12 => TopicKey::Name("".into()),
                _ => TopicKey::Id(topic.topic_id),
            });
            let keys = topics::distinct(keys.collect(), Clone::clone).into_iter().map(|(key, _)| key).collect();
            describe_named(call, keys, request.allow_auto_topic_creation).await
        }
    };
    if request.include_topic_authorized_operations {
        for topic in &mut topics {
            let name = topic.name.as_ref().map_or("", |name| name.as_str());
            topic.topic_authorized_operations = call.pass.operations(Resource::Topic(name), TOPIC_OPERATIONS);
        }
    }
    let broker = MetadataResponseBroker::default().with_node_id(NODE);
    let mut response = MetadataResponse::default()
        .with_brokers(vec![broker.with_host(text(&call.advertised.host)).with_port(call.advertised.port.into())])
        .with_cluster_id(Some(encode_id(call.engine.catalog().cluster).into()))
        .with_controller_id(NODE)
        .with_topics(topics);
    if request.include_cluster_authorized_operations {
        response.cluster_authorized_operations = call.pass.operations(Resource::Broker, CLUSTER_OPERATIONS);
    }
    response
}

async fn describe_named(call: &Call, keys: Vec<TopicKey>, may_create: bool) -> Vec<MetadataResponseTopic> {
    let catalog = call.engine.catalog();
    let is_new = |name: &&str| {
        may_create && catalog.policy.auto_create && catalog.topic(name).is_none() && check_name(name).is_ok()
    };
    let names = keys.iter().filter_map(|key| if let TopicKey::Name(name) = key { Some(&**name) } else { None });
    let new: Vec<_> = names.filter(is_new).collect();
    let mut failures = FxHashMap::default();
    if !new.is_empty() {
        let create = |name: &&str| {
            call.pass.allow(Action::Configure, Resource::Topic(name))?;
            Ok(Change::Create { name: name.to_string(), partitions: None, overrides: Overrides::new() })
        };
        let outcomes = topics::change(call, new.iter().map(create).collect(), false).await;
        failures.extend(new.into_iter().zip(outcomes).filter_map(|(name, outcome)| Some((name, outcome.err()?.error))));
    }

    let catalog = call.engine.catalog();
    let describe_key = |key: &TopicKey| match (call.pass.find(Action::See, &catalog, key), key) {
        (Ok(topic), _) => describe(topic),
        (Err(error), TopicKey::Name(name)) => {
            let error = failures.get(&**name).copied().unwrap_or_else(|| refine(error, name));
            MetadataResponseTopic::default().with_name(Some(TopicName(text(name)))).with_error_code(error.code())
        }
        (Err(unknown), TopicKey::Id(id)) => {
            let name = (call.version < 12).then(TopicName::default);
            MetadataResponseTopic::default().with_name(name).with_topic_id(*id).with_error_code(unknown.code())
        }
    };
    keys.iter().map(describe_key).collect()
}

/// Tells a name that no topic could have from one that none has.
pub(super) fn refine(error: ResponseError, name: &str) -> ResponseError {
    let is_invalid = error == ResponseError::UnknownTopicOrPartition && check_name(name).is_err() && !is_reserved(name);
    if is_invalid { ResponseError::InvalidTopicException } else { error }
}

fn describe(topic: &Topic) -> MetadataResponseTopic {
    let partition = |index| {
        let partition = MetadataResponsePartition::default().with_partition_index(index).with_leader_id(NODE);
        partition.with_leader_epoch(LEADER_EPOCH).with_replica_nodes(vec![NODE]).with_isr_nodes(vec![NODE])
    };
    MetadataResponseTopic::default()
        .with_name(Some(TopicName(text(&topic.name))))
        .with_topic_id(topic.id)
        .with_partitions((0..topic.logs.len() as i32).map(partition).collect())
}

pub(super) async fn find_coordinator(call: &Call, request: FindCoordinatorRequest) -> FindCoordinatorResponse {
    let outcome = match request.key_type {
        // A group, or a transactional id.
        0 | 1 => Ok(()),
        _ => Err(Refusal::new(ResponseError::InvalidRequest, "Millrun has no such kind of coordinator.")),
    };
    let (code, message) = code_and_message(&outcome);
    let (node, host, port) = match outcome {
        Ok(()) => (NODE, text(&call.advertised.host), call.advertised.port.into()),
        Err(_) => ((-1).into(), text(""), -1),
    };
    let response = FindCoordinatorResponse::default();
    if call.version < 4 {
        return response
            .with_error_code(code)
            .with_error_message(message)
            .with_node_id(node)
            .with_host(host)
            .with_port(port);
    }
    let found = Coordinator::default()
        .with_error_code(code)
        .with_error_message(message)
        .with_node_id(node)
        .with_host(host)
        .with_port(port);
    response.with_coordinators(request.coordinator_keys.into_iter().map(|key| found.clone().with_key(key)).collect())
}
