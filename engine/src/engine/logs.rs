//! The handle's calls for writing and reading logs.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use tokio::sync::oneshot;

use super::{Engine, Pending};
use crate::Stopped;
use crate::batch::{self, Invalid, Malformed, Owner, Rules, Valid};
use crate::log::{AppendError, Bounds, Isolation, LogId};
use crate::shard::{Fetched, Located, ReadError, Seek, Shard, Status, Want, Watch};
use crate::txn::Joining;

/// A batch that expands past this, or a larger one that must be recompressed, is checked off the shard.
const INLINE_EXPANDED_BYTES: usize = 4 << 20;
const INLINE_RECOMPRESSED_BYTES: usize = 16 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Appended {
    pub offset: u64,
    /// The log's first offset.
    pub start: u64,
}

impl Engine {
    /// Checks a producer's batch against a topic's rules: here if that is quick, and otherwise on another thread.
    pub async fn validate(&self, mut rules: Rules, bytes: &Bytes) -> Result<Valid, Invalid> {
        rules.expanded_size_max = rules.expanded_size_max.min(self.settings().expanded_bytes());
        let codec = batch::Header::parse(bytes)?.codec();
        if codec != Ok(batch::Codec::None) {
            // A request may hold thousands of these.
            tokio::task::consume_budget().await;
        }
        let recompresses = rules.recompress.is_some_and(|(target, _)| Ok(target) != codec);
        if !recompresses || bytes.len() <= INLINE_RECOMPRESSED_BYTES {
            let expanded_size_max = if recompresses { INLINE_RECOMPRESSED_BYTES } else { INLINE_EXPANDED_BYTES };
            match batch::validate(bytes, &Rules { expanded_size_max, ..rules.clone() }) {
                Err(Invalid::Malformed(Malformed::Expands(_))) => {}
                outcome => return outcome,
            }
        }
        let elsewhere = |rules: Rules, permit| {
            let bytes = bytes.clone();
            let job = tokio::task::spawn_blocking(move || (batch::validate(&bytes, &rules), permit).0);
            async { job.await.unwrap_or(Err(Invalid::Shape("the broker is stopping"))) }
        };
        if recompresses {
            match elsewhere(Rules { expanded_size_max: INLINE_EXPANDED_BYTES, ..rules.clone() }, None).await {
                Err(Invalid::Malformed(Malformed::Expands(_))) => {}
                outcome => return outcome,
            }
        }
        elsewhere(rules, self.0.expanding.clone().acquire_owned().await.ok()).await
    }

    /// Returns once the batches are in their shards' mailboxes, behind those of earlier calls.
    /// Their answers come when they are durable.
    pub async fn append(&self, batches: Vec<(LogId, Valid)>) -> Pending<Result<Appended, AppendError>> {
        for (log, _) in &batches {
            self.keep_pace(*log).await;
        }
        self.post_appends(batches, None).await
    }

    pub(super) async fn post_appends(
        &self,
        batches: Vec<(LogId, Valid)>,
        transaction: Option<(Owner, Joining)>,
    ) -> Pending<Result<Appended, AppendError>> {
        let work = move |shard: &Rc<Shard>, batches: Vec<(LogId, Valid)>, reply: oneshot::Sender<_>| {
            let outcomes = shard.append_many(batches, transaction);
            shard.after_commit(move || drop(reply.send(outcomes)));
        };
        self.scatter(batches, |(log, _)| *log, work).await
    }

    /// Waits while the disk is behind at a log's shard.
    pub(super) async fn keep_pace(&self, log: LogId) {
        let link = &self.0.shared.links[self.owner(log)];
        while link.throttled.load(Ordering::Acquire) {
            let lifted = link.unthrottled.notified();
            if link.throttled.load(Ordering::Acquire) {
                lifted.await;
            }
        }
    }

    /// Reads durable records, about `max_bytes` of them in all: each shard gives its first batch whole.
    /// `watch` is told of whatever is committed to these logs afterwards, for as long as it lives.
    pub async fn read(
        &self,
        wants: Vec<Want>,
        max_bytes: u64,
        watch: Option<Arc<Watch>>,
    ) -> Result<Vec<Result<Fetched, ReadError>>, Stopped> {
        let all = wants.len() as u64;
        let work = move |shard: Rc<Shard>, wants: Vec<Want>| async move {
            let share = max_bytes.saturating_mul(wants.len() as u64) / all;
            shard.read_many(wants, share, watch).await
        };
        self.ask(wants, |want| want.log, work).await
    }

    pub async fn status(&self, logs: Vec<LogId>) -> Result<Vec<Result<Status, ReadError>>, Stopped> {
        let work = async |shard: Rc<Shard>, logs: Vec<LogId>| logs.into_iter().map(|log| shard.status(log)).collect();
        self.ask(logs, |log| *log, work).await
    }

    /// Finds a record in each log, or that there is none, among those that a reader with this isolation may have.
    pub async fn seek(
        &self,
        seeks: Vec<(LogId, Seek)>,
        isolation: Isolation,
    ) -> Result<Vec<Result<Option<Located>, ReadError>>, Stopped> {
        let work = move |shard: Rc<Shard>, seeks: Vec<(LogId, Seek)>| async move {
            let mut found = Vec::with_capacity(seeks.len());
            for (log, seek) in seeks {
                found.push(shard.seek(log, seek, isolation).await);
            }
            found
        };
        self.ask(seeks, |(log, _)| *log, work).await
    }

    /// Durably deletes each log's records below an offset, or all of them.
    pub async fn trim(&self, trims: Vec<(LogId, Option<u64>)>) -> Result<Vec<Result<Bounds, ReadError>>, Stopped> {
        let work = |shard: &Rc<Shard>, trims: Vec<(LogId, Option<u64>)>, reply: oneshot::Sender<_>| {
            let outcomes = trims.into_iter().map(|(log, offset)| shard.trim(log, offset)).collect();
            shard.after_commit(move || drop(reply.send(outcomes)));
        };
        self.scatter(trims, |(log, _)| *log, work).await.wait().await
    }
}
