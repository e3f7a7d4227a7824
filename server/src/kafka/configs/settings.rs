//! A topic's and the broker's settings as Kafka reports them: with a type, a source and synonyms.
//!
//! The source matters: tools that copy a topic take only what was set on the topic itself.

use kafka_protocol::messages::describe_configs_response::{DescribeConfigsResourceResult, DescribeConfigsSynonym};
use kafka_protocol::protocol::StrBytes;
use millrun_engine::catalog::{DEFINITIONS, Definition, Kind, Origin, Overrides, Topic, TopicPolicy};

use crate::kafka::{Call, NODE, text};

// Kafka's types of value.
const BOOLEAN: i8 = 1;
const STRING: i8 = 2;
const INT: i8 = 3;
const LONG: i8 = 5;
const DOUBLE: i8 = 6;
const LIST: i8 = 7;

/// The broker's name for a topic config's default, if it has one.
fn broker_name(name: &'static str) -> Option<&'static str> {
    Some(match name {
        "cleanup.policy" => "log.cleanup.policy",
        "delete.retention.ms" => "log.cleaner.delete.retention.ms",
        "file.delete.delay.ms" => "log.segment.delete.delay.ms",
        "flush.messages" => "log.flush.interval.messages",
        "flush.ms" => "log.flush.interval.ms",
        "index.interval.bytes" => "log.index.interval.bytes",
        "local.retention.bytes" => "log.local.retention.bytes",
        "local.retention.ms" => "log.local.retention.ms",
        "max.compaction.lag.ms" => "log.cleaner.max.compaction.lag.ms",
        "max.message.bytes" => "message.max.bytes",
        "message.timestamp.after.max.ms" => "log.message.timestamp.after.max.ms",
        "message.timestamp.before.max.ms" => "log.message.timestamp.before.max.ms",
        "message.timestamp.type" => "log.message.timestamp.type",
        "min.cleanable.dirty.ratio" => "log.cleaner.min.cleanable.ratio",
        "min.compaction.lag.ms" => "log.cleaner.min.compaction.lag.ms",
        "preallocate" => "log.preallocate",
        "remote.copy.lag.bytes" => "log.remote.copy.lag.bytes",
        "remote.copy.lag.ms" => "log.remote.copy.lag.ms",
        "retention.bytes" => "log.retention.bytes",
        "retention.ms" => "log.retention.ms",
        "segment.bytes" => "log.segment.bytes",
        "segment.index.bytes" => "log.index.size.max.bytes",
        "segment.jitter.ms" => "log.roll.jitter.ms",
        "segment.ms" => "log.roll.ms",
        "max.decompressed.message.bytes" | "min.insync.replicas" | "unclean.leader.election.enable" => name,
        _ if name.starts_with("compression.") => name,
        _ => return None,
    })
}

fn source(origin: Origin) -> i8 {
    match origin {
        Origin::Topic => 1,
        Origin::Broker => 4,
        Origin::Default => 5,
    }
}

fn synonym(name: &'static str, value: StrBytes, origin: Origin) -> DescribeConfigsSynonym {
    DescribeConfigsSynonym::default().with_name(name.into()).with_value(Some(value)).with_source(source(origin))
}

fn config(name: &'static str, value: StrBytes, origin: Origin, kind: i8) -> DescribeConfigsResourceResult {
    let named = DescribeConfigsResourceResult::default().with_name(name.into()).with_value(Some(value));
    named.with_config_source(source(origin)).with_config_type(kind).with_documentation(None)
}

/// Its synonyms are each place where it has a value, the one that wins first.
fn layered(policy: &TopicPolicy, overrides: &Overrides, definition: &Definition) -> DescribeConfigsResourceResult {
    let kind = match definition.kind {
        Kind::Boolean => BOOLEAN,
        Kind::OneOf(_) => STRING,
        Kind::Int(..) => INT,
        Kind::Long(_) => LONG,
        Kind::Ratio => DOUBLE,
        Kind::ListOf(_) => LIST,
    };
    let (name, alias) = (definition.name, broker_name(definition.name));
    let synonyms = [
        overrides.get(name).map(|value| synonym(name, text(value), Origin::Topic)),
        policy.defaults.get(name).map(|value| synonym(alias.unwrap_or(name), text(value), Origin::Broker)),
        alias.map(|alias| synonym(alias, definition.default.into(), Origin::Default)),
    ];
    let (value, origin) = policy.value(overrides, definition);
    config(name, text(value), origin, kind).with_synonyms(synonyms.into_iter().flatten().collect())
}

pub fn of_topic(policy: &TopicPolicy, topic: &Topic) -> impl Iterator<Item = DescribeConfigsResourceResult> {
    policy.reported(&topic.overrides).map(|definition| layered(policy, &topic.overrides, definition))
}

/// The defaults for topics, and the few others that tools read.
pub fn of_broker(call: &Call) -> Vec<DescribeConfigsResourceResult> {
    let settings = call.engine.settings();
    let (policy, groups) = (&settings.topics, &settings.groups);
    let sasl = if call.engine.catalog().users.is_empty() { "" } else { "SASL_" };
    let transport = if call.seat.connection.is_encrypted { "SSL" } else { "PLAINTEXT" };
    let own = [
        ("advertised.listeners", text(format!("{sasl}{transport}://{}", call.advertised)), LIST),
        ("auto.create.topics.enable", text(policy.auto_create), BOOLEAN),
        ("broker.id", text(NODE.0), INT),
        ("default.replication.factor", text(1), INT),
        ("delete.topic.enable", text(true), BOOLEAN),
        ("group.consumer.heartbeat.interval.ms", text(groups.heartbeat_interval.as_millis()), INT),
        ("group.consumer.session.timeout.ms", text(groups.session_timeout.as_millis()), INT),
        ("group.initial.rebalance.delay.ms", text(groups.initial_delay.as_millis()), INT),
        ("group.max.session.timeout.ms", text(groups.max_session_timeout.as_millis()), INT),
        ("group.min.session.timeout.ms", text(groups.min_session_timeout.as_millis()), INT),
        ("log.dirs", text(settings.directory.display()), LIST),
        ("node.id", text(NODE.0), INT),
        ("num.partitions", text(policy.partitions), INT),
        ("offsets.retention.minutes", text(groups.offsets_retention.as_secs() / 60), INT),
        ("socket.request.max.bytes", text(call.broker.settings.request_bytes_max), INT),
    ];
    let own = own.map(|(name, value, kind)| {
        config(name, value.clone(), Origin::Broker, kind).with_synonyms(vec![synonym(name, value, Origin::Broker)])
    });
    let for_topics = DEFINITIONS.iter().filter_map(|definition| {
        broker_name(definition.name).map(|name| layered(policy, &Overrides::new(), definition).with_name(name.into()))
    });
    for_topics.chain(own).map(|config| config.with_read_only(true)).collect()
}
