//! Reading and repairing a data directory without an engine. Every call blocks.
//!
//! Where start-up refuses at the first damage, this goes on past it. A [`Survey`] changes nothing; a [`Repair`] changes
//! nothing until it is applied.

mod aside;
mod check;
mod journals;
mod layout;
mod queues;
mod repair;
mod rewrite;
mod scan;
mod survey;

use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};

pub(crate) use aside::finish_setting_aside;
pub use journals::JournalFile;
pub use layout::{StoredLog, StoredSegment};
pub use repair::Repair;
pub use scan::{Found, Layout, Patched, Scan};
pub use survey::Survey;

/// Something that is not as it was written.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Fault {
    pub path: PathBuf,
    pub position: Option<u64>,
    /// The offsets that cannot be read because of it, where they are known.
    pub offsets: Option<Range<u64>>,
    pub cause: String,
}

impl Fault {
    pub fn new(path: &Path, cause: impl ToString) -> Self {
        Self { path: path.to_owned(), position: None, offsets: None, cause: cause.to_string() }
    }

    pub fn at(path: &Path, position: u64, cause: impl ToString) -> Self {
        Self { position: Some(position), ..Self::new(path, cause) }
    }

    pub fn losing(self, offsets: Range<u64>) -> Self {
        Self { offsets: Some(offsets), ..self }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.path.display())?;
        if let Some(position) = self.position {
            write!(f, ", byte {position}")?;
        }
        if let Some(offsets) = &self.offsets {
            write!(f, ", offsets {} to {}", offsets.start, offsets.end.saturating_sub(1))?;
        }
        write!(f, ": {}", self.cause)
    }
}
