//! Kills the real binary under load, again and again on one data directory, and checks after each restart that
//! nothing acknowledged or served was lost, duplicated or reordered.
//!
//! | Variable | Effect |
//! |---|---|
//! | `MILLRUN_ROUNDS` | How many kills under load. |
//! | `MILLRUN_SEED` | Other settings and traffic. Where a kill lands is up to the machine. |
//! | `MILLRUN_BINARY` | The program to test, such as a release build. |
//! | `MILLRUN_LOSE_CACHE=1` | Each kill also loses the page cache. Needs root and a loop device. |

mod broker;
mod clients;
#[path = "../common/mod.rs"]
mod common;
mod disk;
mod ledger;

use std::time::{Duration, Instant};

use broker::Broker;
use clients::{Committer, PARTITIONS, Writer, audit, follow, trim};
use disk::Disk;
use futures_util::future::join_all;
use ledger::Ledger;
use millrun::client::{self, Connection, Topic};

const TOPIC: &str = "crash";
const WRITERS: u64 = 4;
/// A round's load ends at the first of these, which keeps the data small.
const ROUND_BYTES_MAX: u64 = 24 << 20;
const ROUND_TIME_MAX: Duration = Duration::from_millis(400);

struct Trial {
    dice: fastrand::Rng,
    ledger: Ledger,
    writers: Vec<Writer>,
    committer: Committer,
}

#[tokio::test]
async fn kills_under_load_lose_duplicate_and_reorder_nothing() {
    let number = |name, default| std::env::var(name).map_or(default, |text| text.parse::<u64>().expect(name));
    let (rounds, mut dice) = (number("MILLRUN_ROUNDS", 6), fastrand::Rng::with_seed(number("MILLRUN_SEED", 0)));
    let mut disk = Disk::new(number("MILLRUN_LOSE_CACHE", 0) != 0);
    let mut broker = Broker::spawn(&disk, &mut dice);
    let (mut address, mut start_up) = broker.ready();
    let mut trial = Trial::begin(&address, dice.fork()).await.unwrap();
    let (mut resent, mut early_kills, mut loaded_rounds) = (0, 0, 0);

    for round in 1..=rounds {
        disk.plant_control();
        let before = trial.ledger.bytes();
        trial.load_and_kill(&address, broker).await;
        loaded_rounds += u64::from(trial.ledger.bytes() > before);
        disk.crash();
        resent += trial.writers.iter().map(Writer::unanswered).sum::<usize>();
        while dice.u8(..3) == 0 {
            let doomed = Broker::spawn(&disk, &mut dice);
            disk.plant_control();
            std::thread::sleep(start_up.mul_f64(dice.f64()));
            doomed.kill();
            disk.crash();
            early_kills += 1;
        }
        broker = Broker::spawn(&disk, &mut dice);
        (address, start_up) = broker.ready();
        // Otherwise the next kill may land among the resends.
        if dice.u8(..4) > 0 || round == rounds {
            trial.check(&address).await.unwrap_or_else(|error| panic!("round {round}: {error}"));
        }
    }
    broker.kill();
    println!("{rounds} kills under load, {early_kills} in start-up; {resent} requests resent; {}", trial.ledger);
    assert!(loaded_rounds > 0, "every kill came before the first acknowledgement");
}

impl Trial {
    async fn begin(address: &str, mut dice: fastrand::Rng) -> client::Result<Self> {
        let configs = [("segment.bytes".into(), (2 << 20).to_string())];
        Connection::open(address).await?.create_topic(TOPIC, PARTITIONS as i32, &configs).await?;
        let mut writers = Vec::new();
        for _ in 0..WRITERS {
            writers.push(Writer::new(address, dice.fork()).await?);
        }
        Ok(Self { dice, ledger: Ledger::default(), writers, committer: Committer::default() })
    }

    async fn load_and_kill(&mut self, address: &str, broker: Broker) {
        let (topic, ledger) = (topic(address).await.unwrap(), &self.ledger);
        let large_share = self.dice.choice([0.0, 0.05, 0.5]).unwrap();
        let (bytes, time) =
            (ledger.bytes() + self.dice.u64(..ROUND_BYTES_MAX), ROUND_TIME_MAX.mul_f64(self.dice.f64()));
        let killed = std::cell::Cell::new(false);
        let kill = async {
            let began = Instant::now();
            while ledger.bytes() < bytes && began.elapsed() < time {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            broker.kill();
            killed.set(true);
        };
        let ended = |outcome: client::Result<()>| match outcome {
            Err(client::Error::Lost { .. } | client::Error::Unreachable { .. }) if killed.get() => {}
            other => panic!("a client ended with {other:?}"),
        };
        let write = async |writer: &mut Writer| ended(writer.run(address, ledger, Some(large_share)).await);
        tokio::join!(
            kill,
            join_all(self.writers.iter_mut().map(write)),
            async { ended(self.committer.run(address).await) },
            async { ended(follow(&topic, ledger).await) },
        );
    }

    async fn check(&mut self, address: &str) -> client::Result<()> {
        self.committer.check(address).await?;
        for writer in &mut self.writers {
            writer.run(address, &self.ledger, None).await?;
        }
        audit(&topic(address).await?, &self.ledger).await?;
        trim(address, &self.ledger).await
    }
}

async fn topic(address: &str) -> client::Result<Topic> {
    Connection::open(address).await?.topic(TOPIC).await
}
