//! A real `millrun serve` on a temporary directory, and the few requests that these tests make of it.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;

use millrun::client::{self, Connection, LATEST, Outgoing, Reader, acknowledged};
use millrun_engine::batch::{Builder, Codec};
use tempfile::TempDir;

use crate::common::{Running, SERVE, directory, millrun};

pub const TOPIC: &str = "t";

/// Runs in the child, between fork and exec, so it may only make system calls.
pub type Confine = fn() -> std::io::Result<()>;

pub struct Broker {
    process: Running,
    home: TempDir,
    flags: Vec<&'static str>,
    confine: Confine,
    pub address: String,
    pub io: String,
}

impl Broker {
    pub fn start(flags: &[&'static str], confine: Confine) -> Self {
        let home = directory();
        let (process, address, io) = launch(&home, flags, confine);
        Self { process, home, flags: flags.to_vec(), confine, address, io }
    }

    pub fn kill_and_restart(&mut self) {
        self.process.0.kill().and(self.process.0.wait()).unwrap();
        (self.process, self.address, self.io) = launch(&self.home, &self.flags, self.confine);
    }

    pub fn data(&self) -> PathBuf {
        self.home.path().join("data")
    }

    /// What this run has written to standard error.
    pub fn log(&self) -> String {
        std::fs::read_to_string(self.home.path().join("log")).unwrap()
    }

    /// A line of `/proc/PID/status`, such as `VmHWM` for the peak resident size.
    pub fn mebibytes(&self, field: &str) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.process.0.id())).unwrap();
        let line = status.lines().find(|line| line.starts_with(field)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() >> 10
    }

    pub async fn connect(&self) -> Connection {
        Connection::open(&self.address).await.unwrap()
    }

    pub async fn create(&self, partitions: i32, configs: &[(String, String)]) {
        self.connect().await.create_topic(TOPIC, partitions, configs).await.unwrap();
    }

    /// Reads the whole topic, checks each batch, and counts the records.
    pub async fn count(&self) -> u64 {
        let topic = self.connect().await.topic(TOPIC).await.unwrap();
        let (ends, mut count) = (topic.offsets(LATEST).await.unwrap(), 0);
        let mut reader = Reader::open(TOPIC, &topic.leaders[0], &vec![0; ends.len()]).await.unwrap();
        while !reader.has_reached(&ends) {
            let poll = reader.poll(Some(&ends), |_, batch| {
                count += u64::from(batch.header.count());
                batch.verify().map_err(client::Error::protocol)
            });
            poll.await.unwrap();
        }
        count
    }
}

fn launch(home: &TempDir, flags: &[&str], confine: Confine) -> (Running, String, String) {
    let (core, log) = (millrun_engine::Settings::new("").cores[0], home.path().join("log"));
    let mut command = millrun(&format!("{SERVE} --data-dir data --cores {core}"));
    command.args(flags).current_dir(home).stderr(std::fs::File::create(&log).unwrap());
    // SAFETY: a `Confine` only makes system calls.
    let mut process = Running(unsafe { command.pre_exec(confine) }.spawn().unwrap());
    let ready = process.ready().unwrap_or_else(|| panic!("{:?}", std::fs::read_to_string(log)));
    (process, ready["kafka"].as_str().unwrap().into(), ready["io"].as_str().unwrap().into())
}

/// A batch of one record, whose value is zeros.
pub fn batch(value_bytes: usize, codec: Codec) -> Vec<u8> {
    let (mut builder, mut bytes) = (Builder::default(), Vec::new());
    builder.push(millrun_engine::clock::Clock::system().wall(), None, Some(&vec![0; value_bytes]), &[]);
    builder.finish(codec, None, &mut bytes);
    bytes
}

/// Sends one request, with `batch` for each of the partitions.
pub async fn produce(
    connection: &mut Connection,
    partitions: std::ops::Range<i32>,
    batch: &[u8],
) -> client::Result<()> {
    let batches: Vec<_> = partitions.map(|partition| Outgoing::of(partition, batch)).collect();
    let pending = connection.sender.produce(TOPIC, &batches).await?;
    acknowledged(connection.receiver.receive(pending).await?).map(drop)
}
