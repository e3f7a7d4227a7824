//! ConsumerGroupHeartbeat.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::consumer_group_heartbeat_request as asked;
use kafka_protocol::messages::consumer_group_heartbeat_response::{Assignment, TopicPartitions};
use kafka_protocol::messages::{ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse};
use millrun_engine::access::{self, Resource};
use millrun_engine::group::{Action, Answer, ConsumerHeartbeat, Partition};

use super::{Call, ask, caller, client, millis, name, text, unexpected};

pub(crate) async fn consumer_group_heartbeat(
    call: &Call,
    request: ConsumerGroupHeartbeatRequest,
) -> ConsumerGroupHeartbeatResponse {
    if let Err(error) = check_names(call, &request) {
        return ConsumerGroupHeartbeatResponse::default().with_error_code(error.code());
    }
    let beat = ConsumerHeartbeat {
        caller: caller(&request.member_id, &request.instance_id, request.member_epoch),
        client: client(call),
        names_itself: call.version >= 1,
        rack: request.rack_id.as_ref().map(name),
        rebalance_timeout: millis(request.rebalance_timeout_ms),
        topics: request.subscribed_topic_names.map(|topics| topics.iter().map(|topic| name(topic)).collect()),
        regex: request.subscribed_topic_regex.as_ref().map(name),
        assignor: request.server_assignor.as_ref().map(name),
        owned: request.topic_partitions.map(|topics| topics.into_iter().flat_map(partitions).collect()),
    };
    let response = ConsumerGroupHeartbeatResponse::default();
    match ask(call, &request.group_id, Action::ConsumerHeartbeat(beat.into())).await {
        Ok(Answer::Beat(beat)) => response
            .with_member_id(Some(text(&beat.member)))
            .with_member_epoch(beat.epoch)
            .with_heartbeat_interval_ms(beat.interval.as_millis().try_into().unwrap_or(i32::MAX))
            .with_assignment(beat.assignment.as_deref().map(|partitions| assignment(call, partitions))),
        Ok(other) => unexpected(&other),
        Err(failure) => response.with_error_code(failure.code()).with_error_message(failure.message()),
    }
}

fn check_names(call: &Call, request: &ConsumerGroupHeartbeatRequest) -> Result<(), ResponseError> {
    call.pass.allow(access::Action::Read, Resource::Group(&request.group_id))?;
    let mut topics = request.subscribed_topic_names.iter().flatten();
    topics.try_for_each(|topic| call.pass.allow(access::Action::See, Resource::Topic(topic)))
}

fn partitions(owned: asked::TopicPartitions) -> impl Iterator<Item = Partition> {
    owned.partitions.into_iter().map(move |index| Partition { topic: owned.topic_id, index })
}

/// An expression may match topics that the member may not see. It is not told of those.
fn assignment(call: &Call, partitions: &[Partition]) -> Assignment {
    let catalog = call.engine.catalog();
    let is_seen = |id| catalog.topic_by_id(id).is_none_or(|topic| call.pass.sees_topic(&topic.name));
    let topics = partitions.chunk_by(|a, b| a.topic == b.topic).filter(|run| is_seen(run[0].topic)).map(|run| {
        TopicPartitions::default().with_topic_id(run[0].topic).with_partitions(run.iter().map(|p| p.index).collect())
    });
    Assignment::default().with_topic_partitions(topics.collect())
}
