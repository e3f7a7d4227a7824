//! Where messages go: virtual hosts, exchanges, queues, bindings and policies.
//!
//! A [`Topology`] is a value, as a catalog is. Cloning it is cheap, so one writer changes a copy while every shard
//! routes with the last one. A [`Change`] is checked as RabbitMQ checks it and becomes [`Record`]s, which one function
//! applies, live and at start-up.

mod arguments;
mod binding;
mod change;
mod exchange;
mod feed;
mod headers;
mod policy;
mod queue;
mod refusal;
mod route;
mod rules;
mod small;
mod topic;
mod topology;
mod vhost;
mod weighted;

pub use arguments::age_ms;
pub use binding::{Binding, Destination};
pub(crate) use change::check_room;
pub use change::{Change, Changed};
pub use exchange::{Exchange, ExchangeKind, ExchangeRecord};
pub use feed::{Feed, FeedId};
pub use policy::{ApplyTo, Policy};
pub use queue::{Declaration, Queue, QueueId, QueueKind, QueueRecord};
pub use refusal::{Refusal, RefusalKind};
pub use rules::{DeadLetter, Overflow, Rules};
pub use topology::{Record, Topology};
pub use vhost::Vhost;

/// The virtual host that exists from the start, and the only one that may have streams.
pub const DEFAULT_VHOST: &str = "/";

/// For every name and binding key, since AMQP carries them in short strings.
pub const NAME_BYTES_MAX: usize = crate::message::SHORT_BYTES_MAX;
/// For a table of arguments or a policy's definition, encoded.
pub const ARGUMENTS_BYTES_MAX: usize = 128 << 10;
pub const VHOSTS_MAX: usize = 10_000;
/// In all virtual hosts together.
pub const QUEUES_MAX: usize = 1_000_000;
/// In all virtual hosts together.
pub const BINDINGS_MAX: usize = 4_000_000;
/// In all virtual hosts together.
pub const FEEDS_MAX: usize = 1_000;
/// In each virtual host.
pub const EXCHANGES_MAX: usize = 1_000_000;
/// In each virtual host.
pub const POLICIES_MAX: usize = 1_000;
/// For a policy's pattern, compiled.
pub const PATTERN_BYTES_MAX: usize = 1 << 20;

/// Hashed without a random key, so that a simulation repeats itself.
type HashMap<K, V> = imbl::GenericHashMap<K, V, rustc_hash::FxBuildHasher, imbl::shared_ptr::DefaultSharedPtr>;
