//! An open connection: the loop that reads, writes and keeps time, and what is undone when it ends.
//!
//! Deliveries, confirms and heartbeats go on while publishing is held up. Reading goes on while deliveries wait for
//! a client that is busy writing.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};
use std::time::Duration;

use millrun_engine::Stopped;
use millrun_engine::queue::{Event, Holder};
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::time::{Sleep, sleep};

use super::channel::Channel;
use super::codec::{Method, put_heartbeat};
use super::confirm::Answers;
use super::fault::{CONNECTION_FORCED, End, Fault};
use super::frames::Stop;
use super::link::{Link, Output};
use super::pressure::Shortage;
use super::session::Session;
use crate::census::Seat;
use crate::login::Revocation;

/// Deliveries are gathered up to this size for a write.
const GATHER_BYTES: usize = 256 << 10;
/// A client that leaves this much of the answers to its own frames unread is not read either.
const ANSWER_BYTES_MAX: usize = 1 << 20;
/// After moving this much in a turn, a connection lets the rest of its shard run.
const TURN_BYTES: usize = 32 << 10;
/// A client that reads nothing for this long is dropped.
const STALL_MS_MAX: i64 = 60_000;
const CHECK_MS: i64 = 10_000;
const HOARDING_CHECK_MS: i64 = 1_000;
/// A blocked connection looks again soon at first. The client is told only if that lasts.
const BRIEF_BLOCK_CHECK_MS: i64 = 5;
const BRIEF_BLOCK_MS: i64 = 100;

pub struct Connection {
    pub link: Link,
    pub session: Session,
    pub channels: FxHashMap<u16, Channel>,
    /// Channels that the broker has closed, and whose frames it drops until the client agrees.
    pub closing: FxHashSet<u16>,
    revocation: Revocation,
    seat: Seat,
    /// Why the input was last left.
    stop: Stop,
    block: Option<Block>,
    answer_bytes: usize,
    heard_ms: i64,
    wrote_ms: i64,
    /// The last time that the socket took something, or there was nothing to give it.
    unstalled_ms: i64,
}

/// What a turn has to deal with.
#[derive(Default)]
struct News {
    event: Option<Event>,
    answers: Option<Result<Answers, Stopped>>,
    is_readable: bool,
    is_due: bool,
    is_revoked: bool,
}

struct Block {
    since_ms: i64,
    is_announced: bool,
}

impl Connection {
    pub fn new(link: Link, session: Session, revocation: Revocation, seat: Seat) -> Self {
        let (now_ms, (channels, closing)) = (session.now_ms, Default::default());
        let (heard_ms, wrote_ms, unstalled_ms) = (now_ms, now_ms, now_ms);
        let (stop, block, answer_bytes) = (Stop::Paused, None, 0);
        Self {
            link,
            session,
            channels,
            closing,
            revocation,
            seat,
            stop,
            block,
            answer_bytes,
            heard_ms,
            wrote_ms,
            unstalled_ms,
        }
    }

    /// Lets go of all but what a farewell needs.
    pub fn into_wire(self) -> (Link, Output) {
        (self.link, self.session.out)
    }

    /// Returns `Ok` when the socket has been given a place on another shard, and should be run there.
    pub async fn run(&mut self) -> Result<(), End> {
        let (mut alarm, mut alarm_ms) = (pin!(sleep(Duration::ZERO)), None);
        loop {
            let news = poll_fn(|context| self.poll_news(context, alarm.as_mut())).await;
            if news.is_revoked {
                return Err(CONNECTION_FORCED.fault(Revocation::REASON).into());
            }
            let is_due = news.is_due;
            let moved_bytes = self.turn(news).await?;
            if is_due || alarm_ms != Some(self.session.alarm_ms) {
                alarm_ms = Some(self.session.alarm_ms);
                alarm.as_mut().reset(self.session.engine().clock().instant(self.session.alarm_ms));
            }
            if self.session.affinity.take_verdict().is_some_and(|wish| self.link.socket.place.reconsider(wish)) {
                return Ok(());
            } else if moved_bytes >= TURN_BYTES {
                tokio::task::yield_now().await;
            } else {
                tokio::task::consume_budget().await;
            }
        }
    }

    /// Looks at every source each time, so that a busy one starves no other.
    fn poll_news(&mut self, context: &mut Context<'_>, alarm: Pin<&mut Sleep>) -> Poll<News> {
        let (takes_input, socket, session) = (self.takes_input(), &self.link.socket, &mut self.session);
        let mut news = News { is_revoked: Pin::new(&mut self.revocation).poll(context).is_ready(), ..News::default() };
        let mut has_work = session.pipeline.is_posting() && session.pipeline.poll_posted(context).is_ready();
        match self.stop {
            Stop::Starved if takes_input => news.is_readable = socket.poll_read_ready(context).is_ready(),
            Stop::Paused => has_work |= takes_input,
            Stop::Starved | Stop::Blocked(_) => {}
        }
        if session.out.bytes.len() < GATHER_BYTES
            && let Poll::Ready(event) = session.events.poll_recv(context)
        {
            news.event = event;
        }
        if let Poll::Ready(answers) = session.pipeline.poll_landed(context, &self.seat) {
            news.answers = Some(answers);
        }
        news.is_due = alarm.poll(context).is_ready();
        has_work |= session.out.bytes.len() > 0 && socket.tcp.poll_write_ready(context).is_ready();
        has_work |=
            news.is_revoked || news.is_readable || news.is_due || news.event.is_some() || news.answers.is_some();
        if has_work { Poll::Ready(news) } else { Poll::Pending }
    }

    /// At most one read and one write. Says how many bytes they moved.
    async fn turn(&mut self, News { mut event, answers, is_readable, is_due, .. }: News) -> Result<usize, End> {
        self.session.now_ms = self.session.engine().clock().steady();
        while let Some(next) = event.take() {
            self.take_event(next);
            if self.session.out.bytes.len() < GATHER_BYTES {
                event = self.session.events.try_recv().ok();
            }
        }
        let before = self.session.out.bytes.len();
        if let Some(answers) = answers {
            let is_open = |holder| self.channels.get(&Channel::number_of(holder)).is_some_and(|it| it.holder == holder);
            answers?.put(&mut self.session.out, is_open);
        }
        let read = if is_readable { self.link.read()? } else { 0 };
        if read > 0 {
            self.seat.received(read);
            (self.heard_ms, self.stop) = (self.session.now_ms, Stop::Paused);
        }
        if self.takes_input() && (self.stop == Stop::Paused || is_due && self.stop != Stop::Starved) {
            self.stop = self.take_frames().await?;
            self.note_blocking()?;
        }
        self.answer_bytes += self.session.out.bytes.len() - before;
        if is_due {
            self.keep_time().await?;
        }
        if self.session.pressure.holds_much() {
            self.session.wake_in(HOARDING_CHECK_MS);
        }
        self.flush().await;
        Ok(read + self.write()?)
    }

    fn takes_input(&self) -> bool {
        self.session.pipeline.has_room() && self.answer_bytes < ANSWER_BYTES_MAX
    }

    fn write(&mut self) -> Result<usize, End> {
        let (out, now_ms) = (&mut self.session.out, self.session.now_ms);
        let written = if out.bytes.len() > 0 { self.link.write(out)? } else { 0 };
        if written > 0 {
            self.seat.sent(written);
            self.wrote_ms = now_ms;
        }
        if written > 0 || out.bytes.len() == 0 {
            self.unstalled_ms = now_ms;
        }
        self.answer_bytes = self.answer_bytes.saturating_sub(written);
        Ok(written)
    }

    /// Hands the engine what has gathered: publishes, then acknowledgements. If the disk is behind, both wait.
    pub async fn flush(&mut self) {
        let session = &mut self.session;
        let publication = &session.pipeline.publication;
        if !publication.is_empty() {
            let shard = publication.only_queue().map(|queue| session.broker.engine.shard_of(queue));
            session.affinity.note(publication.len(), shard);
        }
        session.pipeline.post(&session.broker.engine, &session.broker.requests);
        if poll_fn(|context| Poll::Ready(session.pipeline.poll_posted(context))).await.is_ready() {
            session.commands.extend(session.settlements.drain());
            while let Some(number) = session.settlements.channels.pop() {
                self.channels.get_mut(&number).into_iter().for_each(|channel| channel.refill_prefetch(session));
            }
        }
        session.broker.engine.tell_queues(std::mem::take(&mut session.commands)).await;
    }

    /// As [`Self::flush`], waiting for the disk if need be.
    pub async fn flush_all(&mut self) {
        self.flush().await;
        poll_fn(|context| self.session.pipeline.poll_posted(context)).await;
        self.flush().await;
    }

    pub fn channel_of(&mut self, holder: Holder) -> Option<(&mut Channel, &mut Session)> {
        let channel = self.channels.get_mut(&Channel::number_of(holder)).filter(|channel| channel.holder == holder)?;
        Some((channel, &mut self.session))
    }

    /// Returns once all that the channel held is back in its queues.
    pub async fn release_channel(&mut self, number: u16) {
        self.flush_all().await;
        if let Some(channel) = self.channels.remove(&number) {
            channel.release(&mut self.session).await;
        }
    }

    pub async fn fail_channel(&mut self, number: u16, fault: Fault) -> Result<(), End> {
        if !fault.ends_only_its_channel() {
            return Err(fault.into());
        }
        self.release_channel(number).await;
        self.closing.insert(number);
        self.session.out.method(number, fault.close(number));
        Ok(())
    }

    pub async fn release_all(&mut self) {
        self.flush_all().await;
        for (_, channel) in self.channels.drain() {
            channel.release(&mut self.session).await;
        }
        self.session.delete_exclusive_queues().await;
    }

    fn note_blocking(&mut self) -> Result<(), End> {
        let session = &mut self.session;
        let Stop::Blocked(shortage) = self.stop else {
            if self.block.take().is_some_and(|block| block.is_announced) && session.terms.hears_of_blocking {
                session.out.method(0, Method::ConnectionUnblocked);
            }
            return Ok(());
        };
        let block = self.block.get_or_insert(Block { since_ms: session.now_ms, is_announced: false });
        if block.is_announced {
            return if self.link.is_hung_up() { Err(End::Gone) } else { Ok(()) };
        }
        block.is_announced = shortage == Shortage::Disk || session.now_ms - block.since_ms >= BRIEF_BLOCK_MS;
        if block.is_announced && session.terms.hears_of_blocking {
            session.out.method(0, Method::ConnectionBlocked { reason: shortage.reason() });
        }
        session.wake_in(BRIEF_BLOCK_CHECK_MS);
        Ok(())
    }

    /// Does what is due, and sets the next alarm.
    async fn keep_time(&mut self) -> Result<(), End> {
        // A client cannot be heard while it is not being read.
        if self.stop != Stop::Starved || !self.takes_input() {
            self.heard_ms = self.session.now_ms;
        }
        let session = &mut self.session;
        let (now_ms, heartbeat_ms) = (session.now_ms, session.terms.heartbeat_ms);
        session.alarm_ms = now_ms + CHECK_MS;
        session.vhost(&session.engine().catalog())?;
        if session.out.bytes.len() > 0 && now_ms - self.unstalled_ms > STALL_MS_MAX {
            return Err(End::Dropped("the client has stopped reading"));
        }
        if heartbeat_ms > 0 {
            if now_ms - self.heard_ms > 2 * heartbeat_ms {
                return Err(End::Dropped("missed heartbeats from the client"));
            }
            if now_ms - self.wrote_ms >= heartbeat_ms / 2 && session.out.bytes.len() == 0 {
                put_heartbeat(&mut session.out.bytes.tail);
            }
            session.wake_in(heartbeat_ms / 4);
        }
        if let Some(block) = &self.block {
            session.wake_in(if block.is_announced { BRIEF_BLOCK_MS } else { BRIEF_BLOCK_CHECK_MS });
        }
        session.pressure.check_hoarding(now_ms, self.stop != Stop::Starved)?;

        let overdue = |(&number, channel): (&u16, &mut Channel)| Some((number, channel.check_timeout(session).err()?));
        for (number, fault) in Vec::from_iter(self.channels.iter_mut().filter_map(overdue)) {
            self.fail_channel(number, fault).await?;
        }
        Ok(())
    }
}
