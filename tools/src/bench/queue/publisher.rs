//! Publishes to the queues in turn, keeping a bounded number of messages unconfirmed.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::time::Instant;

use anyhow::anyhow;
use bytes::BytesMut;
use millrun_server::amqp::codec::Method;
use tokio::sync::Notify;

use super::Run;
use super::bodies::{Bodies, Contents};
use crate::bench::phase::Alarm;
use crate::client::amqp::{Connection, Error, Receiver, Sender, Url};
use crate::failure::Result;

/// Several writes make up what is in flight, so the broker works on one while the next is made.
const WRITE_BYTES: usize = 64 << 10;

pub struct Publisher<'a> {
    pub connection: Connection,
    /// `basic.publish`, for each message in turn.
    methods: Vec<BytesMut>,
    contents: Contents<'a>,
    window: RefCell<Window>,
}

/// The messages from the oldest unconfirmed one on. Confirms may come in any order.
#[derive(Default)]
struct Window {
    first: u64,
    /// The size of each body, until it is confirmed.
    sizes: VecDeque<Option<u32>>,
    unconfirmed: u32,
}

impl<'a> Publisher<'a> {
    pub async fn open(url: &Url, methods: Vec<BytesMut>, bodies: &'a Bodies) -> Result<Self> {
        let mut connection = Connection::open(url).await?;
        connection.call(Method::ConfirmSelect { no_wait: false }).await?;
        let contents = bodies.encode(connection.sender.frame_max);
        Ok(Self { connection, methods, contents, window: RefCell::default() })
    }

    /// Publishes while the phase is open, up to the serial number `end`, and returns when all is confirmed.
    pub async fn run(&mut self, run: &Run<'_>, end: u64) -> Result<()> {
        let Connection { sender, receiver } = &mut self.connection;
        let lane = Lane { run, window: &self.window, confirmed: Notify::new() };
        tokio::select! {
            // A closed connection fails both, and only the receiving half knows why.
            biased;
            failed = lane.hear(receiver) => failed,
            sent = lane.send(sender, &self.methods, &self.contents, end) => sent,
        }
    }
}

struct Lane<'a> {
    run: &'a Run<'a>,
    window: &'a RefCell<Window>,
    confirmed: Notify,
}

impl Lane<'_> {
    async fn send(&self, sender: &mut Sender, methods: &[BytesMut], contents: &Contents<'_>, end: u64) -> Result<()> {
        let (Run { phase, departures, sent, load, duration, .. }, alarm) = (self.run, Alarm::new()?);
        loop {
            self.until_unconfirmed(load.in_flight - 1).await;
            let (first, mut now) = (sent.get(), Instant::now());
            let due = departures.due(first).unwrap_or(now);
            // A broker that has fallen behind the schedule gets as long again to catch up.
            if first == end || !phase.is_open_at(due) || now - phase.start > duration.saturating_mul(2) {
                self.until_unconfirmed(0).await;
                return Ok(());
            } else if due > now {
                alarm.sleep_until(due, phase).await;
                now = Instant::now();
            }
            {
                let (mut window, mut serial, mut bytes) = (self.window.borrow_mut(), first, 0);
                let is_due = |serial| departures.due(serial).is_none_or(|due| due <= now && phase.is_open_at(due));
                let end = end.min(first + u64::from(load.in_flight - window.unconfirmed));
                while serial < end && sender.out.len() < WRITE_BYTES && is_due(serial) {
                    sender.out.extend_from_slice(&methods[serial as usize % methods.len()]);
                    let size = contents.put(serial, &mut sender.out);
                    window.push(size as u32);
                    (serial, bytes) = (serial + 1, bytes + size);
                }
                departures.add(first..serial, now);
                phase.spend(bytes);
                sent.set(serial);
            }
            sender.flush().await?;
            // What has come back must be read, and timed, before more is written.
            tokio::task::yield_now().await;
        }
    }

    async fn until_unconfirmed(&self, most: u32) {
        while self.window.borrow().unconfirmed > most {
            self.confirmed.notified().await;
        }
    }

    /// Ends only in failure.
    async fn hear(&self, receiver: &mut Receiver) -> Result<()> {
        let tally = &self.run.phase.written;
        loop {
            receiver.fill().await?;
            let (now, mut messages, mut bytes) = (Instant::now(), 0, 0);
            let mut stopwatch = self.run.departures.stopwatch(tally, now);
            while let Some(incoming) = receiver.take()? {
                match incoming.method {
                    Method::BasicAck { delivery_tag, multiple } => {
                        self.window.borrow_mut().confirm(delivery_tag, multiple, |serial, size| {
                            stopwatch.arrived(serial);
                            (messages, bytes) = (messages + 1, bytes + u64::from(size));
                        })?;
                    }
                    Method::BasicNack { .. } => return Err(anyhow!("the broker refused a message (basic.nack)").into()),
                    _ => return Err(incoming.unexpected().into()),
                }
            }
            tally.add(now, messages, bytes, 0);
            self.confirmed.notify_one();
        }
    }
}

impl Window {
    fn push(&mut self, size: u32) {
        self.sizes.push_back(Some(size));
        self.unconfirmed += 1;
    }

    /// Gives `each` the serial number and size of what `tag` confirms. Tags count from 1, and serial numbers from 0.
    fn confirm(&mut self, tag: u64, multiple: bool, mut each: impl FnMut(u64, u32)) -> Result<(), Error> {
        let index = tag.checked_sub(self.first + 1).map(|index| index as usize);
        let last = index.filter(|&index| self.sizes.get(index).is_some_and(|size| multiple || size.is_some()));
        let last = last.ok_or_else(|| Error::Protocol(format!("publish {tag} was not waiting for a confirm")))?;
        let from = if multiple { 0 } else { last };
        for (serial, size) in (self.first + from as u64..).zip(self.sizes.range_mut(from..=last)) {
            if let Some(size) = size.take() {
                self.unconfirmed -= 1;
                each(serial, size);
            }
        }
        let settled = self.sizes.iter().take_while(|size| size.is_none()).count();
        self.sizes.drain(..settled);
        self.first += settled as u64;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn confirms_count_once_in_any_order_and_only_for_what_was_sent() {
        let (mut window, mut confirmed) = (Window::default(), Vec::new());
        (0..5).for_each(|size| window.push(size));
        for (tag, multiple, is_fair) in
            [(3, false, true), (3, false, false), (6, true, false), (4, true, true), (2, false, false)]
        {
            assert_eq!(window.confirm(tag, multiple, |serial, _| confirmed.push(serial)).is_ok(), is_fair);
        }
        assert_eq!((confirmed, window.unconfirmed, window.sizes.len()), (vec![2, 0, 1, 3], 1, 1));
    }
}
