//! Work queues.

mod command;

pub use command::{
    CREDIT_BYTES, Command, ConsumerId, Delivery, Event, Holder, Place, Refusal, Reply, SharedPrefetch, Sink, Status,
    Subscription, Verdict,
};
