//! AMQP frame by frame: what client libraries hide or forbid, and what needs a broker in a particular state.

mod client;
mod codec;
mod delivery;
mod pressure;
mod violations;
