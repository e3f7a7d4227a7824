//! What the benchmark does on this machine: runs a broker of its own, and empties the page cache of its files.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, anyhow};
use rustix::process::Signal;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

/// The file systems that live in memory, where a sync costs nothing: tmpfs and ramfs.
const IN_MEMORY: [u32; 2] = [0x0102_1994, 0x8584_58f6];

/// The broker's address, and if it is ours, the rest of what it says when ready.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Broker {
    #[serde(skip_serializing_if = "String::is_empty")]
    pub kafka: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub amqp: String,
    pub shards: Option<u32>,
    pub io: Option<String>,
}

/// Dropping it ends the broker and then removes its data.
pub struct OwnBroker {
    child: Child,
    directory: TempDir,
    log: File,
}

impl OwnBroker {
    pub fn spawn() -> Result<Self> {
        let directory = directory_on_disk()?;
        let log = tempfile::tempfile_in(&directory).context("could not make a file for the broker's log")?;
        let mut command = Command::new(std::env::current_exe().context("could not find this program")?);
        command.args(["serve", "--kafka", "127.0.0.1:0", "--amqp", "127.0.0.1:0", "--http", "127.0.0.1:0"]);
        command.args(["--json", "--data-dir"]);
        // Settings that are meant for another broker, such as its advertised address, must not reach this one.
        command.env_clear().envs(std::env::vars_os().filter(|(name, _)| !name.as_bytes().starts_with(b"MILLRUN_")));
        // In a group of its own it does not see Ctrl-C, and so does not fail the run before we can end it.
        command
            .arg(directory.path())
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(log.try_clone()?)
            .process_group(0);
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(|| Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?)) };
        Ok(Self { child: command.spawn().context("could not start a broker")?, directory, log })
    }

    pub async fn ready(&mut self) -> Result<Broker> {
        let mut stdout = BufReader::new(self.child.stdout.take().expect("asked once"));
        let read = tokio::task::spawn_blocking(move || {
            let mut line = String::new();
            stdout.read_line(&mut line).map(|_| (line, stdout.into_inner()))
        });
        let (line, stdout) = read.await??;
        self.child.stdout = Some(stdout);
        serde_json::from_str(&line).map_err(|_| anyhow!("the broker did not start\n{}", self.log()))
    }

    /// What the broker has written to standard error.
    pub fn log(&mut self) -> String {
        let mut log = String::new();
        let read = self.log.rewind().and_then(|()| self.log.read_to_string(&mut log));
        read.map_or_else(|error| format!("Its log could not be read: {error}"), |_| log.trim_end().into())
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn directory(&self) -> &Path {
        self.directory.path()
    }
}

impl Drop for OwnBroker {
    fn drop(&mut self) {
        // Its data is about to go, so there is nothing for it to save. An error means that it has ended already.
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

fn directory_on_disk() -> Result<TempDir> {
    let is_on_disk = |path: &PathBuf| rustix::fs::statfs(path).is_ok_and(|fs| !IN_MEMORY.contains(&(fs.f_type as u32)));
    let mut places = [std::env::temp_dir(), "/var/tmp".into(), ".".into()].into_iter().filter(is_on_disk);
    let made = places.find_map(|place| TempDir::with_prefix_in("millrun-bench-", place).ok());
    made.context("found nowhere on a disk to keep the broker's data\nSet TMPDIR to a directory that is not in memory.")
}

/// Drops every file under `path` from the page cache. Their contents do not change.
pub fn evict(path: &Path) -> Result<()> {
    fn walk(path: &Path) -> std::io::Result<()> {
        for entry in path.read_dir()? {
            let visit = |entry: std::fs::DirEntry| match entry.file_type()? {
                kind if kind.is_dir() => walk(&entry.path()),
                kind if kind.is_file() => {
                    Ok(rustix::fs::fadvise(File::open(entry.path())?, 0, None, rustix::fs::Advice::DontNeed)?)
                }
                _ => Ok(()),
            };
            // The broker is running, and may delete a file under us.
            entry
                .and_then(visit)
                .or_else(|e| if e.kind() == std::io::ErrorKind::NotFound { Ok(()) } else { Err(e) })?;
        }
        Ok(())
    }
    // Dirty pages cannot be dropped.
    rustix::fs::sync();
    walk(path).with_context(|| format!("{}: could not evict its files", path.display()))
}
