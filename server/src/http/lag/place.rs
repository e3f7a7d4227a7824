//! Where a group or a feed stands in one partition.

use std::ops::Range;

use millrun_engine::group::Name;
use millrun_engine::log::{Bounds, Isolation, LogId};
use millrun_engine::{Seek, Stopped};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{age_seconds, unread};
use crate::http::Site;
use crate::http::report::{Backlog, PartitionLag};

pub struct Place {
    pub log: LogId,
    pub member: Option<Name>,
    pub committed: Option<u64>,
    /// None if the partition is damaged.
    pub bounds: Option<Bounds>,
}

/// In seconds, of the first record at or after an offset.
pub type Ages = FxHashMap<(LogId, u64), f64>;

impl Place {
    fn unread(&self) -> Option<Range<u64>> {
        Some(unread(self.bounds?, self.committed?))
    }

    pub fn lag(&self) -> Option<u64> {
        self.unread().map(|unread| unread.end - unread.start)
    }

    pub fn first_unread(&self) -> Option<(LogId, u64)> {
        Some((self.log, self.unread()?.next()?))
    }

    pub fn row(&self, partition: i32, ages: &Ages, produce_rate: f64, consume_rate: f64) -> PartitionLag {
        let age = self.first_unread().and_then(|at| ages.get(&at).copied());
        PartitionLag {
            partition,
            member: self.member.as_ref().map(Name::to_string),
            committed: self.committed,
            end: self.bounds.map(|bounds| bounds.end),
            backlog: Backlog::new(self.lag(), age, produce_rate, consume_rate),
        }
    }
}

impl Site {
    pub(in crate::http) async fn ages(&self, wanted: FxHashSet<(LogId, u64)>) -> Result<Ages, Stopped> {
        let seeks = wanted.iter().map(|&(log, offset)| (log, Seek::Offset(offset))).collect();
        let _turn = self.disk_turn.lock().await;
        let (found, now_ms) = (self.engine().seek(seeks, Isolation::Uncommitted).await?, self.engine().clock().wall());
        let timestamps = wanted.into_iter().zip(found).filter_map(|(at, found)| Some((at, found.ok()??.timestamp)));
        Ok(timestamps.filter_map(|(at, timestamp)| Some((at, age_seconds(timestamp, now_ms)?))).collect())
    }
}
