//! Topic configs, under Kafka's names. Each one is honoured, meaningless on one node that always syncs, or refused.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::batch::{Codec, Rules};
use crate::log::LogId;

/// Configs that were set, by name.
pub type Overrides = BTreeMap<String, String>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Boolean,
    /// With the least and greatest values allowed.
    Int(i32, i32),
    /// With the least value allowed.
    Long(i64),
    /// From 0 to 1.
    Ratio,
    OneOf(&'static [&'static str]),
    /// Separated by commas; anything goes if no choices are given.
    ListOf(&'static [&'static str]),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    Honoured,
    /// Stored and reported, so that tools which copy configs work. It has nothing to act on here.
    Meaningless,
    /// Any value but the default is refused.
    Refused,
    /// Honoured, but not reported unless it is set.
    Internal,
    /// Gone from Kafka 4, and treated as meaningless so that topics can be copied from Kafka 3.
    Retired,
}

#[derive(Clone, Copy, Debug)]
pub struct Definition {
    pub name: &'static str,
    pub kind: Kind,
    pub default: &'static str,
    pub effect: Effect,
}

/// The longest string that every version of the protocol can carry.
const VALUE_BYTES_MAX: usize = i16::MAX as usize;
const NEVER: &str = "9223372036854775807";

#[rustfmt::skip]
pub const DEFINITIONS: &[Definition] = {
    use {Effect::*, Kind::*};
    const fn define(name: &'static str, kind: Kind, default: &'static str, effect: Effect) -> Definition {
        Definition { name, kind, default, effect }
    }
    const CODECS: &[&str] = &["uncompressed", "zstd", "lz4", "snappy", "gzip", "producer"];
    &[
        define("cleanup.policy", ListOf(&["compact", "delete"]), "delete", Honoured),
        define("compression.gzip.level", Int(-1, 9), "-1", Honoured),
        define("compression.lz4.level", Int(1, 17), "9", Refused),
        define("compression.type", OneOf(CODECS), "producer", Honoured),
        define("compression.zstd.level", Int(-131_072, 22), "3", Honoured),
        define("delete.retention.ms", Long(0), "86400000", Honoured),
        define("errors.deadletterqueue.group.enable", Boolean, "false", Refused),
        define("file.delete.delay.ms", Long(0), "60000", Meaningless),
        define("flush.messages", Long(1), NEVER, Meaningless),
        define("flush.ms", Long(0), NEVER, Meaningless),
        define("follower.replication.throttled.replicas", ListOf(&[]), "", Meaningless),
        define("index.interval.bytes", Int(0, i32::MAX), "4096", Meaningless),
        define("internal.segment.bytes", Int(0, i32::MAX), "0", Internal),
        define("leader.replication.throttled.replicas", ListOf(&[]), "", Meaningless),
        define("local.retention.bytes", Long(-2), "-2", Meaningless),
        define("local.retention.ms", Long(-2), "-2", Meaningless),
        define("max.compaction.lag.ms", Long(1), NEVER, Honoured),
        define("max.decompressed.message.bytes", Int(1, i32::MAX), "2147483639", Refused),
        define("max.message.bytes", Int(0, i32::MAX), "1048588", Honoured),
        define("message.downconversion.enable", Boolean, "true", Retired),
        define("message.format.version", ListOf(&[]), "", Retired),
        define("message.timestamp.after.max.ms", Long(0), "3600000", Honoured),
        define("message.timestamp.before.max.ms", Long(0), NEVER, Honoured),
        define("message.timestamp.difference.max.ms", Long(0), NEVER, Internal),
        define("message.timestamp.type", OneOf(&["CreateTime", "LogAppendTime"]), "CreateTime", Honoured),
        define("min.cleanable.dirty.ratio", Ratio, "0.5", Honoured),
        define("min.compaction.lag.ms", Long(0), "0", Honoured),
        define("min.insync.replicas", Int(1, i32::MAX), "1", Meaningless),
        define("preallocate", Boolean, "false", Meaningless),
        define("remote.copy.lag.bytes", Long(-1), "-1", Meaningless),
        define("remote.copy.lag.ms", Long(-1), "0", Meaningless),
        define("remote.log.copy.disable", Boolean, "false", Meaningless),
        define("remote.log.delete.on.disable", Boolean, "false", Meaningless),
        define("remote.storage.enable", Boolean, "false", Refused),
        define("retention.bytes", Long(i64::MIN), "-1", Honoured),
        define("retention.ms", Long(-1), "604800000", Honoured),
        define("segment.bytes", Int(1 << 20, i32::MAX), "1073741824", Honoured),
        define("segment.index.bytes", Int(4, i32::MAX), "10485760", Meaningless),
        define("segment.jitter.ms", Long(0), "0", Honoured),
        define("segment.ms", Long(1), "604800000", Honoured),
        define("unclean.leader.election.enable", Boolean, "false", Meaningless),
    ]
};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ConfigError {
    #[error("Unknown topic config name: {0}")]
    Unknown(String),
    #[error("Invalid value {value} for configuration {name}: {reason}")]
    Invalid { name: &'static str, value: String, reason: String },
}

impl Definition {
    pub fn find(name: &str) -> Result<&'static Self, ConfigError> {
        DEFINITIONS.iter().find(|definition| definition.name == name).ok_or_else(|| ConfigError::Unknown(name.into()))
    }

    pub(super) fn invalid(&self, value: &str, reason: impl Into<String>) -> ConfigError {
        ConfigError::Invalid { name: self.name, value: value.into(), reason: reason.into() }
    }

    /// The value as Kafka would report it.
    fn normalise(&self, given: &str) -> Result<String, ConfigError> {
        if given.len() > VALUE_BYTES_MAX {
            return Err(self.invalid("...", format!("it is longer than {VALUE_BYTES_MAX} bytes")));
        }
        let text = given.trim();
        let whole = |least: i64, greatest: i64| {
            let number = text.parse().ok().filter(|number| (least..=greatest).contains(number));
            number
                .map(|number: i64| number.to_string())
                .ok_or(format!("expected a whole number from {least} to {greatest}"))
        };
        let choices = |choices: &[&str]| format!("expected one of {}", choices.join(", "));
        let value = match self.kind {
            Kind::Boolean => {
                text.to_lowercase().parse().map(|flag: bool| flag.to_string()).map_err(|_| choices(&["true", "false"]))
            }
            Kind::Int(least, greatest) => whole(least.into(), greatest.into()),
            Kind::Long(least) => whole(least, i64::MAX),
            Kind::Ratio => (text.parse().ok().filter(|ratio: &f64| (0.0..=1.0).contains(ratio)))
                .map(|ratio| format!("{ratio:?}"))
                .ok_or("expected a number from 0 to 1".into()),
            Kind::OneOf(allowed) => allowed.contains(&text).then(|| text.to_owned()).ok_or(choices(allowed)),
            Kind::ListOf(allowed) => (items(text).all(|item| allowed.is_empty() || allowed.contains(&item)))
                .then(|| items(text).collect::<Vec<_>>().join(","))
                .ok_or(choices(allowed)),
        };
        match value {
            Ok(value) if self.effect == Effect::Refused && value != self.default => {
                Err(self.invalid(given, format!("Millrun supports only {}", self.default)))
            }
            value => value.map_err(|reason| self.invalid(given, reason)),
        }
    }
}

pub(super) fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|item| !item.is_empty())
}

/// Where a config's value comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Topic,
    Broker,
    Default,
}

/// What the broker decides for all topics.
#[derive(Clone, Debug)]
pub struct TopicPolicy {
    /// Must have passed [`Self::check`].
    pub defaults: Overrides,
    /// For a topic whose creator does not say.
    pub partitions: u32,
    pub auto_create: bool,
    /// Whether to accept a replication factor or `min.insync.replicas` above 1. There is one copy all the same.
    pub accept_replication: bool,
}

impl Default for TopicPolicy {
    fn default() -> Self {
        Self { defaults: Overrides::new(), partitions: 1, auto_create: true, accept_replication: false }
    }
}

pub const ONE_COPY: &str =
    "Millrun is one node and keeps one copy; start it with --accept-replication to accept this anyway";

impl TopicPolicy {
    /// Returns the overrides in their normal form.
    pub fn check(&self, overrides: &Overrides) -> Result<Overrides, ConfigError> {
        let mut normal = Overrides::new();
        for (name, value) in overrides {
            let definition = Definition::find(name)?;
            let value = definition.normalise(value)?;
            match (definition.name, &*value) {
                ("min.insync.replicas", count) if count != "1" && !self.accept_replication => {
                    return Err(definition.invalid(count, ONE_COPY));
                }
                ("compression.gzip.level", "0") => return Err(definition.invalid("0", "expected 1 to 9, or -1")),
                _ => normal.insert(name.clone(), value),
            };
        }
        let config = self.resolve(&normal);
        if config.min_compaction_lag_ms > config.max_compaction_lag_ms {
            let lag = config.min_compaction_lag_ms.to_string();
            return Err(Definition::find("min.compaction.lag.ms")?.invalid(&lag, "it exceeds max.compaction.lag.ms"));
        }
        Ok(normal)
    }

    /// The configs to show for a topic.
    pub fn reported(&self, overrides: &Overrides) -> impl Iterator<Item = &'static Definition> {
        DEFINITIONS.iter().filter(|definition| {
            !matches!(definition.effect, Effect::Internal | Effect::Retired)
                || self.value(overrides, definition).1 != Origin::Default
        })
    }

    pub fn value<'a>(&'a self, overrides: &'a Overrides, definition: &Definition) -> (&'a str, Origin) {
        let set = |layer: &'a Overrides, origin| layer.get(definition.name).map(|value| (&**value, origin));
        set(overrides, Origin::Topic)
            .or(set(&self.defaults, Origin::Broker))
            .unwrap_or((definition.default, Origin::Default))
    }

    /// `overrides` must have passed [`Self::check`].
    pub fn resolve(&self, overrides: &Overrides) -> Arc<TopicConfig> {
        let text = |name| self.value(overrides, Definition::find(name).expect("a defined name")).0;
        let number = |name| text(name).parse::<i64>().expect("a checked value");
        let policy = |wanted| items(text("cleanup.policy")).any(|item| item == wanted);
        let difference_ms = number("message.timestamp.difference.max.ms");
        Arc::new(TopicConfig {
            deletes: policy("delete"),
            compacts: policy("compact"),
            retention_ms: Some(number("retention.ms")).filter(|&ms| ms >= 0),
            retention_bytes: number("retention.bytes").try_into().ok(),
            segment_bytes: Some(number("internal.segment.bytes"))
                .filter(|&bytes| bytes > 0)
                .unwrap_or(number("segment.bytes")) as u64,
            segment_ms: number("segment.ms"),
            segment_jitter_ms: number("segment.jitter.ms"),
            delete_retention_ms: number("delete.retention.ms"),
            min_compaction_lag_ms: number("min.compaction.lag.ms"),
            max_compaction_lag_ms: number("max.compaction.lag.ms"),
            min_dirty_ratio: text("min.cleanable.dirty.ratio").parse().expect("a checked value"),
            batch_bytes_max: number("max.message.bytes") as usize,
            append_time: text("message.timestamp.type") == "LogAppendTime",
            timestamp_before_ms: number("message.timestamp.before.max.ms").min(difference_ms),
            timestamp_after_ms: number("message.timestamp.after.max.ms").min(difference_ms),
            recompress: match text("compression.type") {
                "producer" => None,
                "gzip" => Some((Codec::Gzip, Some(number("compression.gzip.level") as i32))),
                "zstd" => Some((Codec::Zstd, Some(number("compression.zstd.level") as i32))),
                "uncompressed" => Some((Codec::None, None)),
                other => Some((other.parse().expect("a checked value"), None)),
            },
        })
    }
}

/// The configs that have an effect, ready to use.
#[derive(Clone, Debug, PartialEq)]
pub struct TopicConfig {
    pub deletes: bool,
    pub compacts: bool,
    pub retention_ms: Option<i64>,
    pub retention_bytes: Option<u64>,
    pub segment_bytes: u64,
    segment_ms: i64,
    segment_jitter_ms: i64,
    pub delete_retention_ms: i64,
    pub min_compaction_lag_ms: i64,
    pub max_compaction_lag_ms: i64,
    pub min_dirty_ratio: f64,
    pub batch_bytes_max: usize,
    pub append_time: bool,
    timestamp_before_ms: i64,
    timestamp_after_ms: i64,
    pub recompress: Option<(Codec, Option<i32>)>,
}

impl TopicConfig {
    /// For the engine's own logs, which keep everything until a snapshot replaces it.
    pub(crate) fn internal() -> Arc<Self> {
        TopicPolicy::default().resolve(&[("cleanup.policy".into(), String::new())].into())
    }

    /// How old a log's active segment may get.
    pub fn roll_ms(&self, log: LogId) -> i64 {
        let spread = self.segment_jitter_ms.min(self.segment_ms);
        let jitter = if spread > 0 { fastrand::Rng::with_seed(log.0).i64(0..spread) } else { 0 };
        (self.segment_ms - jitter).min(if self.compacts { self.max_compaction_lag_ms } else { i64::MAX })
    }

    pub fn rules(&self, now_ms: i64) -> Rules {
        let (before, after) =
            (now_ms.saturating_sub(self.timestamp_before_ms), now_ms.saturating_add(self.timestamp_after_ms));
        Rules {
            size_max: self.batch_bytes_max,
            needs_keys: self.compacts,
            timestamps: if self.append_time { i64::MIN..=i64::MAX } else { before..=after },
            append_time: self.append_time.then_some(now_ms),
            recompress: self.recompress,
            ..Rules::default()
        }
    }
}
