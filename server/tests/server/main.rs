//! The listeners, over real sockets, in front of a real engine.

mod access;
mod admin;
mod amqp;
mod connection;
mod definitions;
mod docs;
mod fetch;
mod harness;
mod http;
mod management;
mod produce;
mod requests;
mod transactions;
mod versions;
