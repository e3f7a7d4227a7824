//! One idempotent producer on one connection, flat out or to a schedule.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use kafka_protocol::messages::ProduceRequest;
use millrun_engine::batch::Producer;
use tokio::sync::mpsc;

use super::check::{Entry, Ledger};
use super::consumer::Departures;
use super::deck::Deck;
use super::phase::{Alarm, Phase};
use super::plan::Load;
use crate::client::{self, Connection, Leader, Outgoing, Pending, Receiver, Sender};
use crate::failure::Result;

/// What the producers of one phase share.
pub struct Run<'a> {
    pub topic: &'a str,
    pub load: &'a Load,
    pub phase: &'a Phase,
    /// Messages a second for each connection.
    pub rate: Option<f64>,
    pub lanes: usize,
    pub ledger: &'a RefCell<Ledger>,
    pub departures: Option<&'a Departures>,
}

pub struct Lane {
    connection: Connection,
    source: Source,
}

struct Source {
    number: usize,
    deck: Deck,
    turn: u64,
    /// Each partition, and the producer's next sequence number there.
    partitions: Vec<(i32, Producer)>,
}

struct Sent {
    partition: i32,
    producer: Producer,
    turn: u64,
    messages: u32,
    payload: u64,
    size: usize,
    due: Instant,
}

type InFlight = (Pending<ProduceRequest>, Vec<Sent>);

impl Lane {
    pub async fn open(number: usize, leader: &Leader, deck: Deck, first_partition: usize) -> Result<Self> {
        let mut connection = Connection::open(&leader.address).await?;
        let producer = connection.new_producer().await?;
        let mut partitions: Vec<_> = leader.partitions.iter().map(|&partition| (partition, producer)).collect();
        partitions.rotate_left(first_partition);
        Ok(Self { connection, source: Source { number, deck, turn: 0, partitions } })
    }

    pub fn deck(&self) -> &Deck {
        &self.source.deck
    }

    pub fn into_deck(self) -> Deck {
        self.source.deck
    }

    /// Sends until the phase closes, and returns once everything has been acknowledged.
    pub async fn run(&mut self, run: &Run<'_>) -> Result<()> {
        let Connection { sender, receiver } = &mut self.connection;
        let (lane, window) = (self.source.number as u32, tokio::sync::Semaphore::new(run.load.in_flight as usize));
        let (queue, mut in_flight) = mpsc::unbounded_channel();
        let acknowledge = async {
            while let Some(request) = in_flight.recv().await {
                settle(receiver, request, lane, run).await?;
                window.add_permits(1);
            }
            Ok(())
        };
        tokio::try_join!(self.source.send(sender, &window, queue, run), acknowledge).map(drop)
    }
}

impl Source {
    async fn send(
        &mut self,
        sender: &mut Sender,
        window: &tokio::sync::Semaphore,
        queue: mpsc::UnboundedSender<InFlight>,
        run: &Run<'_>,
    ) -> Result<()> {
        let alarm = run.rate.map(|_| Alarm::new()).transpose()?;
        // Producers take turns through the first interval, so that they do not all send at once.
        let mut scheduled = f64::from(self.deck.card(self.turn).messages) * self.number as f64 / run.lanes as f64;
        loop {
            if let (Some(alarm), Some(due)) = (&alarm, run.due(scheduled)) {
                if !run.phase.is_open_at(due) {
                    return Ok(());
                }
                alarm.sleep_until(due, run.phase).await;
            }
            window.acquire().await.expect("never closed").forget();
            let batches = self.gather(&mut scheduled, run);
            if batches.is_empty() {
                return Ok(());
            }
            let now_ms = jiff::Timestamp::now().as_millisecond();
            let outgoing = |sent: &Sent| {
                let card = self.deck.card(sent.turn);
                Outgoing { partition: sent.partition, header: card.header(sent.producer, now_ms), body: card.body() }
            };
            let pending = sender.produce(run.topic, &batches.iter().map(outgoing).collect::<Vec<_>>()).await?;
            queue.send((pending, batches)).expect("the receiver outlives the sender");
        }
    }

    /// The batches of the next request, in order of partition: those that are due, and fit.
    fn gather(&mut self, scheduled: &mut f64, run: &Run<'_>) -> Vec<Sent> {
        let (now, count_max) = (Instant::now(), self.partitions.len().min(self.deck.hand_max()));
        let (mut batches, mut bytes) = (Vec::with_capacity(count_max), 0);
        while batches.len() < count_max && run.phase.is_open_at(run.due(*scheduled).unwrap_or(now)) {
            let (turn, due) = (self.turn, run.due(*scheduled).unwrap_or(now));
            bytes += self.deck.card(turn).size() as u64;
            // A broker that cannot keep up must not stretch the run without bound.
            let is_overrun = now - due > Duration::ZERO && !run.phase.is_open_at(now - (now - run.phase.start) / 2);
            if is_overrun || (!batches.is_empty() && (due > now || bytes > run.load.request)) {
                break;
            }
            let card = self.deck.deal(turn);
            let index = turn as usize % self.partitions.len();
            let (partition, producer) = self.partitions[index];
            let (messages, payload, size) = (card.messages, card.payload, card.size());
            batches.push(Sent { partition, producer, turn, messages, payload, size, due });
            if let Some(departures) = run.departures {
                departures.note(partition, producer, due);
            }
            client::advance(&mut self.partitions[index].1, messages);
            self.turn += 1;
            *scheduled += f64::from(messages);
            run.phase.spend(payload);
        }
        batches.sort_by_key(|sent| sent.partition);
        batches
    }
}

impl Run<'_> {
    /// When a connection should send the batch that follows its first `messages`.
    fn due(&self, messages: f64) -> Option<Instant> {
        self.rate.map(|rate| self.phase.start + Duration::from_secs_f64(messages / rate))
    }
}

async fn settle(receiver: &mut Receiver, (pending, batches): InFlight, lane: u32, run: &Run<'_>) -> Result<()> {
    let response = receiver.receive(pending).await?;
    let (now, answers) = (Instant::now(), client::acknowledged(response)?);
    if !answers.iter().map(|answer| answer.index).eq(batches.iter().map(|sent| sent.partition)) {
        return Err(client::Error::protocol("the partitions acknowledged are not those sent").into());
    }
    let (mut ledger, tally) = (run.ledger.borrow_mut(), &run.phase.written);
    for (sent, answer) in batches.iter().zip(&answers) {
        let offset = answer.base_offset.try_into().map_err(|_| client::Error::protocol("a negative offset"))?;
        ledger.add(sent.partition, Entry { offset, turn: sent.turn, lane, messages: sent.messages });
        tally.add(now, sent.messages.into(), sent.payload, sent.size as u64);
    }
    for together in batches.chunk_by(|a, b| a.due == b.due) {
        tally.time(now - together[0].due, together.iter().map(|sent| u64::from(sent.messages)).sum());
    }
    Ok(())
}
