//! Produce. Every batch is checked here, on the core that received it, and answered only once it is durable.

use bytes::{BufMut, Bytes, BytesMut};
use kafka_protocol::ResponseError;
use millrun_engine::access::{Action, Resource};
use millrun_engine::batch::{Codec, Header, Invalid, Valid};
use millrun_engine::catalog::{PARTITIONS_MAX, Topic};
use millrun_engine::group::{Name, TopicKey};
use millrun_engine::log::{AppendError, LogId};
use millrun_engine::{Appended, Engine, Pending, Stopped, txn};

use super::errors::Refusal;
use super::transactions::PRODUCE;
use super::wire::{Reader, Style, malformed};
use super::{Closed, name};
use crate::login::Pass;
use crate::net::Outgoing;

const FLEXIBLE_FROM: i16 = 9;
const TOPIC_IDS_FROM: i16 = 13;
const ZSTD_FROM: i16 = 7;

pub struct Produce {
    /// Empty if there is none.
    transactional_id: Name,
    acks: i16,
    /// Each with how many of the batches are its own.
    topics: Vec<(TopicKey, usize)>,
    batches: Vec<(i32, Bytes)>,
}

pub fn decode(body: Bytes, version: i16) -> Result<Produce, Closed> {
    let mut body = Reader { rest: body, flexible: version >= FLEXIBLE_FROM };
    let (transactional_id, acks, _timeout) = (body.string()?, body.i16()?, body.i32()?);
    let transactional_id = if transactional_id.is_empty() { Name::default() } else { name(&transactional_id) };
    let mut request = Produce { transactional_id, acks, topics: Vec::new(), batches: Vec::new() };
    for _ in 0..body.length()? {
        let key =
            if version >= TOPIC_IDS_FROM { TopicKey::Id(body.uuid()?) } else { TopicKey::Name(name(&body.string()?)) };
        let count = body.length()?;
        if request.topics.len().max(request.batches.len() + count) > PARTITIONS_MAX {
            return Err(malformed("it names more partitions than a broker can have"));
        }
        for _ in 0..count {
            request.batches.push((body.i32()?, body.bytes()?));
            body.skip_tags()?;
        }
        body.skip_tags()?;
        request.topics.push((key, count));
    }
    Ok(request)
}

/// A refusal, and the record that caused it if one did.
type Rejected = Box<(Refusal, Option<u32>)>;

fn rejected(refusal: impl Into<Refusal>) -> Rejected {
    Box::new((refusal.into(), None))
}

/// A request whose batches are with the engine.
pub struct Appending {
    version: i16,
    acks: i16,
    topics: Vec<(TopicKey, usize)>,
    /// Each partition, with its log append time or why it was refused.
    partitions: Vec<(i32, Result<i64, Rejected>)>,
    pending: Pending<Result<Appended, AppendError>>,
}

pub async fn begin(engine: &Engine, pass: &Pass, body: Bytes, version: i16) -> Result<Appending, Closed> {
    let Produce { transactional_id, acks, topics, batches } = decode(body, version)?;
    let (mut partitions, mut accepted) = (Vec::with_capacity(batches.len()), Vec::with_capacity(batches.len()));
    let (catalog, mut batches, now_ms) = (engine.catalog(), batches.into_iter(), engine.clock().wall());
    for (key, count) in &topics {
        let topic = if (-1..=1).contains(&acks) {
            pass.find(Action::Write, &catalog, key)
        } else {
            Err(ResponseError::InvalidRequiredAcks)
        };
        for (partition, bytes) in batches.by_ref().take(*count) {
            let checked = match topic {
                Ok(topic) => check(engine, topic, partition, &bytes, version, now_ms).await,
                Err(error) => Err(rejected(error)),
            };
            let outcome = checked.map(|(log, batch)| {
                let header = *batch.header();
                accepted.push((log, batch));
                if header.has_append_time() { header.max_timestamp() } else { -1 }
            });
            partitions.push((partition, outcome));
        }
    }
    let pending = match accepted.iter().find_map(|(_, batch)| batch.header().owner()) {
        None => Ok(engine.append(accepted).await),
        Some(_) if let Err(error) = check_transactional(pass, &transactional_id, acks) => Err(error.into()),
        Some(owner) => {
            match engine.append_in_transaction(transactional_id, owner, PRODUCE.joining(version), accepted).await {
                Err(txn::Refusal::Stopped) => return Err(Stopped.into()),
                outcome => outcome.map_err(|refusal| Refusal::new(PRODUCE.error(version, refusal), refusal)),
            }
        }
    };
    if let Err(refusal) = &pending {
        let checked = partitions.iter_mut().filter(|(_, outcome)| outcome.is_ok());
        checked.for_each(|(_, outcome)| *outcome = Err(rejected(refusal.clone())));
    }
    Ok(Appending { version, acks, topics, partitions, pending: pending.unwrap_or_default() })
}

fn check_transactional(pass: &Pass, id: &str, acks: i16) -> Result<(), ResponseError> {
    if id.is_empty() {
        return Err(ResponseError::TransactionalIdAuthorizationFailed);
    }
    pass.allow(Action::Write, Resource::Transaction(id))?;
    // A commit counts on every write having been answered.
    if acks == 0 { Err(ResponseError::InvalidRequiredAcks) } else { Ok(()) }
}

async fn check(
    engine: &Engine,
    topic: &Topic,
    partition: i32,
    bytes: &Bytes,
    version: i16,
    now_ms: i64,
) -> Result<(LogId, Valid), Rejected> {
    let log = topic.log(partition).ok_or_else(|| rejected(ResponseError::UnknownTopicOrPartition))?;
    if version < ZSTD_FROM && Header::parse(bytes).is_ok_and(|header| header.codec() == Ok(Codec::Zstd)) {
        return Err(rejected(ResponseError::UnsupportedCompressionType));
    }
    let batch = engine.validate(topic.config.rules(now_ms), bytes).await.map_err(|invalid| match invalid {
        Invalid::MissingKey(record) | Invalid::Timestamp(record) => Box::new((invalid.into(), Some(record))),
        invalid => rejected(invalid),
    })?;
    Ok((log, batch))
}

impl Appending {
    /// The reply, unless the producer wants none.
    pub async fn finish(self) -> Result<Option<Outgoing>, Closed> {
        let mut appended = self.pending.wait().await?.into_iter();
        let mut outcomes = self.partitions.into_iter().map(|(partition, checked)| {
            let stored =
                |time| appended.next().expect("each accepted batch is answered").map(|at| (at, time)).map_err(rejected);
            (partition, checked.and_then(stored))
        });
        if self.acks == 0 {
            // Closing the connection is the only way to tell such a producer anything.
            return match outcomes.find_map(|(_, outcome)| outcome.err()) {
                Some(rejected) => Err(Closed::Unacknowledged(
                    rejected.0.message().map_or(rejected.0.error.to_string(), |message| message.to_string()),
                )),
                None => Ok(None),
            };
        }

        let (mut reply, style) = (Outgoing::default(), Style { flexible: self.version >= FLEXIBLE_FROM });
        let out = &mut reply.tail;
        out.reserve(64 + 36 * outcomes.len());
        style.length(out, Some(self.topics.len()));
        for (key, count) in &self.topics {
            style.topic(out, key);
            style.length(out, Some(*count));
            for (partition, outcome) in outcomes.by_ref().take(*count) {
                write_partition(out, self.version, partition, outcome);
            }
            style.no_tags(out);
        }
        out.put_i32(0); // Throttle time.
        style.no_tags(out);
        Ok(Some(reply))
    }
}

fn write_partition(out: &mut BytesMut, version: i16, partition: i32, outcome: Result<(Appended, i64), Rejected>) {
    let style = Style { flexible: version >= FLEXIBLE_FROM };
    let (code, offset, time, start, message, record) = match outcome {
        Ok((at, time)) => (0, at.offset as i64, time, at.start as i64, None, None),
        Err(rejected) => (rejected.0.code(), -1, -1, -1, rejected.0.message(), rejected.1),
    };
    out.put_i32(partition);
    out.put_i16(code);
    out.put_i64(offset);
    out.put_i64(time);
    if version >= 5 {
        out.put_i64(start);
    }
    if version >= 8 {
        style.length(out, Some(record.iter().len()));
        if let Some(record) = record {
            out.put_u32(record);
            style.string(out, message.as_deref());
            style.no_tags(out);
        }
        style.string(out, message.as_deref());
    }
    style.no_tags(out);
}
