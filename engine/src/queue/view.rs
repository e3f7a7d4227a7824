//! Which of a stream's messages a consumer asks for.

use std::collections::BTreeSet;

use bytes::Bytes;

use crate::batch::Record;
use crate::message::Value;
use crate::routing::age_ms;

const FILTER_HEADER: &[u8] = b"x-stream-filter-value";

#[derive(Clone, Debug, Default)]
pub struct StreamView {
    pub start: StreamStart,
    /// Without one, all that there are and will be.
    pub partition: Option<u32>,
    pub filter: Option<StreamFilter>,
}

/// In each partition.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum StreamStart {
    First,
    Last,
    #[default]
    Next,
    Offset(u64),
    /// In milliseconds since the Unix epoch.
    Time(i64),
}

impl StreamStart {
    /// Reads a value of `x-stream-offset`.
    pub fn parse(value: &Value, now_ms: i64) -> Option<Self> {
        let ms = |ms: u64| i64::try_from(ms).unwrap_or(i64::MAX);
        match (value, value.as_str()) {
            (_, Some("first")) => Some(Self::First),
            (_, Some("last")) => Some(Self::Last),
            (_, Some("next")) => Some(Self::Next),
            (_, Some(age)) => age_ms(age.as_bytes()).map(|age| Self::Time((now_ms - ms(age)).max(0))),
            (Value::Timestamp(seconds), _) => Some(Self::Time(ms(seconds.saturating_mul(1000)))),
            _ => value.as_integer().map(|offset| Self::Offset(offset.max(0) as u64)),
        }
    }

    /// Partitions count their offsets apart, so only 0 means the same in all of them.
    pub fn needs_one_partition(self) -> bool {
        matches!(self, Self::Offset(1..))
    }
}

#[derive(Clone, Debug)]
pub struct StreamFilter {
    pub values: BTreeSet<Bytes>,
    /// Whether messages with no filter value pass.
    pub matches_unfiltered: bool,
}

impl StreamFilter {
    pub(crate) fn passes(&self, record: &Record<'_>) -> bool {
        let value = record.headers.into_iter().find(|header| header.0 == FILTER_HEADER).and_then(|header| header.1);
        value.map_or(self.matches_unfiltered, |value| self.values.contains(value))
    }
}
