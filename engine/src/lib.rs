//! Millrun's log engine: partitioned logs on one thread for each core, acknowledged only once they are durable.
//!
//! It knows no wire protocol, and can be used by itself as an embedded log. Start with [`Engine`].
//!
//! | To | Use |
//! |---|---|
//! | Open a directory, and recover it | [`Settings::new`], [`Engine::start`] |
//! | Make logs, as the partitions of a topic | [`Engine::change_topics`], [`Engine::catalog`] |
//! | Write | [`batch::Builder`], [`Engine::append`], [`Pending::wait`] |
//! | Read, or follow the end | [`Engine::read`], [`batch::batches`], [`Watch`] |
//! | Find a record by time, or delete old ones | [`Engine::seek`], [`Engine::trim`] |
//! | Learn that the disk has failed, and close | [`Engine::failed`], [`Engine::stop`] |
//!
//! The engine runs threads of its own. Its handle is cheap to clone, and is called from any tokio runtime.
//!
//! # Example
//!
//! ```no_run
#![doc = include_str!("../examples/embedded.rs")]
//! ```

// `drop(reply.send(..))` says that nobody need be listening, whatever the reply holds.
#![allow(dropping_copy_types)]

pub mod access;
pub mod batch;
pub mod catalog;
pub mod clock;
pub mod directory;
pub mod disk;
mod engine;
mod error;
pub mod group;
pub mod journal;
pub mod latency;
pub mod log;
pub mod message;
pub mod offline;
pub mod queue;
pub mod routing;
mod sealed;
mod settings;
mod shard;
mod threads;
pub mod txn;

pub use engine::{Appended, Browsed, Browsing, Engine, Pending, SentBack};
pub use error::{Damage, Error, Stopped};
pub use settings::{Io, Settings, Tuning};
pub use shard::{Chunk, Fetched, Located, ReadError, Seek, Status, Usage, Want, Watch, decode_records, group_log};
