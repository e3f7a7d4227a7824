//! The fixed 61 bytes at the front of a batch.

use super::{Codec, Malformed, Owner};

pub const HEADER_BYTES: usize = 61;
pub(super) const CHECKED_FROM: usize = ATTRIBUTES;

const BASE_OFFSET: usize = 0;
const LENGTH: usize = 8;
const LEADER_EPOCH: usize = 12;
const MAGIC: usize = 16;
const CHECKSUM: usize = 17;
const ATTRIBUTES: usize = 21;
const LAST_OFFSET_DELTA: usize = 23;
const BASE_TIMESTAMP: usize = 27;
const MAX_TIMESTAMP: usize = 35;
const PRODUCER_ID: usize = 43;
const PRODUCER_EPOCH: usize = 51;
const BASE_SEQUENCE: usize = 53;
const COUNT: usize = 57;

const CODEC_BITS: u8 = 0x07;
const APPEND_TIME_BIT: u8 = 0x08;
const TRANSACTIONAL_BIT: u8 = 0x10;
const CONTROL_BIT: u8 = 0x20;

/// Who wrote a batch, and where it stands among that producer's batches for the partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Producer {
    pub id: i64,
    pub epoch: i16,
    pub sequence: i32,
}

#[derive(Clone, Copy, Debug)]
pub struct Header([u8; HEADER_BYTES]);

impl Header {
    pub fn parse(bytes: &[u8]) -> Result<Self, Malformed> {
        // Older formats keep the magic byte at the same place, and may be shorter than this header.
        match bytes.get(MAGIC) {
            Some(2) | None => {}
            Some(&other) => return Err(Malformed::Magic(other as i8)),
        }
        let header = Self(*bytes.first_chunk().ok_or(Malformed::Truncated)?);
        if i32::from_be_bytes(header.get(LENGTH)) < (HEADER_BYTES - LEADER_EPOCH) as i32 {
            return Err(Malformed::Length);
        }
        Ok(header)
    }

    /// A header for no records and no producer, to be filled in and then sealed.
    pub(super) fn blank() -> Self {
        let mut header = Self([0; HEADER_BYTES]);
        header.0[MAGIC] = 2;
        header.set_producer(Producer { id: -1, epoch: -1, sequence: -1 });
        header
    }

    pub fn as_bytes(&self) -> &[u8; HEADER_BYTES] {
        &self.0
    }

    /// The whole batch's size, header included.
    pub fn size(&self) -> usize {
        LEADER_EPOCH + u32::from_be_bytes(self.get(LENGTH)) as usize
    }

    pub fn base_offset(&self) -> u64 {
        u64::from_be_bytes(self.get(BASE_OFFSET))
    }

    /// The offset after the batch's last. Compaction removes records but keeps this.
    pub fn end_offset(&self) -> u64 {
        self.base_offset().saturating_add(u64::from(u32::from_be_bytes(self.get(LAST_OFFSET_DELTA))) + 1)
    }

    pub fn leader_epoch(&self) -> i32 {
        i32::from_be_bytes(self.get(LEADER_EPOCH))
    }

    pub fn checksum(&self) -> u32 {
        u32::from_be_bytes(self.get(CHECKSUM))
    }

    pub fn codec(&self) -> Result<Codec, Malformed> {
        let id = self.flags() & CODEC_BITS;
        Codec::ALL.get(usize::from(id)).copied().ok_or(Malformed::UnknownCodec(id))
    }

    /// Whether every record's time is the batch's maximum, set by the broker.
    pub fn has_append_time(&self) -> bool {
        self.flags() & APPEND_TIME_BIT != 0
    }

    pub fn is_transactional(&self) -> bool {
        self.flags() & TRANSACTIONAL_BIT != 0
    }

    pub fn is_control(&self) -> bool {
        self.flags() & CONTROL_BIT != 0
    }

    pub fn base_timestamp(&self) -> i64 {
        i64::from_be_bytes(self.get(BASE_TIMESTAMP))
    }

    pub fn max_timestamp(&self) -> i64 {
        i64::from_be_bytes(self.get(MAX_TIMESTAMP))
    }

    pub fn producer(&self) -> Option<Producer> {
        let id = i64::from_be_bytes(self.get(PRODUCER_ID));
        let epoch = i16::from_be_bytes(self.get(PRODUCER_EPOCH));
        (id >= 0).then(|| Producer { id, epoch, sequence: i32::from_be_bytes(self.get(BASE_SEQUENCE)) })
    }

    /// Whose transaction the batch is part of, if any.
    pub fn owner(&self) -> Option<Owner> {
        self.producer().filter(|_| self.is_transactional()).map(Owner::from)
    }

    pub fn count(&self) -> u32 {
        u32::from_be_bytes(self.get(COUNT))
    }

    /// Gives the batch its place in a log. Neither field is under the checksum; one node has one leader epoch.
    pub fn place(&mut self, base_offset: u64) {
        self.put(BASE_OFFSET, base_offset.to_be_bytes());
        self.put(LEADER_EPOCH, 0i32.to_be_bytes());
    }

    /// Readies the header for sending `body`, whose records share one timestamp, again: from `producer`, at `now_ms`.
    pub fn restamp(&mut self, producer: Producer, now_ms: i64, body: &[u8]) {
        self.set_base_timestamp(now_ms);
        self.set_max_timestamp(now_ms);
        self.set_producer(producer);
        self.seal(body);
    }

    /// Takes effect with the next [`Self::restamp`].
    pub fn set_transactional(&mut self) {
        self.0[ATTRIBUTES + 1] |= TRANSACTIONAL_BIT;
    }

    pub(super) fn set_control(&mut self) {
        self.0[ATTRIBUTES + 1] |= CONTROL_BIT;
    }

    pub(super) fn set_codec(&mut self, codec: Codec) {
        self.0[ATTRIBUTES + 1] = self.flags() & !CODEC_BITS | codec as u8;
    }

    pub(super) fn set_append_time(&mut self, now: i64) {
        self.0[ATTRIBUTES + 1] |= APPEND_TIME_BIT;
        self.set_max_timestamp(now);
    }

    pub(super) fn set_base_timestamp(&mut self, timestamp: i64) {
        self.put(BASE_TIMESTAMP, timestamp.to_be_bytes());
    }

    pub(super) fn set_max_timestamp(&mut self, timestamp: i64) {
        self.put(MAX_TIMESTAMP, timestamp.to_be_bytes());
    }

    pub(super) fn set_producer(&mut self, producer: Producer) {
        self.put(PRODUCER_ID, producer.id.to_be_bytes());
        self.put(PRODUCER_EPOCH, producer.epoch.to_be_bytes());
        self.put(BASE_SEQUENCE, producer.sequence.to_be_bytes());
    }

    pub(super) fn set_count(&mut self, count: u32) {
        self.put(COUNT, count.to_be_bytes());
    }

    pub(super) fn set_last_offset_delta(&mut self, delta: u32) {
        self.put(LAST_OFFSET_DELTA, delta.to_be_bytes());
    }

    /// Sets the length and checksum for `body`.
    pub(super) fn seal(&mut self, body: &[u8]) {
        self.put(LENGTH, ((HEADER_BYTES - LEADER_EPOCH + body.len()) as u32).to_be_bytes());
        let mut digest = crc_fast::Digest::new(crc_fast::CrcAlgorithm::Crc32Iscsi);
        digest.update(&self.0[CHECKED_FROM..]);
        digest.update(body);
        self.put(CHECKSUM, (digest.finalize() as u32).to_be_bytes());
    }

    fn flags(&self) -> u8 {
        self.0[ATTRIBUTES + 1]
    }

    fn get<const N: usize>(&self, at: usize) -> [u8; N] {
        *self.0[at..].first_chunk().expect("fields lie inside the header")
    }

    fn put<const N: usize>(&mut self, at: usize, value: [u8; N]) {
        self.0[at..at + N].copy_from_slice(&value);
    }
}
