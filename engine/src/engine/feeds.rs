//! The handle's calls for feeds.

use std::rc::Rc;

use super::Engine;
use crate::Stopped;
use crate::log::LogId;
use crate::queue::{FeedStatus, Parcel, Source, UNBOUND};
use crate::shard::Shard;

impl Engine {
    /// Where every feed stands, in order of virtual host and exchange.
    pub async fn feeds(&self) -> Result<Vec<FeedStatus>, Stopped> {
        let mut parts = Vec::from_iter(self.on_all(async |shard| shard.feed_statuses()).await?.into_iter().flatten());
        parts.sort_by_key(|part| (part.feed.vhost.clone(), part.feed.exchange.clone(), part.feed.id));
        parts.dedup_by(|part, whole| {
            let is_same = part.feed.id == whole.feed.id;
            if is_same {
                whole.partitions.append(&mut part.partitions);
                whole.paused = whole.paused.take().or(part.paused.take());
            }
            is_same
        });
        let catalog = self.catalog();
        parts.retain(|status| catalog.topology.has_feed(&status.feed));
        for status in &mut parts {
            status.partitions.sort_by_key(|at| at.partition);
            if !catalog.topology.is_flowing(&status.feed) {
                status.paused = Some(UNBOUND.into());
            }
        }
        Ok(parts)
    }

    /// Returns once they are in their shards' mailboxes, behind those of earlier calls. Each has its own answer.
    pub(crate) async fn send_parcels(&self, parcels: Vec<(LogId, Parcel)>) {
        for (log, _) in &parcels {
            self.keep_pace(*log).await;
        }
        let work = |shard: &Rc<Shard>, parcels: Vec<(LogId, Parcel)>, _| {
            parcels.into_iter().for_each(|(log, parcel)| shard.take_parcel(log, parcel));
        };
        self.scatter::<_, ()>(parcels, |(log, _)| *log, work).await;
    }

    pub(crate) async fn feed_floors(&self, sources: Vec<Source>) -> Result<Vec<u64>, Stopped> {
        self.ask(sources, |source| source.log, Shard::feed_floors).await
    }
}
