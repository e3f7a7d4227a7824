//! Runs `millrun`, as a broker and as its commands.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;

pub fn directory() -> TempDir {
    TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

/// Takes its arguments as words between spaces, and no settings from the environment.
pub fn millrun(words: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_millrun"));
    command.args(words.split_whitespace()).env_clear().stdin(Stdio::piped()).stdout(Stdio::piped());
    command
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

/// A process that does not outlive its test.
pub struct Running(pub Child);

impl Running {
    pub fn lines(&mut self) -> impl Iterator<Item = String> + use<> {
        BufReader::new(self.0.stdout.take().unwrap()).lines().map(Result::unwrap)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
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
        let (directory, mut serve) =
            (directory(), millrun("serve --json --kafka 127.0.0.1:0 --amqp 127.0.0.1:0 --http 127.0.0.1:0"));
        let mut process = Running(adjust(serve.current_dir(&directory)).spawn().unwrap());
        let ready = serde_json::from_str(&process.lines().next().expect("the broker starts")).unwrap();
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
