//! The `millrun` command: a module for each subcommand, and the few things that they share.
//!
//! A subcommand is an `Args` struct and a `run(args, output)` that returns [`failure::Result`].

// The comments on arguments are the text of `--help`, where brackets mean that something is optional.
#![allow(rustdoc::broken_intra_doc_links)]

pub mod bench;
pub mod client;
pub mod config;
mod confirm;
mod credentials;
pub mod dump;
pub mod failure;
mod host;
mod lines;
mod message;
pub mod online;
pub mod output;
mod point;
pub mod repair;
pub mod serve;
mod table;
mod units;

use anyhow::Context;

/// Every command has one thread for its own work.
fn block_on<T>(work: impl Future<Output = failure::Result<T>>) -> failure::Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build().context("could not start")?.block_on(work)
}
