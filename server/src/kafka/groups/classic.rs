//! JoinGroup, SyncGroup, Heartbeat and LeaveGroup.

use kafka_protocol::messages::join_group_response::JoinGroupResponseMember;
use kafka_protocol::messages::leave_group_response::MemberResponse;
use kafka_protocol::messages::{
    HeartbeatRequest, HeartbeatResponse, JoinGroupRequest, JoinGroupResponse, LeaveGroupRequest, LeaveGroupResponse,
    SyncGroupRequest, SyncGroupResponse,
};
use kafka_protocol::protocol::StrBytes;
use millrun_engine::group::{Action, Answer, Join, Joined, JoinedMember, Protocol, Refusal, SyncRequest};

use super::{Call, Failure, ask, bytes, caller, client, code_of, codes_of, identity, millis, name, text, unexpected};

pub(crate) async fn join_group(call: &Call, request: JoinGroupRequest) -> JoinGroupResponse {
    let session_timeout = millis(request.session_timeout_ms).unwrap_or_default();
    let offers = request.protocols.into_iter();
    let join = Join {
        identity: identity(&request.member_id, &request.group_instance_id),
        client: client(call),
        session_timeout,
        // Version 0 has one timeout for both.
        rebalance_timeout: millis(request.rebalance_timeout_ms).unwrap_or(session_timeout),
        protocol_type: name(&request.protocol_type),
        protocols: offers
            .map(|offer| Protocol { name: name(&offer.name), metadata: offer.metadata[..].into() })
            .collect(),
        can_retry_with_id: call.version >= 4,
        can_skip_assignment: call.version >= 9,
    };
    let failure = match ask(call, &request.group_id, Action::Join(join.into())).await {
        Ok(Answer::Joined(joined)) => return joined_response(*joined),
        Ok(other) => unexpected(&other),
        Err(failure) => failure,
    };
    let member_id = match &failure {
        Failure::Refused(Refusal::MemberIdRequired(id)) => text(id),
        _ => request.member_id,
    };
    JoinGroupResponse::default()
        .with_error_code(failure.code())
        .with_member_id(member_id)
        .with_protocol_name((call.version < 7).then(StrBytes::new))
}

fn joined_response(joined: Joined) -> JoinGroupResponse {
    let listed = |member: JoinedMember| {
        JoinGroupResponseMember::default()
            .with_member_id(text(&member.id))
            .with_group_instance_id(member.instance.as_deref().map(text))
            .with_metadata(bytes(member.metadata))
    };
    JoinGroupResponse::default()
        .with_member_id(text(&joined.member))
        .with_generation_id(joined.epoch)
        .with_protocol_type(Some(text(&joined.protocol_type)))
        .with_protocol_name(Some(text(&joined.protocol)))
        .with_leader(text(&joined.leader))
        .with_skip_assignment(joined.skip_assignment)
        .with_members(joined.members.into_iter().map(listed).collect())
}

pub(crate) async fn sync_group(call: &Call, request: SyncGroupRequest) -> SyncGroupResponse {
    let shares = request.assignments.into_iter();
    let sync = SyncRequest {
        caller: caller(&request.member_id, &request.group_instance_id, request.generation_id),
        protocol_type: request.protocol_type.as_ref().map(name),
        protocol: request.protocol_name.as_ref().map(name),
        assignments: shares.map(|share| (name(&share.member_id), share.assignment[..].into())).collect(),
    };
    match ask(call, &request.group_id, Action::Sync(sync.into())).await {
        Ok(Answer::Synced(synced)) => SyncGroupResponse::default()
            .with_protocol_type(Some(text(&synced.protocol_type)))
            .with_protocol_name(Some(text(&synced.protocol)))
            .with_assignment(bytes(synced.assignment)),
        Ok(other) => unexpected(&other),
        Err(failure) => SyncGroupResponse::default().with_error_code(failure.code()),
    }
}

pub(crate) async fn heartbeat(call: &Call, request: HeartbeatRequest) -> HeartbeatResponse {
    let caller = caller(&request.member_id, &request.group_instance_id, request.generation_id);
    let answer = ask(call, &request.group_id, Action::Heartbeat(caller)).await;
    HeartbeatResponse::default().with_error_code(code_of(&answer))
}

pub(crate) async fn leave_group(call: &Call, request: LeaveGroupRequest) -> LeaveGroupResponse {
    if call.version < 3 {
        let answer = ask(call, &request.group_id, Action::Leave(vec![identity(&request.member_id, &None)])).await;
        return LeaveGroupResponse::default().with_error_code(codes_of(answer)());
    }
    let leavers = request.members.iter().map(|member| identity(&member.member_id, &member.group_instance_id));
    let mut next_code = match ask(call, &request.group_id, Action::Leave(leavers.collect())).await {
        Err(failure) => return LeaveGroupResponse::default().with_error_code(failure.code()),
        answer => codes_of(answer),
    };
    let members = request.members.into_iter().map(|member| {
        MemberResponse::default()
            .with_member_id(member.member_id)
            .with_group_instance_id(member.group_instance_id)
            .with_error_code(next_code())
    });
    LeaveGroupResponse::default().with_members(members.collect())
}
