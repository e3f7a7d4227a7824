//! Sends dead letters back to the queues that they last died in.
//!
//! A letter is held in its present queue, as a consumer would hold it, until it is durable in the other one. A crash
//! can therefore leave it in both, but never in neither.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use serde::Serialize;

use super::Engine;
use crate::Stopped;
use crate::message::{Message, revived};
use crate::queue::{Command, Delivery, Holder, Place, Publication, Refusal, Status, Verdict};
use crate::routing::{Queue, QueueId, QueueKind};

/// Letters move this many at a time, or as many as first pass the size.
const ROUND_MESSAGES: usize = 1024;
const ROUND_BYTES: usize = 4 << 20;

/// What became of the messages that were looked at. All but those `sent` are still in their places.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct SentBack {
    pub sent: u64,
    /// They have no history that the broker wrote.
    pub not_dead: u64,
    pub queue_gone: u64,
    /// Their queue is at its length limit, or cannot take messages.
    pub refused: u64,
    pub forbidden: u64,
}

/// One round's letters for one queue.
struct Parcel {
    target: Arc<Queue>,
    /// As it will be with these letters in it. None if it cannot be read.
    status: Option<Status>,
    publication: Publication,
    places: Vec<Place>,
}

impl Parcel {
    /// A queue at its limit would drop this letter, or an older message, so it is not offered one.
    fn add(&mut self, place: Place, message: &Message) -> bool {
        let (Some(status), rules) = (&mut self.status, &self.target.rules) else { return false };
        let (ready, bytes) = (status.ready + 1, status.bytes + message.parts().body.len() as u64);
        if rules.max_length.is_some_and(|max| ready > max) || rules.max_length_bytes.is_some_and(|max| bytes > max) {
            return false;
        }
        (status.ready, status.bytes) = (ready, bytes);
        self.publication.add_to(&[&self.target], message.clone(), &message.properties());
        self.places.push(place);
        true
    }
}

struct Errand<'a> {
    engine: &'a Engine,
    source: &'a Queue,
    holder: Holder,
    outcome: SentBack,
    /// Letters that cannot go. They are held to the end, so that those behind them can be reached.
    staying: Vec<Place>,
}

impl Engine {
    /// Sends back those of the first `count` ready messages that can go, and whose queue `may_enter` allows.
    ///
    /// `holder` must be in no other use. The call must be run to its end, or what it holds stays held.
    pub async fn send_back(
        &self,
        source: &Queue,
        holder: Holder,
        count: u64,
        may_enter: impl Fn(&Queue) -> bool,
    ) -> Result<Result<SentBack, Refusal>, Stopped> {
        // Letters that die again meanwhile join the end of the queue, and must not go round a second time.
        let mut left = match self.inspect_queue(source.id, false).await? {
            Ok(status) => status.ready.min(count),
            Err(refusal) => return Ok(Err(refusal)),
        };
        let mut errand = Errand { engine: self, source, holder, outcome: SentBack::default(), staying: Vec::new() };
        let mut failure = None;
        while left > 0 {
            let (mut letters, mut bytes) = (Vec::new(), 0);
            while left > 0 && letters.len() < ROUND_MESSAGES && bytes < ROUND_BYTES {
                match self.ask_queue(source.id, |reply| Command::Get(Some(holder), reply)).await? {
                    Ok(Some((letter, _))) => {
                        (left, bytes) = (left - 1, bytes + letter.message.size());
                        letters.push(letter);
                    }
                    end => (left, failure) = (0, end.err()),
                }
            }
            for parcel in errand.sort(letters, &may_enter).await?.into_values() {
                errand.deliver(parcel).await?;
            }
        }
        self.tell_queue(source.id, Command::Settle(holder, errand.staying, Verdict::Restore)).await;
        let synced = self.ask_queue(source.id, Command::Sync).await?;
        Ok(failure.map_or(synced, Err).map(|()| errand.outcome))
    }
}

impl Errand<'_> {
    async fn sort(
        &mut self,
        letters: Vec<Delivery>,
        may_enter: &impl Fn(&Queue) -> bool,
    ) -> Result<BTreeMap<QueueId, Parcel>, Stopped> {
        let (catalog, mut parcels) = (self.engine.catalog(), BTreeMap::new());
        let find = |name| {
            let queue = catalog.topology.vhost(&self.source.vhost)?.queue(name)?;
            // Nothing dies in a stream, so one of that name is another queue.
            Some(queue).filter(|queue| queue.kind != QueueKind::Stream)
        };
        for letter in &letters {
            let reason = match revived(&letter.message).map(|(name, message)| (find(name), message)) {
                None => &mut self.outcome.not_dead,
                Some((None, _)) => &mut self.outcome.queue_gone,
                Some((Some(target), _)) if !may_enter(target) => &mut self.outcome.forbidden,
                Some((Some(target), message)) => {
                    let parcel = match parcels.entry(target.id) {
                        Entry::Occupied(known) => known.into_mut(),
                        Entry::Vacant(fresh) => {
                            let (status, target) =
                                (self.engine.inspect_queue(target.id, false).await?.ok(), target.clone());
                            fresh.insert(Parcel { target, status, publication: Default::default(), places: Vec::new() })
                        }
                    };
                    if parcel.add(letter.place, &message) {
                        continue;
                    }
                    &mut self.outcome.refused
                }
            };
            *reason += 1;
            self.staying.push(letter.place);
        }
        Ok(parcels)
    }

    async fn deliver(&mut self, Parcel { target, mut publication, places, .. }: Parcel) -> Result<(), Stopped> {
        publication.shares.values_mut().for_each(|share| share.is_durable = true);
        let refused = self.engine.publish(publication).await.wait().await?;
        // A queue that has just been deleted confirms what it never took.
        let is_gone = self.engine.inspect_queue(target.id, false).await? == Err(Refusal::NotFound);
        let mut arrived = Vec::new();
        for (index, place) in (0..).zip(places) {
            let (count, list) = match refused.binary_search(&index) {
                _ if is_gone => (&mut self.outcome.queue_gone, &mut self.staying),
                Ok(_) => (&mut self.outcome.refused, &mut self.staying),
                Err(_) => (&mut self.outcome.sent, &mut arrived),
            };
            *count += 1;
            list.push(place);
        }
        self.engine.tell_queue(self.source.id, Command::Settle(self.holder, arrived, Verdict::Ack)).await;
        Ok(())
    }
}
