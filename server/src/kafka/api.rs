//! The one table of what is served. It is both what ApiVersions advertises and what dispatches requests.

use std::ops::RangeInclusive;

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::api_versions_response::{ApiVersion, FinalizedFeatureKey, SupportedFeatureKey};
use kafka_protocol::messages::{ApiKey, ApiVersionsRequest, ApiVersionsResponse};
use kafka_protocol::protocol::{Decodable, Encodable};

use super::wire::malformed;
use super::{Call, Closed, cluster, configs, groups, metadata, offsets, sasl, topics, transactions};
use crate::census::Seat;
use crate::net::Outgoing;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

#[derive(Clone, Debug)]
pub struct Api {
    pub key: ApiKey,
    pub versions: RangeInclusive<i16>,
    /// Decoding can take tens of times a request's size, so each kind has a limit to suit what it carries.
    pub request_bytes_max: usize,
}

macro_rules! apis {
    ($($key:ident $versions:expr, $limit:expr $(=> $handler:path)?;)*) => {
        pub const APIS: &[Api] = &[$(Api { key: ApiKey::$key, versions: $versions, request_bytes_max: $limit }),*];

        /// Serves a request that has a handler in the table.
        pub(super) async fn dispatch(key: ApiKey, call: &Call, mut body: Bytes) -> Result<Outgoing, Closed> {
            match key {
                // Boxed, or every connection would carry the largest handler's state.
                $($(ApiKey::$key => encode(&Box::pin($handler(call, decode(&mut body, call.version)?)).await, call.version),)?)*
                _ => unreachable!("{key:?} is served by the connection itself"),
            }
        }
    };
}

apis! {
    Produce 3..=13, usize::MAX;
    Fetch 4..=18, 8 * MIB;
    ListOffsets 1..=11, 4 * MIB => offsets::list_offsets;
    Metadata 0..=13, 2 * MIB => metadata::metadata;
    OffsetCommit 2..=10, 4 * MIB => groups::offset_commit;
    OffsetFetch 1..=10, 2 * MIB => groups::offset_fetch;
    FindCoordinator 0..=6, 512 * KIB => metadata::find_coordinator;
    JoinGroup 0..=9, 4 * MIB => groups::join_group;
    Heartbeat 0..=4, 128 * KIB => groups::heartbeat;
    LeaveGroup 0..=5, MIB => groups::leave_group;
    SyncGroup 0..=5, 8 * MIB => groups::sync_group;
    DescribeGroups 0..=6, MIB => groups::describe_groups;
    ListGroups 0..=5, 64 * KIB => groups::list_groups;
    SaslHandshake 0..=1, 64 * KIB => sasl::late_handshake;
    ApiVersions 0..=4, 128 * KIB => api_versions;
    CreateTopics 2..=7, 4 * MIB => topics::create_topics;
    DeleteTopics 1..=6, 2 * MIB => topics::delete_topics;
    DeleteRecords 0..=2, 2 * MIB => offsets::delete_records;
    InitProducerId 0..=5, 128 * KIB => transactions::init_producer_id;
    OffsetForLeaderEpoch 2..=4, 4 * MIB => offsets::offset_for_leader_epoch;
    AddPartitionsToTxn 0..=3, 2 * MIB => transactions::add_partitions;
    AddOffsetsToTxn 0..=4, 128 * KIB => transactions::add_offsets;
    EndTxn 0..=5, 64 * KIB => transactions::end_txn;
    WriteTxnMarkers 1..=2, MIB => transactions::write_txn_markers;
    TxnOffsetCommit 0..=5, 4 * MIB => groups::txn_offset_commit;
    DescribeAcls 1..=3, 128 * KIB => super::acls::describe_acls;
    CreateAcls 1..=3, MIB => super::acls::create_acls;
    DeleteAcls 1..=3, MIB => super::acls::delete_acls;
    DescribeConfigs 1..=4, 2 * MIB => configs::describe_configs;
    AlterConfigs 0..=2, 2 * MIB => configs::alter_configs;
    DescribeLogDirs 1..=5, 2 * MIB => cluster::describe_log_dirs;
    SaslAuthenticate 0..=2, 64 * KIB => sasl::late_authenticate;
    CreatePartitions 0..=3, 2 * MIB => topics::create_partitions;
    DeleteGroups 0..=2, MIB => groups::delete_groups;
    IncrementalAlterConfigs 0..=1, 2 * MIB => configs::incremental_alter_configs;
    ListPartitionReassignments 0..=0, 2 * MIB => cluster::list_partition_reassignments;
    OffsetDelete 0..=0, 2 * MIB => groups::offset_delete;
    DescribeCluster 0..=2, 64 * KIB => cluster::describe_cluster;
    DescribeProducers 0..=0, MIB => transactions::describe_producers;
    DescribeTransactions 0..=0, MIB => transactions::describe_transactions;
    ListTransactions 0..=2, MIB => transactions::list_transactions;
    ConsumerGroupHeartbeat 0..=1, 2 * MIB => groups::consumer_group_heartbeat;
    ConsumerGroupDescribe 0..=1, MIB => groups::consumer_group_describe;
    ListConfigResources 0..=1, 64 * KIB => configs::list_config_resources;
    DescribeTopicPartitions 0..=0, 2 * MIB => cluster::describe_topic_partitions;
}

/// ApiVersions is found at any version, since it has an answer for those that are not served.
pub(super) fn find(key: i16, version: i16) -> Result<&'static Api, Closed> {
    let api = APIS.iter().find(|api| api.key as i16 == key);
    let api = api.filter(|api| api.versions.contains(&version) || api.key == ApiKey::ApiVersions);
    api.ok_or(Closed::Unsupported { key, version })
}

/// Bytes after the body are ignored: librdkafka's request for all topics' metadata has three too many.
pub(super) fn decode<T: Decodable>(body: &mut Bytes, version: i16) -> Result<T, Closed> {
    T::decode(body, version).map_err(malformed)
}

pub(super) fn encode(response: &impl Encodable, version: i16) -> Result<Outgoing, Closed> {
    let mut out = Outgoing::default();
    response.encode(&mut out.tail, version).map_err(|cause| Closed::Unencodable(cause.to_string()))?;
    Ok(out)
}

fn advertise(api: &Api) -> ApiVersion {
    // Like Kafka: librdkafka before 2.11.1 compresses only if Produce 0 is on offer, though it never sends it.
    let least = if api.key == ApiKey::Produce { 0 } else { *api.versions.start() };
    ApiVersion::default().with_api_key(api.key as i16).with_min_version(least).with_max_version(*api.versions.end())
}

async fn api_versions(call: &Call, request: ApiVersionsRequest) -> ApiVersionsResponse {
    versions(call.version, request, &call.seat)
}

pub(super) fn versions(version: i16, request: ApiVersionsRequest, seat: &Seat) -> ApiVersionsResponse {
    let is_tidy = |text: &str| {
        let inner = |byte: u8| byte.is_ascii_alphanumeric() || b".-".contains(&byte);
        !text.is_empty() && text.bytes().all(inner) && text.trim_matches(['.', '-']) == text
    };
    if version >= 3 && !(is_tidy(&request.client_software_name) && is_tidy(&request.client_software_version)) {
        return ApiVersionsResponse::default().with_error_code(ResponseError::InvalidRequest.code());
    }
    seat.connection
        .software
        .set(format!("{} {}", request.client_software_name, request.client_software_version).trim());
    let response = ApiVersionsResponse::default().with_api_keys(APIS.iter().map(advertise).collect());
    if version < 3 {
        return response;
    }
    // Clients speak KIP-890's protocol only if this is finalized, in an epoch that is not negative.
    let (name, level) = (super::text("transaction.version"), 2);
    let supported =
        SupportedFeatureKey::default().with_name(name.clone()).with_min_version(level).with_max_version(level);
    let finalized =
        FinalizedFeatureKey::default().with_name(name).with_min_version_level(level).with_max_version_level(level);
    response
        .with_supported_features(vec![supported])
        .with_finalized_features_epoch(0)
        .with_finalized_features(vec![finalized])
}

/// Answers an ApiVersions request from the future, in the form that every client can read.
pub(super) fn offer_older_version() -> Result<Outgoing, Closed> {
    let own = APIS.iter().filter(|api| api.key == ApiKey::ApiVersions).map(advertise).collect();
    encode(
        &ApiVersionsResponse::default().with_error_code(ResponseError::UnsupportedVersion.code()).with_api_keys(own),
        0,
    )
}
