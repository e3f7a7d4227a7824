//! What each Kafka request takes.

use kafka_protocol::ResponseError::{self, *};
use kafka_protocol::messages::*;
use millrun_engine::access::{Kind, Role};
use millrun_server::kafka::APIS;

use super::ADMIN;
use crate::harness::{Broker, Client};
use crate::requests::{BROKER, TOPIC, Topic, batch, creatable, join_request, resource, text};
use crate::transactions::client::{Protocol, Writer, init_request};

const REFUSALS: [ResponseError; 4] = [
    TopicAuthorizationFailed,
    GroupAuthorizationFailed,
    TransactionalIdAuthorizationFailed,
    ClusterAuthorizationFailed,
];

/// Makes a request about the topic `t`, the group `g` and the transactional id `x`, and gives its code.
type Ask = fn(&mut Client, &Topic) -> i16;

enum Rule {
    Needs(&'static [&'static str], Ask),
    Role(Role, Ask),
    /// It lists only what the user may see, which has a test of its own.
    Lists,
    /// It tells nothing of any topic, group or transaction, and changes none.
    Login,
}

/// A new API fails here until somebody has decided what it takes.
fn rule(key: ApiKey) -> Rule {
    use Rule::Needs;
    match key {
        ApiKey::Produce => Needs(&["write topic:t"], |c, t| {
            c.call(13, &t.produce(0, &batch("a"))).responses[0].partition_responses[0].error_code
        }),
        ApiKey::Fetch => {
            Needs(&["read topic:t"], |c, t| c.call(18, &t.fetch(&[(0, 0)])).responses[0].partitions[0].error_code)
        }
        ApiKey::ListOffsets => {
            Needs(&["see topic:t"], |c, t| c.call(9, &t.list_offsets(-1)).topics[0].partitions[0].error_code)
        }
        ApiKey::OffsetForLeaderEpoch => {
            Needs(&["see topic:t"], |c, t| c.call(4, &t.epoch_end()).topics[0].partitions[0].error_code)
        }
        ApiKey::DeleteRecords => {
            Needs(&["configure topic:t"], |c, t| c.call(2, &t.trim(0)).topics[0].partitions[0].error_code)
        }
        ApiKey::Metadata => Needs(&["see topic:t"], |c, t| metadata(c, &t.name)),
        ApiKey::DescribeTopicPartitions => Needs(&["see topic:t"], |c, t| {
            let asked = describe_topic_partitions_request::TopicRequest::default().with_name(t.name.clone());
            c.call(0, &DescribeTopicPartitionsRequest::default().with_topics(vec![asked])).topics[0].error_code
        }),
        ApiKey::CreateTopics => Needs(&["configure topic:new"], |c, _| {
            c.call(7, &CreateTopicsRequest::default().with_topics(vec![creatable("new", 1, &[])])).topics[0].error_code
        }),
        ApiKey::DeleteTopics => {
            Needs(&["configure topic:absent"], |c, _| c.call(5, &Topic::absent().delete()).responses[0].error_code)
        }
        ApiKey::CreatePartitions => Needs(&["configure topic:t"], |c, t| c.call(3, &t.grow(2)).results[0].error_code),
        ApiKey::DescribeConfigs => Needs(&["see topic:t"], |c, t| describe_configs(c, TOPIC, &t.name)),
        ApiKey::AlterConfigs => Needs(&["configure topic:t"], |c, t| {
            c.call(2, &t.replace_configs("retention.ms", "-1")).responses[0].error_code
        }),
        ApiKey::IncrementalAlterConfigs => {
            Needs(&["configure topic:t"], |c, t| c.call(1, &t.edit(&[])).responses[0].error_code)
        }
        ApiKey::DescribeLogDirs => {
            Rule::Role(Role::Monitor, |c, _| c.call(4, &DescribeLogDirsRequest::default()).error_code)
        }
        ApiKey::ListGroups | ApiKey::ListConfigResources | ApiKey::ListTransactions => Rule::Lists,
        ApiKey::ApiVersions | ApiKey::SaslHandshake | ApiKey::SaslAuthenticate | ApiKey::FindCoordinator => Rule::Login,
        ApiKey::DescribeCluster | ApiKey::ListPartitionReassignments => Rule::Login,
        ApiKey::DescribeAcls | ApiKey::CreateAcls | ApiKey::DeleteAcls => Rule::Login,
        _ => group_rule(key),
    }
}

fn group_rule(key: ApiKey) -> Rule {
    use Rule::Needs;
    match key {
        ApiKey::OffsetCommit => Needs(&["read group:g", "read topic:t"], |c, t| {
            c.call(10, &t.commit("g", 0, 1)).topics[0].partitions[0].error_code
        }),
        ApiKey::OffsetFetch => Needs(&["see group:g", "see topic:t"], |c, t| {
            let asked = offset_fetch_request::OffsetFetchRequestTopics::default().with_name(t.name.clone());
            let asked = Some(vec![asked.with_partition_indexes(vec![0])]);
            let asked =
                offset_fetch_request::OffsetFetchRequestGroup::default().with_group_id(text("g")).with_topics(asked);
            let group = &c.call(9, &OffsetFetchRequest::default().with_groups(vec![asked])).groups[0];
            let Some(found) = group.topics.first().map(|topic| &topic.partitions[0]) else { return group.error_code };
            assert_eq!(found.committed_offset, if found.error_code == 0 { 1 } else { -1 });
            found.error_code
        }),
        ApiKey::OffsetDelete => Needs(&["configure group:g", "read topic:t"], |c, t| {
            let asked = offset_delete_request::OffsetDeleteRequestTopic::default().with_name(t.name.clone());
            let request =
                OffsetDeleteRequest::default().with_topics(vec![asked.with_partitions(vec![Default::default()])]);
            let answer = c.call(0, &request.with_group_id(text("g")));
            answer.topics.first().map_or(answer.error_code, |topic| topic.partitions[0].error_code)
        }),
        ApiKey::JoinGroup => {
            Needs(&["read group:g"], |c, _| c.call(9, &join_request("g", "stranger", None)).error_code)
        }
        ApiKey::SyncGroup => Needs(&["read group:g"], |c, _| c.sync(5, "g", &Default::default()).error_code),
        ApiKey::Heartbeat => Needs(&["read group:g"], |c, _| c.heartbeat(4, "g", &Default::default(), None)),
        ApiKey::LeaveGroup => Needs(&["read group:g"], |c, _| {
            c.call(5, &LeaveGroupRequest::default().with_group_id(text("g"))).error_code
        }),
        ApiKey::ConsumerGroupHeartbeat => {
            Needs(&["read group:g", "see topic:t"], |c, t| c.call(1, &t.subscribe("g")).error_code)
        }
        ApiKey::DescribeGroups => Needs(&["see group:g"], |c, _| {
            c.call(5, &DescribeGroupsRequest::default().with_groups(vec![text("g")])).groups[0].error_code
        }),
        ApiKey::ConsumerGroupDescribe => Needs(&["see group:g"], |c, _| {
            c.call(1, &ConsumerGroupDescribeRequest::default().with_group_ids(vec![text("g")])).groups[0].error_code
        }),
        ApiKey::DeleteGroups => Needs(&["configure group:g"], |c, _| {
            c.call(2, &DeleteGroupsRequest::default().with_groups_names(vec![text("g")])).results[0].error_code
        }),
        _ => transaction_rule(key),
    }
}

fn transaction_rule(key: ApiKey) -> Rule {
    use Rule::Needs;
    match key {
        ApiKey::InitProducerId => Needs(&["write transaction:x"], |c, _| init(c, "x").error_code),
        ApiKey::EndTxn => Needs(&["write transaction:x"], |c, _| {
            c.call(5, &EndTxnRequest::default().with_transactional_id(text("x"))).error_code
        }),
        ApiKey::AddPartitionsToTxn => Needs(&["write transaction:x", "write topic:t"], |c, t| {
            let topic = add_partitions_to_txn_request::AddPartitionsToTxnTopic::default().with_name(t.name.clone());
            let request =
                AddPartitionsToTxnRequest::default().with_v3_and_below_topics(vec![topic.with_partitions(vec![0])]);
            let answer = c.call(3, &request.with_v3_and_below_transactional_id(text("x")));
            answer.results_by_topic_v3_and_below[0].results_by_partition[0].partition_error_code
        }),
        ApiKey::AddOffsetsToTxn => Needs(&["write transaction:x", "read group:g"], |c, _| {
            c.call(4, &AddOffsetsToTxnRequest::default().with_transactional_id(text("x")).with_group_id(text("g")))
                .error_code
        }),
        ApiKey::TxnOffsetCommit => Needs(&["write transaction:x", "read group:g", "read topic:t"], |c, t| {
            let (owner, topic) = (init(c, "x"), txn_offset_commit_request::TxnOffsetCommitRequestTopic::default());
            let topic = topic.with_name(t.name.clone()).with_partitions(vec![Default::default()]);
            let request = TxnOffsetCommitRequest::default().with_transactional_id(text("x")).with_group_id(text("g"));
            let request = request.with_producer_id(owner.producer_id).with_producer_epoch(owner.producer_epoch);
            c.call(5, &request.with_topics(vec![topic])).topics[0].partitions[0].error_code
        }),
        ApiKey::DescribeTransactions => Needs(&["see transaction:x"], |c, _| {
            let request = DescribeTransactionsRequest::default().with_transactional_ids(vec![text("x")]);
            c.call(0, &request).transaction_states[0].error_code
        }),
        ApiKey::DescribeProducers => Needs(&["read topic:t"], |c, t| {
            let topic = describe_producers_request::TopicRequest::default().with_name(t.name.clone());
            let request = DescribeProducersRequest::default().with_topics(vec![topic.with_partition_indexes(vec![0])]);
            c.call(0, &request).topics[0].partitions[0].error_code
        }),
        ApiKey::WriteTxnMarkers => Rule::Role(Role::Admin, |c, t| {
            let topic = write_txn_markers_request::WritableTxnMarkerTopic::default().with_name(t.name.clone());
            let marker = write_txn_markers_request::WritableTxnMarker::default()
                .with_topics(vec![topic.with_partition_indexes(vec![0])]);
            c.call(1, &WriteTxnMarkersRequest::default().with_markers(vec![marker])).markers[0].topics[0].partitions[0]
                .error_code
        }),
        _ => panic!("nobody has said what {key:?} takes"),
    }
}

fn metadata(client: &mut Client, name: &str) -> i16 {
    let asked = metadata_request::MetadataRequestTopic::default().with_name(Some(text(name)));
    client.call(12, &MetadataRequest::default().with_topics(Some(vec![asked]))).topics[0].error_code
}

fn describe_configs(client: &mut Client, kind: i8, name: &str) -> i16 {
    client.call(4, &DescribeConfigsRequest::default().with_resources(vec![resource(kind, name)])).results[0].error_code
}

fn init(client: &mut Client, id: &str) -> InitProducerIdResponse {
    client.call(5, &init_request(id, 60_000))
}

fn produce_in_transaction(client: &mut Client, topic: &Topic) -> i16 {
    let owner = init(client, "x");
    let (id, epoch) = (owner.producer_id.0.max(0), owner.producer_epoch.max(0));
    let mut writer = Writer { name: text("x"), protocol: Protocol::Kip890, id, epoch, sequences: [0; 4] };
    writer.write_again(client, topic, 0, "a").map_or_else(|error| error.code(), |_| 0)
}

#[test]
fn each_missing_permission_is_refused_with_its_code() {
    let broker = Broker::with_admin();
    let mut admin = broker.client_as(ADMIN);
    let topic = admin.create("t", 1, &[]);
    let besides = [
        ("a transactional write", Rule::Needs(&["write transaction:x", "write topic:t"], produce_in_transaction)),
        ("a write by name", Rule::Needs(&["write topic:t"], |c, t| c.append(t, 0, &batch("a")).0)),
        ("a read by name", Rule::Needs(&["read topic:t"], |c, t| c.read(t, 0).error_code)),
        ("creation on first use", Rule::Needs(&["configure topic:first"], |c, _| metadata(c, "first"))),
        ("the broker's configs", Rule::Role(Role::Monitor, |c, _| describe_configs(c, BROKER, "1"))),
    ];
    let rules = APIS.iter().map(|api| (format!("{:?}", api.key), rule(api.key)));
    for (what, rule) in rules.chain(besides.map(|(what, rule)| (what.into(), rule))) {
        let code_for = |kind| match kind {
            Kind::Topic => TopicAuthorizationFailed,
            Kind::Group => GroupAuthorizationFailed,
            _ => TransactionalIdAuthorizationFailed,
        };
        let (users, ask) = match rule {
            Rule::Needs(needs, ask) => (
                Vec::from_iter(broker.users_around(needs).into_iter().map(|(user, lack)| (user, lack.map(code_for)))),
                ask,
            ),
            Rule::Role(least, ask) => {
                let user = |role| broker.add_user(role, vec![super::grant("all topic:*")]);
                (Role::ALL.map(|role| (user(role), (role < least).then_some(ClusterAuthorizationFailed))).into(), ask)
            }
            Rule::Lists | Rule::Login => continue,
        };
        admin.call(9, &topic.commit("g", 0, 1));
        for (user, expected) in users {
            let error = ResponseError::try_from_code(ask(&mut broker.client_as(&user), &topic));
            assert_eq!(error.filter(|error| REFUSALS.contains(error)), expected, "{what}: {error:?}");
        }
    }
}

#[test]
fn listings_have_only_what_the_user_may_see() {
    let broker = Broker::with_admin();
    let mut admin = broker.client_as(ADMIN);
    for name in ["own", "secret"] {
        let topic = admin.create(name, 1, &[]);
        for group in ["own", "secret"] {
            admin.call(9, &topic.commit(group, 0, 1));
        }
        init(&mut admin, name);
    }
    let own = broker.user(&["read topic:o*", "read group:own*", "write transaction:own"]);
    for (user, expected) in [(&own, &["own"][..]), (&broker.add_user(Role::Monitor, Vec::new()), &["own", "secret"])] {
        let mut client = broker.client_as(user);
        let everything = OffsetFetchRequest::default().with_group_id(text("own")).with_topics(None);
        let resources = ListConfigResourcesRequest::default().with_resource_types(vec![TOPIC]);
        for mut listed in [
            Vec::from_iter(
                client
                    .call(12, &MetadataRequest::default().with_topics(None))
                    .topics
                    .into_iter()
                    .map(|it| it.name.unwrap().0),
            ),
            client
                .call(0, &DescribeTopicPartitionsRequest::default())
                .topics
                .into_iter()
                .map(|it| it.name.unwrap().0)
                .collect(),
            client.call(1, &resources).config_resources.into_iter().map(|it| it.resource_name).collect(),
            client.call(5, &ListGroupsRequest::default()).groups.into_iter().map(|it| it.group_id.0).collect(),
            client.call(7, &everything).topics.into_iter().map(|it| it.name.0).collect(),
            client
                .call(1, &ListTransactionsRequest::default())
                .transaction_states
                .into_iter()
                .map(|it| it.transactional_id.0)
                .collect(),
        ] {
            listed.sort();
            assert_eq!(Vec::from_iter(listed.iter().map(|name| name.as_str())), expected);
        }
    }
    let mut client = broker.client_as(&own);
    assert_eq!(
        [metadata(&mut client, "secret"), metadata(&mut client, "absent")],
        [TopicAuthorizationFailed.code(); 2]
    );
    let everything = Topic::absent()
        .subscribe("own-2")
        .with_subscribed_topic_names(None)
        .with_subscribed_topic_regex(Some(text(".*")));
    assert_eq!(client.call(1, &everything).assignment.unwrap().topic_partitions.len(), 1);
}

#[test]
fn a_commit_keeps_the_offsets_of_the_topics_that_are_allowed() {
    let broker = Broker::with_admin();
    let mut admin = broker.client_as(ADMIN);
    let [secret, own] = ["secret", "own"].map(|name| admin.create(name, 1, &[]));
    let mut request = secret.commit("g", 0, 1);
    request.topics.extend(own.commit("g", 7, 1).topics.into_iter().chain(own.commit("g", 0, 1).topics));
    let answer = broker.client_as(&broker.user(&["read group:g", "read topic:own"])).call(9, &request);
    let codes = Vec::from_iter(answer.topics.iter().map(|topic| topic.partitions[0].error_code));
    assert_eq!(codes, [TopicAuthorizationFailed.code(), UnknownTopicOrPartition.code(), 0]);
    let kept = admin.call(7, &OffsetFetchRequest::default().with_group_id(text("g")).with_topics(None)).topics;
    assert_eq!(Vec::from_iter(kept.into_iter().map(|topic| topic.name)), [own.name]);
}

#[test]
fn the_advertised_listener_says_whether_it_takes_a_login() {
    let (open, closed) = (Broker::start(), Broker::with_admin());
    for (broker, mut client, scheme) in
        [(&open, open.client(), "PLAINTEXT"), (&closed, closed.client_as(ADMIN), "SASL_PLAINTEXT")]
    {
        let asked = resource(BROKER, "1").with_configuration_keys(Some(vec![text("advertised.listeners")]));
        let found = &client.call(4, &DescribeConfigsRequest::default().with_resources(vec![asked])).results[0];
        assert_eq!(found.configs[0].value, Some(text(&format!("{scheme}://{}", broker.addresses.kafka))));
    }
}
