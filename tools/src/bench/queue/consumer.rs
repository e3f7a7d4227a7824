//! Consumes every queue, compares each delivery with what was sent, and acknowledges once for each read.

use std::cell::Cell;
use std::time::Instant;

use millrun_server::amqp::codec::Method;
use tokio::sync::Notify;

use super::Run;
use super::bodies::{Bodies, PERSISTENT};
use super::plan::QueueLoad;
use crate::client::amqp::{Connection, Error, Incoming, Url, subscription};
use crate::failure::{Failure, Result};
use crate::units;

pub struct Consumer<'a> {
    pub connection: Connection,
    queues: &'a [String],
    /// Each queue's index, as text.
    tags: Vec<String>,
    expected: Expected<'a>,
    received: u64,
}

struct Expected<'a> {
    bodies: &'a Bodies,
    fan_out: u64,
    /// The copy that each queue must deliver next. Those of one message are numbered in a row.
    next: Vec<u64>,
}

impl<'a> Consumer<'a> {
    pub async fn open(url: &Url, queues: &'a [String], bodies: &'a Bodies, load: &QueueLoad) -> Result<Self> {
        let mut connection = Connection::open(url).await?;
        let fan_out = u64::from(load.fan_out);
        let prefetch_count = (u64::from(load.in_flight) * fan_out).div_ceil(load.queues.into()) as u16;
        connection.call(Method::BasicQos { prefetch_size: 0, prefetch_count, global: false }).await?;
        let tags = (0..queues.len()).map(|index| index.to_string()).collect();
        let expected = Expected { bodies, fan_out, next: (0..load.queues.into()).collect() };
        Ok(Self { connection, queues, tags, expected, received: 0 })
    }

    /// To queues that are empty, and waits for the answers.
    pub async fn subscribe(&mut self) -> Result<()> {
        Ok(self.connection.call_each(subscriptions(self.queues, &self.tags, false), |_| {}).await?)
    }

    /// To queues that will deliver at once. It takes effect in [`Consumer::run`].
    pub fn subscribe_without_waiting(&mut self) {
        subscriptions(self.queues, &self.tags, true).for_each(|method| self.connection.sender.put(method));
    }

    pub async fn cancel(&mut self) -> Result<()> {
        let cancels = self.tags.iter().map(|tag| Method::BasicCancel { consumer_tag: tag.as_bytes(), no_wait: false });
        Ok(self.connection.call_each(cancels, |_| {}).await?)
    }

    /// Consumes until `publishing` is over and all that it sent has been received and acknowledged.
    pub async fn run(&mut self, run: &Run<'_>, publishing: impl Future<Output = Result<()>>) -> Result<()> {
        let (is_over, ended) = (Cell::new(false), Notify::new());
        let publish = async {
            publishing.await?;
            is_over.set(true);
            ended.notify_one();
            Ok(())
        };
        let owed = || run.sent.get() * u64::from(run.load.fan_out);
        let consume = async {
            while !is_over.get() || self.received < owed() {
                let Connection { sender, receiver } = &mut self.connection;
                tokio::select! {
                    biased;
                    flushed = sender.flush(), if !sender.out.is_empty() => flushed?,
                    filled = receiver.fill() => match filled {
                        Err(Error::Silent) if is_over.get() => {
                            let missing = units::count(owed() - self.received);
                            return Err(Failure::Check(format!("{missing} confirmed messages were never delivered")));
                        }
                        // The publisher has its own limit, and knows more of the cause.
                        Err(Error::Silent) => {}
                        filled => filled.map_err(Failure::from).and_then(|()| self.accept(run))?,
                    },
                    () = ended.notified() => {}
                }
            }
            Ok(self.connection.sender.flush().await?)
        };
        tokio::try_join!(biased; publish, consume).map(drop)
    }

    fn accept(&mut self, run: &Run<'_>) -> Result<()> {
        let (now, mut last_tag, mut messages, mut bytes) = (Instant::now(), None, 0, 0);
        let mut stopwatch = run.follows_tail.then(|| run.departures.stopwatch(&run.phase.read, now));
        while let Some(incoming) = self.connection.receiver.take()? {
            let (serial, tag) = self.expected.compare(incoming, run.sent.get())?;
            if let Some(stopwatch) = &mut stopwatch {
                stopwatch.arrived(serial);
            }
            (last_tag, messages, bytes) = (Some(tag), messages + 1, bytes + incoming.body.len() as u64);
        }
        if let Some(delivery_tag) = last_tag {
            self.connection.sender.put(Method::BasicAck { delivery_tag, multiple: true });
            self.received += messages;
            run.delivered.set(self.received / u64::from(run.load.fan_out));
            run.progress.notify_one();
            run.phase.read.add(now, messages, bytes, 0);
            if !run.follows_tail {
                run.phase.spend(bytes);
            }
        }
        Ok(())
    }
}

fn subscriptions<'a>(queues: &'a [String], tags: &'a [String], no_wait: bool) -> impl Iterator<Item = Method<'a>> {
    queues.iter().zip(tags).map(move |(queue, tag)| subscription(queue, tag, false, no_wait))
}

impl Expected<'_> {
    /// The serial number and delivery tag of a delivery that is the right one, when `sent` have been published.
    #[inline]
    fn compare(&mut self, found: Incoming<'_>, sent: u64) -> Result<(u64, u64)> {
        let Method::BasicDeliver { consumer_tag, delivery_tag, redelivered, .. } = found.method else {
            return Err(found.unexpected().into());
        };
        let (queues, index) = (self.next.len() as u64, str::from_utf8(consumer_tag).ok().and_then(|t| t.parse().ok()));
        let next = index.and_then(|index: usize| self.next.get_mut(index));
        let next = next.ok_or_else(|| Error::Protocol("a delivery has an unknown consumer tag".into()))?;
        let copy = std::mem::replace(next, *next + queues);
        let serial = copy / self.fan_out;
        let fault = if serial >= sent {
            "was delivered, but never sent"
        } else if !self.bodies.is(serial, found.body) {
            "was due, and something else came"
        } else if !is_persistent(found.properties) {
            "is no longer persistent"
        } else if redelivered {
            "is marked as redelivered"
        } else {
            return Ok((serial, delivery_tag));
        };
        Err(Failure::Check(format!("queue {}: message {} {fault}", copy % queues, copy / queues)))
    }
}

/// A broker may add headers.
fn is_persistent(properties: &[u8]) -> bool {
    properties == PERSISTENT || millrun_engine::message::Properties::parse(properties).is_ok_and(|p| p.is_persistent())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::plan::Payload;

    /// Six messages, from four lines, were sent to two queues. A delivery is a consumer tag, a body and the properties.
    fn compare(deliveries: &[(&str, &str, &[u8])]) -> Result<()> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "a\nb\nc\nd\n").unwrap();
        let bodies = Bodies::new(&Payload::Input(file.path().into())).unwrap();
        let mut expected = Expected { bodies: &bodies, fan_out: 1, next: vec![0, 1] };
        deliveries.iter().try_for_each(|&(tag, body, properties)| {
            let (consumer_tag, exchange, routing_key) = (tag.as_bytes(), &[][..], &[][..]);
            let method =
                Method::BasicDeliver { consumer_tag, delivery_tag: 1, redelivered: false, exchange, routing_key };
            expected.compare(Incoming { method, properties, body: body.as_bytes() }, 6).map(drop)
        })
    }

    #[test]
    fn queues_may_interleave_but_each_must_be_faithful() {
        let [a, b, c, d] = [("0", "a"), ("1", "b"), ("0", "c"), ("1", "d")].map(|(tag, body)| (tag, body, PERSISTENT));
        compare(&[b, d, a, b, c, a]).unwrap();
        for (deliveries, finding) in [
            (&[c][..], "message 0 was due"),
            (&[b, b], "queue 1: message 1 was due"),
            (&[a, c, a, c], "never sent"),
            (&[("0", "a", &[0, 0])], "no longer persistent"),
        ] {
            assert!(matches!(compare(deliveries), Err(Failure::Check(how)) if how.contains(finding)), "{finding}");
        }
    }
}
