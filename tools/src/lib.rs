//! The `millrun` command: a module for each subcommand, and the few things that they share.
//!
//! A subcommand is an `Args` struct and a `run(args, output)` that returns [`failure::Result`].

// The comments on arguments are the text of `--help`, where brackets mean that something is optional.
#![allow(rustdoc::broken_intra_doc_links)]

pub mod bench;
pub mod client;
pub mod config;
pub mod confirm;
mod credentials;
pub mod dump;
pub mod failure;
mod host;
pub mod lines;
mod message;
pub mod online;
pub mod output;
pub mod point;
pub mod repair;
pub mod serve;
pub mod table;
pub mod units;
