//! Transactions, in the explicit protocol and in KIP-890's.

pub mod client;
mod ending;
mod offsets;
mod reading;
pub mod versions;
mod writing;
