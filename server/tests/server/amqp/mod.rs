//! AMQP frame by frame: what client libraries hide or forbid, and what needs a broker in a particular state.

pub mod client;
mod codec;
mod delivery;
pub mod moving;
mod pressure;
mod violations;
