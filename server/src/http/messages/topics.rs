//! `/api/topics/NAME/records`. Looking shows committed records only, joins no group and commits nothing.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, Query, State};
use millrun_engine::batch::{Builder, Codec, Malformed, batches};
use millrun_engine::catalog::{Topic, partition_for};
use millrun_engine::log::{Aborts, Isolation, LogId};
use millrun_engine::{ReadError, Stopped, Want};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Fields, payload, shown};
use crate::http::topics::find;
use crate::http::{Refusal, Reply, Site};

/// A look makes no more reads than this, however few records they bring.
const READS_MAX: usize = 100;
/// A look ends with the record that takes it past this.
const BYTES_MAX: usize = 4 << 20;
const HEADERS_MAX: usize = 256;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Window {
    #[serde(default)]
    partition: i32,
    /// By default, `count` before the end.
    offset: Option<u64>,
    count: Option<usize>,
}

#[derive(Serialize)]
pub(super) struct Records {
    start: u64,
    /// Where the first open transaction begins, if there is one.
    end: u64,
    /// Where this look began, and where the next should.
    offset: u64,
    next: u64,
    records: Vec<Record>,
    #[serde(skip)]
    bytes: usize,
}

#[derive(Serialize)]
struct Record {
    offset: u64,
    timestamp: i64,
    key: Option<Value>,
    /// Names and values, since a name may come twice.
    headers: Vec<(Value, Option<Value>)>,
    payload: Option<Value>,
    payload_bytes: usize,
}

fn log_of(topic: &Topic, partition: i32) -> Result<LogId, Refusal> {
    topic.log(partition).ok_or_else(|| Refusal::no_such("partition", &partition.to_string()))
}

impl Records {
    fn is_full(&self, count: usize) -> bool {
        self.records.len() == count || self.bytes >= BYTES_MAX
    }

    fn take_in(mut self, bytes: &[u8], aborts: &Aborts, count: usize) -> Result<Self, Malformed> {
        let mut scratch = Vec::new();
        for batch in batches(bytes) {
            let batch = batch?;
            if aborts.hide(&batch.header) {
                self.next = batch.header.end_offset();
                continue;
            }
            for record in batch.records(&mut scratch)? {
                let record = record?;
                if self.is_full(count) {
                    return Ok(Self { next: record.offset, ..self });
                } else if record.offset >= self.next {
                    self.bytes += record.encoded.len();
                    let headers = record.headers.into_iter().take(HEADERS_MAX);
                    self.records.push(Record {
                        offset: record.offset,
                        timestamp: record.timestamp,
                        key: record.key.map(shown),
                        headers: headers.map(|(name, value)| (shown(name), value.map(shown))).collect(),
                        payload: record.value.map(shown),
                        payload_bytes: record.value.map_or(0, <[u8]>::len),
                    });
                }
            }
            self.next = batch.header.end_offset();
        }
        Ok(self)
    }
}

pub(super) async fn browse(
    State(site): State<Arc<Site>>,
    Path(name): Path<String>,
    Query(window): Query<Window>,
) -> Reply<Records> {
    let (log, count) = (log_of(&*find(&site, &name)?, window.partition)?, super::count(window.count)?);
    let mut turn = site.disk_turn.clone().lock_owned().await;
    let status = site.engine().status(vec![log]).await?.remove(0).map_err(Refusal::unavailable)?;
    let (start, end) = (status.bounds.start, status.stable);
    let offset = window.offset.unwrap_or(end.saturating_sub(count as u64)).clamp(start, end);
    let mut found = Records { start, end, offset, next: offset, records: Vec::new(), bytes: 0 };
    for _ in 0..READS_MAX {
        if found.next >= found.end || found.is_full(count) {
            break;
        }
        let want = Want { log, offset: found.next, max_bytes: 0, isolation: Isolation::Committed };
        match site.engine().read(vec![want], 0, None).await?.remove(0) {
            Err(ReadError::OutOfRange(bounds)) => (found.start, found.next) = (bounds.start, bounds.start),
            fetched => {
                let mut fetched = fetched.map_err(Refusal::unavailable)?;
                let (aborts, bytes) = (std::mem::take(&mut fetched.aborts), fetched.into_bytes());
                // Decompressing may take a while.
                let job = tokio::task::spawn_blocking(move || (found.take_in(&bytes, &aborts, count), turn));
                let taken = job.await.map_err(|_| Stopped)?;
                (found, turn) = (taken.0.map_err(Refusal::unavailable)?, taken.1);
            }
        }
    }
    Ok(Json(found))
}

/// Checked as a Kafka producer's batch is, and answered once it is durable.
pub(super) async fn produce(State(site): State<Arc<Site>>, Path(name): Path<String>, mut body: Fields) -> Reply<Value> {
    let (topic, value, key) = (find(&site, &name)?, payload(&mut body)?, body.optional::<String>("key")?);
    let headers: BTreeMap<String, Option<String>> = body.optional("headers")?.unwrap_or_default();
    let by_key = key.as_ref().map(|key| partition_for(key.as_bytes(), topic.logs.len() as u32) as i32);
    let partition = body.optional("partition")?.or(by_key).unwrap_or(0);
    body.finish()?;

    let (engine, log, now_ms) = (site.engine(), log_of(&topic, partition)?, site.engine().clock().wall());
    let headers =
        Vec::from_iter(headers.iter().map(|(name, value)| (name.as_bytes(), value.as_deref().map(str::as_bytes))));
    let (mut builder, mut bytes) = (Builder::default(), Vec::new());
    builder.push(now_ms, key.as_deref().map(str::as_bytes), Some(&value), &headers);
    builder.finish(Codec::None, None, &mut bytes);
    let batch = engine.validate(topic.config.rules(now_ms), &bytes.into()).await.map_err(Refusal::bad)?;
    let appended = engine.append(vec![(log, batch)]).await.wait().await?.remove(0).map_err(Refusal::unavailable)?;
    Ok(Json(json!({ "partition": partition, "offset": appended.offset })))
}
