//! The clients. They outlive the broker, and each ends with an error when its connection does.

use std::collections::VecDeque;

use millrun::client::{
    Connection, EARLIEST, Error, LATEST, Outgoing, Position, Reader, Result, Topic, acknowledged, only,
};
use millrun_engine::batch::{Batch, Builder, Codec, Producer};

use crate::TOPIC;
use crate::ledger::Ledger;

pub const PARTITIONS: usize = 6;
const IN_FLIGHT_MAX: usize = 5;
const SMALL_BYTES: std::ops::Range<usize> = 1..3_000;
/// Enough to go straight to a segment, rather than through the journal.
const LARGE_BYTES: std::ops::Range<usize> = 140_000..500_000;

/// An encoded batch for each of some partitions, in order.
type Request = Vec<(usize, Vec<u8>)>;

/// An idempotent producer.
pub struct Writer {
    dice: fastrand::Rng,
    noise: Vec<u8>,
    next: [Producer; PARTITIONS],
    last_offsets: [i64; PARTITIONS],
    unanswered: VecDeque<Request>,
}

impl Writer {
    pub async fn new(address: &str, mut dice: fastrand::Rng) -> Result<Self> {
        let producer = Connection::open(address).await?.new_producer().await?;
        let mut noise = vec![0; 2 * LARGE_BYTES.end];
        dice.fill(&mut noise);
        Ok(Self { dice, noise, next: [producer; _], last_offsets: [-1; _], unanswered: VecDeque::new() })
    }

    pub fn unanswered(&self) -> usize {
        self.unanswered.len()
    }

    /// Resends what is unanswered. Given the share of batches that should be large, it goes on with new ones.
    pub async fn run(&mut self, address: &str, ledger: &Ledger, large_share: Option<f64>) -> Result<()> {
        let (mut connection, mut in_flight) = (Connection::open(address).await?, VecDeque::new());
        loop {
            while let Some(share) = large_share.filter(|_| self.unanswered.len() < IN_FLIGHT_MAX) {
                let request = self.compose(share);
                self.unanswered.push_back(request);
            }
            for request in self.unanswered.range(in_flight.len()..) {
                let batches: Vec<_> =
                    request.iter().map(|(partition, bytes)| Outgoing::of(*partition as i32, bytes)).collect();
                in_flight.push_back(connection.sender.produce(TOPIC, &batches).await?);
            }
            let Some(pending) = in_flight.pop_front() else { return Ok(()) };
            let answers = acknowledged(connection.receiver.receive(pending).await?)?;
            let request = self.unanswered.pop_front().unwrap();
            assert!(answers.iter().map(|answer| answer.index as usize).eq(request.iter().map(|sent| sent.0)));
            for ((partition, bytes), answer) in request.into_iter().zip(answers) {
                let last = std::mem::replace(&mut self.last_offsets[partition], answer.base_offset);
                assert!(answer.base_offset > last, "partition {partition}: {} follows {last}", answer.base_offset);
                ledger.acknowledge(partition, answer.base_offset as u64, &Batch::parse(&bytes).unwrap().header);
            }
        }
    }

    fn compose(&mut self, large_share: f64) -> Request {
        let (first, now_ms) = (self.dice.usize(..PARTITIONS), jiff::Timestamp::now().as_millisecond());
        let partitions = first..PARTITIONS.min(first + self.dice.usize(1..=3));
        let batch = |partition: usize| {
            let (mut builder, mut bytes, count) = (Builder::default(), Vec::new(), self.dice.usize(1..=4));
            let sizes = if self.dice.f64() < large_share { LARGE_BYTES } else { SMALL_BYTES };
            for _ in 0..count {
                let value = &self.noise[self.dice.usize(..LARGE_BYTES.end)..][..self.dice.usize(sizes.clone()) / count];
                builder.push(now_ms, None, Some(value), &[]);
            }
            builder.finish(Codec::None, Some(self.next[partition]), &mut bytes);
            self.next[partition].sequence += count as i32;
            (partition, bytes)
        };
        partitions.map(batch).collect()
    }
}

/// Commits ever higher offsets, one at a time.
#[derive(Default)]
pub struct Committer {
    sent: i64,
    answered: Option<i64>,
}

impl Committer {
    pub async fn run(&mut self, address: &str) -> Result<()> {
        let mut connection = Connection::open(address).await?;
        loop {
            self.sent += 1;
            connection.commit(TOPIC, TOPIC, &[Position { partition: 0, offset: self.sent as u64 }]).await?;
            self.answered = Some(self.sent);
        }
    }

    pub async fn check(&self, address: &str) -> Result<()> {
        let found = only(Connection::open(address).await?.committed(TOPIC, TOPIC, vec![0], false).await?)?;
        let possible = self.answered.unwrap_or(-1)..=self.sent;
        assert!(possible.contains(&found), "the committed offset is {found}, outside {possible:?}");
        Ok(())
    }
}

/// Reads the tail, and notes what it is shown.
pub async fn follow(topic: &Topic, ledger: &Ledger) -> Result<()> {
    let mut reader = Reader::open(TOPIC, &topic.leaders[0], &topic.offsets(LATEST).await?).await?;
    loop {
        let note = |partition, batch: Batch<'_>| {
            ledger.serve(partition as usize, &batch.header);
            batch.verify().map_err(Error::protocol)
        };
        reader.poll(None, note).await?;
    }
}

/// Reads every log from end to end. No request may be unanswered.
pub async fn audit(topic: &Topic, ledger: &Ledger) -> Result<()> {
    let (starts, ends) = (topic.offsets(EARLIEST).await?, topic.offsets(LATEST).await?);
    assert_eq!(starts, ledger.starts(), "the logs do not start where they were cut");
    let (mut reader, mut logs) = (Reader::open(TOPIC, &topic.leaders[0], &starts).await?, vec![Vec::new(); PARTITIONS]);
    while !reader.has_reached(&ends) {
        let mut progressed = false;
        let note = |partition, batch: Batch<'_>| {
            logs[partition as usize].push((batch.header.base_offset(), (&batch.header).into()));
            progressed = true;
            batch.verify().map_err(Error::protocol)
        };
        reader.poll(Some(&ends), note).await?;
        assert!(progressed, "the logs end at {ends:?}, but cannot be read that far");
    }
    logs.iter().enumerate().for_each(|(partition, log)| ledger.compare(partition, log));
    Ok(())
}

/// Deletes the records that have passed two audits.
pub async fn trim(address: &str, ledger: &Ledger) -> Result<()> {
    ledger.forget_oldest();
    let starts = Vec::from_iter((0..).zip(ledger.starts()).map(|(partition, offset)| Position { partition, offset }));
    Connection::open(address).await?.trim(TOPIC, &starts).await
}
