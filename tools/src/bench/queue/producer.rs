//! For `--via-topic`: writes the publisher's messages, with the same keys, to the topic that feeds the exchange.
//!
//! A topic takes records whether or not its queues keep up, so here a message is in flight until it has been delivered.

use std::collections::VecDeque;
use std::time::Instant;

use millrun_engine::batch::{Builder, Codec};
use millrun_engine::clock::Clock;

use super::Run;
use super::bodies::Bodies;
use crate::client::{Connection, Outgoing, acknowledged};
use crate::failure::Result;

const BATCH_BYTES: usize = 128 << 10;
/// As in Kafka's idempotent producers.
const REQUESTS_MAX: usize = 5;

pub struct Producer<'a> {
    connection: Connection,
    topic: &'a str,
    /// For each message in turn.
    keys: Vec<String>,
    bodies: &'a Bodies,
}

impl<'a> Producer<'a> {
    /// Creates the topic, with one partition so that the queues' order can be checked.
    pub async fn open(address: &str, topic: &'a str, keys: Vec<String>, bodies: &'a Bodies) -> Result<Self> {
        let configs = [("max.message.bytes".into(), i32::MAX.to_string())];
        let mut connection = Connection::open(address).await?;
        connection.create_topic(topic, 1, &configs).await?;
        Ok(Self { connection, topic, keys, bodies })
    }

    /// Produces while the phase is open, up to the serial number `end`, and returns when all is acknowledged.
    pub async fn run(&mut self, run: &Run<'_>, end: u64) -> Result<()> {
        let Run { phase, departures, sent, load, .. } = run;
        let (in_flight, mut unanswered) = (u64::from(load.in_flight), VecDeque::new());
        let (mut builder, mut batch, now_ms) = (Builder::default(), Vec::new(), Clock::system().wall());
        loop {
            let (first, now) = (sent.get(), Instant::now());
            let (is_over, step) = (first == end || !phase.is_open_at(now), in_flight.div_ceil(4));
            let has_room = first + step <= run.delivered.get().saturating_add(in_flight);
            if is_over || !has_room || unanswered.len() == REQUESTS_MAX {
                match unanswered.pop_front() {
                    Some((pending, messages, bytes)) => {
                        acknowledged(self.connection.receiver.receive(pending).await?)?;
                        phase.written.add(Instant::now(), messages, bytes, 0);
                    }
                    None if is_over => return Ok(()),
                    None => run.progress.notified().await,
                }
                continue;
            }
            let (mut serial, mut bytes) = (first, 0);
            while serial < end.min(first + step) && builder.size() < BATCH_BYTES {
                let (key, body) = (&self.keys[serial as usize % self.keys.len()], self.bodies.make(serial));
                builder.push(now_ms, Some(key.as_bytes()), Some(&body), &[]);
                (serial, bytes) = (serial + 1, bytes + body.len() as u64);
            }
            departures.add(first..serial, now);
            phase.spend(bytes);
            sent.set(serial);
            batch.clear();
            builder.finish(Codec::None, None, &mut batch);
            let pending = self.connection.sender.produce(self.topic, &[Outgoing::of(0, &batch)]).await?;
            unanswered.push_back((pending, serial - first, bytes));
            tokio::task::yield_now().await;
        }
    }
}
