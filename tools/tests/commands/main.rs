//! The real binary, against a real broker.

mod groups;
mod harness;
mod records;
mod serve;
mod topics;
