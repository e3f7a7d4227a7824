//! The handle's calls for consumer groups.

use futures_util::future::try_join_all;
use tokio::sync::oneshot;

use super::Engine;
use crate::Stopped;
use crate::catalog::GROUP_LOGS;
use crate::group::{Answer, Request};
use crate::log::LogId;
use crate::shard::group_log;

impl Engine {
    /// Asks the coordinator of the request's group. The answer comes once all that it tells of is durable.
    pub async fn ask_group(&self, request: Request) -> Result<Answer, Stopped> {
        let log = group_log(request.group().expect("the request is about one group"));
        self.ask_coordinator(log, request).await.await.map_err(|_| Stopped)
    }

    /// Asks every coordinator.
    pub async fn ask_all_groups(&self, request: Request) -> Result<Vec<Answer>, Stopped> {
        let mut asked = Vec::new();
        for log in GROUP_LOGS {
            asked.push(self.ask_coordinator(LogId(log), request.clone()).await);
        }
        try_join_all(asked).await.map_err(|_| Stopped)
    }

    pub(super) async fn ask_coordinator(&self, log: LogId, request: Request) -> oneshot::Receiver<Answer> {
        let (asker, answer) = oneshot::channel();
        self.post(self.owner(log), move |shard| shard.ask_coordinator(log, request, asker)).await;
        answer
    }
}
