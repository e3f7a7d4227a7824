//! The one error type of the commands. Its variant decides the exit status.

use std::io::Write;
use std::process::ExitCode;

pub type Result<T, E = Failure> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// Status 1. Add the path or the action with `anyhow::Context`, and `?` does the rest.
    #[error("{0:#}")]
    Failed(#[from] anyhow::Error),
    /// Status 2: the arguments make no sense together.
    #[error("{0}")]
    Usage(String),
    /// Status 3: no broker answered.
    #[error("{0}")]
    Unreachable(String),
    /// Status 4: a check ran and found something.
    #[error("{0}")]
    Check(String),
    /// Status 0: whoever read our output has seen enough, as `head` does.
    #[error("standard output was closed")]
    PipeClosed,
    /// The shell's status for a command that this signal ended, after cleaning up.
    #[error("interrupted")]
    Signal(u8),
}

/// A usage error, if something is wrong.
pub fn refuse(is_wrong: bool, why: &str) -> Result<()> {
    if is_wrong { Err(Failure::Usage(why.into())) } else { Ok(()) }
}

impl Failure {
    /// Says what went wrong, on standard error.
    pub fn report(self) -> ExitCode {
        let status = match self {
            Self::PipeClosed => return ExitCode::SUCCESS,
            Self::Failed(_) => 1,
            Self::Usage(_) => 2,
            Self::Unreachable(_) => 3,
            Self::Check(_) => 4,
            Self::Signal(number) => 128 + number,
        };
        // With standard error closed too, the status is all that is left to give.
        let _ = writeln!(std::io::stderr(), "millrun: {self}");
        ExitCode::from(status)
    }
}
