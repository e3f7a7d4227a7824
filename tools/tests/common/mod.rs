//! Starts the real binary, for all the tests here. `MILLRUN_BINARY` names another one, such as a release build.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

/// A broker on free ports, which says where they are.
pub const SERVE: &str = "serve --json --kafka 127.0.0.1:0 --amqp 127.0.0.1:0 --http 127.0.0.1:0";

/// On a disk, which the system's temporary directory may not be.
pub fn directory() -> TempDir {
    TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

/// Takes its arguments as words between spaces, and no settings from the environment.
pub fn millrun(words: &str) -> Command {
    let mut command = Command::new(std::env::var_os("MILLRUN_BINARY").unwrap_or(env!("CARGO_BIN_EXE_millrun").into()));
    command.args(words.split_whitespace()).env_clear().stdin(Stdio::piped()).stdout(Stdio::piped());
    command
}

/// A process that does not outlive its test.
pub struct Running(pub Child);

impl Running {
    pub fn lines(&mut self) -> impl Iterator<Item = String> + use<> {
        BufReader::new(self.0.stdout.take().unwrap()).lines().map(Result::unwrap)
    }

    /// What a broker prints when it is ready. None if it ended instead.
    pub fn ready(&mut self) -> Option<serde_json::Value> {
        self.lines().next().map(|line| serde_json::from_str(&line).unwrap())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}
