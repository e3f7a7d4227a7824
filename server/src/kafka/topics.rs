//! Creating, growing and deleting topics.

use std::hash::Hash;
use std::sync::Arc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::create_partitions_response::CreatePartitionsTopicResult;
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::create_topics_response::CreatableTopicResult;
use kafka_protocol::messages::delete_topics_response::DeletableTopicResult;
use kafka_protocol::messages::{
    BrokerId, CreatePartitionsRequest, CreatePartitionsResponse, CreateTopicsRequest, CreateTopicsResponse,
    DeleteTopicsRequest, DeleteTopicsResponse, TopicName,
};
use millrun_engine::access::{Action, Resource};
use millrun_engine::catalog::{Catalog, Change, ONE_COPY, Topic};
use millrun_engine::group::TopicKey;
use rustc_hash::FxHashMap;
use uuid::Uuid;

use super::errors::{Refusal, code_and_message};
use super::{Call, NODE, configs, text};

/// One request's changes are made in one turn of a shard, so there cannot be any number of them.
const CHANGES_MAX: usize = 10_000;
/// A topic's configs are a hundred times the size of the request for it, so only this many topics get them back.
const TOPICS_WITH_CONFIGS_MAX: usize = 1000;

/// Each item once, in order, with a refusal if the request named it more than once.
pub fn distinct<T, K: Eq + Hash>(items: Vec<T>, key: impl Fn(&T) -> K) -> Vec<(T, Result<(), Refusal>)> {
    let mut counts = FxHashMap::<K, usize>::default();
    items.iter().for_each(|item| *counts.entry(key(item)).or_default() += 1);
    let repeated = || Refusal::new(ResponseError::InvalidRequest, "The request names this more than once.");
    let once = |item| counts.remove(&key(&item)).map(|count| (item, if count == 1 { Ok(()) } else { Err(repeated()) }));
    items.into_iter().filter_map(once).collect()
}

/// Makes the changes that have not been refused already, all in one commit.
pub(super) async fn change(
    call: &Call,
    mut changes: Vec<Result<Change, Refusal>>,
    dry_run: bool,
) -> Vec<Result<Arc<Topic>, Refusal>> {
    let excess =
        Refusal::new(ResponseError::PolicyViolation, format!("One request changes at most {CHANGES_MAX} topics."));
    changes
        .iter_mut()
        .filter(|change| change.is_ok())
        .skip(CHANGES_MAX)
        .for_each(|change| *change = Err(excess.clone()));
    let refusals: Vec<_> = changes.iter().map(|change| change.as_ref().err().cloned()).collect();
    let mut made =
        call.engine.change_topics(changes.into_iter().flatten().collect(), dry_run).await.map(Vec::into_iter);
    let outcome = |refusal: Option<Refusal>| match (refusal, &mut made) {
        (Some(refusal), _) => Err(refusal),
        (None, Ok(made)) => Ok(made.next().expect("each change is answered")?),
        (None, Err(stopped)) => Err((*stopped).into()),
    };
    refusals.into_iter().map(outcome).collect()
}

/// Checks the replicas that a client has chosen for a partition.
fn check_replicas(replicas: &[BrokerId]) -> Result<(), Refusal> {
    let refusal = || Refusal::new(ResponseError::InvalidReplicaAssignment, format!("The only broker is {}.", NODE.0));
    if replicas == [NODE] { Ok(()) } else { Err(refusal()) }
}

fn creation(call: &Call, topic: &CreatableTopic) -> Result<Change, Refusal> {
    call.pass.allow(Action::Configure, Resource::Topic(&topic.name))?;
    let mut partitions = (topic.num_partitions != -1).then_some(topic.num_partitions.max(0) as u32);
    if !topic.assignments.is_empty() {
        if (topic.num_partitions, topic.replication_factor) != (-1, -1) {
            let message = "An assignment cannot be given together with a number of partitions or replicas.";
            return Err(Refusal::new(ResponseError::InvalidRequest, message));
        }
        topic.assignments.iter().try_for_each(|assignment| check_replicas(&assignment.broker_ids))?;
        let mut indexes: Vec<_> = topic.assignments.iter().map(|assignment| assignment.partition_index).collect();
        indexes.sort_unstable();
        if !indexes.iter().copied().eq(0..indexes.len() as i32) {
            return Err(Refusal::new(
                ResponseError::InvalidReplicaAssignment,
                "Partitions must be numbered from 0, without gaps.",
            ));
        }
        partitions = Some(indexes.len() as u32);
    }
    let unfit = |message| Err(Refusal::new(ResponseError::InvalidReplicationFactor, message));
    match topic.replication_factor {
        -1 | 1 => {}
        2.. if call.engine.settings().topics.accept_replication => {}
        factor @ 2.. => return unfit(format!("Replication factor {factor}: {ONE_COPY}.")),
        _ => return unfit("The replication factor must be positive, or -1.".into()),
    }
    let overrides = topic.configs.iter().map(|config| match &config.value {
        Some(value) => Ok((config.name.to_string(), value.to_string())),
        None => Err(Refusal::new(
            ResponseError::InvalidConfig,
            format!("Null value not supported for topic config {}", config.name),
        )),
    });
    Ok(Change::Create { name: topic.name.to_string(), partitions, overrides: overrides.collect::<Result<_, _>>()? })
}

pub(super) async fn create_topics(call: &Call, request: CreateTopicsRequest) -> CreateTopicsResponse {
    let topics = distinct(request.topics, |topic| topic.name.clone());
    let changes = topics.iter().map(|(topic, once)| once.clone().and_then(|()| creation(call, topic))).collect();
    let outcomes = change(call, changes, request.validate_only).await;
    let results = topics.into_iter().zip(outcomes).enumerate().map(|(index, ((asked, _), outcome))| {
        let (code, message) = code_and_message(&outcome);
        let result =
            CreatableTopicResult::default().with_name(asked.name).with_error_code(code).with_error_message(message);
        let Ok(topic) = outcome else { return result };
        let result =
            result.with_topic_id(topic.id).with_num_partitions(topic.logs.len() as i32).with_replication_factor(1);
        match (call.version, index) {
            (..5, _) => result,
            (_, TOPICS_WITH_CONFIGS_MAX..) => {
                result.with_topic_config_error_code(ResponseError::PolicyViolation.code())
            }
            _ => result.with_configs(Some(configs::of_new_topic(&call.engine.settings().topics, &topic))),
        }
    });
    CreateTopicsResponse::default().with_topics(results.collect())
}

fn growth(call: &Call, catalog: &Catalog, asked: &CreatePartitionsTopic) -> Result<Change, Refusal> {
    let topic = call.pass.topic(Action::Configure, catalog, &asked.name)?;
    let partitions = asked.count.max(0) as u32;
    let added = (partitions as usize).saturating_sub(topic.logs.len());
    if let Some(assignments) = asked.assignments.as_ref().filter(|_| added > 0) {
        if assignments.len() != added {
            let message = format!("{added} partitions would be added, but {} are assigned.", assignments.len());
            return Err(Refusal::new(ResponseError::InvalidReplicaAssignment, message));
        }
        assignments.iter().try_for_each(|assignment| check_replicas(&assignment.broker_ids))?;
    }
    Ok(Change::Grow { id: topic.id, partitions })
}

pub(super) async fn create_partitions(call: &Call, request: CreatePartitionsRequest) -> CreatePartitionsResponse {
    let (asked, catalog) = (distinct(request.topics, |topic| topic.name.clone()), call.engine.catalog());
    let changes = asked.iter().map(|(topic, once)| once.clone().and_then(|()| growth(call, &catalog, topic))).collect();
    let results =
        change(call, changes, request.validate_only).await.into_iter().zip(asked).map(|(outcome, (asked, _))| {
            let (code, message) = code_and_message(&outcome);
            CreatePartitionsTopicResult::default()
                .with_name(asked.name)
                .with_error_code(code)
                .with_error_message(message)
        });
    CreatePartitionsResponse::default().with_results(results.collect())
}

pub(super) async fn delete_topics(call: &Call, request: DeleteTopicsRequest) -> DeleteTopicsResponse {
    let by_name = request.topic_names.into_iter().map(|name| (Some(name), Uuid::nil()));
    let asked = distinct(
        by_name.chain(request.topics.into_iter().map(|topic| (topic.name, topic.topic_id))).collect(),
        Clone::clone,
    );
    let catalog = call.engine.catalog();
    let deletion = |(name, id): &(Option<TopicName>, Uuid)| {
        let key = match (name, id.is_nil()) {
            (Some(name), true) => TopicKey::Name(super::name(name)),
            (None, false) => TopicKey::Id(*id),
            _ => return Err(Refusal::new(ResponseError::InvalidRequest, "Give either a topic's name or its id.")),
        };
        Ok(Change::Delete { id: call.pass.find(Action::Configure, &catalog, &key)?.id })
    };
    let changes = asked.iter().map(|(topic, once)| once.clone().and_then(|()| deletion(topic))).collect();
    let results = asked.into_iter().zip(change(call, changes, false).await).map(|(((name, id), _), outcome)| {
        let (code, message) = code_and_message(&outcome);
        let (name, id) = outcome.map_or((name, id), |topic| (Some(TopicName(text(&topic.name))), topic.id));
        DeletableTopicResult::default()
            .with_name(name)
            .with_topic_id(id)
            .with_error_code(code)
            .with_error_message(message)
    });
    DeleteTopicsResponse::default().with_responses(results.collect())
}
