//! The one check that a producer's batch gets. What passes is stored as it came, unless a rule changes it.

use std::cell::RefCell;
use std::ops::RangeInclusive;

use bytes::Bytes;

use super::{Batch, Codec, HEADER_BYTES, Header, Malformed, Records};

/// A thread keeps no more than this between batches.
const SCRATCH_BYTES_KEPT: usize = 8 << 20;
const NO_TIMESTAMP: i64 = -1;

thread_local! {
    static SCRATCH: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

/// What a topic asks of its batches.
#[derive(Clone, Debug)]
pub struct Rules {
    pub size_max: usize,
    pub expanded_size_max: usize,
    pub needs_keys: bool,
    /// The times that records may carry.
    pub timestamps: RangeInclusive<i64>,
    /// The broker's time, if it replaces the producer's.
    pub append_time: Option<i64>,
    /// The codec and level to store batches in, if not the producer's.
    pub recompress: Option<(Codec, Option<i32>)>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Invalid {
    #[error(transparent)]
    Malformed(#[from] Malformed),
    #[error("the batch has {size} bytes, and max.message.bytes is {limit}")]
    TooLarge { size: usize, limit: usize },
    #[error("{0}")]
    Shape(&'static str),
    #[error("record {0} has no key, which a compacted topic needs")]
    MissingKey(u32),
    #[error("record {0} has a timestamp outside the range that the topic accepts")]
    Timestamp(u32),
    #[error("a producer may not set the log append time")]
    AppendTime,
}

/// A batch that a log may append.
#[derive(Clone, Debug)]
pub struct Valid {
    pub(crate) header: Header,
    pub(crate) body: Bytes,
}

impl Valid {
    pub fn header(&self) -> &Header {
        &self.header
    }

    /// The records of a batch that is not compressed.
    pub(crate) fn plain_records(&self) -> Records<'_> {
        Records::new(&self.header, &self.body)
    }

    /// The records, compressed as the header says.
    pub fn body(&self) -> &[u8] {
        &self.body
    }
}

/// Checks that `bytes` is exactly one well-formed batch that obeys `rules`.
pub fn validate(bytes: &Bytes, rules: &Rules) -> Result<Valid, Invalid> {
    let batch = Batch::parse(bytes)?;
    check_size(&batch.header, rules)?;
    batch.verify()?;
    check_shape(&batch.header, bytes.len())?;

    let (mut header, mut body) = (batch.header, bytes.slice(HEADER_BYTES..));
    let codec = header.codec()?;
    let newest = SCRATCH.with_borrow_mut(|scratch| {
        let outcome = codec.expand(batch.body(), scratch, rules.expanded_size_max).map_err(Invalid::from);
        let outcome = outcome.and_then(|plain| {
            let newest = check_records(Records::new(&header, plain), rules)?;
            if let Some((target, level)) = rules.recompress.filter(|&(target, _)| target != codec) {
                let mut packed = Vec::new();
                target.compress(plain, level, &mut packed);
                header.set_codec(target);
                body = packed.into();
            }
            Ok(newest)
        });
        if scratch.capacity() > SCRATCH_BYTES_KEPT {
            *scratch = Vec::new();
        }
        outcome
    })?;

    match rules.append_time {
        Some(now) => header.set_append_time(now),
        // Some producers leave the maximum unset, and retention and lookups by time depend on it.
        None => header.set_max_timestamp(newest),
    }
    if header.as_bytes() != batch.header.as_bytes() {
        header.seal(&body);
        check_size(&header, rules)?;
    }
    Ok(Valid { header, body })
}

fn check_size(header: &Header, rules: &Rules) -> Result<(), Invalid> {
    let (size, limit) = (header.size(), rules.size_max);
    if size > limit { Err(Invalid::TooLarge { size, limit }) } else { Ok(()) }
}

fn check_shape(header: &Header, sent_bytes: usize) -> Result<(), Invalid> {
    let fault = if header.size() != sent_bytes {
        "a partition takes exactly one batch in each request"
    } else if header.base_offset() != 0 {
        "a producer's batch must have base offset 0"
    } else if header.end_offset() != u64::from(header.count()) {
        "the batch's record count does not match its offset range"
    } else if header.is_control() {
        "a producer may not write control records"
    } else if header.producer().is_some_and(|producer| producer.sequence < 0 || producer.epoch < 0) {
        "a batch with a producer id needs an epoch and a sequence"
    } else if header.is_transactional() && header.producer().is_none() {
        "a transactional batch needs a producer id"
    } else if header.has_append_time() {
        return Err(Invalid::AppendTime);
    } else {
        return Ok(());
    };
    Err(Invalid::Shape(fault))
}

/// Returns the greatest timestamp.
fn check_records(records: Records<'_>, rules: &Rules) -> Result<i64, Invalid> {
    let mut newest = NO_TIMESTAMP;
    for (index, record) in (0..).zip(records) {
        let record = record?;
        if record.offset != u64::from(index) {
            return Err(Invalid::Shape("the batch's records are not numbered in order"));
        }
        if rules.needs_keys && record.key.is_none() {
            return Err(Invalid::MissingKey(index));
        }
        if !rules.timestamps.contains(&record.timestamp) && record.timestamp != NO_TIMESTAMP {
            return Err(Invalid::Timestamp(index));
        }
        newest = newest.max(record.timestamp);
    }
    Ok(newest)
}

impl Default for Rules {
    /// Kafka's size limit, and no other rule.
    fn default() -> Self {
        Self {
            size_max: (1 << 20) + 12,
            expanded_size_max: super::EXPANDED_BYTES_MAX,
            needs_keys: false,
            timestamps: i64::MIN..=i64::MAX,
            append_time: None,
            recompress: None,
        }
    }
}
