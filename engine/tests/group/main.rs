//! Consumer groups through the coordinator's public interface, in virtual time.

mod broker;
mod classic;
mod consumer;
mod messages;
mod migration;
mod offsets;
mod simulation;
