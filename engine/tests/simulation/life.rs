//! One life of the engine, from start-up to its end.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use millrun_engine::clock::Clock;
use millrun_engine::disk::sim::Machine;
use millrun_engine::{Engine, Error, Settings, Tuning, txn};

use crate::common::{EPOCH_MS, simulate};
use crate::model::Model;
use crate::{Verdict, audit, feeds, work};

/// Each comes before the given step, or when the work is done if that is sooner.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    PowerCut(u64),
    Kill(u64),
    /// A write or sync fails; the engine must notice. The power goes afterwards, or just the process.
    DiskError(u64),
    /// The disk fills up, and is later given room again.
    Squeeze(u64),
    Stop,
}

pub struct World {
    pub machine: Machine,
    pub crashes: u64,
    pub has_queues: bool,
    /// Then they are all the work there is.
    pub has_feeds: bool,
    model: Rc<RefCell<Model>>,
    dice: fastrand::Rng,
    now_ms: i64,
}

/// What the tasks of one life share.
#[derive(Clone)]
pub struct Life {
    pub engine: Engine,
    pub machine: Machine,
    pub model: Rc<RefCell<Model>>,
    pub now_ms: i64,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let dice = fastrand::Rng::with_seed(seed).fork();
        Self {
            machine: Machine::new(seed),
            crashes: 0,
            has_queues: false,
            has_feeds: false,
            model: Rc::default(),
            dice,
            now_ms: EPOCH_MS,
        }
    }

    pub fn use_transactions(&mut self) {
        self.model.borrow_mut().transactions = Some(Default::default());
    }

    pub fn acknowledged(&self) -> u64 {
        self.model.borrow().acknowledged
    }

    pub fn any_ending(&mut self) -> Ending {
        let longest = if self.has_queues || self.model.borrow().transactions.is_some() { 500 } else { 300 };
        let reach = self.dice.choice([40, 150, if self.has_feeds { 900 } else { longest }]).unwrap();
        let step = self.dice.u64(..reach);
        match self.dice.u8(..10) {
            0..5 => Ending::PowerCut(step),
            5..7 => Ending::Kill(step),
            7..9 => Ending::DiskError(step),
            _ => Ending::Squeeze(step * 4),
        }
    }

    /// True if the ending came before the work was done.
    pub fn live(&mut self, ending: Ending) -> Verdict<bool> {
        self.machine.set_faults(|faults| match ending {
            Ending::PowerCut(step) | Ending::Kill(step) | Ending::Squeeze(step) => faults.cut_at_step = Some(step),
            Ending::DiskError(step) => faults.error_at_step = Some(step),
            Ending::Stop => {}
        });
        let (machine, dice, has_queues) = (self.machine.clone(), self.dice.fork(), self.has_queues);
        let (has_feeds, squeeze) = (self.has_feeds, matches!(ending, Ending::Squeeze(_)));
        let outcome = self.run(async |started| {
            let life = started.map_err(|error| error.to_string())?;
            if has_feeds {
                feeds::run(&life, dice, squeeze).await?;
            } else {
                audit::everything(&life).await?;
                work::run(&life, dice, squeeze, has_queues).await?;
            }
            if ending == Ending::Stop { life.engine.stop().await.map_err(|error| error.to_string()) } else { Ok(()) }
        });
        // Once the machine has failed, so may any call. But nothing excuses a wrong answer, and those were fatal.
        let struck = machine.is_off() || (matches!(ending, Ending::DiskError(_)) && !machine.error_is_pending());
        match ending {
            Ending::Kill(_) | Ending::Stop => machine.restart_process(),
            Ending::DiskError(_) if self.dice.bool() => machine.restart_process(),
            _ => machine.restart(),
        }
        machine.set_faults(|faults| faults.capacity_bytes = None);
        self.crashes += u64::from(ending != Ending::Stop);
        match outcome {
            Err(fault) if !(struck && is_outage(&fault)) => Err(format!("{ending:?}: {fault}")),
            _ => Ok(struck),
        }
    }

    /// Starts without faults and checks everything.
    pub fn inspect(&mut self) -> Verdict {
        let has_feeds = self.has_feeds;
        self.run(async |started| {
            let life = started.map_err(|error| error.to_string())?;
            if has_feeds {
                return feeds::audit(&life).await;
            }
            audit::everything(&life).await?;
            if life.model.borrow().transactions.is_some() {
                crate::transactions::finish(&life).await?;
            }
            audit::no_stray_files(&life).await
        })
    }

    pub fn flip_a_bit(&mut self) {
        let files = self.machine.files().into_iter().filter(|(_, length)| *length > 0).collect::<Vec<_>>();
        let (path, length) = self.dice.choice(files).unwrap();
        // Headers are a small part of a file and the likeliest to go unchecked, so they get more than their share.
        let position = if self.dice.bool() {
            self.dice.u64(..length)
        } else {
            (self.dice.u64(..length) & !4095 | self.dice.u64(..64)).min(length - 1)
        };
        self.machine.flip_bit(&path, position, self.dice.u8(..8));
    }

    /// Cuts a journal file short, as a careless copy or a faulty file system might.
    pub fn cut_a_journal(&mut self) {
        let journals =
            self.machine.files().into_iter().filter(|(path, _)| path.extension().is_some_and(|it| it == "journal"));
        let (path, length) = self.dice.choice(journals.collect::<Vec<_>>()).unwrap();
        let file = self.machine.volume().open(&path, millrun_engine::disk::Access::Write).unwrap();
        file.set_length(self.dice.u64(..=length / 2)).unwrap();
    }

    /// True if the engine reported damage. It may do that, or give right answers, and nothing else.
    pub fn inspect_damaged(&mut self) -> Verdict<bool> {
        self.run(async |started| match started {
            Err(Error::Damaged(_) | Error::Journal { .. } | Error::Unreadable { .. }) => Ok(true),
            started => match audit::everything(&started.map_err(|error| error.to_string())?).await {
                Err(fault) if fault.starts_with(audit::REPORTED) => Ok(true),
                verdict => verdict.map(|()| false),
            },
        })
    }

    fn run<T>(&mut self, body: impl AsyncFnOnce(Result<Life, Error>) -> Verdict<T>) -> Verdict<T> {
        self.now_ms += 3_600_000;
        let (settings, seed, now_ms) = (self.any_settings(), self.dice.u64(..), self.now_ms);
        simulate(async {
            let life = async {
                let engine = Engine::simulate(settings, &self.machine, Clock::starting_at(now_ms), seed).await;
                body(engine.map(|engine| Life {
                    engine,
                    machine: self.machine.clone(),
                    model: self.model.clone(),
                    now_ms,
                }))
                .await
            };
            tokio::time::timeout(Duration::from_secs(600), life).await.unwrap_or(Err("the engine hung".into()))
        })
    }

    fn any_settings(&mut self) -> Settings {
        let dice = &mut self.dice;
        let mut any = |choices: [u64; 3]| dice.choice(choices).unwrap();
        let tuning = Tuning {
            compaction_keys_bytes_max: 400,
            compaction_slice_bytes: 1500,
            direct_bytes: any([4096, 8192, 1 << 20]),
            write_bytes: any([4096, 16 << 10, 1 << 20]),
            preallocate_bytes_max: any([0, 32 << 10, 1 << 20]),
            checkpoint_bytes_max: any([16 << 10, 64 << 10, 1 << 20]),
            cache_bytes_max: any([0, 16 << 10, 1 << 20]),
            snapshot_bytes: any([100, 1000, 1 << 20]),
            reserve_bytes: 128 << 10,
            idle: Duration::from_millis(any([30, 200, 10_000])),
            tick: Duration::from_millis(any([20, 50, 200])),
        };
        // Lives are an hour apart, and a transaction should be able to span them.
        let transactions = txn::Settings { timeout_max: Duration::MAX, ..txn::Settings::default() };
        let memory_bytes = if self.has_feeds { any([1 << 20, 8 << 20, 1 << 30]) } else { 1 << 30 };
        let cores = (0..self.dice.usize(1..=4)).collect();
        Settings { cores, memory_bytes, tuning, transactions, ..Settings::new("/data") }
    }
}

pub fn is_outage(fault: &str) -> bool {
    ["the power is off", "Input/output error", "the broker is stopping", "queue cannot be read"]
        .iter()
        .any(|sign| fault.contains(sign))
}
