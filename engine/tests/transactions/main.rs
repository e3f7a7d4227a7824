//! Transactions, through the real engine on a simulated machine. The simulation has the crashes.

#[path = "../common/mod.rs"]
mod common;
mod epochs;
mod storage;

use std::time::Duration;

use millrun_engine::batch::{Builder, Producer, batches};
use millrun_engine::clock::Clock;
use millrun_engine::disk::sim::Machine;
use millrun_engine::log::{Isolation, LogId};
use millrun_engine::txn::{Joining, Marker, Outcome, Owner, Refusal};
use millrun_engine::{Engine, Settings, Want};

use crate::common::{EPOCH_MS, bounds, create, simulate};

const TIMEOUT: Duration = Duration::from_secs(600);

/// A topic of two partitions, with ten records of 1,000 bytes to a segment.
struct Broker {
    engine: Engine,
    logs: Vec<LogId>,
}

/// Runs until `life` ends, and then cuts the power.
fn live<T>(machine: &Machine, configs: &[(&str, &str)], life: impl AsyncFnOnce(&Broker) -> T) -> T {
    let outcome = simulate(async {
        let mut settings = Settings { cores: vec![0, 1], ..Settings::new("/data") };
        (settings.tuning.direct_bytes, settings.tuning.write_bytes) = (4096, 4096);
        let engine = Engine::simulate(settings, machine, Clock::starting_at(EPOCH_MS), machine.steps()).await.unwrap();
        let configs = [("internal.segment.bytes", "11000")].iter().chain(configs);
        engine.change_topics(vec![create("t", 2, configs)], false).await.unwrap();
        life(&Broker { logs: engine.catalog().topic("t").unwrap().logs.clone(), engine }).await
    });
    machine.restart();
    outcome
}

impl Broker {
    async fn init(&self, id: &str) -> Owner {
        self.engine.init_transactions(id.into(), TIMEOUT, None).await.unwrap()
    }

    /// Writes each `KEY=VALUE` as a batch, padded to 1,000 bytes. They are the owner's first in the partition.
    async fn write(&self, id: &str, owner: Owner, partition: usize, pairs: &[&str]) {
        for (sequence, pair) in (0..).zip(pairs) {
            let (mut builder, value) = (Builder::default(), format!("{pair:1000}"));
            builder.push(EPOCH_MS, pair.split('=').next().map(str::as_bytes), Some(value.as_bytes()), &[]);
            let batch = builder.finish_transactional(Producer { id: owner.id, epoch: owner.epoch, sequence });
            let batches = vec![(self.logs[partition], batch)];
            let pending = self.engine.append_in_transaction(id.into(), owner, Joining::Implied, batches).await;
            pending.unwrap().wait().await.unwrap().remove(0).unwrap();
        }
    }

    async fn end(&self, id: &str, owner: Owner, outcome: Outcome) -> Result<Owner, Refusal> {
        self.engine.end_transaction(id.into(), Marker { owner, outcome }, true).await
    }

    async fn transact(&self, id: &str, pairs: &[&str], outcome: Outcome) {
        let owner = self.init(id).await;
        self.write(id, owner, 0, pairs).await;
        self.end(id, owner, outcome).await.unwrap();
    }

    /// Every record, with a marker as its outcome's name; or, if `Committed`, what an application would get.
    async fn read(&self, partition: usize, isolation: Isolation) -> Vec<String> {
        let (log, mut found) = (self.logs[partition], Vec::new());
        let mut offset = bounds(&self.engine, log).await.start;
        loop {
            let want = Want { log, offset, max_bytes: 1 << 20, isolation };
            let fetched = self.engine.read(vec![want], 1 << 20, None).await.unwrap().remove(0).unwrap();
            let (aborts, bytes) = (fetched.aborts.clone(), fetched.into_bytes());
            if bytes.is_empty() {
                return found;
            }
            for batch in batches(&bytes).map(Result::unwrap) {
                offset = batch.header.end_offset();
                match batch.marker() {
                    _ if isolation == Isolation::Committed && aborts.hide(&batch.header) => {}
                    Some(marker) => found.push(format!("{:?}", marker.outcome)),
                    None => found.extend(
                        batch
                            .records(&mut Vec::new())
                            .unwrap()
                            .map(|record| str::from_utf8(record.unwrap().value.unwrap()).unwrap().trim().to_owned()),
                    ),
                }
            }
        }
    }
}
