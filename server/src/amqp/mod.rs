//! AMQP 0-9-1, as RabbitMQ speaks it. Routing and queues are the engine's; this frames, numbers and gathers.
//!
//! A connection is one task on a shard. All that one read brings is parsed in place and goes to the engine as one
//! publication and one batch of acknowledgements for each queue. Any other method waits until those have gone, so
//! what a client sends takes effect in order.

mod access;
mod affinity;
mod channel;
mod closer;
pub mod codec;
mod confirm;
mod connection;
mod consume;
mod declare;
mod fault;
mod frames;
mod handshake;
mod life;
mod link;
mod pressure;
mod publish;
mod reply_to;
mod session;
mod settle;
mod stream;
mod tx;
mod unsettled;

pub use closer::Closer;
pub(crate) use life::serve;
pub(crate) use reply_to::Requesters;
