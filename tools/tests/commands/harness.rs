//! Runs `millrun`, as a broker and as its commands.

use std::io::Write;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;
use tempfile::TempDir;

pub use crate::common::{Running, SERVE, directory, millrun};

#[track_caller]
pub fn until(mut is_so: impl FnMut() -> bool) {
    let started = Instant::now();
    while !is_so() {
        assert!(started.elapsed() < Duration::from_secs(60));
        std::thread::sleep(Duration::from_millis(50));
    }
}

#[derive(Debug)]
pub struct Outcome {
    pub status: i32,
    pub out: Vec<u8>,
    pub err: String,
}

impl Outcome {
    pub fn of(command: &mut Command, input: &[u8]) -> Self {
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        // A command that fails may not read it all.
        let _ = child.stdin.take().unwrap().write_all(input);
        let output = child.wait_with_output().unwrap();
        Self {
            status: output.status.code().unwrap(),
            out: output.stdout,
            err: String::from_utf8(output.stderr).unwrap(),
        }
    }

    #[track_caller]
    pub fn text(self) -> String {
        assert_eq!(self.status, 0, "{}", self.err);
        String::from_utf8(self.out).unwrap()
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.text()).unwrap()
    }

    #[track_caller]
    pub fn fails(self, status: i32, cause: &str) {
        assert!(self.status == status && self.err.contains(cause), "status {}: {}", self.status, self.err);
    }
}

pub struct Broker {
    pub process: Running,
    /// What it printed when it was ready.
    pub ready: Value,
    _directory: TempDir,
}

impl Broker {
    pub fn start() -> Self {
        Self::start_with(|serve| serve.args(["--memory", "64MiB"]))
    }

    pub fn start_with(adjust: impl FnOnce(&mut Command) -> &mut Command) -> Self {
        let (directory, mut serve) = (directory(), millrun(SERVE));
        let mut process = Running(adjust(serve.current_dir(&directory)).spawn().unwrap());
        let ready = process.ready().expect("the broker starts");
        Self { process, ready, _directory: directory }
    }

    pub fn command(&self, words: &str) -> Command {
        millrun(&format!("{words} --server http://{}", self.ready["http"].as_str().unwrap()))
    }

    pub fn run(&self, words: &str) -> Outcome {
        self.feed(words, b"")
    }

    pub fn feed(&self, words: &str, input: &[u8]) -> Outcome {
        Outcome::of(&mut self.command(words), input)
    }
}
