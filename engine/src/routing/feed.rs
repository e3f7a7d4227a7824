//! A feed's definition: the topic whose records an exchange routes, and where it began.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::arguments::{self, Shape};
use super::{ExchangeRecord, Refusal};
use crate::catalog::check_name;
use crate::log::LogId;
use crate::message::Value;
use crate::queue::StreamStart;

const TOPIC: &str = "x-source-topic";
const OFFSET: &str = "x-source-offset";

/// Never reused, so an exchange that is declared again starts afresh.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FeedId(pub u64);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Feed {
    pub id: FeedId,
    pub vhost: Arc<str>,
    pub exchange: Arc<str>,
    pub topic: Arc<str>,
    /// For the partitions that there were when it was declared. Any other is read from its beginning.
    pub starts: BTreeMap<LogId, u64>,
}

impl ExchangeRecord {
    /// The topic that feeds it.
    pub fn source_topic(&self) -> Option<&str> {
        self.arguments.get(TOPIC).and_then(Value::as_str)
    }

    pub(crate) fn source_start(&self, now_ms: i64) -> Option<StreamStart> {
        self.arguments.get(OFFSET).map_or(Some(StreamStart::Next), |value| StreamStart::parse(value, now_ms))
    }

    pub(super) fn check_source(&self) -> Result<(), Refusal> {
        let resource = self.resource();
        let Some(topic) = self.arguments.get(TOPIC) else {
            let is_stray = self.arguments.get(OFFSET).is_some();
            return if is_stray { Err(resource.invalid(OFFSET, format_args!("it needs {TOPIC}"))) } else { Ok(()) };
        };
        Shape::Name.check(topic).map_err(|fault| resource.invalid(TOPIC, fault))?;
        check_name(topic.as_str().unwrap_or_default()).map_err(|fault| resource.invalid(TOPIC, fault))?;
        let unknown = || resource.invalid(OFFSET, "expected first, last, next, an offset, a timestamp or an age");
        self.source_start(0).map(drop).ok_or_else(unknown)
    }

    pub(crate) fn check_source_partitions(&self, partitions: usize) -> Result<(), Refusal> {
        if partitions > 1 && self.source_start(0).is_some_and(StreamStart::needs_one_partition) {
            let fault = format!("an offset is a place in one partition, and the topic has {partitions}");
            return Err(self.resource().invalid(OFFSET, fault));
        }
        Ok(())
    }

    pub(super) fn check_same_source(&self, current: &Self) -> Result<(), Refusal> {
        let check = |name| arguments::check_same(self.resource(), name, &self.arguments, &current.arguments);
        check(TOPIC).and_then(|()| check(OFFSET))
    }
}
