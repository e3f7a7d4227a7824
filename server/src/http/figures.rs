//! Asks the shards about logs, groups and queues, for the pages, the metrics and the sampler alike.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use millrun_engine::Stopped;
use millrun_engine::access::{Action, Caller, Resource};
use millrun_engine::catalog::Catalog;
use millrun_engine::group::{Answer, Description, Request};
use millrun_engine::log::LogId;
use millrun_engine::queue;
use millrun_engine::routing::{Queue, QueueKind};
use rustc_hash::FxHashMap;

use super::Site;
use super::report::Counts;

/// Enough to hide the trips to the shards, and few enough to leave room in their mailboxes for clients.
const ASKED_AT_ONCE: usize = 128;

/// Without logs that are damaged, or have just been deleted.
pub(super) type Statuses = FxHashMap<LogId, millrun_engine::Status>;

/// A queue that cannot be read has no status.
pub(super) type Inspected = (Arc<Queue>, Option<queue::Status>);

impl Site {
    pub(super) async fn statuses(&self, logs: Vec<LogId>) -> Result<Statuses, Stopped> {
        let statuses = self.engine().status(logs.clone()).await?;
        Ok(logs.into_iter().zip(statuses).filter_map(|(log, status)| Some((log, status.ok()?))).collect())
    }

    /// In order of name.
    pub(super) async fn groups(&self) -> Result<Vec<Description>, Stopped> {
        let answers = self.engine().ask_all_groups(Request::DescribeAll).await?;
        let mut groups = Vec::from_iter(answers.into_iter().flat_map(|answer| match answer {
            Answer::Descriptions(groups) => groups,
            other => unreachable!("the coordinator answered a different request: {other:?}"),
        }));
        groups.sort_unstable_by(|a, b| a.summary.group.cmp(&b.summary.group));
        Ok(groups)
    }

    /// In the order given, less those that have just been deleted.
    pub(super) async fn inspect(&self, queues: Vec<Arc<Queue>>, with_oldest: bool) -> Result<Vec<Inspected>, Stopped> {
        let ask = move |queue: Arc<Queue>| async move {
            let answer = self.engine().inspect_queue(queue.id, with_oldest).await?;
            Ok((answer != Err(queue::Refusal::NotFound)).then_some((queue, answer.ok())))
        };
        let asks = Vec::from_iter(queues.into_iter().map(ask));
        let answers: Vec<_> = stream::iter(asks).buffered(ASKED_AT_ONCE).try_collect().await?;
        Ok(answers.into_iter().flatten().collect())
    }

    /// Every partition and every queue. A stream is among the topics, and so not among the queues.
    pub(super) async fn survey(&self, catalog: &Catalog) -> Result<(Statuses, Vec<Inspected>), Stopped> {
        let logs = catalog.topics().flat_map(|topic| topic.logs.clone()).collect();
        let queues = catalog.topology.queues().filter(|queue| queue.kind != QueueKind::Stream).cloned().collect();
        Ok((self.statuses(logs).await?, self.inspect(queues, false).await?))
    }
}

pub(super) fn seen<'a>(caller: &Caller, queues: impl Iterator<Item = &'a Arc<Queue>>) -> Vec<Arc<Queue>> {
    queues.filter(|queue| caller.may(Action::See, Resource::queue(queue))).cloned().collect()
}

pub(super) fn depth(status: queue::Status) -> u64 {
    status.ready + status.unacknowledged
}

impl Counts {
    pub(super) fn total(queues: &[Inspected]) -> Self {
        queues.iter().filter_map(|(_, status)| *status).fold(Self::default(), Self::with)
    }

    pub(super) fn with(self, status: queue::Status) -> Self {
        Self {
            messages: self.messages + depth(status),
            messages_ready: self.messages_ready + status.ready,
            messages_unacknowledged: self.messages_unacknowledged + status.unacknowledged,
            message_bytes: self.message_bytes + status.bytes,
            consumers: self.consumers + u64::from(status.consumers),
        }
    }
}
