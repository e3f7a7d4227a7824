//! Standard output, as text or JSON. Unlike `println!`, nothing here panics when the reader goes away.

use std::io::{self, BufWriter, Write};

use serde::Serialize;

use crate::failure::{Failure, Result};

#[derive(Clone, Copy, Debug)]
pub struct Output {
    pub json: bool,
}

impl Output {
    /// Prints `value` as one line of JSON, or else whatever `text` writes, and flushes.
    pub fn print(self, value: &impl Serialize, text: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        let mut out = BufWriter::new(io::stdout().lock());
        let written = if self.json { write_json(&mut out, value) } else { text(&mut out) };
        written.and_then(|()| out.flush()).map_err(write_failure)
    }
}

/// One value, on one line.
pub fn write_json(out: &mut impl Write, value: &impl Serialize) -> io::Result<()> {
    serde_json::to_writer(&mut *out, value)?;
    out.write_all(b"\n")
}

/// What an error from writing to standard output means.
pub fn write_failure(error: io::Error) -> Failure {
    match error.kind() {
        io::ErrorKind::BrokenPipe => Failure::PipeClosed,
        _ => anyhow::Error::new(error).context("could not write to standard output").into(),
    }
}
