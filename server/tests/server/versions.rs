//! Every API at every advertised version, once to succeed and once to be refused.

use kafka_protocol::ResponseError::{self, *};
use kafka_protocol::messages::*;
use millrun_server::kafka::APIS;

use crate::harness::{Broker, Client};
use crate::requests::{TOPIC, Topic, batch, creatable, join_request, resource, text};

/// One request. A bad one names a topic or a group that does not exist, where it names any.
struct Trial<'a> {
    client: &'a mut Client,
    version: i16,
    is_good: bool,
    topic: Topic,
    /// Not used before.
    group: String,
}

/// The code that came, and the error that a bad request should get. Some cannot fail.
type Outcome = (i16, Option<ResponseError>);

#[test]
fn every_advertised_version_answers_good_and_bad_requests() {
    let broker = Broker::start();
    let mut client = broker.client();
    for api in APIS {
        for version in api.versions.clone() {
            if let Some(code) = acls(&mut client, api.key, version) {
                assert_eq!(code, SecurityDisabled.code());
                continue;
            }
            if let Some(code) = sasl(&mut client, api.key, version) {
                assert_eq!(code, IllegalSaslState.code());
                continue;
            }
            for is_good in [true, false] {
                let name = format!("{:?}-{version}-{is_good}", api.key);
                let topic = if is_good { client.create(&name, 1, &[]) } else { Topic::absent() };
                let mut trial = Trial { client: &mut client, version, is_good, topic, group: name.clone() };
                let outcome = [Trial::records, Trial::topics, Trial::cluster, Trial::offsets, Trial::members]
                    .iter()
                    .find_map(|run| run(&mut trial, api.key))
                    .or_else(|| {
                        crate::transactions::versions::trial(trial.client, api.key, version, &trial.topic, &name)
                    });
                let (code, error) = outcome.unwrap_or_else(|| panic!("{name} has no trial"));
                assert_eq!(ResponseError::try_from_code(code), error.filter(|_| !is_good), "{name}");
            }
        }
    }
}

/// Without users, these have no good request.
fn sasl(client: &mut Client, key: ApiKey, version: i16) -> Option<i16> {
    Some(match key {
        ApiKey::SaslHandshake => client.call(version, &SaslHandshakeRequest::default()).error_code,
        ApiKey::SaslAuthenticate => client.call(version, &SaslAuthenticateRequest::default()).error_code,
        _ => return None,
    })
}

/// These have no good request.
fn acls(client: &mut Client, key: ApiKey, version: i16) -> Option<i16> {
    Some(match key {
        ApiKey::DescribeAcls => client.call(version, &DescribeAclsRequest::default()).error_code,
        ApiKey::CreateAcls => {
            let request = CreateAclsRequest::default().with_creations(vec![Default::default()]);
            client.call(version, &request).results[0].error_code
        }
        ApiKey::DeleteAcls => {
            let request = DeleteAclsRequest::default().with_filters(vec![Default::default()]);
            client.call(version, &request).filter_results[0].error_code
        }
        _ => return None,
    })
}

impl Trial<'_> {
    fn unknown(&self, ids_from: i16) -> Option<ResponseError> {
        Some(if self.version >= ids_from { UnknownTopicId } else { UnknownTopicOrPartition })
    }

    fn records(&mut self, key: ApiKey) -> Option<Outcome> {
        let Self { client, version, topic, .. } = self;
        let (code, ids_from) = match key {
            ApiKey::Produce => (
                client.call(*version, &topic.produce(0, &batch("a"))).responses[0].partition_responses[0].error_code,
                13,
            ),
            ApiKey::Fetch => (client.call(*version, &topic.fetch(&[(0, 0)])).responses[0].partitions[0].error_code, 13),
            ApiKey::ListOffsets => {
                (client.call(*version, &topic.list_offsets(-1)).topics[0].partitions[0].error_code, i16::MAX)
            }
            ApiKey::OffsetForLeaderEpoch => {
                (client.call(*version, &topic.epoch_end()).topics[0].partitions[0].error_code, i16::MAX)
            }
            ApiKey::DeleteRecords => {
                (client.call(*version, &topic.trim(-1)).topics[0].partitions[0].error_code, i16::MAX)
            }
            _ => return None,
        };
        Some((code, self.unknown(ids_from)))
    }

    fn topics(&mut self, key: ApiKey) -> Option<Outcome> {
        let (client, version, topic) = (&mut *self.client, self.version, &self.topic);
        let code = match key {
            ApiKey::CreateTopics => {
                let new = creatable(&format!("{}-new", self.group), self.is_good.into(), &[]);
                let created = &client.call(version, &CreateTopicsRequest::default().with_topics(vec![new])).topics[0];
                return Some((created.error_code, Some(InvalidPartitions)));
            }
            ApiKey::DeleteTopics if version >= 6 => {
                let doomed = delete_topics_request::DeleteTopicState::default().with_name(Some(topic.name.clone()));
                client.call(version, &DeleteTopicsRequest::default().with_topics(vec![doomed])).responses[0].error_code
            }
            ApiKey::DeleteTopics => client.call(version, &topic.delete()).responses[0].error_code,
            ApiKey::CreatePartitions => client.call(version, &topic.grow(2)).results[0].error_code,
            ApiKey::DescribeConfigs => {
                let request = DescribeConfigsRequest::default().with_resources(vec![resource(TOPIC, &topic.name)]);
                client.call(version, &request.with_include_synonyms(true)).results[0].error_code
            }
            ApiKey::AlterConfigs => {
                client.call(version, &topic.replace_configs("segment.ms", "9")).responses[0].error_code
            }
            ApiKey::IncrementalAlterConfigs => {
                client.call(version, &topic.edit(&[("segment.ms", 0, "9")])).responses[0].error_code
            }
            ApiKey::DescribeTopicPartitions => {
                let asked = describe_topic_partitions_request::TopicRequest::default().with_name(topic.name.clone());
                client.call(version, &DescribeTopicPartitionsRequest::default().with_topics(vec![asked])).topics[0]
                    .error_code
            }
            _ => return None,
        };
        Some((code, Some(UnknownTopicOrPartition)))
    }

    fn cluster(&mut self, key: ApiKey) -> Option<Outcome> {
        let (client, version, is_good) = (&mut *self.client, self.version, self.is_good);
        // A bad value, in the versions that have the field for it.
        let (spoils, error) = (|from| !is_good && version >= from, |from, error| (version >= from).then_some(error));
        Some(match key {
            ApiKey::ApiVersions => {
                let request = ApiVersionsRequest::default().with_client_software_version(text("1"));
                let request = request.with_client_software_name(text(if is_good { "test" } else { "a b" }));
                (client.call(version, &request).error_code, error(3, InvalidRequest))
            }
            ApiKey::Metadata => {
                let name = if is_good { self.topic.name.clone() } else { text("a/b") };
                let asked = vec![metadata_request::MetadataRequestTopic::default().with_name(Some(name))];
                let request = MetadataRequest::default()
                    .with_topics(Some(asked))
                    .with_include_topic_authorized_operations(version >= 8);
                (client.call(version, &request).topics[0].error_code, Some(InvalidTopicException))
            }
            ApiKey::FindCoordinator => {
                let request = FindCoordinatorRequest::default().with_key_type(if spoils(1) { 9 } else { 0 });
                let code = match version {
                    4.. => {
                        client.call(version, &request.with_coordinator_keys(vec![text("g")])).coordinators[0].error_code
                    }
                    _ => client.call(version, &request.with_key(text("g"))).error_code,
                };
                (code, error(1, InvalidRequest))
            }
            ApiKey::InitProducerId => {
                let request = InitProducerIdRequest::default().with_transactional_id(spoils(0).then(|| text("t")));
                (client.call(version, &request).error_code, Some(InvalidTransactionTimeout))
            }
            ApiKey::DescribeCluster => {
                let request = DescribeClusterRequest::default().with_endpoint_type(if spoils(1) { 2 } else { 1 });
                (client.call(version, &request).error_code, error(1, MismatchedEndpointType))
            }
            ApiKey::ListConfigResources => {
                let request =
                    ListConfigResourcesRequest::default().with_resource_types(Vec::from_iter(spoils(1).then_some(3)));
                let listed = client.call(version, &request);
                assert_eq!(listed.config_resources.is_empty(), version == 0 || !is_good);
                (listed.error_code, error(1, UnsupportedVersion))
            }
            ApiKey::DescribeLogDirs => {
                (client.call(version, &DescribeLogDirsRequest::default().with_topics(None)).results[0].error_code, None)
            }
            ApiKey::ListPartitionReassignments => {
                (client.call(version, &ListPartitionReassignmentsRequest::default()).error_code, None)
            }
            _ => return None,
        })
    }

    fn offsets(&mut self, key: ApiKey) -> Option<Outcome> {
        let (unknown, group) = (self.unknown(10), text::<GroupId>(&self.group));
        let (client, version, topic) = (&mut *self.client, self.version, &self.topic);
        let commit = topic.commit(&group, 0, 5);
        if self.is_good && matches!(key, ApiKey::OffsetFetch | ApiKey::OffsetDelete | ApiKey::DeleteGroups) {
            client.call(9, &commit);
        }
        let offset = if self.is_good { 5 } else { -1 };
        Some(match key {
            ApiKey::OffsetCommit => (client.call(version, &commit).topics[0].partitions[0].error_code, unknown),
            ApiKey::OffsetFetch if version >= 8 => {
                let asked = offset_fetch_request::OffsetFetchRequestTopics::default().with_name(topic.name.clone());
                let asked = Some(vec![asked.with_topic_id(topic.id).with_partition_indexes(vec![0])]);
                let asked =
                    offset_fetch_request::OffsetFetchRequestGroup::default().with_group_id(group).with_topics(asked);
                let found = &client.call(version, &OffsetFetchRequest::default().with_groups(vec![asked])).groups[0]
                    .topics[0]
                    .partitions[0];
                assert_eq!(found.committed_offset, offset);
                (found.error_code, unknown.filter(|_| version >= 10))
            }
            ApiKey::OffsetFetch => {
                let asked = offset_fetch_request::OffsetFetchRequestTopic::default().with_name(topic.name.clone());
                let request =
                    OffsetFetchRequest::default().with_topics(Some(vec![asked.with_partition_indexes(vec![0])]));
                let found = &client.call(version, &request.with_group_id(group)).topics[0].partitions[0];
                assert_eq!(found.committed_offset, offset);
                (found.error_code, None)
            }
            ApiKey::OffsetDelete => {
                let asked = offset_delete_request::OffsetDeleteRequestTopic::default().with_name(topic.name.clone());
                let request =
                    OffsetDeleteRequest::default().with_topics(vec![asked.with_partitions(vec![Default::default()])]);
                (client.call(version, &request.with_group_id(group)).error_code, Some(GroupIdNotFound))
            }
            ApiKey::DeleteGroups => {
                let request = DeleteGroupsRequest::default().with_groups_names(vec![group]);
                (client.call(version, &request).results[0].error_code, Some(GroupIdNotFound))
            }
            _ => return None,
        })
    }

    fn members(&mut self, key: ApiKey) -> Option<Outcome> {
        let (client, version, is_good, group) = (&mut *self.client, self.version, self.is_good, &*self.group);
        let stranger =
            JoinGroupResponse::default().with_member_id(text("stranger")).with_protocol_type(Some(text("connect")));
        let member = |client: &mut Client| if is_good { client.join(9, group, "", None) } else { stranger.clone() };
        Some(match key {
            ApiKey::JoinGroup => (
                client.join(version, group, if is_good { "" } else { "stranger" }, None).error_code,
                Some(UnknownMemberId),
            ),
            ApiKey::SyncGroup => {
                let joined = member(client);
                (client.sync(version, group, &joined).error_code, Some(UnknownMemberId))
            }
            ApiKey::Heartbeat => {
                let joined = member(client);
                (client.heartbeat(version, group, &joined, None), Some(UnknownMemberId))
            }
            ApiKey::LeaveGroup => {
                let (id, request) = (member(client).member_id, LeaveGroupRequest::default().with_group_id(text(group)));
                let left = match version {
                    3.. => client.call(
                        version,
                        &request.with_members(vec![leave_group_request::MemberIdentity::default().with_member_id(id)]),
                    ),
                    _ => client.call(version, &request.with_member_id(id)),
                };
                (left.members.first().map_or(left.error_code, |member| member.error_code), Some(UnknownMemberId))
            }
            ApiKey::DescribeGroups => {
                if is_good {
                    client.join(9, group, "", Some("static"));
                }
                let request = DescribeGroupsRequest::default().with_groups(vec![text(group)]);
                let found = &client.call(version, &request.with_include_authorized_operations(version >= 3)).groups[0];
                assert_eq!(found.members.len(), usize::from(is_good));
                (found.error_code, (version >= 6).then_some(GroupIdNotFound))
            }
            ApiKey::ListGroups => {
                member(client);
                let listed = client.call(version, &ListGroupsRequest::default());
                assert_eq!(listed.groups.iter().any(|listed| listed.group_id.as_str() == group), is_good);
                (listed.error_code, None)
            }
            ApiKey::ConsumerGroupHeartbeat => {
                let request =
                    self.topic.subscribe(group).with_server_assignor(Some(text(if is_good { "range" } else { "odd" })));
                (client.call(version, &request).error_code, Some(UnsupportedAssignor))
            }
            ApiKey::ConsumerGroupDescribe => {
                if is_good {
                    client.call(1, &self.topic.subscribe(group));
                }
                let request = ConsumerGroupDescribeRequest::default().with_group_ids(vec![text(group)]);
                (client.call(version, &request).groups[0].error_code, Some(GroupIdNotFound))
            }
            _ => return None,
        })
    }
}

#[test]
fn old_versions_that_librdkafka_probes_for_are_advertised() {
    let broker = Broker::start();
    let offered = broker.client().call(0, &ApiVersionsRequest::default()).api_keys;
    assert_eq!(offered.len(), APIS.len());
    for key in [ApiKey::Produce, ApiKey::FindCoordinator, ApiKey::JoinGroup, ApiKey::InitProducerId] {
        assert!(offered.iter().any(|api| (api.api_key, api.min_version) == (key as i16, 0)), "{key:?}");
    }
}

#[test]
fn a_client_from_the_future_is_offered_a_version_and_may_try_again() {
    let broker = Broker::start();
    let mut client = broker.client();
    client.send_body::<ApiVersionsRequest>(99, b"who knows");
    let refused = client.receive::<ApiVersionsRequest>(0);
    assert_eq!((refused.error_code, refused.api_keys[0].max_version), (UnsupportedVersion.code(), 4));
    assert_eq!(client.call(0, &ApiVersionsRequest::default()).error_code, 0);
}

#[test]
fn librdkafkas_request_for_all_topics_is_understood() {
    let broker = Broker::start();
    let mut client = broker.client();
    client.create("t", 1, &[]);
    for version in 9..=13 {
        client.send_body::<MetadataRequest>(version, &[0; 8][..if version < 11 { 8 } else { 7 }]);
        assert_eq!(client.receive::<MetadataRequest>(version).topics.len(), 1);
    }
}

#[test]
fn the_oldest_joins_complete_a_rebalance() {
    let broker = Broker::start();
    let mut client = broker.client();
    for (version, group) in [(0, "zero"), (1, "one")] {
        let joined = client.join(version, group, "", None);
        assert_eq!(client.sync(0, group, &joined).assignment, "work");
    }
}

#[test]
fn a_static_member_returns_without_a_rebalance_unless_one_is_under_way() {
    let broker = Broker::start();
    let mut client = broker.client();
    let first = client.join(9, "g", "", Some("i"));
    let during = client.call(9, &join_request("g", "", Some("i")));
    assert_eq!(during.generation_id, first.generation_id + 1);
    assert_eq!(client.heartbeat(4, "g", &first, Some("i")), FencedInstanceId.code());

    assert_eq!(client.sync(5, "g", &during).error_code, 0);
    let after = client.join(9, "g", "", Some("i"));
    assert_eq!((after.generation_id, client.heartbeat(4, "g", &after, Some("i"))), (during.generation_id, 0));
}

#[test]
fn a_known_member_may_join_again_with_epoch_zero() {
    let broker = Broker::start();
    let mut client = broker.client();
    let request = client.create("t", 2, &[]).subscribe("g");
    for _ in 0..2 {
        let joined = client.call(1, &request);
        assert_eq!(joined.assignment.unwrap().topic_partitions[0].partitions, [0, 1]);
    }
}
