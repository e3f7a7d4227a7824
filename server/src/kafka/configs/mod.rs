//! Describing and altering configs. A topic's can be altered; the broker's are its flags, and can only be read.

mod settings;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::create_topics_response::CreatableTopicConfigs;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::{DescribeConfigsResourceResult, DescribeConfigsResult};
use kafka_protocol::messages::list_config_resources_response::ConfigResource;
use kafka_protocol::messages::{
    AlterConfigsRequest, AlterConfigsResponse, DescribeConfigsRequest, DescribeConfigsResponse,
    IncrementalAlterConfigsRequest, IncrementalAlterConfigsResponse, ListConfigResourcesRequest,
    ListConfigResourcesResponse, alter_configs_response, incremental_alter_configs_response,
};
use kafka_protocol::protocol::StrBytes;
use millrun_engine::access::{Action, Resource};
use millrun_engine::catalog::{Catalog, Change, Edit, Topic, TopicPolicy};
use rustc_hash::FxHashSet;

use super::errors::{Refusal, code_and_message};
use super::metadata::refine;
use super::topics::{change, distinct};
use super::{Call, NODE, text};

// Kafka's kinds of resource.
const TOPIC: i8 = 2;
const BROKER: i8 = 4;
const BROKER_LOGGER: i8 = 8;
const CLIENT_METRICS: i8 = 16;
const GROUP: i8 = 32;

// The operations of IncrementalAlterConfigs.
const SET: i8 = 0;
const DELETE: i8 = 1;
const APPEND: i8 = 2;
const SUBTRACT: i8 = 3;

fn invalid(message: impl ToString) -> Refusal {
    Refusal::new(ResponseError::InvalidRequest, message)
}

fn find_topic<'a>(
    call: &Call,
    action: Action,
    catalog: &'a Catalog,
    kind: i8,
    name: &str,
) -> Result<&'a Topic, Refusal> {
    match kind {
        TOPIC => Ok(call.pass.topic(action, catalog, name).map_err(|error| refine(error, name))?),
        BROKER => Err(invalid("The broker's configs are flags of `millrun serve`.")),
        _ => Err(invalid("Only topics and the broker have configs.")),
    }
}

pub(super) async fn describe_configs(call: &Call, request: DescribeConfigsRequest) -> DescribeConfigsResponse {
    let (catalog, mut results) = (call.engine.catalog(), Vec::new());
    // A resource that is named twice is answered once, or a small request could ask for a huge reply.
    for (resource, _) in
        distinct(request.resources, |resource| (resource.resource_type, resource.resource_name.clone()))
    {
        tokio::task::consume_budget().await;
        let mut outcome = describe(call, &catalog, &resource);
        if !request.include_synonyms {
            outcome.iter_mut().flatten().for_each(|config| config.synonyms = Vec::new());
        }
        let (code, message) = code_and_message(&outcome);
        let result = DescribeConfigsResult::default().with_error_code(code).with_error_message(message);
        let result = result.with_resource_type(resource.resource_type).with_resource_name(resource.resource_name);
        results.push(result.with_configs(outcome.unwrap_or_default()));
    }
    DescribeConfigsResponse::default().with_results(results)
}

fn describe(
    call: &Call,
    catalog: &Catalog,
    resource: &DescribeConfigsResource,
) -> Result<Vec<DescribeConfigsResourceResult>, Refusal> {
    if resource.resource_type == BROKER {
        call.pass.allow(Action::See, Resource::Broker)?;
    }
    let mut configs = match (resource.resource_type, resource.resource_name.as_str()) {
        // These would be the defaults that were set while the cluster ran.
        (BROKER, "") => Vec::new(),
        (BROKER, id) if id == NODE.0.to_string() => settings::of_broker(call),
        (BROKER, _) => return Err(invalid(format!("The only broker is {}.", NODE.0))),
        (kind, name) => {
            settings::of_topic(&catalog.policy, find_topic(call, Action::See, catalog, kind, name)?).collect()
        }
    };
    let wanted: FxHashSet<_> = resource.configuration_keys.iter().flatten().collect();
    configs.retain(|config| wanted.is_empty() || wanted.contains(&config.name));
    Ok(configs)
}

/// A new topic's configs, as CreateTopics reports them.
pub(super) fn of_new_topic(policy: &TopicPolicy, topic: &Topic) -> Vec<CreatableTopicConfigs> {
    let brief = |config: DescribeConfigsResourceResult| {
        let named = CreatableTopicConfigs::default().with_name(config.name);
        named.with_value(config.value).with_config_source(config.config_source)
    };
    settings::of_topic(policy, topic).map(brief).collect()
}

/// What either kind of request wants done to one resource.
struct Alteration {
    kind: i8,
    name: StrBytes,
    /// Each config's name, operation and value.
    edits: Vec<(StrBytes, i8, Option<StrBytes>)>,
}

impl Alteration {
    fn change(&self, call: &Call, catalog: &Catalog, replace: bool) -> Result<Change, Refusal> {
        let mut names = FxHashSet::default();
        let edits = self.edits.iter().map(|(name, operation, value)| {
            let edit = match (*operation, value.as_ref().map(StrBytes::to_string)) {
                _ if !names.insert(name) => return Err(invalid(format!("The request names {name} more than once."))),
                (DELETE, _) => Edit::Unset,
                (_, None) => return Err(invalid(format!("Null value not supported for {name}"))),
                (SET, Some(value)) => Edit::Set(value),
                (APPEND, Some(value)) => Edit::Append(value),
                (SUBTRACT, Some(value)) => Edit::Subtract(value),
                _ => return Err(invalid(format!("There is no config operation {operation}."))),
            };
            Ok((name.to_string(), edit))
        });
        let edits = edits.collect::<Result<_, _>>()?;
        Ok(Change::Configure {
            id: find_topic(call, Action::Configure, catalog, self.kind, &self.name)?.id,
            replace,
            edits,
        })
    }
}

/// Each resource once, with its error code and message.
async fn alter(
    call: &Call,
    alterations: Vec<Alteration>,
    replace: bool,
    dry_run: bool,
) -> impl Iterator<Item = (Alteration, (i16, Option<StrBytes>))> {
    let (asked, catalog) = (distinct(alterations, |asked| (asked.kind, asked.name.clone())), call.engine.catalog());
    let changes = asked.iter().map(|(asked, once)| once.clone().and_then(|()| asked.change(call, &catalog, replace)));
    let outcomes = change(call, changes.collect(), dry_run).await;
    asked.into_iter().zip(outcomes).map(|((asked, _), outcome)| (asked, code_and_message(&outcome)))
}

pub(super) async fn alter_configs(call: &Call, request: AlterConfigsRequest) -> AlterConfigsResponse {
    let alterations = request.resources.into_iter().map(|resource| Alteration {
        kind: resource.resource_type,
        name: resource.resource_name,
        edits: resource.configs.into_iter().map(|config| (config.name, SET, config.value)).collect(),
    });
    let responses =
        alter(call, alterations.collect(), true, request.validate_only).await.map(|(asked, (code, message))| {
            let response = alter_configs_response::AlterConfigsResourceResponse::default().with_error_code(code);
            response.with_error_message(message).with_resource_type(asked.kind).with_resource_name(asked.name)
        });
    AlterConfigsResponse::default().with_responses(responses.collect())
}

pub(super) async fn incremental_alter_configs(
    call: &Call,
    request: IncrementalAlterConfigsRequest,
) -> IncrementalAlterConfigsResponse {
    let alterations = request.resources.into_iter().map(|resource| Alteration {
        kind: resource.resource_type,
        name: resource.resource_name,
        edits: resource
            .configs
            .into_iter()
            .map(|config| (config.name, config.config_operation, config.value))
            .collect(),
    });
    let responses =
        alter(call, alterations.collect(), false, request.validate_only).await.map(|(asked, (code, message))| {
            let response =
                incremental_alter_configs_response::AlterConfigsResourceResponse::default().with_error_code(code);
            response.with_error_message(message).with_resource_type(asked.kind).with_resource_name(asked.name)
        });
    IncrementalAlterConfigsResponse::default().with_responses(responses.collect())
}

pub(super) async fn list_config_resources(
    call: &Call,
    request: ListConfigResourcesRequest,
) -> ListConfigResourcesResponse {
    let (kinds, response) = (request.resource_types, ListConfigResourcesResponse::default());
    if kinds.iter().any(|kind| ![TOPIC, BROKER, BROKER_LOGGER, CLIENT_METRICS, GROUP].contains(kind)) {
        return response.with_error_code(ResponseError::UnsupportedVersion.code());
    }
    // Version 0 asks only for subscriptions to client metrics.
    let is_wanted = |kind| call.version > 0 && (kinds.is_empty() || kinds.contains(&kind));
    let resource = |kind, name| ConfigResource::default().with_resource_type(kind).with_resource_name(name);
    let mut resources = Vec::from_iter(is_wanted(BROKER).then(|| resource(BROKER, text(NODE.0))));
    if is_wanted(TOPIC) {
        let catalog = call.engine.catalog();
        let seen = catalog.topics().filter(|topic| call.pass.sees_topic(&topic.name));
        resources.extend(seen.map(|topic| resource(TOPIC, text(&topic.name))));
    }
    response.with_config_resources(resources)
}
