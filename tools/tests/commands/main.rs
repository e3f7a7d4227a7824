//! The real binary, against a real broker.

mod access;
mod bench;
mod groups;
mod harness;
mod queues;
mod records;
mod serve;
mod topics;
mod transactions;
