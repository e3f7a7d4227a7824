//! One life of the broker, on settings that change from life to life. Dropping it ends the process.

use std::io::{BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use crate::disk::Disk;

pub struct Broker {
    child: Child,
    spawned: Instant,
}

impl Broker {
    pub fn spawn(disk: &Disk, dice: &mut fastrand::Rng) -> Self {
        let binary = std::env::var_os("MILLRUN_BINARY").unwrap_or_else(|| env!("CARGO_BIN_EXE_millrun").into());
        let usable = millrun_engine::Settings::new("").cores;
        let cores: Vec<_> = usable[..dice.usize(1..=usable.len().min(4))].iter().map(usize::to_string).collect();
        let mut command = Command::new(binary);
        // So little memory makes a checkpoint every few megabytes.
        command.args(["serve", "--json", "--kafka=127.0.0.1:0", "--http=127.0.0.1:0", "--memory=32MiB"]);
        command.args([
            "--amqp=127.0.0.1:0",
            "--cores",
            &cores.join(","),
            "--io",
            if dice.bool() { "auto" } else { "threads" },
        ]);
        command.arg("--data-dir").arg(disk.data()).stdout(Stdio::piped());
        Self { child: command.spawn().expect("the broker's binary runs"), spawned: Instant::now() }
    }

    /// Its Kafka address, and how long it took to start.
    pub fn ready(&mut self) -> (String, Duration) {
        let mut line = String::new();
        BufReader::new(self.child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        let ready: serde_json::Value = serde_json::from_str(&line).expect("the broker starts");
        (ready["kafka"].as_str().unwrap().into(), self.spawned.elapsed())
    }

    pub fn kill(mut self) {
        self.child.kill().unwrap();
        let status = self.child.wait().unwrap();
        assert_eq!(status.signal(), Some(9), "the broker had ended by itself, with {status}");
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
