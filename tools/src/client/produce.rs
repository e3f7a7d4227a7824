//! Produce requests, written by hand so that batches go from the caller's memory to the socket without a copy.

use std::io::IoSlice;

use bytes::BufMut;
use kafka_protocol::messages::produce_response::PartitionProduceResponse;
use kafka_protocol::messages::{InitProducerIdRequest, ProduceRequest, ProduceResponse};
use millrun_engine::batch::{HEADER_BYTES, Producer};

use super::connection::seal;
use super::{Connection, PATIENCE_MS, Pending, Result, Sender, accepted, only, patiently};

const FLEXIBLE_FROM: i16 = 9;
const ACKS_ALL: i16 = -1;

/// One batch for one partition. The header is apart, so that one body can be sent many times.
pub struct Outgoing<'a> {
    pub partition: i32,
    pub header: [u8; HEADER_BYTES],
    pub body: &'a [u8],
}

impl<'a> Outgoing<'a> {
    /// A whole batch, as a builder made it.
    pub fn of(partition: i32, batch: &'a [u8]) -> Self {
        let (&header, body) = batch.split_first_chunk().expect("a batch has a header");
        Self { partition, header, body }
    }
}

/// Moves a producer past the records that it has sent. Sequence numbers wrap to 0.
pub fn advance(producer: &mut Producer, records: u32) {
    producer.sequence = producer.sequence.wrapping_add_unsigned(records) & i32::MAX;
}

impl Connection {
    /// The identity of a new idempotent producer, at sequence 0.
    pub async fn new_producer(&mut self) -> Result<Producer> {
        self.init_producer(&InitProducerIdRequest::default().with_transactional_id(None)).await
    }

    pub(super) async fn init_producer(&mut self, request: &InitProducerIdRequest) -> Result<Producer> {
        patiently(async || {
            let answer = self.call(request).await?;
            accepted("give a producer id", answer.error_code, None)?;
            Ok(Producer { id: answer.producer_id.0, epoch: answer.producer_epoch, sequence: 0 })
        })
        .await
    }
}

impl Sender {
    /// Sends the batches, which are for different partitions, with `acks=all`.
    pub async fn produce(&mut self, topic: &str, batches: &[Outgoing<'_>]) -> Result<Pending<ProduceRequest>> {
        self.produce_as(None, topic, batches).await
    }

    pub(super) async fn produce_as(
        &mut self,
        transactional_id: Option<&str>,
        topic: &str,
        batches: &[Outgoing<'_>],
    ) -> Result<Pending<ProduceRequest>> {
        let (mut fields, pending) = self.begin::<ProduceRequest>()?;
        let flexible = pending.version >= FLEXIBLE_FROM;
        let no_tags: &[u8] = if flexible { &[0] } else { &[] };
        let put_length = |out: &mut Vec<u8>, length: usize, width: usize| match flexible {
            true => put_unsigned_varint(out, length + 1),
            false => out.put_uint(length as u64, width),
        };

        fields.reserve(batches.len() * (HEADER_BYTES + 10));
        if let Some(id) = transactional_id {
            put_length(&mut fields, id.len(), 2);
            fields.put_slice(id.as_bytes());
        } else {
            fields.put_slice(if flexible { &[0] } else { &[0xff, 0xff] });
        }
        fields.put_i16(ACKS_ALL);
        fields.put_i32(PATIENCE_MS);
        put_length(&mut fields, 1, 4);
        put_length(&mut fields, topic.len(), 2);
        fields.put_slice(topic.as_bytes());
        put_length(&mut fields, batches.len(), 4);
        let mut gaps = Vec::with_capacity(batches.len());
        for batch in batches {
            fields.put_i32(batch.partition);
            put_length(&mut fields, HEADER_BYTES + batch.body.len(), 4);
            fields.put_slice(&batch.header);
            gaps.push(fields.len());
            fields.put_slice(no_tags);
        }
        fields.put_slice(&no_tags.repeat(2));
        seal(&mut fields, batches.iter().map(|batch| batch.body.len()).sum());

        let mut slices = Vec::with_capacity(2 * batches.len() + 1);
        let mut start = 0;
        for (batch, gap) in batches.iter().zip(gaps) {
            slices.extend([IoSlice::new(&fields[start..gap]), IoSlice::new(batch.body)]);
            start = gap;
        }
        slices.push(IoSlice::new(&fields[start..]));
        self.write(&mut slices).await?;
        Ok(pending)
    }
}

/// Where each batch was put, in order of partition; or the first refusal.
pub fn acknowledged(response: ProduceResponse) -> Result<Vec<PartitionProduceResponse>> {
    let mut answers = only(response.responses)?.partition_responses;
    for answer in &answers {
        accepted("take a batch", answer.error_code, answer.error_message.as_deref())?;
    }
    if !answers.is_sorted_by_key(|answer| answer.index) {
        answers.sort_by_cached_key(|answer| answer.index);
    }
    Ok(answers)
}

fn put_unsigned_varint(out: &mut Vec<u8>, mut value: usize) {
    while value > 0x7f {
        out.put_u8(0x80 | value as u8);
        value >>= 7;
    }
    out.put_u8(value as u8);
}
