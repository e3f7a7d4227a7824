//! The real binary, against a real broker or its files.

mod access;
mod bench;
#[path = "../common/mod.rs"]
mod common;
mod groups;
mod harness;
mod offline;
mod queues;
mod records;
mod serve;
mod topics;
mod transactions;
