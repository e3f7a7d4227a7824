//! The `exactly-once` workload: read, process and write, with the offsets in the transaction.
//!
//! Each partition of the input has a processor, which writes to the same partition of a second topic. A batch of the
//! input is one transaction. Processing gives each record its offset in the input as a key.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::time::{Duration, Instant};

use millrun_engine::batch::{Batch, Builder, Codec, Malformed};
use serde::Serialize;

use super::Bench;
use super::check::Ledger;
use super::consumer::read_to;
use super::deck::{Dealer, Deck};
use super::phase::{Phase, all};
use super::plan::Load;
use super::producer::{Lane, Run};
use super::report::Measured;
use crate::client::{Connection, LATEST, Leader, Position, Reader, Topic, Transactor};
use crate::failure::{Failure, Result};
use crate::units;

#[derive(Clone, Copy, Serialize)]
pub struct Transactions {
    pub committed: u64,
    pub protocol: u8,
    pub retries: u64,
}

struct Processor<'a> {
    input: &'a str,
    partition: i32,
    reader: Reader,
    transactor: Transactor,
    processed: VecDeque<Processed>,
    /// The offset in the input that was last committed.
    committed: u64,
}

struct Processed {
    batch: Vec<u8>,
    /// Bytes of values.
    payload: u64,
    /// The offset in the input that follows it.
    end: u64,
}

/// The input topic's producers, one for each partition, so that a partition holds one deck's turns in order.
struct Feed<'a> {
    topic: &'a str,
    load: &'a Load,
    lanes: Vec<Lane>,
    ledger: RefCell<Ledger>,
    /// The payload that each partition must have waiting.
    share: u64,
    record_bytes: u64,
}

pub async fn run(bench: &Bench<'_>, output: &Topic, load: &Load, dealer: &Dealer<'_>, every: u32) -> Result<Measured> {
    let (input, mut cluster) = (&bench.topic, Connection::open(bench.address).await?);
    let (mut lanes, mut processors, starts) = (Vec::new(), Vec::new(), vec![0; input.partitions]);
    for (index, (from, to)) in one_by_one(input).iter().zip(&one_by_one(output)).enumerate() {
        lanes.push(Lane::open(index, from, dealer.deck(index, input.partitions, 1), 0).await?);
        let reader = Reader::open(&input.name, from, &starts).await?.read_committed();
        let id = format!("{}-{index}", input.name);
        let transactor = Transactor::open(&mut cluster, &id, &input.name, &output.name, to).await?;
        let (partition, processed) = (index as i32, VecDeque::new());
        processors.push(Processor { input: &input.name, partition, reader, transactor, processed, committed: 0 });
    }
    let (share, record_bytes) = (load.bytes.div_ceil(input.partitions as u64), load.batch / u64::from(every));
    let mut feed = Feed { topic: &input.name, load, lanes, ledger: Ledger::new(starts).into(), share, record_bytes };

    if !bench.args.warmup.is_zero() {
        let ends = feed.top_up(&processors).await?;
        process("warm-up", bench.args.warmup, load, &mut processors, &ends).await?;
    }
    let ends = feed.top_up(&processors).await?;
    let retries = |processors: &[Processor]| processors.iter().map(|each| each.transactor.retries).sum::<u64>();
    let (retries_before, meter) = (retries(&processors), bench.start_meter().await?);
    let phase = process("timed", bench.args.duration(), load, &mut processors, &ends).await?;
    let produce = phase.written.since(phase.start);
    let messages =
        produce.ok_or_else(|| Failure::Usage("nothing was processed: --duration is too short".into()))?.messages;
    let cpu = meter.stop(messages).await?;
    let transactions = Some(Transactions {
        committed: messages / u64::from(every),
        protocol: processors[0].transactor.protocol,
        retries: retries(&processors) - retries_before,
    });

    let decks = feed.lanes.into_iter().map(Lane::into_deck);
    let check = Some(check(output, &mut processors, decks).await.try_into()?);
    Ok(Measured { produce, transactions, check, ..Measured::new(cpu) })
}

/// Each partition by itself, in order.
fn one_by_one(topic: &Topic) -> Vec<Leader> {
    let alone = |leader: &Leader, partition| Leader { address: leader.address.clone(), partitions: vec![partition] };
    let each = topic.leaders.iter().flat_map(|leader| leader.partitions.iter().map(|&index| alone(leader, index)));
    let mut each = Vec::from_iter(each);
    each.sort_by_key(|leader| leader.partitions[0]);
    each
}

async fn process(
    label: &'static str,
    duration: Duration,
    load: &Load,
    processors: &mut [Processor<'_>],
    ends: &[u64],
) -> Result<Phase> {
    let phase = Phase::begin(label, duration, load.bytes);
    phase.show(all(processors.iter_mut().map(|processor| processor.run(&phase, ends)))).await?;
    Ok(phase)
}

impl Feed<'_> {
    /// Writes enough for a whole phase, and returns where the input ends.
    async fn top_up(&mut self, processors: &[Processor<'_>]) -> Result<Vec<u64>> {
        let (ends, ledger) = (self.ledger.borrow().ends(), &self.ledger);
        let fill = async |((lane, processor), end): ((&mut Lane, &Processor), u64)| {
            let waiting = (end - processor.committed) * self.record_bytes;
            let phase = &Phase::begin("input", Duration::MAX, self.share.saturating_sub(waiting));
            let (topic, load) = (self.topic, self.load);
            lane.run(&Run { topic, load, phase, rate: None, lanes: 1, ledger, departures: None }).await
        };
        all(self.lanes.iter_mut().zip(processors).zip(ends).map(fill)).await?;
        Ok(ledger.borrow().ends())
    }
}

impl Processor<'_> {
    /// Until the phase closes, or the input ends.
    async fn run(&mut self, phase: &Phase, ends: &[u64]) -> Result<()> {
        while self.committed < ends[self.partition as usize] && phase.is_open_at(Instant::now()) {
            let Some(Processed { batch, payload, end }) = self.processed.pop_front() else {
                self.read(ends).await?;
                continue;
            };
            let (began, batch) = (Instant::now(), Batch::parse(&batch).expect("the builder made it"));
            phase.spend(payload);
            self.transact(batch, end, true).await?;
            self.committed = end;
            let (now, messages) = (Instant::now(), batch.header.count().into());
            phase.written.add(now, messages, payload, batch.bytes().len() as u64);
            phase.written.time(now - began, messages);
        }
        Ok(())
    }

    async fn transact(&mut self, batch: Batch<'_>, offset: u64, commit: bool) -> Result<()> {
        self.transactor.begin(batch).await?;
        self.transactor.add_offset(self.input, Position { partition: self.partition, offset }).await?;
        Ok(self.transactor.end(commit).await?)
    }

    /// Processes what one fetch brings.
    async fn read(&mut self, ends: &[u64]) -> Result<()> {
        let (processed, mut builder, mut scratch) = (RefCell::new(&mut self.processed), Builder::default(), Vec::new());
        let each = |_, _, found: Batch<'_>| {
            let (mut payload, mut batch) = (0, Vec::new());
            for record in found.records(&mut scratch).map_err(damaged)? {
                let record = record.map_err(damaged)?;
                builder.push(0, Some(&record.offset.to_be_bytes()), record.value, &[]);
                payload += record.value.unwrap_or_default().len() as u64;
            }
            if !builder.is_empty() {
                builder.finish(Codec::None, None, &mut batch);
                processed.borrow_mut().push_back(Processed { batch, payload, end: found.header.end_offset() });
            }
            Ok(())
        };
        read_to(&mut self.reader, ends, || processed.borrow().is_empty(), each).await?;
        let is_short = self.processed.is_empty();
        if is_short { Err(Failure::Check("the input lacks messages that were acknowledged".into())) } else { Ok(()) }
    }

    /// A transaction that must leave no trace, in the output or in the group.
    async fn abort_one(&mut self) -> Result<()> {
        let (mut builder, mut batch) = (Builder::default(), Vec::new());
        builder.push(0, None, Some(b"aborted"), &[]);
        builder.finish(Codec::None, None, &mut batch);
        self.transact(Batch::parse(&batch).expect("the builder made it"), self.committed + 1, false).await
    }
}

fn damaged(cause: Malformed) -> Failure {
    Failure::Check(format!("a batch is damaged: {cause}"))
}

async fn check(output: &Topic, processors: &mut [Processor<'_>], decks: impl Iterator<Item = Deck>) -> Result<String> {
    all(processors.iter_mut().map(Processor::abort_one)).await?;
    let (starts, ends) = (vec![0; output.partitions], output.offsets(LATEST).await?);
    let compare = async |((processor, deck), leader): ((&mut Processor<'_>, Deck), Leader)| {
        let (partition, committed, mut expected) = (processor.partition, processor.committed, Expected::new(deck));
        let mut reader = Reader::open(&output.name, &leader, &starts).await?.read_committed();
        read_to(&mut reader, &ends, || true, |_, _, batch| expected.compare(partition, batch)).await?;
        let (found, held) = (expected.offset, processor.transactor.committed(processor.input, partition).await?);
        if found != committed || held.max(0) as u64 != committed {
            let what = format!("{committed} messages were committed, but {found} came back and the group is at {held}");
            return Err(Failure::Check(format!("partition {partition}: {what}")));
        }
        Ok(())
    };
    all(processors.iter_mut().zip(decks).zip(one_by_one(output)).map(compare)).await?;
    let messages = units::count(processors.iter().map(|processor| processor.committed).sum());
    Ok(format!("{messages} messages read back once each, with the group's offsets; aborted ones left no trace"))
}

/// What a partition of the output must hold next.
struct Expected {
    deck: Deck,
    turn: u64,
    offset: u64,
    scratch: [Vec<u8>; 2],
}

impl Expected {
    fn new(deck: Deck) -> Self {
        Self { deck, turn: 0, offset: 0, scratch: Default::default() }
    }

    fn compare(&mut self, partition: i32, found: Batch<'_>) -> Result<()> {
        found.verify().map_err(damaged)?;
        let ([ours, theirs], sent) = (&mut self.scratch, self.deck.deal(self.turn).batch());
        let mut records = found.records(theirs).map_err(damaged)?;
        let mut is_same = found.header.count() == sent.header.count();
        for sent in sent.records(ours).map_err(damaged)? {
            let (sent, record) = (sent.map_err(damaged)?, records.next().transpose().map_err(damaged)?);
            is_same &= record.is_some_and(|r| r.key == Some(&self.offset.to_be_bytes()) && r.value == sent.value);
            self.offset += 1;
        }
        self.turn += 1;
        if !is_same {
            let (at, turn) = (found.header.base_offset(), self.turn);
            return Err(Failure::Check(format!("partition {partition}: offset {at} does not hold transaction {turn}")));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::super::args::Workload;
    use super::*;

    #[test]
    fn a_transaction_that_is_repeated_skipped_or_changed_is_found() {
        let load = Load::preset(Workload::Typical);
        let deck = || Dealer::new(&load).unwrap().deck(0, 1, 1);
        // Each batch of the output has the values of one turn, and keys that count from an offset.
        let compare = |log: &[(u64, u64)]| {
            let mut expected = Expected::new(deck());
            log.iter().try_for_each(|&(turn, first)| {
                let (mut deck, mut scratch, mut builder, mut bytes) = (deck(), vec![], Builder::default(), vec![]);
                for (offset, record) in (first..).zip(deck.deal(turn).batch().records(&mut scratch).unwrap()) {
                    builder.push(0, Some(&offset.to_be_bytes()), record.unwrap().value, &[]);
                }
                builder.finish(Codec::None, None, &mut bytes);
                expected.compare(0, Batch::parse(&bytes).unwrap())
            })
        };
        compare(&[(0, 0), (1, 16)]).unwrap();
        for second in [(0, 0), (2, 32), (0, 16), (1, 17)] {
            assert!(matches!(compare(&[(0, 0), second]), Err(Failure::Check(how)) if how.contains("transaction 2")));
        }
    }
}
