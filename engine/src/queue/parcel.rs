//! A feed's records on their way to queues: a load is some records of one partition, routed, and a parcel is what one
//! queue, or one partition of a stream, gets of it.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use bytes::Bytes;
use rustc_hash::FxHashMap;
use tokio::sync::oneshot;

use super::Source;
use crate::batch::{Malformed, Record, Records};
use crate::catalog::Catalog;
use crate::log::LogId;
use crate::message::{Message, Parts, Properties, RecordView, without_bcc};
use crate::routing::{Feed, Queue, QueueKind, Vhost};

/// What a routed record costs beyond its bytes, and what each copy of it does.
const RECORD_OVERHEAD_BYTES: usize = 128;
const ENTRY_BYTES: usize = size_of::<(u32, u8)>();

/// One run of a feed from its position. Once it is over, none of its parcels enters a queue, so the next can neither
/// be overtaken by it nor find a gap.
#[derive(Default)]
pub(crate) struct Attempt(OnceLock<String>);

impl Attempt {
    /// Gives the first reason that anybody had.
    pub fn end(&self, reason: impl Into<String>) -> String {
        self.0.get_or_init(|| reason.into()).clone()
    }

    pub fn is_over(&self) -> bool {
        self.0.get().is_some()
    }
}

pub(crate) struct Load {
    pub source: Source,
    pub attempt: Arc<Attempt>,
    pub messages: Vec<Message>,
    /// Each message's, in its partition.
    pub offsets: Vec<u64>,
    /// For each message that goes to a stream, the topics that it has been fed from.
    pub trails: FxHashMap<u32, Vec<u8>>,
    /// The queues that have no room for their parcel, each with the first message that waits.
    full: Mutex<Vec<(Arc<Queue>, u32)>>,
}

pub(crate) struct Parcel {
    pub load: Arc<Load>,
    /// Each message's index, and its level in this queue.
    pub entries: VecDeque<(u32, u8)>,
    /// Told once all of them are durable, and dropped if the attempt is over.
    pub reply: oneshot::Sender<()>,
    /// Whether the repeats have been taken out.
    pub is_sifted: bool,
    /// Whether its load knows that it waits for room.
    pub is_held_up: bool,
}

impl Load {
    fn full(&self) -> MutexGuard<'_, Vec<(Arc<Queue>, u32)>> {
        self.full.lock().expect("a panic stops the process")
    }

    /// Notes the first message that waits for room in `queue`, or that none does.
    pub fn set_waiting(&self, queue: &Arc<Queue>, index: Option<u32>) {
        let mut full = self.full();
        full.retain(|(other, _)| other.id != queue.id);
        full.extend(index.map(|index| (queue.clone(), index)));
    }

    /// The earliest message that waits for room, and where.
    pub fn first_waiting(&self) -> Option<(Arc<Queue>, usize)> {
        self.full().iter().min_by_key(|(_, index)| index).map(|(queue, index)| (queue.clone(), *index as usize))
    }

    pub fn span(&self) -> Range<u64> {
        self.offsets.first().zip(self.offsets.last()).map_or(0..0, |(&first, &last)| first..last + 1)
    }
}

/// A load in the making. Its messages share one buffer.
pub(crate) struct Packer<'a> {
    feed: &'a Feed,
    catalog: &'a Catalog,
    vhost: &'a Vhost,
    /// Given only if the topic has several.
    partition: Option<u32>,
    buffer: Vec<u8>,
    /// Where each message's properties, routing key and body begin and where it ends, and whether it can go as it is.
    cuts: Vec<([usize; 4], bool)>,
    /// The second and the properties of the last record that had no headers.
    bare: Option<(i64, Range<usize>)>,
    offsets: Vec<u64>,
    trails: FxHashMap<u32, Vec<u8>>,
    /// By a stream's partition, or by a queue's first log.
    entries: FxHashMap<LogId, VecDeque<(u32, u8)>>,
    queues: Vec<&'a Arc<Queue>>,
    /// The memory that it takes.
    pub weight: usize,
    pub unrouted: u64,
}

impl<'a> Packer<'a> {
    /// `None` if the feed has been deleted, or has no binding.
    pub fn new(catalog: &'a Catalog, feed: &'a Feed, partition: Option<u32>) -> Option<Self> {
        let vhost = catalog.topology.vhost(&feed.vhost).filter(|_| catalog.topology.is_flowing(feed))?;
        let (cuts, bare, offsets, trails, entries, queues, weight, unrouted) = Default::default();
        let buffer = feed.exchange.as_bytes().to_vec();
        Some(Self {
            feed,
            catalog,
            vhost,
            partition,
            buffer,
            cuts,
            bare,
            offsets,
            trails,
            entries,
            queues,
            weight,
            unrouted,
        })
    }

    /// Takes records, from the offset `from` on, until it has looked at about `bytes` of them.
    pub fn fill(&mut self, runs: &mut VecDeque<Records<'_>>, from: u64, bytes: usize) -> Result<(), Malformed> {
        let mut seen_bytes = 0;
        while let Some(records) = runs.front_mut() {
            for record in records {
                let record = record?;
                if record.offset >= from {
                    self.add(&record);
                    seen_bytes += record.encoded.len() + RECORD_OVERHEAD_BYTES;
                }
                if seen_bytes.max(self.weight) >= bytes {
                    return Ok(());
                }
            }
            runs.pop_front();
        }
        Ok(())
    }

    fn add(&mut self, record: &Record<'_>) {
        let (view, start, index) = (RecordView::new(record), self.buffer.len(), self.offsets.len() as u32);
        let is_bare = view.is_bare();
        match &self.bare {
            // The properties of such records differ only in the offset, and from one second to the next.
            Some((second, last)) if is_bare && *second == record.timestamp.div_euclid(1000) => {
                self.buffer.extend_from_within(last.clone());
                view.renumber(&mut self.buffer[start..]);
            }
            _ => view.write_properties(self.partition, &mut self.buffer),
        }
        let encoded = start..self.buffer.len();
        let properties = Properties::parse(&self.buffer[start..]).expect("they have just been encoded");
        // A key that is too long to be delivered as a routing key is still matched whole.
        let key = record.key.unwrap_or_default();
        let address = Parts { exchange: self.feed.exchange.as_bytes(), routing_key: key, properties: &[], body: &[] };
        self.queues.clear();
        self.vhost.route(address, &properties, &mut self.queues).expect("a feed has its exchange");

        let (priority, mut copies) = (properties.priority.or_else(|| view.priority_header()), 0);
        for queue in &self.queues {
            let log = if queue.kind == QueueKind::Stream {
                let trail = self.trails.entry(index).or_insert_with(|| view.trail_through(&self.feed.topic));
                // Back in a topic that it has left, it would go round for ever.
                let returns = trail.split(|&byte| byte == b',').any(|topic| topic == queue.name.as_bytes());
                self.weight += trail.len();
                self.catalog.stream_topic(queue).filter(|_| !returns).map(|topic| topic.log_for(key))
            } else {
                Some(queue.id.log(0))
            };
            let Some(log) = log else { continue };
            self.entries.entry(log).or_default().push_back((index, queue.rules.level(priority)));
            copies += 1;
        }
        if copies == 0 {
            self.unrouted += 1;
            self.trails.remove(&index);
            return self.buffer.truncate(start);
        }
        let is_plain = is_bare || (properties.header("BCC").is_none() && properties.header("x-death").is_none());
        if is_bare {
            self.bare = Some((record.timestamp.div_euclid(1000), encoded));
        }
        let key_start = self.buffer.len();
        self.buffer.extend_from_slice(view.parts.routing_key);
        let body_start = self.buffer.len();
        self.buffer.extend_from_slice(view.parts.body);
        self.cuts.push(([start, key_start, body_start, self.buffer.len()], is_plain));
        self.offsets.push(record.offset);
        self.weight += self.buffer.len() - start + RECORD_OVERHEAD_BYTES + copies * ENTRY_BYTES;
    }

    pub fn reserve(&mut self, bytes: usize) {
        self.buffer.reserve(bytes);
        self.cuts.reserve(bytes / (2 * RECORD_OVERHEAD_BYTES));
        self.offsets.reserve(bytes / (2 * RECORD_OVERHEAD_BYTES));
    }

    /// The load, each parcel with the log at whose shard it is wanted, and their answers.
    pub fn finish(mut self, log: LogId, attempt: Arc<Attempt>) -> Packed {
        if self.buffer.len() < self.buffer.capacity() / 4 {
            self.buffer.shrink_to_fit();
        }
        let buffer = Bytes::from(self.buffer);
        let exchange = &buffer[..self.feed.exchange.len()];
        let message = |([start, key, body, end], is_plain): ([usize; 4], bool)| {
            let (properties, routing_key, body) = (&buffer[start..key], &buffer[key..body], &buffer[body..end]);
            let message = Message::within(&buffer, Parts { exchange, routing_key, properties, body });
            if is_plain { message } else { without_bcc(&message, &message.properties()).unwrap_or(message) }
        };
        let load = Arc::new(Load {
            source: Source { feed: self.feed.id, log },
            attempt,
            messages: self.cuts.into_iter().map(message).collect(),
            offsets: self.offsets,
            trails: self.trails,
            full: Mutex::default(),
        });
        let wrap = |(log, entries)| {
            let (reply, answer) = oneshot::channel();
            ((log, Parcel { load: load.clone(), entries, reply, is_sifted: false, is_held_up: false }), answer)
        };
        let (parcels, answers) = self.entries.into_iter().map(wrap).unzip();
        Packed { load, parcels, answers }
    }
}

pub(crate) struct Packed {
    pub load: Arc<Load>,
    pub parcels: Vec<(LogId, Parcel)>,
    pub answers: Vec<oneshot::Receiver<()>>,
}
