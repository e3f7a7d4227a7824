//! One life of the broker, on settings that change from life to life. Dropping it ends the process.

use std::os::unix::process::ExitStatusExt;
use std::time::{Duration, Instant};

use crate::common::{Running, SERVE, millrun};
use crate::disk::Disk;

pub struct Broker {
    process: Running,
    spawned: Instant,
}

impl Broker {
    pub fn spawn(disk: &Disk, dice: &mut fastrand::Rng) -> Self {
        let usable = millrun_engine::Settings::new("").cores;
        let cores: Vec<_> = usable[..dice.usize(1..=usable.len().min(4))].iter().map(usize::to_string).collect();
        let io = if dice.bool() { "auto" } else { "threads" };
        // So little memory makes a checkpoint every few megabytes.
        let mut command = millrun(&format!("{SERVE} --memory 32MiB --cores {} --io {io} --data-dir", cores.join(",")));
        let process = Running(command.arg(disk.data()).spawn().expect("the broker's binary runs"));
        Self { process, spawned: Instant::now() }
    }

    /// Its Kafka address, and how long it took to start.
    pub fn ready(&mut self) -> (String, Duration) {
        let ready = self.process.ready().expect("the broker starts");
        (ready["kafka"].as_str().unwrap().into(), self.spawned.elapsed())
    }

    pub fn kill(mut self) {
        self.process.0.kill().unwrap();
        let status = self.process.0.wait().unwrap();
        assert_eq!(status.signal(), Some(9), "the broker had ended by itself, with {status}");
    }
}
