//! Fetch, with long polling.

mod reply;
mod session;

use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::FetchRequest;
use millrun_engine::access::Action;
use millrun_engine::batch::Codec;
use millrun_engine::group::TopicKey;
use millrun_engine::log::Isolation;
use millrun_engine::{Fetched, ReadError, Want, Watch};
use tokio::time::{Instant, timeout_at};

pub use session::Session;

use self::session::Entry;
use super::errors::{check_epoch, read_error};
use super::{Call, Closed};
use crate::net::Outgoing;

/// A reply is cut to this whatever the client allows. On a busy disk, a reader's share is what it asks for at once.
const REPLY_BYTES_MAX: u64 = 32 << 20;
/// The same, while slow readers hold all the memory for replies. Others then get less at a time, but never wait.
const REPLY_BYTES_UNDER_PRESSURE: u64 = 64 << 10;
const ZSTD_FROM: i16 = 10;

type Outcome = Result<Fetched, ResponseError>;

pub(super) async fn fetch(call: &Call, session: &mut Session, request: FetchRequest) -> Result<Outgoing, Closed> {
    let deadline = Instant::now() + Duration::from_millis(request.max_wait_ms.max(0) as u64);
    let (min_bytes, max_bytes) = (request.min_bytes.max(0) as u32, request.max_bytes.max(0) as u64);
    let isolation = super::offsets::isolation(request.isolation_level);
    let is_incremental = match session.update(request, call.version) {
        Ok(is_incremental) => is_incremental,
        Err(error) => return Ok(reply::refuse(call.version, error)),
    };

    let watch = Watch::new(min_bytes);
    let may_wait = min_bytes > 0 && deadline > Instant::now() && !session.entries.is_empty();
    let mut outcomes = read(call, &session.entries, isolation, max_bytes, may_wait.then(|| watch.clone())).await?;
    // Records that are there but did not fit count as enough, or a large minimum would slow a reader that is behind.
    let is_final = |outcome: &Outcome| outcome.as_ref().map_or(true, |fetched| fetched.has_more);
    if may_wait && !outcomes.iter().any(is_final) && watch.add(size_of(&outcomes)) {
        outcomes.clear();
        let _ = timeout_at(deadline, watch.wait()).await;
        drop(watch);
        outcomes = read(call, &session.entries, isolation, max_bytes, None).await?;
    }

    let charge = call.broker.replies.charge(size_of(&outcomes) as usize);
    let id = session.id;
    let mut reply =
        reply::encode(call.version, id, isolation == Isolation::Committed, session.report(outcomes, is_incremental));
    reply.hold(charge);
    Ok(reply)
}

fn size_of(outcomes: &[Outcome]) -> u64 {
    outcomes.iter().flatten().map(Fetched::size).sum()
}

async fn read(
    call: &Call,
    entries: &[Entry],
    isolation: Isolation,
    max_bytes: u64,
    watch: Option<std::sync::Arc<Watch>>,
) -> Result<Vec<Outcome>, Closed> {
    let catalog = call.engine.catalog();
    let (mut wants, mut refusals) = (Vec::with_capacity(entries.len()), Vec::with_capacity(entries.len()));
    for run in entries.chunk_by(|a, b| a.topic == b.topic) {
        let topic = call.pass.find(Action::Read, &catalog, &run[0].topic);
        for entry in run {
            let want = topic.and_then(|topic| {
                let log = topic.log(entry.partition).ok_or(ResponseError::UnknownTopicOrPartition)?;
                check_epoch(entry.leader_epoch)?;
                if call.version < ZSTD_FROM && matches!(topic.config.recompress, Some((Codec::Zstd, _))) {
                    return Err(ResponseError::UnsupportedCompressionType);
                }
                let offset = entry.offset.try_into().map_err(|_| ResponseError::OffsetOutOfRange)?;
                Ok(Want { log, offset, max_bytes: entry.max_bytes.max(0) as u64, isolation })
            });
            refusals.push(want.err());
            wants.extend(want);
        }
    }

    let cap = if call.broker.replies.is_spent() { REPLY_BYTES_UNDER_PRESSURE } else { REPLY_BYTES_MAX };
    let mut found = call.engine.read(wants, max_bytes.min(cap), watch).await?.into_iter();
    let mut sent = 0;
    let outcome = |(refusal, entry): (Option<ResponseError>, &Entry)| {
        let mut fetched = match refusal.map_or_else(|| Ok(found.next().expect("each want is answered")), Err)? {
            Err(ReadError::Unknown) if matches!(*entry.topic, TopicKey::Id(_)) => {
                return Err(ResponseError::UnknownTopicId);
            }
            found => found.map_err(|error| read_error(&error))?,
        };
        // Each shard has given its first batch whole, but only the reply's first may exceed the client's limit.
        if sent > 0 && sent + fetched.size() > max_bytes {
            fetched.withhold();
        }
        sent += fetched.size();
        Ok(fetched)
    };
    Ok(refusals.into_iter().zip(entries).map(outcome).collect())
}
