//! Fetch sessions, which let a client with many quiet partitions send and receive only what has changed.
//!
//! A session belongs to its connection, so it needs no lock and no eviction. A client that reconnects is told that
//! its session is gone, and starts another.

use std::rc::Rc;
use std::sync::atomic::{AtomicU32, Ordering};

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{FetchRequest, TopicName};
use millrun_engine::catalog::PARTITIONS_MAX;
use millrun_engine::group::TopicKey;
use millrun_engine::log::Bounds;
use rustc_hash::{FxHashMap, FxHashSet};

use super::Outcome;
use crate::kafka::name;

const TOPIC_IDS_FROM: i16 = 13;
const OPEN_EPOCH: i32 = 0;
const CLOSE_EPOCH: i32 = -1;

static SESSIONS: AtomicU32 = AtomicU32::new(0);

#[derive(Clone)]
pub struct Entry {
    pub topic: Rc<TopicKey>,
    pub partition: i32,
    pub offset: i64,
    pub max_bytes: i32,
    pub leader_epoch: i32,
    /// What the client was last told, with the last stable offset.
    reported: Option<(Bounds, u64)>,
}

#[derive(Default)]
pub struct Session {
    /// 0 when the client has not asked for a session.
    pub id: i32,
    next_epoch: i32,
    uses_ids: bool,
    /// The partitions to read, in order.
    pub entries: Vec<Entry>,
}

impl Session {
    /// Takes in a request. True if it is an incremental one.
    pub fn update(&mut self, request: FetchRequest, version: i16) -> Result<bool, ResponseError> {
        let uses_ids = version >= TOPIC_IDS_FROM;
        let key =
            |topic: &TopicName, id| Rc::new(if uses_ids { TopicKey::Id(id) } else { TopicKey::Name(name(topic)) });
        let named = request.topics.iter().flat_map(|topic| {
            let key = key(&topic.topic, topic.topic_id);
            topic.partitions.iter().map(move |wanted| Entry {
                topic: key.clone(),
                partition: wanted.partition,
                offset: wanted.fetch_offset,
                max_bytes: wanted.partition_max_bytes,
                leader_epoch: wanted.current_leader_epoch,
                reported: None,
            })
        });
        if let OPEN_EPOCH | CLOSE_EPOCH = request.session_epoch {
            let fresh_id = || (SESSIONS.fetch_add(1, Ordering::Relaxed) % i32::MAX as u32) as i32 + 1;
            let id = if request.session_epoch == OPEN_EPOCH { fresh_id() } else { 0 };
            *self = Self { id, next_epoch: 1, uses_ids, entries: named.collect() };
            return Ok(false);
        }

        if self.id == 0 || request.session_id != self.id {
            return Err(ResponseError::FetchSessionIdNotFound);
        } else if request.session_epoch != self.next_epoch {
            return Err(ResponseError::InvalidFetchSessionEpoch);
        } else if uses_ids != self.uses_ids {
            return Err(ResponseError::FetchSessionTopicIdError);
        }
        self.next_epoch = self.next_epoch.checked_add(1).unwrap_or(1);
        let forgotten = request.forgotten_topics_data.iter().flat_map(|topic| {
            let key = key(&topic.topic, topic.topic_id);
            topic.partitions.iter().map(move |&partition| (key.clone(), partition))
        });
        self.merge(named.collect(), forgotten.collect());
        if self.entries.len() > PARTITIONS_MAX {
            *self = Self::default();
            return Err(ResponseError::FetchSessionIdNotFound);
        }
        Ok(true)
    }

    fn merge(&mut self, named: Vec<Entry>, forgotten: FxHashSet<(Rc<TopicKey>, i32)>) {
        let place = |entry: &Entry| (entry.topic.clone(), entry.partition);
        let mut unplaced: FxHashMap<_, _> = named.iter().map(|entry| (place(entry), entry)).collect();
        for entry in &mut self.entries {
            if let Some(newer) = unplaced.remove(&place(entry)) {
                *entry = Entry { reported: entry.reported, ..newer.clone() };
            }
        }
        self.entries.extend(named.iter().filter_map(|entry| unplaced.remove(&place(entry)).cloned()));
        self.entries.retain(|entry| !forgotten.contains(&place(entry)));
    }

    /// Pairs each entry with its outcome, leaving out what an incremental fetch need not say again.
    pub fn report(&mut self, outcomes: Vec<Outcome>, is_incremental: bool) -> Vec<(Rc<TopicKey>, i32, Outcome)> {
        let (mut told, mut served) = (Vec::new(), Vec::new());
        for (mut entry, mut outcome) in std::mem::take(&mut self.entries).into_iter().zip(outcomes) {
            let bounds = outcome.as_ref().ok().map(|fetched| (fetched.bounds, fetched.stable));
            let has_records = outcome.as_ref().is_ok_and(|fetched| !fetched.chunks.is_empty());
            if entry.reported.is_some() && matches!(outcome, Err(ResponseError::UnknownTopicId)) {
                outcome = Err(ResponseError::InconsistentTopicId);
            }
            if !is_incremental || has_records || bounds.is_none() || bounds != entry.reported {
                told.push((entry.topic.clone(), entry.partition, outcome));
            }
            entry.reported = bounds;
            // Those that were served go last, so that a full reply cannot starve the others.
            if self.id != 0 {
                if has_records { &mut served } else { &mut self.entries }.push(entry);
            }
        }
        self.entries.append(&mut served);
        told
    }
}
