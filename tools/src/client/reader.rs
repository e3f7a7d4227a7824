//! Reads the partitions that one broker leads, batch by batch, with a consumer's default fetch sizes.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::AbortedTransaction;
use millrun_engine::batch::{self, Batch, Malformed};

use super::{Connection, EARLIEST, Error, Leader, accepted, only, text};

const PARTITION_BYTES_MAX: i32 = 1 << 20;
const FETCH_BYTES_MAX: i32 = 50 << 20;
const WAIT_MS: i32 = 100;

#[derive(Clone, Copy, Debug)]
pub struct Position {
    pub partition: i32,
    pub offset: u64,
}

pub struct Reader {
    connection: Connection,
    topic: String,
    /// In order of partition.
    positions: Vec<Position>,
    polls: usize,
    skipped: u64,
    reads_committed: bool,
}

impl Reader {
    /// `from` has an offset for each partition of the topic.
    pub async fn open(topic: &str, leader: &Leader, from: &[u64]) -> super::Result<Self> {
        let start = |&partition| Position { partition, offset: from[partition as usize] };
        let positions = leader.partitions.iter().map(start).collect();
        let connection = Connection::open(&leader.address).await?;
        Ok(Self { connection, topic: topic.into(), positions, polls: 0, skipped: 0, reads_committed: false })
    }

    /// Leaves out open and aborted transactions, and the markers that end them.
    pub fn read_committed(self) -> Self {
        Self { reads_committed: true, ..self }
    }

    /// Readies memory for fetches of up to this size, so that the first large one is as quick as the rest.
    pub fn make_room(&mut self, bytes: u64) {
        self.connection.receiver.make_room(bytes.min(FETCH_BYTES_MAX as u64) as usize);
    }

    /// For other requests, between polls.
    pub fn connection(&mut self) -> &mut Connection {
        &mut self.connection
    }

    /// Where the next poll starts, which is also past whatever was left out.
    pub fn positions(&self) -> &[Position] {
        &self.positions
    }

    /// Whether every partition has been read up to its offset in `ends`.
    pub fn has_reached(&self, ends: &[u64]) -> bool {
        self.positions.iter().all(|at| at.offset >= ends[at.partition as usize])
    }

    /// How many offsets were deleted before they could be read.
    pub fn skipped(&self) -> u64 {
        self.skipped
    }

    /// Fetches once, from the partitions that are short of `ends`, waiting briefly if there is nothing.
    /// A batch may begin before the position or end after the end. Its checksum is the caller's to verify.
    pub async fn poll<E: From<Error>>(
        &mut self,
        ends: Option<&[u64]>,
        mut each: impl FnMut(i32, Batch<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let request = self.request(ends);
        let response = self.connection.call(&request).await?;
        accepted("fetch", response.error_code, None)?;
        for answer in response.responses.into_iter().flat_map(|topic| topic.partitions) {
            let partition = answer.partition_index;
            let index = self.positions.binary_search_by_key(&partition, |at| at.partition);
            let at = &mut self.positions[index.map_err(|_| Error::protocol("a partition came unasked"))?];
            if answer.error_code == ResponseError::OffsetOutOfRange.code() {
                let first = only(self.connection.offsets(&self.topic, &[partition], EARLIEST).await?)?.offset;
                if first > at.offset {
                    self.skipped += first - std::mem::replace(&mut at.offset, first);
                    continue;
                }
            }
            accepted("fetch", answer.error_code, None)?;
            let mut aborted = answer.aborted_transactions.unwrap_or_default();
            for batch in batch::batches(&answer.records.unwrap_or_default()) {
                match batch {
                    Ok(batch) => {
                        at.offset = at.offset.max(batch.header.end_offset());
                        if !self.reads_committed || is_committed(batch, &mut aborted) {
                            each(partition, batch)?;
                        }
                    }
                    // A broker may cut the last batch at the byte limit.
                    Err(Malformed::Truncated) => {}
                    Err(malformed) => return Err(Error::protocol(malformed).into()),
                }
            }
        }
        Ok(())
    }

    fn request(&mut self, ends: Option<&[u64]>) -> FetchRequest {
        let is_wanted = |at: &&Position| ends.is_none_or(|ends| at.offset < ends[at.partition as usize]);
        let ask = |at: &Position| {
            FetchPartition::default()
                .with_partition(at.partition)
                .with_fetch_offset(at.offset as i64)
                .with_partition_max_bytes(PARTITION_BYTES_MAX)
        };
        let mut partitions: Vec<_> = self.positions.iter().filter(is_wanted).map(ask).collect();
        // A full response leaves out the last partitions, so each fetch starts where a full one would have ended.
        let first = self.polls * (FETCH_BYTES_MAX / PARTITION_BYTES_MAX) as usize % partitions.len().max(1);
        partitions.rotate_left(first);
        self.polls += 1;
        FetchRequest::default()
            .with_max_wait_ms(WAIT_MS)
            .with_min_bytes(1)
            .with_isolation_level(self.reads_committed.into())
            .with_max_bytes(FETCH_BYTES_MAX)
            .with_topics(vec![FetchTopic::default().with_topic(text(&self.topic)).with_partitions(partitions)])
    }
}

/// Whether the batch holds committed records. A marker takes its transaction out of `aborted`.
fn is_committed(batch: Batch<'_>, aborted: &mut Vec<AbortedTransaction>) -> bool {
    let (header, producer) = (batch.header, batch.header.producer().map(|producer| producer.id));
    let covers = |one: &AbortedTransaction| {
        Some(one.producer_id.0) == producer && one.first_offset <= header.base_offset() as i64
    };
    if header.is_control() {
        aborted.retain(|one| !covers(one));
        return false;
    }
    !(header.is_transactional() && aborted.iter().any(covers))
}
