//! Start-up. A clean stop and a crash take the same path.
//!
//! The last run's journals are read, each log is recovered by its new owner, and every shard checkpoints into a new
//! journal. Replacing the manifest then retires all the old journals in one durable step. Until that step nothing
//! that they describe has been lost, so a crash during recovery only means recovering again.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use super::{BACKGROUND_FILES, Shard, Slot, in_parallel};
use crate::catalog::{CATALOG_LOG, FIRST_TOPIC_LOG, GROUP_LOGS, TRANSACTION_LOGS, TopicConfig, fresh_id};
use crate::directory::Manifest;
use crate::disk::File;
use crate::journal::{Remains, Replay, Writer};
use crate::log::{Log, LogId, Outline};
use crate::{Engine, Error, routing};

type Share = Vec<(LogId, Arc<TopicConfig>, Option<Remains>)>;

impl Shard {
    /// Runs on the catalog's owner. Returns the directory's lock.
    pub async fn recover_all(self: Rc<Self>, engine: Engine) -> Result<File, Error> {
        let cluster = fresh_id(&mut fastrand::Rng::with_seed(self.shared.draw("cluster", 0)));
        let shared = self.shared.clone();
        let job = self.disk.run(move |volume| {
            let directory = &shared.directory;
            let (lock, last) = directory.open(volume, Manifest { cluster, run: 0, shards: 0, salt: 0 })?;
            let replay = Replay::read(volume, directory, &last)?;
            shared.spare.clear(volume)?;
            Ok::<_, Error>((lock, last, replay, directory.list_logs(volume)?))
        });
        let (lock, last, mut replay, on_disk) = job.await?;

        let slot = self.recover_log(CATALOG_LOG, TopicConfig::internal(), replay.logs.remove(&CATALOG_LOG)).await?;
        let catalog = self.open_catalog(slot, last.cluster).await?;
        if let Some(&log) = on_disk.iter().chain(replay.logs.keys()).find(|log| log.family() >= catalog.used_logs().end)
        {
            return Err(Error::Unreadable {
                path: self.shared.directory.log(log),
                what: "the catalog has never heard of this log",
            });
        }
        self.shared.publish(catalog);

        let run = Manifest {
            run: last.run + 1,
            shards: self.shared.links.len() as u32,
            salt: self.shared.draw("salt", last.run),
            ..last
        };
        let mut started = Vec::new();
        for (index, share) in self.share_out(replay.logs).into_iter().enumerate() {
            let run = run.clone();
            started.push(engine.begin(index, move |shard| shard.recover_share(share, run)).await);
        }
        for shard in started {
            shard.await??;
        }

        let directory = self.shared.directory.clone();
        let job = self.disk.run(move |volume| {
            directory.write_manifest(volume, &run)?;
            directory.remove_other_journals(volume, &run)
        });
        job.await?;
        // Every queue exists before any acts, since one may have dead letters for another.
        let handle = engine.clone();
        engine.on_all(|shard| async move { shard.restore_queues(handle) }).await?;
        engine.change_topology(routing::Change::DropTransient).await?.expect("dropping cannot be refused");
        engine.on_all(|shard| shard.start_serving()).await?;
        if !self.shared.settings.is_passive {
            Self::resume_transactions(&engine).await?;
        }
        self.shared.failure.get().cloned().map_or(Ok(lock), Err)
    }

    fn share_out(&self, mut remains: BTreeMap<LogId, Remains>) -> Vec<Share> {
        let (catalog, internal) = (self.shared.catalog(), TopicConfig::internal());
        let partitions = catalog.topics().flat_map(|topic| topic.logs.iter().map(|&log| (log, &topic.config)));
        let is_live = |log: &LogId| log.queue().is_some_and(|(queue, _)| catalog.topology.queue(queue).is_some());
        let levels: Vec<_> = remains.keys().copied().filter(is_live).collect();
        let mut shares = vec![Share::new(); self.shared.links.len()];
        for (log, config) in
            GROUP_LOGS.chain(TRANSACTION_LOGS).map(LogId).chain(levels).map(|log| (log, &internal)).chain(partitions)
        {
            shares[self.shared.owner(log)].push((log, config.clone(), remains.remove(&log)));
        }
        shares
    }

    async fn recover_share(self: Rc<Self>, share: Share, run: Manifest) -> Result<(), Error> {
        let shard = self.clone();
        let recover = move |(log, config, remains)| {
            let shard = shard.clone();
            async move {
                let slot = shard.recover_log(log, config, remains).await?;
                if GROUP_LOGS.contains(&log.0) {
                    shard.open_coordinator(slot).await
                } else if TRANSACTION_LOGS.contains(&log.0) {
                    shard.open_transactions(slot).await
                } else {
                    Ok(())
                }
            }
        };
        in_parallel(share, BACKGROUND_FILES, recover).await?;

        self.start_committing(
            Writer::create(self.disk.clone(), &self.shared.directory, &run, self.index as u32).await?,
        );
        self.clone().checkpoint().await?;
        // The images are about to be the only record of these logs, so their frame must never pass for a torn one.
        Ok(self.seal().await?)
    }

    async fn recover_log(
        &self,
        id: LogId,
        config: Arc<TopicConfig>,
        remains: Option<Remains>,
    ) -> Result<Rc<Slot>, Error> {
        let slot = match remains {
            None => Slot::new(Log::empty(id, config), None),
            Some(remains) => {
                let (directory, now_ms) = (self.shared.directory.clone(), self.shared.clock.wall());
                let job =
                    self.disk.run(move |volume| (Outline::recover(volume, &directory, id, &remains, now_ms), remains));
                match job.await {
                    (Ok(outline), _) => Slot::new(Log::restore(outline, config), None),
                    (Err(error @ (Error::Damaged(_) | Error::Unreadable { .. })), remains)
                        if id.0 >= FIRST_TOPIC_LOG =>
                    {
                        tracing::error!("{error} The partition is offline; the others are not affected.");
                        Slot::new(Log::empty(id, config), Some(remains.detached()))
                    }
                    (Err(error), _) => return Err(error),
                }
            }
        };
        self.logs.borrow_mut().insert(id, slot.clone());
        Ok(slot)
    }

    async fn start_serving(self: Rc<Self>) {
        // Without a first look it would refuse every producer, and blame a full disk.
        if let Err(error) = self.measure_space().await {
            self.fail(error);
        }
        if self.shared.settings.is_passive {
            return;
        }
        self.start_upkeep();
        self.start_coordinators();
        self.start_queues();
    }
}
