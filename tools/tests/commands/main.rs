//! The real binary, against a real broker.

mod bench;
mod groups;
mod harness;
mod records;
mod serve;
mod topics;
