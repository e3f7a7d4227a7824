//! Where messages go.

use std::sync::Arc;

use bytes::Bytes;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeadLetter {
    pub exchange: Arc<str>,
    pub routing_key: Option<Bytes>,
    pub at_least_once: bool,
}
