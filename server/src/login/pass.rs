//! Keeps an open connection in step with its user. New rights reach it at once; any loss ends it.
//!
//! A connection that never learns of a loss would keep its consumers and its long polls, so it is not enough to check
//! each new request. A small task waits beside it instead, and the data path reads nothing that other connections do.

use std::pin::Pin;
use std::sync::{Arc, RwLock, RwLockReadGuard};
use std::task::{Context, Poll};

use millrun_engine::Engine;
use millrun_engine::access::Caller;
use tokio::task::JoinHandle;

#[derive(Clone)]
pub struct Pass(Arc<RwLock<Caller>>);

/// Resolves when the connection must end. It must not be polled after that.
pub struct Revocation(JoinHandle<()>);

impl Revocation {
    pub const REASON: &str = "the users have changed, and this client must log in again";
}

impl Pass {
    /// None if the login is out of date already. It must be called on a shard.
    pub fn issue(engine: &Engine, caller: &Caller) -> Option<(Self, Revocation)> {
        let (mut changes, engine) = (engine.watch_users(), engine.clone());
        let pass = Self(Arc::new(RwLock::new(engine.catalog().users.renew(caller)?)));
        let held = pass.clone();
        let watcher = tokio::task::spawn_local(async move {
            while changes.changed().await.is_ok() {
                let Some(renewed) = engine.catalog().users.renew(&held.caller()) else { return };
                *held.0.write().expect("a panic stops the process") = renewed;
            }
        });
        Some((pass, Revocation(watcher)))
    }

    /// Not to be held across an `await`, or another call of this: the watcher may be waiting on another thread.
    #[inline]
    pub fn caller(&self) -> RwLockReadGuard<'_, Caller> {
        self.0.read().expect("a panic stops the process")
    }
}

impl Future for Revocation {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        Pin::new(&mut self.0).poll(context).map(drop)
    }
}

impl Drop for Revocation {
    fn drop(&mut self) {
        self.0.abort();
    }
}
