//! OffsetFetch.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestGroup;
use kafka_protocol::messages::offset_fetch_response::{
    OffsetFetchResponseGroup, OffsetFetchResponsePartition, OffsetFetchResponsePartitions, OffsetFetchResponseTopic,
    OffsetFetchResponseTopics,
};
use kafka_protocol::messages::{GroupId, OffsetFetchRequest, OffsetFetchResponse};
use kafka_protocol::protocol::StrBytes;
use millrun_engine::access::{self, Resource};
use millrun_engine::group::{Action, Answer, Committed, TopicKey, TopicOffsets};
use rustc_hash::FxHashSet;

use super::{Call, Failure, TOPIC_IDS, ask, ask_each, caller, code_of, name, text, topic_key, unexpected};

pub(crate) async fn offset_fetch(call: &Call, request: OffsetFetchRequest) -> OffsetFetchResponse {
    if call.version < 8 {
        return fetch_one_group(call, request).await;
    }
    let listing = request.groups.iter().filter(|group| group.topics.is_none());
    let listing: FxHashSet<_> = listing.map(|group| group.group_id.clone()).collect();
    let action = |group: OffsetFetchRequestGroup| {
        let member = group.member_id.unwrap_or_default();
        let caller =
            (!member.is_empty() || group.member_epoch >= 0).then(|| caller(&member, &None, group.member_epoch));
        let topics = group.topics.map(|topics| {
            topics.into_iter().map(|t| (topic_key(call, &t.name, t.topic_id), t.partition_indexes)).collect()
        });
        (group.group_id, Action::FetchOffsets { caller, topics })
    };
    let answers = ask_each(call, request.groups.into_iter().map(action).collect()).await;
    let groups = answers
        .into_iter()
        .map(|(group, answer)| fetched_group(call, listing.contains(&group), group, answer, request.require_stable));
    OffsetFetchResponse::default().with_groups(groups.collect())
}

fn fetched_group(
    call: &Call,
    is_listing: bool,
    group: GroupId,
    answer: Result<Answer, Failure>,
    needs_stable: bool,
) -> OffsetFetchResponseGroup {
    let response = OffsetFetchResponseGroup::default().with_group_id(group).with_error_code(code_of(&answer));
    let topics = offsets_in(call, is_listing, answer).into_iter().map(|(topic, refusal)| {
        // An unknown name merely has no offsets.
        let is_unknown = !topic.exists && call.version >= TOPIC_IDS;
        let code = if is_unknown { ResponseError::UnknownTopicId.code() } else { refusal.unwrap_or(0) };
        let partitions = topic.partitions.into_iter().map(|(index, committed)| {
            let (committed, code) = unless_unstable(needs_stable && topic.unstable.contains(&index), committed, code);
            let (offset, leader_epoch, metadata) = fields(committed);
            OffsetFetchResponsePartitions::default()
                .with_partition_index(index)
                .with_committed_offset(offset)
                .with_committed_leader_epoch(leader_epoch)
                .with_metadata(Some(metadata))
                .with_error_code(code)
        });
        let response = OffsetFetchResponseTopics::default().with_partitions(partitions.collect());
        response.with_name(text(&topic.name).into()).with_topic_id(topic.id)
    });
    response.with_topics(topics.collect())
}

/// The shape of versions 1 to 7.
async fn fetch_one_group(call: &Call, request: OffsetFetchRequest) -> OffsetFetchResponse {
    let asked = request.topics.as_ref().map(|topics| {
        topics.iter().map(|topic| (TopicKey::Name(name(&topic.name)), topic.partition_indexes.clone())).collect()
    });
    let answer = ask(call, &request.group_id, Action::FetchOffsets { caller: None, topics: asked }).await;
    let code = code_of(&answer);
    let partition = |code, index, committed, is_unstable| {
        let (committed, code) = unless_unstable(is_unstable, committed, code);
        let (offset, leader_epoch, metadata) = fields(committed);
        OffsetFetchResponsePartition::default()
            .with_error_code(code)
            .with_partition_index(index)
            .with_metadata(Some(metadata))
            .with_committed_offset(offset)
            .with_committed_leader_epoch(leader_epoch)
    };
    let topic = |name, partitions| OffsetFetchResponseTopic::default().with_name(name).with_partitions(partitions);
    let topics = if code != 0 && call.version < 2 {
        // Version 1 has nowhere else to put the error.
        let failed = |indexes: Vec<i32>| indexes.into_iter().map(|index| partition(code, index, None, false)).collect();
        request.topics.into_iter().flatten().map(|t| topic(t.name, failed(t.partition_indexes))).collect()
    } else {
        let found = offsets_in(call, request.topics.is_none(), answer).into_iter().map(|(t, refusal)| {
            let is_unstable = |index| request.require_stable && t.unstable.contains(&index);
            let partitions = t
                .partitions
                .into_iter()
                .map(|(index, at)| partition(refusal.unwrap_or(code), index, at, is_unstable(index)));
            topic(text(&t.name).into(), partitions.collect())
        });
        found.collect()
    };
    OffsetFetchResponse::default().with_topics(topics).with_error_code(code)
}

/// A client that wants stable offsets asks again until the transaction has ended.
fn unless_unstable(is_unstable: bool, committed: Option<Committed>, code: i16) -> (Option<Committed>, i16) {
    if is_unstable { (None, ResponseError::UnstableOffsetCommit.code()) } else { (committed, code) }
}

/// A topic that the user may not see is left out of a listing. If it was named, it has a code and no offsets.
fn offsets_in(call: &Call, is_listing: bool, answer: Result<Answer, Failure>) -> Vec<(TopicOffsets, Option<i16>)> {
    let topics = match answer {
        Ok(Answer::Offsets(topics)) => topics,
        Ok(other) => unexpected(&other),
        Err(_) => Vec::new(),
    };
    let screen = |mut topic: TopicOffsets| {
        let Err(error) = call.pass.allow(access::Action::See, Resource::Topic(&topic.name)) else {
            return Some((topic, None));
        };
        topic.partitions.iter_mut().for_each(|(_, committed)| *committed = None);
        topic.unstable.clear();
        (!is_listing).then_some((topic, Some(error.code())))
    };
    topics.into_iter().filter_map(screen).collect()
}

/// The offset, leader epoch and metadata, as Kafka writes them.
fn fields(committed: Option<Committed>) -> (i64, i32, StrBytes) {
    committed.map_or((-1, -1, StrBytes::new()), |committed| {
        (committed.offset, committed.leader_epoch, committed.metadata.as_deref().map(text).unwrap_or_default())
    })
}
