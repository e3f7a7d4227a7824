//! Configs, partitions and deletion, as admin clients see them.

use kafka_protocol::ResponseError::*;
use kafka_protocol::messages::describe_configs_response::DescribeConfigsResourceResult;
use kafka_protocol::messages::describe_topic_partitions_request::{Cursor, TopicRequest};
use kafka_protocol::messages::*;

use crate::harness::{Broker, Client};
use crate::requests::{BROKER, TOPIC, batch, creatable, resource, text, values};

fn configs(client: &mut Client, kind: i8, name: &str) -> Vec<DescribeConfigsResourceResult> {
    let request = DescribeConfigsRequest::default().with_resources(vec![resource(kind, name)]);
    client.call(4, &request.with_include_synonyms(true)).results.remove(0).configs
}

/// Those that were set on the topic.
fn overrides(client: &mut Client, topic: &str) -> Vec<String> {
    let set = configs(client, TOPIC, topic).into_iter().filter(|config| config.config_source == 1);
    set.map(|config| format!("{}={}", config.name, config.value.unwrap())).collect()
}

#[test]
fn each_config_has_its_source_type_and_synonyms() {
    let defaults = [("retention.ms".into(), "5000".into()), ("segment.ms".into(), "7000".into())];
    let broker = Broker::start_with(|settings| settings.topics.defaults = defaults.into());
    let mut client = broker.client();
    let request = CreateTopicsRequest::default().with_topics(vec![creatable("t", 1, &[("retention.ms", "9")])]);
    let created = client.call(5, &request).topics.remove(0).configs.unwrap();
    let all = configs(&mut client, TOPIC, "t");
    assert_eq!(all.len(), 37, "as many as Kafka 4.4 has");
    let brief = all.iter().map(|config| (&config.name, &config.value, config.config_source));
    assert!(brief.eq(created.iter().map(|config| (&config.name, &config.value, config.config_source))));

    let show = |configs: &[DescribeConfigsResourceResult], name| {
        let config = configs.iter().find(|config| config.name.as_str() == name).unwrap();
        let synonyms =
            config.synonyms.iter().map(|it| format!("{}:{}={}", it.source, it.name, it.value.as_ref().unwrap()));
        (config.config_source, config.config_type, config.read_only, synonyms.collect::<Vec<_>>().join(" "))
    };
    assert_eq!(show(&all, "cleanup.policy"), (5, 7, false, "5:log.cleanup.policy=delete".into()));
    assert_eq!(show(&all, "segment.ms"), (4, 5, false, "4:log.roll.ms=7000 5:log.roll.ms=604800000".into()));
    assert_eq!(
        show(&all, "retention.ms"),
        (1, 5, false, "1:retention.ms=9 4:log.retention.ms=5000 5:log.retention.ms=604800000".into())
    );
    assert_eq!(
        show(&configs(&mut client, BROKER, "1"), "message.max.bytes"),
        (5, 3, true, "5:message.max.bytes=1048588".into())
    );
}

#[test]
fn configs_change_wholly_or_not_at_all_and_take_effect() {
    let broker = Broker::start();
    let mut client = broker.client();
    let topic = client.create("t", 1, &[]);
    let good = ("max.message.bytes", 0, "100");
    for (bad, error) in [
        (("no.such", 0, "1"), InvalidConfig),
        (("segment.ms", 0, "soon"), InvalidConfig),
        (("segment.ms", 2, "1"), InvalidConfig),
        (("remote.storage.enable", 0, "true"), InvalidConfig),
        (("min.insync.replicas", 0, "2"), InvalidConfig),
        (("leader.replication.throttled.replicas", 0, &"0:1,".repeat(9000)), InvalidConfig),
        (("segment.ms", 9, "1"), InvalidRequest),
        (good, InvalidRequest),
    ] {
        assert_eq!(client.call(1, &topic.edit(&[good, bad])).responses[0].error_code, error.code(), "{}", bad.0);
    }
    assert_eq!(client.call(1, &topic.edit(&[good]).with_validate_only(true)).responses[0].error_code, 0);
    assert_eq!(overrides(&mut client, "t"), ["retention.ms=-1"]);

    client.call(1, &topic.edit(&[good, ("retention.ms", 1, ""), ("cleanup.policy", 2, "compact")]));
    assert_eq!(
        overrides(&mut broker.successor().client(), "t"),
        ["cleanup.policy=delete,compact", "max.message.bytes=100"]
    );
    assert_eq!(client.append(&topic, 0, &batch(&"x".repeat(100))).0, MessageTooLarge.code());
    client.call(2, &topic.replace_configs("segment.ms", "9"));
    assert_eq!(overrides(&mut client, "t"), ["segment.ms=9"]);
}

#[test]
fn partitions_are_added_and_never_taken_away() {
    let broker = Broker::start();
    let mut client = broker.client();
    let topic = client.create("t", 2, &[]);
    let mut elsewhere = topic.grow(3);
    elsewhere.topics[0].assignments =
        Some(vec![create_partitions_request::CreatePartitionsAssignment::default().with_broker_ids(vec![2.into()])]);
    for (request, error) in [
        (topic.grow(2), InvalidPartitions),
        (topic.grow(i32::MAX), PolicyViolation),
        (elsewhere, InvalidReplicaAssignment),
    ] {
        assert_eq!(client.call(3, &request).results[0].error_code, error.code());
    }
    for (dry_run, outcome) in [(true, (UnknownTopicOrPartition.code(), -1)), (false, (0, 0))] {
        assert_eq!(client.call(3, &topic.grow(3).with_validate_only(dry_run)).results[0].error_code, 0);
        assert_eq!(client.append(&topic, 2, &batch("v")), outcome);
    }
}

#[test]
fn pages_of_any_size_list_each_partition_once() {
    let broker = Broker::start();
    let mut client = broker.client();
    for (name, partitions) in [("b", 3), ("a", 2), ("c", 1)] {
        client.create(name, partitions, &[]);
    }
    for (limit, names) in (1..8).flat_map(|limit| [(limit, &[][..]), (limit, &["c", "a", "b", "a"])]) {
        let topics = names.iter().map(|name| TopicRequest::default().with_name(text(name))).collect();
        let mut request =
            DescribeTopicPartitionsRequest::default().with_topics(topics).with_response_partition_limit(limit);
        let mut pages = Vec::new();
        loop {
            let page = client.call(0, &request);
            let listed = page.topics.iter().flat_map(|topic| {
                topic.partitions.iter().map(|at| format!("{}{}", topic.name.as_ref().unwrap().0, at.partition_index))
            });
            pages.push(listed.collect::<Vec<_>>());
            let Some(next) = page.next_cursor else { break };
            request.cursor =
                Some(Cursor::default().with_topic_name(next.topic_name).with_partition_index(next.partition_index));
        }
        assert_eq!(pages, Vec::from_iter(["a0", "a1", "b0", "b1", "b2", "c0"].chunks(limit as usize)));
    }
}

#[test]
fn records_are_deleted_durably_unless_the_topic_is_only_compacted() {
    let broker = Broker::start();
    let mut client = broker.client();
    let (topic, compacted) = (client.create("t", 1, &[]), client.create("c", 1, &[("cleanup.policy", "compact")]));
    for value in ["a", "b", "c"] {
        client.append(&topic, 0, &batch(value));
    }
    let out_of_range = (OffsetOutOfRange.code(), -1);
    for (request, expected) in [
        (compacted.trim(0), (PolicyViolation.code(), -1)),
        (topic.trim(4), out_of_range),
        (topic.trim(-2), out_of_range),
        (topic.trim(2), (0, 2)),
        (topic.trim(1), (0, 2)),
    ] {
        let answer = &client.call(2, &request).topics[0].partitions[0];
        assert_eq!((answer.error_code, answer.low_watermark), expected);
    }
    let successor = broker.successor();
    let mut client = successor.client();
    assert_eq!(
        (client.read(&topic, 1).error_code, values(&client.read(&topic, 2))),
        (out_of_range.0, vec!["c".into()])
    );
}

#[test]
fn a_name_that_is_repeated_is_answered_once() {
    let broker = Broker::start();
    let mut client = broker.client();
    let topic = client.create("t", 3, &[]);
    client.append(&topic, 1, &batch("v"));
    let request = DescribeConfigsRequest::default().with_resources(vec![resource(TOPIC, "t"); 1000]);
    assert_eq!(client.call(4, &request).results.len(), 1);
    let asked = metadata_request::MetadataRequestTopic::default().with_name(Some(text("t")));
    assert_eq!(client.call(12, &MetadataRequest::default().with_topics(Some(vec![asked; 1000]))).topics.len(), 1);

    let asked = describe_log_dirs_request::DescribableLogDirTopic::default()
        .with_topic(text("t"))
        .with_partitions(vec![1, 0, 1, 7]);
    let directory =
        client.call(4, &DescribeLogDirsRequest::default().with_topics(Some(vec![asked; 1000]))).results.remove(0);
    let sizes = directory.topics.iter().flat_map(|topic| &topic.partitions).map(|at| at.partition_size as usize);
    assert_eq!(sizes.collect::<Vec<_>>(), [0, batch("v").len()]);
    assert!(directory.total_bytes >= directory.usable_bytes && directory.usable_bytes > 0);
}

#[test]
fn one_request_changes_and_describes_a_bounded_number_of_topics() {
    let broker = Broker::start();
    let topics = (0..10_001).map(|index| creatable(&index.to_string(), 1, &[])).collect();
    let results =
        broker.client().call(7, &CreateTopicsRequest::default().with_topics(topics).with_validate_only(true)).topics;
    assert_eq!([9999, 10_000].map(|index| results[index].error_code), [0, PolicyViolation.code()]);
    assert_eq!(
        results.iter().filter(|result| result.configs.as_ref().is_some_and(|configs| !configs.is_empty())).count(),
        1000
    );
}

#[test]
fn replication_is_refused_unless_the_broker_was_told_to_accept_it() {
    for (accepts, expected) in [(false, (InvalidReplicationFactor.code(), -1)), (true, (0, 1))] {
        let broker = Broker::start_with(|settings| settings.topics.accept_replication = accepts);
        let request =
            CreateTopicsRequest::default().with_topics(vec![creatable("t", 1, &[]).with_replication_factor(3)]);
        let created = &broker.client().call(7, &request).topics[0];
        assert_eq!((created.error_code, created.replication_factor), expected);
    }
}
