//! AMQP frame by frame: what client libraries hide or forbid, and what needs a broker in a particular state.

pub mod client;
mod codec;
mod delivery;
mod pressure;
mod violations;
