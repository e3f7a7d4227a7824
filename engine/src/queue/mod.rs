//! Work queues: a log for each priority in use, and a small delivery state whose size does not depend on depth.
//!
//! The logic here has no I/O and no clock. A queue's shard hosts it.

mod command;
mod consumers;
mod fed;
mod level;
mod parcel;
mod publication;
mod state;
mod view;

pub use command::{
    CREDIT_BYTES, Command, ConsumerId, Delivery, Event, Holder, Place, Refusal, Reply, SharedPrefetch, Sink, Status,
    Subscription, Verdict,
};
pub(crate) use consumers::Consumer;
pub(crate) use fed::UNBOUND;
pub use fed::{Fed, FeedPartition, FeedStatus, Position, Source};
pub(crate) use level::Stored;
pub(crate) use parcel::{Attempt, Load, Packed, Packer, Parcel};
pub(crate) use publication::{BATCH_BYTES, Consignment, Share};
pub use publication::{Confirms, Publication};
pub(crate) use state::{Letter, State};
pub use view::{StreamFilter, StreamStart, StreamView};
