//! Each shard's journal: one frame for each commit, written in turn to two files.
//!
//! Only one commit is in flight at a time, so an intact frame proves that every earlier commit was durable.
//! The frames from `oldest` to the last hold an image of every log and all that was appended to it since.

mod frame;
mod replay;
mod writer;

pub use frame::{Append, Entry, Frame, FrameBuilder, Seed};
pub use replay::{Journal, Piece, Remains, Replay};
pub(crate) use writer::Writer;
