//! Reads many logs for one caller, within one budget.
//!
//! On a busy disk each read waits behind a commit, so those that need the disk wait together.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::join_all;

use super::{Fetched, ReadError, Shard, Want, Watch};

/// What a call may read however many others are under way.
const GATHERED_BYTES_MIN: u64 = 64 << 10;
/// Each may come back with a whole batch that the budget then has no room for.
const WAITING_READS_MAX: usize = 16;

type Outcome = Result<Fetched, ReadError>;

impl Shard {
    /// Reads within `budget` in all, which goes to the earlier logs first. The first batch found comes whole in any case.
    pub async fn read_many(&self, wants: Vec<Want>, budget: u64, watch: Option<Arc<Watch>>) -> Vec<Outcome> {
        // Nobody is charged for a reply until it is whole, so many at once get less each. None waits.
        let room = self.shared.settings.gathering_bytes().saturating_sub(self.gathering_bytes.get());
        let granted = budget.min((room / 2).max(GATHERED_BYTES_MIN));
        self.gathering_bytes.update(|bytes| bytes + granted);

        let (mut outcomes, now_ms) = (Vec::with_capacity(wants.len()), self.shared.clock.steady());
        let (mut wants, mut left, mut is_first) = (wants.into_iter(), granted, true);
        while wants.len() > 0 {
            // A read that has to wait is taken to use all that it may, until it is done.
            let (mut waiting, mut unclaimed, mut is_claimed) = (Vec::new(), left, !is_first);
            let from = outcomes.len();
            while waiting.len() < WAITING_READS_MAX
                && (unclaimed > 0 || waiting.is_empty())
                && let Some(want) = wants.next()
            {
                let max_bytes = (unclaimed > 0 || !is_claimed).then_some(want.max_bytes.min(unclaimed));
                let mut read = Box::pin(self.read_wanted(want, max_bytes, watch.as_ref(), now_ms));
                let outcome = read.as_mut().now_or_never();
                let size = outcome.as_ref().map_or(max_bytes.unwrap_or(0), size_of);
                (unclaimed, is_claimed) = (unclaimed.saturating_sub(size), is_claimed || size > 0);
                if outcome.is_none() {
                    waiting.push((outcomes.len(), read));
                }
                outcomes.push(outcome.unwrap_or(Err(ReadError::Unknown)));
            }
            for (index, outcome) in join_all(waiting.into_iter().map(async |(index, read)| (index, read.await))).await {
                outcomes[index] = outcome;
            }
            for fetched in outcomes[from..].iter_mut().flatten() {
                let size = fetched.size();
                if size > left && !is_first {
                    fetched.withhold();
                }
                (left, is_first) = (left.saturating_sub(size), is_first && size == 0);
            }
        }
        self.gathering_bytes.update(|bytes| bytes - granted);
        outcomes
    }

    /// Without `max_bytes`, it only says where the log stands.
    async fn read_wanted(
        &self,
        want: Want,
        max_bytes: Option<u64>,
        watch: Option<&Arc<Watch>>,
        now_ms: i64,
    ) -> Outcome {
        let slot = self.readable(want.log)?;
        slot.readers.borrow_mut().note_read(now_ms);
        watch.inspect(|watch| slot.watch(watch, want.isolation));
        match max_bytes {
            Some(max_bytes) => self.read(&slot, want.offset, max_bytes, want.isolation).await,
            None => Ok(slot.log.borrow().fetched(Vec::new(), want.offset..want.offset, want.isolation)),
        }
    }
}

fn size_of(outcome: &Outcome) -> u64 {
    outcome.as_ref().map_or(0, Fetched::size)
}
