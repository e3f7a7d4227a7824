//! Whether a connection may go on publishing. It may not while the disk is full or the memory budget is spent.
//!
//! Bodies that have partly come and open transactions are memory that only more reading can free. A connection that
//! holds a little of it may always go on, and those that hold more go on one at a time.

use futures_util::FutureExt;
use millrun_engine::Engine;

use super::fault::{Outcome, RESOURCE_ERROR};
use crate::Broker;
use crate::net::{Budget, Charge};

/// What keeping a message costs beyond its bytes.
const MESSAGE_OVERHEAD_BYTES: usize = 96;
const LITTLE_BYTES: usize = 128 << 10;
/// How long a connection that is free to go on may sit on much memory while others wait for it.
const HOARDING_MS_MAX: i64 = 5_000;

pub fn weight(messages: usize, bytes: usize) -> usize {
    bytes + messages * MESSAGE_OVERHEAD_BYTES
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortage {
    Disk,
    Memory,
}

impl Shortage {
    pub fn reason(self) -> &'static [u8] {
        match self {
            Self::Disk => b"low on disk",
            Self::Memory => b"low on memory",
        }
    }
}

/// What stands in the way of a read's frames.
#[derive(Clone, Copy)]
pub struct Admission {
    publish: Option<Shortage>,
    /// For a publish that may lie between the connection and the end of what it holds.
    publish_while_holding: Option<Shortage>,
    pub body: Option<Shortage>,
}

impl Admission {
    #[inline]
    pub fn publish(&self, pressure: &Pressure) -> Option<Shortage> {
        if pressure.held_bytes == 0 { self.publish } else { self.publish_while_holding }
    }
}

pub struct Pressure {
    budget: Budget,
    held_bytes: usize,
    held_bytes_max: usize,
    charge: Option<Charge>,
    hoarding_since_ms: Option<i64>,
}

impl Pressure {
    pub fn new(broker: &Broker) -> Self {
        let budget = broker.requests.clone();
        let held_bytes_max = budget.limit().max(broker.settings.message_bytes_max.saturating_mul(2)).max(1 << 20);
        Self { budget, held_bytes: 0, held_bytes_max, charge: None, hoarding_since_ms: None }
    }

    pub fn hold(&mut self, bytes: usize) -> Outcome {
        self.held_bytes += bytes;
        if self.held_bytes > self.held_bytes_max {
            let limit = self.held_bytes_max;
            return RESOURCE_ERROR.refuse(format_args!("unfinished messages and transactions exceed {limit} bytes"));
        }
        Ok(())
    }

    pub fn release(&mut self, bytes: usize) {
        self.held_bytes -= bytes;
        if !self.holds_much() {
            (self.charge, self.hoarding_since_ms) = (None, None);
        }
    }

    pub fn holds_much(&self) -> bool {
        self.held_bytes > LITTLE_BYTES
    }

    /// Brings the budget up to date with what is held.
    pub fn account(&mut self) {
        if self.held_bytes > 0 {
            self.charge.get_or_insert_with(|| self.budget.charge(0)).set(self.held_bytes);
        }
    }

    /// `is_idle` says that none of the connection's messages waits for the disk.
    pub fn admit(&mut self, engine: &Engine, is_idle: bool) -> Admission {
        let disk = engine.usage().is_full.then_some(Shortage::Disk);
        let memory = self.budget.is_spent().then_some(Shortage::Memory);
        let has_turn = |charge: &mut Charge| charge.make_room().now_or_never().is_some();
        let body = memory.filter(|_| self.holds_much() && !self.charge.as_mut().is_some_and(has_turn));
        let publish_while_holding = disk.or(body).or(memory.filter(|_| !is_idle));
        Admission { publish: disk.or(memory), publish_while_holding, body }
    }

    pub fn check_hoarding(&mut self, now_ms: i64, is_blocked: bool) -> Outcome {
        if is_blocked || !self.holds_much() || !self.budget.is_spent() {
            self.hoarding_since_ms = None;
        } else if now_ms - *self.hoarding_since_ms.get_or_insert(now_ms) >= HOARDING_MS_MAX {
            return RESOURCE_ERROR.refuse("a large message or transaction was left unfinished while memory is short");
        }
        Ok(())
    }
}
