//! Transactions, through the real engine on a simulated machine. The simulation has the crashes.

mod epochs;
mod storage;

use std::time::Duration;

use millrun_engine::batch::{Builder, Producer, batches};
use millrun_engine::catalog::Change;
use millrun_engine::clock::Clock;
use millrun_engine::disk::sim::Machine;
use millrun_engine::log::{Isolation, LogId};
use millrun_engine::txn::{Joining, Marker, Outcome, Owner, Refusal};
use millrun_engine::{Engine, Settings, Want};

const NOW_MS: i64 = 1_800_000_000_000;
const TIMEOUT: Duration = Duration::from_secs(600);

/// A topic of two partitions, with ten records of 1,000 bytes to a segment.
struct Broker {
    engine: Engine,
    logs: Vec<LogId>,
}

/// Runs until `life` ends, and then cuts the power.
fn live<T>(machine: &Machine, configs: &[(&str, &str)], life: impl AsyncFnOnce(&Broker) -> T) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let outcome = tokio::task::LocalSet::new().block_on(&runtime, async {
        let mut settings = Settings { cores: vec![0, 1], ..Settings::new("/data") };
        (settings.tuning.direct_bytes, settings.tuning.write_bytes) = (4096, 4096);
        let engine = Engine::simulate(settings, machine, Clock::starting_at(NOW_MS), machine.steps()).await.unwrap();
        let configs = [("internal.segment.bytes", "11000")].iter().chain(configs);
        let overrides = configs.map(|&(name, value)| (name.into(), value.into())).collect();
        let create = Change::Create { name: "t".into(), partitions: Some(2), overrides };
        engine.change_topics(vec![create], false).await.unwrap();
        life(&Broker { logs: engine.catalog().topic("t").unwrap().logs.clone(), engine }).await
    });
    machine.restart();
    outcome
}

async fn pass_seconds(seconds: u64) {
    tokio::time::sleep(Duration::from_secs(seconds)).await;
}

impl Broker {
    async fn init(&self, id: &str) -> Owner {
        self.engine.init_transactions(id.into(), TIMEOUT, None).await.unwrap()
    }

    /// Writes each `KEY=VALUE` as a batch, padded to 1,000 bytes. They are the owner's first in the partition.
    async fn write(&self, id: &str, owner: Owner, partition: usize, pairs: &[&str]) {
        for (sequence, pair) in (0..).zip(pairs) {
            let (mut builder, value) = (Builder::default(), format!("{pair:1000}"));
            builder.push(NOW_MS, pair.split('=').next().map(str::as_bytes), Some(value.as_bytes()), &[]);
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
        let mut offset = self.engine.status(vec![log]).await.unwrap().remove(0).unwrap().bounds.start;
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
