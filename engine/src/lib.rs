//! Millrun's log engine.

pub mod batch;
