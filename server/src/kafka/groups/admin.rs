//! ListGroups, DescribeGroups, ConsumerGroupDescribe and DeleteGroups.

use kafka_protocol::messages::delete_groups_response::DeletableGroupResult;
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::{
    ConsumerGroupDescribeRequest, ConsumerGroupDescribeResponse, DeleteGroupsRequest, DeleteGroupsResponse,
    DescribeGroupsRequest, DescribeGroupsResponse, GroupId, ListGroupsRequest, ListGroupsResponse,
    consumer_group_describe_response as consumer, describe_groups_response as classic,
};
use kafka_protocol::protocol::StrBytes;
use millrun_engine::access::{self, Resource};
use millrun_engine::group::{
    Action, Answer, Description, Kind, MemberDescription, Refusal, Request, Summary, TopicPartitions,
};
use rustc_hash::FxHashSet;

use super::{Call, Failure, ask_each, bytes, code_of, text, unexpected};

/// All that applies to a group. One bit for each of Kafka's operation codes:
/// read, delete, describe, describe configs and alter configs.
const ALL_OPERATIONS: i32 = 1 << 3 | 1 << 6 | 1 << 8 | 1 << 10 | 1 << 11;

pub(crate) async fn list_groups(call: &Call, request: ListGroupsRequest) -> ListGroupsResponse {
    let Ok(answers) = call.engine.ask_all_groups(Request::List).await else {
        return ListGroupsResponse::default().with_error_code(Failure::Stopped.code());
    };
    let summaries = answers.into_iter().flat_map(|answer| match answer {
        Answer::Summaries(summaries) => summaries,
        other => unexpected(&other),
    });
    let (has_state, has_kind) = (filter(&request.states_filter), filter(&request.types_filter));
    let wanted = summaries.filter(|group| has_state(group.state.as_str()) && has_kind(group.kind.as_str()));
    let wanted = wanted.filter(|group| call.pass.caller().may(access::Action::See, Resource::Group(&group.group)));
    let listed = |group: Summary| {
        ListedGroup::default()
            .with_group_id(text(&group.group).into())
            .with_protocol_type(text(&group.protocol_type))
            .with_group_state(group.state.as_str().into())
            .with_group_type(group.kind.as_str().into())
    };
    ListGroupsResponse::default().with_groups(wanted.map(listed).collect())
}

/// Ignores case. An empty list lets everything through.
fn filter(wanted: &[StrBytes]) -> impl Fn(&str) -> bool {
    let wanted: FxHashSet<_> = wanted.iter().map(|word| word.trim().to_ascii_lowercase()).collect();
    move |word| wanted.is_empty() || wanted.contains(&word.to_ascii_lowercase())
}

pub(crate) async fn delete_groups(call: &Call, request: DeleteGroupsRequest) -> DeleteGroupsResponse {
    let answers = ask_each(call, request.groups_names.into_iter().map(|group| (group, Action::Delete)).collect()).await;
    let result =
        |(group, answer)| DeletableGroupResult::default().with_group_id(group).with_error_code(code_of(&answer));
    DeleteGroupsResponse::default().with_results(answers.into_iter().map(result).collect())
}

/// Each request describes one kind of group. A client tries one, and the other if it is told "not found".
async fn describe(
    call: &Call,
    groups: Vec<GroupId>,
    kind: Kind,
) -> impl Iterator<Item = (GroupId, Result<Box<Description>, Failure>)> {
    let answers = ask_each(call, groups.into_iter().map(|group| (group, Action::Describe)).collect()).await;
    let of_kind = move |answer| match answer {
        Answer::Description(description) if description.summary.kind == kind => Ok(description),
        Answer::Description(description) => Err(Refusal::OtherKind(description.summary.kind).into()),
        other => unexpected(&other),
    };
    answers.into_iter().map(move |(group, answer)| (group, answer.and_then(of_kind)))
}

pub(crate) async fn describe_groups(call: &Call, request: DescribeGroupsRequest) -> DescribeGroupsResponse {
    let groups = describe(call, request.groups, Kind::Classic).await.map(|(id, described)| {
        let allowed = operations(call, &id, request.include_authorized_operations);
        let group = classic::DescribedGroup::default().with_group_id(id);
        match described {
            Ok(description) => group
                .with_group_state(description.summary.state.as_str().into())
                .with_protocol_type(text(&description.summary.protocol_type))
                .with_protocol_data(text(&description.assignor))
                .with_members(description.members.into_iter().map(classic_member).collect())
                .with_authorized_operations(allowed),
            Err(failure) => {
                let is_missing = matches!(failure, Failure::Refused(Refusal::GroupNotFound | Refusal::OtherKind(_)));
                let group = group.with_group_state(if is_missing { "Dead" } else { "" }.into());
                match call.version {
                    6.. => group.with_error_code(failure.code()).with_error_message(failure.message()),
                    _ if is_missing => group,
                    _ => group.with_error_code(failure.code()),
                }
            }
        }
    });
    DescribeGroupsResponse::default().with_groups(groups.collect())
}

fn classic_member(member: MemberDescription) -> classic::DescribedGroupMember {
    classic::DescribedGroupMember::default()
        .with_member_id(text(&member.profile.id))
        .with_group_instance_id(member.profile.instance.as_deref().map(text))
        .with_client_id(text(&member.profile.client.id))
        .with_client_host(host(&member))
        .with_member_metadata(bytes(member.metadata))
        .with_member_assignment(bytes(member.assignment))
}

pub(crate) async fn consumer_group_describe(
    call: &Call,
    request: ConsumerGroupDescribeRequest,
) -> ConsumerGroupDescribeResponse {
    let groups = describe(call, request.group_ids, Kind::Consumer).await.map(|(id, described)| {
        let described = if id.is_empty() { Err(Refusal::InvalidGroupId.into()) } else { described };
        let allowed = operations(call, &id, request.include_authorized_operations);
        let group = consumer::DescribedGroup::default().with_group_id(id);
        match described {
            Ok(description) => group
                .with_group_state(description.summary.state.as_str().into())
                .with_group_epoch(description.epoch)
                .with_assignment_epoch(description.assignment_epoch)
                .with_assignor_name(text(&description.assignor))
                .with_members(description.members.into_iter().map(consumer_member).collect())
                .with_authorized_operations(allowed),
            Err(failure) => group.with_error_code(failure.code()).with_error_message(failure.message()),
        }
    });
    ConsumerGroupDescribeResponse::default().with_groups(groups.collect())
}

fn consumer_member(member: MemberDescription) -> consumer::Member {
    let profile = &member.profile;
    consumer::Member::default()
        .with_member_id(text(&profile.id))
        .with_instance_id(profile.instance.as_deref().map(text))
        .with_rack_id(profile.rack.as_deref().map(text))
        .with_member_epoch(member.epoch)
        .with_client_id(text(&profile.client.id))
        .with_client_host(host(&member))
        .with_subscribed_topic_names(profile.subscription.topics.iter().map(|topic| text(topic).into()).collect())
        .with_subscribed_topic_regex(Some(profile.subscription.regex.as_deref().map(text).unwrap_or_default()))
        .with_member_type(if profile.is_classic() { 0 } else { 1 })
        .with_assignment(assignment(member.assigned))
        .with_target_assignment(assignment(member.target))
}

fn assignment(topics: Vec<TopicPartitions>) -> consumer::Assignment {
    let topics = topics.into_iter().map(|topic| {
        let named =
            consumer::TopicPartitions::default().with_topic_id(topic.id).with_topic_name(text(&topic.name).into());
        named.with_partitions(topic.partitions)
    });
    consumer::Assignment::default().with_topic_partitions(topics.collect())
}

/// As Java prints an address, which tools have come to parse.
fn host(member: &MemberDescription) -> StrBytes {
    format!("/{}", member.profile.client.host).into()
}

fn operations(call: &Call, group: &str, were_asked_for: bool) -> i32 {
    if were_asked_for { call.pass.operations(Resource::Group(group), ALL_OPERATIONS) } else { i32::MIN }
}
