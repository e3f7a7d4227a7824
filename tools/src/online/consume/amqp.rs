//! Consuming a queue, or an exchange through a queue of our own. Only what has been written out is acknowledged.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::anyhow;
use millrun_engine::message::{Parts, SHORT_BYTES_MAX};
use millrun_server::amqp::codec::Method;
use millrun_server::report::{Exchange, Queue};
use serde::Serialize;

use super::{Args, Sink};
use crate::client::amqp::{Connection, Incoming, subscription};
use crate::failure::{Failure, Result};
use crate::message::Shown;
use crate::online::target::Node;
use crate::output::{Output, write_failure, write_json};
use crate::point::Point;

const PREFETCH_MAX: u64 = 1000;
const TAG: &str = "millrun-consume";
/// After this long without a message, the queue is taken to have run dry.
const QUIET: Duration = Duration::from_millis(200);

#[derive(Serialize)]
struct Line<'a> {
    #[serde(flatten)]
    message: Shown<'a>,
    redelivered: bool,
}

/// The channel has one consumer, so delivery tags count its messages.
struct Taker {
    connection: Connection,
    sink: Sink,
    wanted: u64,
    written: u64,
    acknowledged: u64,
}

pub(super) async fn consume(args: &Args, node: &Node, output: Output) -> Result<()> {
    let is_queue = args.target.is_queue();
    args.target.refuse(&[
        ("--from", args.from.is_some()),
        ("--group", args.group.is_some()),
        ("--partition", args.partition.is_some()),
        ("--key", is_queue && args.key.is_some()),
        ("--until", !is_queue && args.until.is_some()),
        ("--until, other than `end`,", args.until.is_some_and(|until| until != Point::BeforeEnd(0))),
    ])?;
    let (mut wanted, vhost) = (args.count.unwrap_or(u64::MAX), args.vhost.name());
    let (connection, queue) = match node {
        Node::Queue(name) => {
            let ready = ready(args, name)?;
            wanted = if args.until.is_some() { wanted.min(ready) } else { wanted };
            (args.server.amqp(vhost).await?.0, name.clone())
        }
        Node::Exchange(name) => {
            let key = binding_key(args, &args.server.get(&args.vhost.one("exchanges", name))?)?;
            let mut connection = args.server.amqp(vhost).await?.0;
            let queue = connection.temporary_queue().await?;
            let [queue_name, exchange, routing_key] = [&queue, name, key].map(str::as_bytes);
            let bind = Method::QueueBind { queue: queue_name, exchange, routing_key, no_wait: false, arguments: &[] };
            connection.call(bind).await?;
            (connection, queue)
        }
    };
    let mut taker = Taker { connection, sink: Sink::new(output), wanted, written: 0, acknowledged: 0 };
    if wanted > 0 {
        // Other consumers, or expiry, may take some of what was ready at the start.
        taker.take(&queue, || Ok(args.until.is_some() && ready(args, &queue)? == 0)).await?;
    }
    Ok(taker.connection.close().await?)
}

fn ready(args: &Args, name: &str) -> Result<u64> {
    let queue: Queue = args.server.get(&args.vhost.one("queues", name))?;
    if queue.kind == "stream" {
        return Err(Failure::Usage(format!("a stream is a topic; read it with `millrun consume {name}`")));
    }
    Ok(queue.counts.ok_or_else(|| anyhow!("the queue cannot be read; the broker's log says why"))?.messages_ready)
}

fn binding_key<'a>(args: &'a Args, exchange: &Exchange) -> Result<&'a str> {
    let fault = match (&*exchange.kind, args.key.as_deref()) {
        ("x-consistent-hash", _) => {
            "binding to this exchange would take messages from its queues; consume one of those"
        }
        ("direct", None) => "a direct exchange needs --key",
        ("fanout" | "headers", Some(_)) => "--key does not apply to this type of exchange",
        (_, Some(key)) if key.len() > SHORT_BYTES_MAX => "a routing key has at most 255 bytes",
        (_, key) => return Ok(key.unwrap_or("#")),
    };
    Err(Failure::Usage(fault.into()))
}

impl Taker {
    async fn take(&mut self, queue: &str, has_ended: impl Fn() -> Result<bool>) -> Result<()> {
        let prefetch = self.wanted.min(PREFETCH_MAX);
        let qos = Method::BasicQos { prefetch_size: 0, prefetch_count: prefetch as u16, global: false };
        self.connection.call_each([qos, subscription(queue, TAG, false, false)], |_| {}).await?;
        loop {
            self.write_out()?;
            if self.written == self.wanted {
                break;
            }
            // Making room for more than is wanted would have them sent, and then marked as redelivered.
            self.acknowledge(self.written.min(self.wanted - prefetch)).await?;
            match tokio::time::timeout(QUIET, self.connection.receiver.fill()).await {
                Ok(filled) => filled?,
                Err(_) if has_ended()? => break,
                Err(_) => self.acknowledge(self.written).await?,
            }
        }
        self.connection.sender.put(Method::BasicCancel { consumer_tag: TAG.as_bytes(), no_wait: false });
        self.connection.sender.flush().await?;
        while !self.write_out()? {
            self.connection.receiver.fill().await?;
        }
        self.acknowledge(self.written).await
    }

    /// Writes what has come and is wanted. True once the consumer is cancelled.
    fn write_out(&mut self) -> Result<bool> {
        let mut is_cancelled = false;
        while let Some(incoming @ Incoming { properties, body, .. }) = self.connection.receiver.take()? {
            match incoming.method {
                Method::BasicDeliver { .. } if self.written == self.wanted => {}
                Method::BasicDeliver { delivery_tag, redelivered, exchange, routing_key, .. } => {
                    let parts = Parts { exchange, routing_key, properties, body };
                    write(&mut self.sink, parts, redelivered).map_err(write_failure)?;
                    self.written = delivery_tag;
                }
                Method::BasicCancelOk { .. } => is_cancelled = true,
                _ => return Err(incoming.unexpected().into()),
            }
        }
        self.sink.out.flush().map(|()| is_cancelled).map_err(write_failure)
    }

    async fn acknowledge(&mut self, delivery_tag: u64) -> Result<()> {
        if delivery_tag > self.acknowledged {
            self.acknowledged = delivery_tag;
            self.connection.sender.put(Method::BasicAck { delivery_tag, multiple: true });
            self.connection.sender.flush().await?;
        }
        Ok(())
    }
}

fn write(sink: &mut Sink, parts: Parts<'_>, redelivered: bool) -> io::Result<()> {
    if sink.json {
        write_json(&mut sink.out, &Line { message: Shown::of(parts), redelivered })
    } else {
        sink.line(parts.body)
    }
}
