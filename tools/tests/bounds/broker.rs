//! A real `millrun serve` on a temporary directory, and the few requests that these tests make of it.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use millrun::client::{self, Connection, LATEST, Outgoing, Reader, acknowledged};
use millrun_engine::batch::{Builder, Codec};
use tempfile::TempDir;

pub const TOPIC: &str = "t";

/// Runs in the child, between fork and exec, so it may only make system calls.
pub type Confine = fn() -> std::io::Result<()>;

pub struct Broker {
    process: Child,
    home: TempDir,
    flags: Vec<&'static str>,
    confine: Confine,
    pub address: String,
    pub io: String,
}

impl Broker {
    pub fn start(flags: &[&'static str], confine: Confine) -> Self {
        let home = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let (process, address, io) = launch(&home, flags, confine);
        Self { process, home, flags: flags.to_vec(), confine, address, io }
    }

    pub fn kill_and_restart(&mut self) {
        self.kill();
        (self.process, self.address, self.io) = launch(&self.home, &self.flags, self.confine);
    }

    fn kill(&mut self) {
        self.process.kill().and(self.process.wait()).unwrap();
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
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.process.id())).unwrap();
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

impl Drop for Broker {
    fn drop(&mut self) {
        self.kill();
    }
}

fn launch(home: &TempDir, flags: &[&str], confine: Confine) -> (Child, String, String) {
    let core = millrun_engine::Settings::new("").cores[0].to_string();
    let mut command = Command::new(env!("CARGO_BIN_EXE_millrun"));
    command.args(["serve", "--json", "--kafka=127.0.0.1:0", "--amqp=127.0.0.1:0", "--http=127.0.0.1:0"]);
    command.args(["--data-dir=data", "--cores", &core]);
    let log = std::fs::File::create(home.path().join("log")).unwrap();
    command.args(flags).current_dir(home).stdout(Stdio::piped()).stderr(log);
    // SAFETY: a `Confine` only makes system calls.
    let mut process = unsafe { command.pre_exec(confine) }.spawn().unwrap();
    let mut out = BufReader::new(process.stdout.take().unwrap());
    out.fill_buf().unwrap();
    let ready: serde_json::Value = serde_json::Deserializer::from_reader(out)
        .into_iter()
        .next()
        .unwrap_or_else(|| panic!("{:?}", std::fs::read_to_string(home.path().join("log"))))
        .unwrap();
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
