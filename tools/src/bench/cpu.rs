//! CPU time over the timed part: the broker's, the generator's and the machine's.
//!
//! The window opens and closes only when the broker is at rest, so work that it puts off is charged to the
//! run that caused it, and not to the next.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde::Serialize;

const SAMPLE: Duration = Duration::from_millis(300);
/// The share of a core below which a broker is at rest. An idle JVM still runs its timers.
const RESTING_SHARE: f64 = 0.05;
const WAIT_MAX: Duration = Duration::from_secs(10);
/// Columns of `/proc/stat`: user, nice, system, interrupt and soft interrupt time; and steal time.
const BUSY: &[usize] = &[1, 2, 3, 6, 7];
const STOLEN: &[usize] = &[8];

#[derive(Debug, Default, Serialize)]
pub struct Cpu {
    pub generator_seconds: f64,
    /// On a virtual machine, the time for which its cores had work and the host did not run them.
    pub stolen_seconds: f64,
    #[serde(flatten)]
    pub broker: Option<BrokerCpu>,
}

#[derive(Debug, Serialize)]
pub struct BrokerCpu {
    pub broker_seconds: f64,
    pub messages_per_broker_second: Option<f64>,
    /// Everything but the generator: the broker, the kernel's threads and any other process.
    pub machine_seconds: f64,
    pub messages_per_machine_second: Option<f64>,
    /// How long the broker took to come to rest afterwards; none if it did not.
    pub rest_after_seconds: Option<f64>,
    #[serde(skip)]
    pub peak_resident_bytes: u64,
}

pub struct Meter {
    broker: Option<(u32, f64)>,
    generator: f64,
    machine: f64,
    stolen: f64,
}

impl Meter {
    pub async fn start(broker: Option<u32>) -> Result<Self> {
        let broker = match broker {
            Some(pid) => Some((pid, rest(pid).await.and_then(|_| process_seconds(pid))?)),
            None => None,
        };
        Ok(Self { broker, generator: own_seconds(), machine: machine_seconds(BUSY)?, stolen: machine_seconds(STOLEN)? })
    }

    pub async fn stop(self, messages: u64) -> Result<Cpu> {
        let (generator_seconds, stolen_seconds) =
            (own_seconds() - self.generator, machine_seconds(STOLEN)? - self.stolen);
        let Some((pid, before)) = self.broker else {
            return Ok(Cpu { generator_seconds, stolen_seconds, broker: None });
        };
        let rest_after_seconds = rest(pid).await?.map(|waited| waited.as_secs_f64());
        let broker_seconds = process_seconds(pid)? - before;
        let machine_seconds = (machine_seconds(BUSY)? - self.machine - generator_seconds).max(0.0);
        let rate = |seconds: f64| (seconds > 0.0).then(|| messages as f64 / seconds);
        let broker = BrokerCpu {
            broker_seconds,
            messages_per_broker_second: rate(broker_seconds),
            machine_seconds,
            messages_per_machine_second: rate(machine_seconds),
            rest_after_seconds,
            peak_resident_bytes: peak_resident_bytes(pid)?,
        };
        Ok(Cpu { generator_seconds, stolen_seconds, broker: Some(broker) })
    }
}

/// Waits for writes left in the page cache to reach the disk, and then for the broker's CPU use to die down.
async fn rest(pid: u32) -> Result<Option<Duration>> {
    let started = Instant::now();
    rustix::fs::sync();
    let synced = Instant::now();
    while synced.elapsed() < WAIT_MAX {
        let (waited, before) = (started.elapsed(), process_seconds(pid)?);
        tokio::time::sleep(SAMPLE).await;
        if process_seconds(pid)? - before < RESTING_SHARE * SAMPLE.as_secs_f64() {
            return Ok(Some(waited));
        }
    }
    Ok(None)
}

/// User and system time of all a process's threads, those that have exited and io_uring's workers included.
pub fn process_seconds(pid: u32) -> Result<f64> {
    let stat = std::fs::read(format!("/proc/{pid}/stat")).with_context(|| format!("there is no process {pid} here"))?;
    // The second field is the program's name, which may itself hold spaces and brackets.
    let stat = String::from_utf8_lossy(&stat);
    ticks(stat.rsplit(')').next().unwrap_or_default(), &[11, 12])
}

/// The most memory that a process has had resident since it started.
fn peak_resident_bytes(pid: u32) -> Result<u64> {
    let status = std::fs::read(format!("/proc/{pid}/status")).with_context(|| format!("process {pid} has ended"))?;
    let kib = |line: &str| line.strip_prefix("VmHWM:")?.trim_end_matches("kB").trim().parse::<u64>().ok();
    Ok(String::from_utf8_lossy(&status).lines().find_map(kib).context("/proc has an unfamiliar format")? << 10)
}

fn machine_seconds(columns: &[usize]) -> Result<f64> {
    ticks(&std::fs::read_to_string("/proc/stat").context("could not read /proc/stat")?, columns)
}

fn own_seconds() -> f64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

fn ticks(line: &str, columns: &[usize]) -> Result<f64> {
    let column = |&index: &usize| line.split_whitespace().nth(index)?.parse::<u64>().ok();
    let ticks = columns.iter().map(column).sum::<Option<u64>>().context("/proc has an unfamiliar format")?;
    Ok(ticks as f64 / rustix::param::clock_ticks_per_second() as f64)
}
