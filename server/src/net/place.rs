//! Which shard serves a connection. Connections are spread evenly, but a few may go where their work is.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use tokio::sync::OwnedSemaphorePermit;

/// A shard takes no connection by choice once it has this many more than the emptiest.
const SURPLUS_MAX: usize = 4;

/// How many of one listener's connections each shard has.
#[derive(Clone)]
pub(super) struct Loads(Arc<[AtomicUsize]>);

/// A connection's count among them, and its share of the descriptors.
pub struct Place {
    loads: Loads,
    shard: usize,
    _descriptor: OwnedSemaphorePermit,
}

impl Loads {
    pub fn new(shards: usize) -> Self {
        Self((0..shards).map(|_| AtomicUsize::new(0)).collect())
    }

    pub fn admit(&self, descriptor: OwnedSemaphorePermit) -> Place {
        let shard = self.emptiest();
        self.0[shard].fetch_add(1, Relaxed);
        Place { loads: self.clone(), shard, _descriptor: descriptor }
    }

    fn of(&self, shard: usize) -> usize {
        self.0[shard].load(Relaxed)
    }

    fn emptiest(&self) -> usize {
        (0..self.0.len()).min_by_key(|&shard| self.of(shard)).expect("there is a shard")
    }
}

impl Place {
    pub fn shard(&self) -> usize {
        self.shard
    }

    /// Goes to `wish` if there is room, or without one, to where it evens things out. True if that is another shard.
    pub fn reconsider(&mut self, wish: Option<usize>) -> bool {
        let (loads, emptiest) = (&self.loads, self.loads.emptiest());
        let (target, is_better) = match wish {
            Some(wish) => (wish, wish != self.shard && loads.of(wish) < loads.of(emptiest) + SURPLUS_MAX),
            None => (emptiest, loads.of(self.shard) > loads.of(emptiest) + 1),
        };
        if is_better {
            loads.0[std::mem::replace(&mut self.shard, target)].fetch_sub(1, Relaxed);
            loads.0[target].fetch_add(1, Relaxed);
        }
        is_better
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.loads.0[self.shard].fetch_sub(1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_few_connections_gather_on_a_shard_and_spread_out_again() {
        let (loads, descriptors) = (Loads::new(2), Arc::new(tokio::sync::Semaphore::new(20)));
        let mut places = Vec::from_iter((0..20).map(|_| loads.admit(descriptors.clone().try_acquire_owned().unwrap())));
        let mut after = |wish| {
            places.iter_mut().for_each(|place| _ = place.reconsider(wish));
            [loads.of(0), loads.of(1)]
        };
        assert_eq!([after(None), after(Some(1)), after(Some(1)), after(None)], [[10, 10], [8, 12], [8, 12], [10, 10]]);
        drop(places);
        assert_eq!([loads.of(0), loads.of(1), descriptors.available_permits()], [0, 0, 20]);
    }
}
