//! Queues in a data directory: a row for each, over the logs of all its priority levels.

use anyhow::anyhow;
use millrun_engine::log::LogId;
use millrun_engine::offline::Survey;
use millrun_engine::routing::{DEFAULT_VHOST, QueueId, QueueKind};
use rustc_hash::FxHashMap;

use super::lines::{Line, QueueTotals};
use super::partition::{Part, Reading};
use super::{Dump, Name};
use crate::failure::Result;
use crate::table::escape;

impl Dump {
    /// Those that `--queue` and `--vhost` choose. A stream is shown as the topic that it is.
    pub(super) fn queues(&mut self, survey: &Survey) -> Result<()> {
        let topology = &survey.catalog.topology;
        let vhost = self.args.vhost.as_deref().or(self.args.queue.as_ref().map(|_| DEFAULT_VHOST));
        if let Some(vhost) = vhost.filter(|vhost| topology.vhost(vhost).is_none()) {
            return Err(anyhow!("there is no virtual host '{}'", escape(vhost.as_bytes())).into());
        }
        let vhosts = topology.vhosts().filter(|other| vhost.is_none_or(|vhost| *other.name == *vhost));
        let mut queues = Vec::from_iter(vhosts.flat_map(|vhost| vhost.queues()));
        if let Some(name) = &self.args.queue {
            queues.retain(|queue| *queue.name == **name);
            let name = escape(name.as_bytes());
            match queues.first().map(|queue| queue.kind) {
                None => return Err(anyhow!("there is no queue '{name}'").into()),
                Some(QueueKind::Stream) => return Err(anyhow!("'{name}' is a stream; show it with --topic").into()),
                Some(_) => {}
            }
        }
        let mut logs = FxHashMap::<QueueId, Vec<LogId>>::default();
        // The highest priority first, as a consumer would get them.
        for &log in survey.queue_logs.iter().rev() {
            logs.entry(QueueId(log.family())).or_default().push(log);
        }
        for queue in queues.into_iter().filter(|queue| queue.kind != QueueKind::Stream) {
            let logs = logs.remove(&queue.id).unwrap_or_default();
            self.queue(survey, &Name::of_queue(queue), &logs, self.args.records)?;
        }
        Ok(())
    }

    pub(super) fn queue(&mut self, survey: &Survey, name: &Name, logs: &[LogId], lists: bool) -> Result<()> {
        let mut sum = QueueTotals::default();
        for &id in logs {
            let (log, name) = (self.open(survey, id)?, Name::of_level(survey, id));
            let parts: Vec<_> = log.segments.iter().map(|segment| Part::Known(segment, &survey.directory)).collect();
            let reading = Reading::new(&self.args, &name, log.bounds.start..log.bounds.end, lists);
            let totals = self.read(&parts, reading.of_queue(&log.ledger))?;
            sum.unsettled += log.unsettled();
            sum.unsettled_bytes += log.ledger.bytes;
            sum.bytes += totals.bytes;
            sum.segments += totals.segments;
        }
        self.printer.print(&Line::Queue { name, totals: &sum })
    }
}
