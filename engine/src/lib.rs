//! Millrun's log engine.

pub mod batch;
pub mod group;
