//! Memory that connections share. It is charged for bytes that are really held, never for what a client claims.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

#[derive(Clone)]
pub struct Budget(Arc<Pool>);

struct Pool {
    limit: usize,
    used: AtomicUsize,
    freed: Notify,
    /// One holder may go past the limit. Otherwise a budget full of half-received frames would never drain.
    overdraft: Arc<Semaphore>,
}

impl Budget {
    pub fn new(limit: usize) -> Self {
        Self(Arc::new(Pool { limit, used: 0.into(), freed: Notify::new(), overdraft: Arc::new(Semaphore::new(1)) }))
    }

    pub fn limit(&self) -> usize {
        self.0.limit
    }

    pub fn used(&self) -> usize {
        self.0.used.load(Ordering::SeqCst)
    }

    pub fn is_spent(&self) -> bool {
        self.used() >= self.0.limit
    }

    pub fn charge(&self, bytes: usize) -> Charge {
        let mut charge = Charge { budget: self.clone(), bytes: 0, overdraft: None };
        charge.add(bytes);
        charge
    }
}

/// Given back when dropped.
pub struct Charge {
    budget: Budget,
    bytes: usize,
    overdraft: Option<OwnedSemaphorePermit>,
}

impl Charge {
    pub fn add(&mut self, bytes: usize) {
        self.bytes += bytes;
        self.budget.0.used.fetch_add(bytes, Ordering::SeqCst);
    }

    pub fn set(&mut self, bytes: usize) {
        let Some(surplus) = self.bytes.checked_sub(bytes) else { return self.add(bytes - self.bytes) };
        self.bytes = bytes;
        let pool = &self.budget.0;
        let before = pool.used.fetch_sub(surplus, Ordering::SeqCst);
        if before >= pool.limit && before - surplus < pool.limit {
            pool.freed.notify_waiters();
        }
    }

    /// Waits until this charge may grow.
    pub async fn make_room(&mut self) {
        while self.overdraft.is_none() && self.budget.is_spent() {
            let freed = self.budget.0.freed.notified();
            if self.budget.is_spent() {
                tokio::select! {
                    () = freed => {}
                    permit = self.budget.0.overdraft.clone().acquire_owned() => self.overdraft = permit.ok(),
                }
            }
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}
