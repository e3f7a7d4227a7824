//! The real binary, against a real broker.

mod bench;
mod groups;
mod harness;
mod queues;
mod records;
mod serve;
mod topics;
