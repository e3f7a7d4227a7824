//! A stream is a topic. Consuming from it removes nothing: each consumer is a cursor of its own.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tokio::sync::Notify;

use super::Host;
use super::feeds::is_same;
use super::tap::Tap;
use crate::catalog::Topic;
use crate::message::RecordView;
use crate::queue::{BATCH_BYTES, Command, Consumer, ConsumerId, Delivery, Place, Refusal, Status, StreamView};
use crate::shard::Shard;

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
        let topic = self.shared.catalog().stream_topic(&host.state.borrow().queue).cloned();
        let Some(topic) = topic else { return self.refuse(super::Input::Command(command), Refusal::NotFound) };
        let readers = &host.readers;
        match command {
            Command::Consume(mut subscription, reply) => {
                let view = subscription.from.take().unwrap_or_default();
                let Some(tap) = self.open_tap(&topic, &view).await else {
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
                    shard.read_stream(&host.readers, id, &news, topic, &view, tap).await;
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
            Command::Inspect { reply, .. } => drop(reply.send(Ok(self.stream_status(host, &topic).await))),
            Command::Delete { if_unused, if_empty, reply } => {
                let mut status = self.stream_status(host, &topic).await;
                // A topic that outlasts its stream loses nothing.
                if self.shared.catalog().own_topic(&host.state.borrow().queue).is_none() && !if_empty {
                    status.ready = 0;
                }
                self.delete_if(host, status, if_unused, if_empty, reply).await;
            }
            Command::Get(..) | Command::Purge(_) | Command::Survey { .. } => {
                self.refuse(super::Input::Command(command), Refusal::IsStream)
            }
        }
    }

    async fn stream_status(&self, host: &Host, topic: &Topic) -> Status {
        let mut status = Status::default();
        for found in self.engine().status(topic.logs.clone()).await.into_iter().flatten().flatten() {
            status.entered += found.bounds.end;
            status.left += found.bounds.start;
            status.bytes += found.size_bytes;
        }
        let readers = host.readers.all.borrow();
        let unacknowledged = readers.values().map(|reader| reader.unacknowledged.len() as u64).sum();
        Status { ready: status.entered - status.left, unacknowledged, consumers: readers.len() as u32, ..status }
    }

    async fn open_tap(&self, topic: &Topic, view: &StreamView) -> Option<Tap> {
        let mut cursors = Vec::new();
        for (partition, &log) in (0..).zip(&topic.logs).filter(|(at, _)| view.partition.is_none_or(|only| only == *at))
        {
            cursors.push(self.open_cursor(partition, log, view.start).await.ok()?);
        }
        Some(Tap::new(cursors, BATCH_BYTES))
    }

    /// Serves one consumer until it is gone or the stream cannot be read.
    async fn read_stream(
        &self,
        readers: &Readers,
        id: ConsumerId,
        news: &Notify,
        mut topic: Arc<Topic>,
        view: &StreamView,
        mut tap: Tap,
    ) -> Option<()> {
        loop {
            let is_gone = async {
                while readers.with(id, |_| ()).is_some() {
                    news.notified().await;
                }
            };
            let page = tokio::select! {
                biased;
                () = is_gone => return None,
                () = self.outlive(|now| is_same(now.topic_by_id(topic.id), Some(&topic))) => None,
                page = tap.next(self) => Some(page.ok()?),
            };
            let Some(page) = page else {
                topic = self.shared.catalog().topic_by_id(topic.id)?.clone();
                if view.partition.is_none() {
                    tap.widen(&topic);
                }
                continue;
            };
            let partition = (topic.logs.len() > 1).then_some(page.partition);
            for record in page.records() {
                let record = record.ok()?;
                tokio::task::consume_budget().await;
                if view.filter.as_ref().is_some_and(|filter| !filter.passes(&record)) {
                    continue;
                }
                while !readers.with(id, |reader| reader.consumer.claim())? {
                    readers.with(id, |reader| reader.consumer.flush());
                    news.notified().await;
                }
                let message = RecordView::new(&record).to_message(partition);
                readers.with(id, |reader| {
                    let number = readers.deliveries.replace(readers.deliveries.get() + 1);
                    reader.unacknowledged.insert(number);
                    let place = Place { level: 0, offset: number };
                    reader.consumer.push(Delivery { place, redelivered: false, message });
                });
            }
            readers.with(id, |reader| reader.consumer.flush())?;
        }
    }
}
