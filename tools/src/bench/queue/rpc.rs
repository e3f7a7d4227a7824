//! The `rpc` workload: one transient request at a time, echoed by a second connection through direct reply-to.
//!
//! The responder's queue is exclusive, so it goes when the connection does.

use std::time::{Duration, Instant};

use millrun_engine::message::Properties;
use millrun_server::amqp::codec::{Method, put_content};

use super::bodies::Bodies;
use super::plan::QueueLoad;
use crate::bench::args::Args;
use crate::bench::cpu::Meter;
use crate::bench::phase::Phase;
use crate::bench::report::{Flow, Measured, Verdict};
use crate::client::amqp::{CHANNEL, Connection, Incoming, Receiver, Sender, Url, subscription};
use crate::failure::{Failure, Result, refuse};
use crate::units;

const REPLY_TO: &str = "amq.rabbitmq.reply-to";

struct Caller<'a> {
    requester: Connection,
    responder: Connection,
    queue: &'a str,
    load: &'a QueueLoad,
    bodies: &'a Bodies,
    calls: u64,
}

pub async fn run(args: &Args, load: &QueueLoad, url: &Url, bodies: &Bodies, pid: Option<u32>) -> Result<Measured> {
    let (mut requester, mut responder) = (Connection::open(url).await?, Connection::open(url).await?);
    let queue = &responder.temporary_queue().await?;
    responder.call(subscription(queue, "requests", true, false)).await?;
    requester.call(subscription(REPLY_TO, "replies", true, false)).await?;
    let mut caller = Caller { requester, responder, queue, load, bodies, calls: 0 };

    caller.run("warm-up", args.warmup).await?;
    let meter = Meter::start(pid).await?;
    let call = caller.run("timed", args.duration()).await?;
    refuse(call.is_none(), "nothing was sent: --duration is too short")?;
    let cpu = meter.stop(call.map_or(0, |flow| flow.messages)).await?;
    caller.requester.close().await?;
    caller.responder.close().await?;
    let detail = format!("{} replies matched their requests", units::count(caller.calls));
    Ok(Measured { call, check: Some(Verdict { passed: true, detail }), ..Measured::new(cpu) })
}

impl Caller<'_> {
    async fn run(&mut self, label: &'static str, duration: Duration) -> Result<Option<Flow>> {
        let phase = Phase::begin(label, duration, self.load.bytes);
        let (end, mut now) = (self.calls.saturating_add(self.load.count.unwrap_or(u64::MAX)), phase.start);
        let calls = async {
            while self.calls < end && phase.is_open_at(now) {
                let bytes = self.call().await?;
                let began = std::mem::replace(&mut now, Instant::now());
                phase.spend(bytes);
                phase.written.add(now, 1, bytes, 0);
                phase.written.time(now - began, 1);
            }
            Ok::<_, Failure>(())
        };
        phase.show(calls).await?;
        Ok(phase.written.since(phase.start))
    }

    /// Returns the size of the body.
    async fn call(&mut self) -> Result<u64> {
        let (id, body) = (self.calls.to_string(), self.bodies.make(self.calls));
        let (correlation_id, reply_to) = (Some(id.as_bytes()), Some(REPLY_TO.as_bytes()));
        let properties = Properties { correlation_id, reply_to, ..Properties::default() };
        publish(&mut self.requester.sender, self.queue.as_bytes(), &properties, &body);
        self.requester.sender.flush().await?;

        let Connection { sender, receiver } = &mut self.responder;
        delivery(receiver, |Properties { correlation_id, reply_to, .. }, body| {
            let properties = Properties { correlation_id, ..Properties::default() };
            reply_to.map(|reply_to| publish(sender, reply_to, &properties, body)).is_some()
        })
        .await?;
        sender.flush().await?;

        let is_echo = |found: Properties<'_>, echo: &[u8]| found.correlation_id == correlation_id && echo == body;
        delivery(&mut self.requester.receiver, is_echo).await?;
        self.calls += 1;
        Ok(body.len() as u64)
    }
}

fn publish(sender: &mut Sender, routing_key: &[u8], properties: &Properties<'_>, body: &[u8]) {
    let mut encoded = Vec::new();
    properties.encode(&mut encoded);
    sender.put(Method::BasicPublish { exchange: b"", routing_key, mandatory: false, immediate: false });
    put_content(&mut sender.out, CHANNEL, &encoded, body, sender.frame_max);
}

/// Waits for the next delivery, which must be one that `accept` takes.
async fn delivery(receiver: &mut Receiver, accept: impl FnOnce(Properties<'_>, &[u8]) -> bool) -> Result<()> {
    loop {
        match receiver.take()? {
            Some(Incoming { method: Method::BasicDeliver { .. }, properties, body }) => {
                let is_right = Properties::parse(properties).is_ok_and(|properties| accept(properties, body));
                return is_right.then_some(()).ok_or_else(|| Failure::Check("a message is not the one sent".into()));
            }
            Some(incoming) => return Err(incoming.unexpected().into()),
            None => receiver.fill().await?,
        }
    }
}
