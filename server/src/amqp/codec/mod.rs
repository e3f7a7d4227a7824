//! AMQP 0-9-1 frames and methods, in both directions.
//!
//! What is decoded borrows from its input: no input makes it allocate or panic. Strings are bytes, since clients send
//! ones that are not UTF-8. Tables and properties stay encoded, for `millrun_engine::message` to look into.

mod field;
mod frame;
mod method;

pub use frame::{
    FRAME_OVERHEAD, Frame, FrameError, Header, Kind, PROTOCOL_HEADER, put_body, put_content, put_header, put_heartbeat,
};
pub use method::{Method, MethodError};
