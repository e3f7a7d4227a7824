//! Compaction: how far a log has been cleaned.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// How far compaction has come. The default is always safe: it only means doing the work again.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cleaned {
    /// Below this offset, no key has more than one record.
    pub end: u64,
    /// Where tombstones are left below `end`, in order.
    pub tombstones: Vec<Tombstones>,
}

/// Tombstones that go together, `delete.retention.ms` after the last of the values that they delete went.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tombstones {
    pub offsets: Range<u64>,
    pub cleaned_ms: i64,
}
