//! A stream is a topic with one partition. Consuming from it removes nothing: each consumer is a cursor of its own.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tokio::sync::Notify;

use super::Host;
use crate::batch::batches;
use crate::log::LogId;
use crate::message::Message;
use crate::queue::{BATCH_BYTES, Command, Consumer, ConsumerId, Delivery, Place, Refusal, Status, StreamStart};
use crate::shard::Shard;
use crate::{ReadError, Seek, Want, Watch};

struct Reader {
    consumer: Consumer,
    unacknowledged: BTreeSet<u64>,
    /// Tells its task that it has room again, or is gone.
    news: Rc<Notify>,
}

#[derive(Default)]
pub(super) struct Readers {
    all: RefCell<FxHashMap<ConsumerId, Reader>>,
    /// Several consumers may hold the same offset, so a delivery's place is its number among all of the stream's.
    deliveries: Cell<u64>,
}

impl Readers {
    pub fn remove(&self, goes: impl Fn(ConsumerId) -> bool) -> Vec<Consumer> {
        let mut all = self.all.borrow_mut();
        all.extract_if(|&id, _| goes(id))
            .inspect(|(_, gone)| gone.news.notify_one())
            .map(|(_, gone)| gone.consumer)
            .collect()
    }

    fn with<T>(&self, id: ConsumerId, look: impl FnOnce(&mut Reader) -> T) -> Option<T> {
        self.all.borrow_mut().get_mut(&id).map(look)
    }
}

impl Shard {
    pub(super) async fn command_stream(self: &Rc<Self>, host: &Rc<Host>, command: Command) {
        let log = self.shared.catalog().stream_log(&host.state.borrow().queue);
        let Some(log) = log else { return super::refuse(super::Input::Command(command), Refusal::NotFound) };
        let readers = &host.readers;
        match command {
            Command::Consume(subscription, reply) => {
                let Some(offset) = self.stream_offset(log, subscription.from.unwrap_or(StreamStart::Next)).await else {
                    return drop(reply.send(Err(Refusal::Damaged)));
                };
                let (id, news) = (subscription.id, Rc::new(Notify::new()));
                let reader = Reader {
                    consumer: Consumer::new(subscription, 0),
                    unacknowledged: BTreeSet::new(),
                    news: news.clone(),
                };
                readers.all.borrow_mut().insert(id, reader);
                let _ = reply.send(Ok(()));
                let (shard, host) = (self.clone(), host.clone());
                tokio::task::spawn_local(async move {
                    shard.read_stream(&host.readers, id, &news, log, offset).await;
                    host.readers.remove(|other| other == id).into_iter().for_each(Consumer::end);
                });
            }
            Command::Cancel(id) => readers.remove(|other| other == id).into_iter().for_each(Consumer::end),
            Command::Credit(id, bytes) => {
                readers.with(id, |reader| {
                    reader.consumer.sent_bytes = reader.consumer.sent_bytes.saturating_sub(bytes);
                    reader.news.notify_one();
                });
            }
            Command::Settle(holder, mut places, _) => {
                for (_, reader) in readers.all.borrow_mut().iter_mut().filter(|(id, _)| id.holder == holder) {
                    places.retain(|place| !reader.unacknowledged.remove(&place.offset));
                    reader.consumer.unacknowledged = reader.unacknowledged.len() as u32;
                    reader.news.notify_one();
                }
            }
            Command::Release(holder, reply) => {
                readers.remove(|id| id.holder == holder);
                let _ = reply.send(Ok(()));
            }
            Command::Sync(reply) => drop(reply.send(Ok(()))),
            Command::Inspect { reply, .. } => drop(reply.send(Ok(self.stream_status(host, log).await))),
            Command::Delete { if_unused, if_empty, reply } => {
                self.delete_if(host, self.stream_status(host, log).await, if_unused, if_empty, reply).await;
            }
            Command::Get(..) | Command::Purge(_) | Command::Survey { .. } => {
                super::refuse(super::Input::Command(command), Refusal::IsStream)
            }
        }
    }

    async fn stream_status(&self, host: &Host, log: LogId) -> Status {
        let found = self.engine().status(vec![log]).await.ok().and_then(|mut found| found.pop()?.ok());
        let (bounds, bytes) = found.map(|found| (found.bounds, found.size_bytes)).unwrap_or_default();
        let readers = host.readers.all.borrow();
        let unacknowledged = readers.values().map(|reader| reader.unacknowledged.len() as u64).sum();
        let (ready, consumers) = (bounds.end - bounds.start, readers.len() as u32);
        Status { ready, unacknowledged, bytes, consumers, entered: bounds.end, left: bounds.start, oldest_ms: None }
    }

    async fn stream_offset(&self, log: LogId, from: StreamStart) -> Option<u64> {
        let bounds = self.engine().status(vec![log]).await.ok()?.pop()?.ok()?.bounds;
        let offset = match from {
            StreamStart::First => bounds.start,
            StreamStart::Next => bounds.end,
            StreamStart::Last => bounds.end.saturating_sub(1),
            StreamStart::Offset(offset) => offset,
            StreamStart::Time(ms) => {
                let found = self.engine().seek(vec![(log, Seek::Time(ms))]).await.ok()?.pop()?.ok()?;
                found.map_or(bounds.end, |found| found.offset)
            }
        };
        Some(offset.clamp(bounds.start, bounds.end))
    }

    /// Feeds one consumer until it is gone or the stream cannot be read.
    async fn read_stream(
        &self,
        readers: &Readers,
        id: ConsumerId,
        news: &Notify,
        log: LogId,
        mut offset: u64,
    ) -> Option<()> {
        loop {
            let (want, watch) = (
                Want { log, offset, max_bytes: BATCH_BYTES as u64, isolation: crate::log::Isolation::Committed },
                Watch::new(1),
            );
            let bytes = match self.engine().read(vec![want], u64::MAX, Some(Arc::clone(&watch))).await.ok()?.pop()? {
                // Retention has overtaken it.
                Err(ReadError::OutOfRange(bounds)) if offset < bounds.start => {
                    offset = bounds.start;
                    continue;
                }
                fetched => fetched.ok()?.into_bytes(),
            };
            while bytes.is_empty() {
                readers.with(id, |_| ())?;
                tokio::select! {
                    biased;
                    () = watch.wait() => break,
                    () = news.notified() => {}
                }
            }
            drop(watch);
            let mut scratch = Vec::new();
            for batch in batches(&bytes) {
                let batch = batch.ok()?;
                for record in batch
                    .records(&mut scratch)
                    .ok()?
                    .filter(|record| record.as_ref().is_ok_and(|record| record.offset >= offset))
                {
                    let record = record.ok()?;
                    while !readers.with(id, |reader| reader.consumer.claim())? {
                        readers.with(id, |reader| reader.consumer.flush());
                        news.notified().await;
                    }
                    let message = Message::of_topic_record(&record, record.offset);
                    readers.with(id, |reader| {
                        let number = readers.deliveries.replace(readers.deliveries.get() + 1);
                        reader.unacknowledged.insert(number);
                        reader.consumer.push(Delivery {
                            place: Place { level: 0, offset: number },
                            redelivered: false,
                            message,
                        });
                    });
                }
                offset = batch.header.end_offset();
            }
            readers.with(id, |reader| reader.consumer.flush())?;
        }
    }
}
