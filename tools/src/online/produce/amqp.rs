//! Producing to a queue or an exchange. Messages are persistent, and one that reaches no queue is a failure.

use std::collections::BTreeSet;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, anyhow};
use millrun_engine::batch::{Batch, Builder, Codec};
use millrun_engine::message::{Properties, SHORT_BYTES_MAX, Table, Value};
use millrun_server::amqp::codec::{Method, put_content};
use millrun_server::report::{DEFAULT_EXCHANGE, Exchange, Queue};
use serde::Serialize;

use super::{Args, Tray};
use crate::client::amqp::{CHANNEL, Connection, Receiver};
use crate::failure::{Failure, Result};
use crate::online::target::Node;
use crate::output::Output;
use crate::units;

const PERSISTENT: u8 = 2;

#[derive(Serialize)]
struct Published {
    #[serde(flatten)]
    node: Node,
    /// Those that some queue has confirmed.
    messages: u64,
}

#[derive(Default)]
struct Tally {
    sent: u64,
    unanswered: BTreeSet<u64>,
    /// Returned messages are confirmed too.
    confirmed: u64,
    returned: u64,
}

impl Tally {
    async fn hear_all(&mut self, receiver: &mut Receiver) -> Result<()> {
        while !self.unanswered.is_empty() {
            let Some(incoming) = receiver.take()? else {
                receiver.fill().await?;
                continue;
            };
            match incoming.method {
                Method::BasicAck { delivery_tag, multiple } => self.confirmed += self.answer(delivery_tag, multiple),
                Method::BasicNack { delivery_tag, multiple, .. } => drop(self.answer(delivery_tag, multiple)),
                Method::BasicReturn { .. } => self.returned += 1,
                _ => return Err(incoming.unexpected().into()),
            }
        }
        match (self.returned, self.sent - self.confirmed) {
            (0, 0) => Ok(()),
            (0, refused) => Err(anyhow!("a queue is full or damaged, and refused {refused} of the messages").into()),
            (returned, _) => Err(anyhow!("{returned} of the messages matched no binding, and reached no queue").into()),
        }
    }

    fn answer(&mut self, tag: u64, multiple: bool) -> u64 {
        self.unanswered.extract_if(if multiple { 0 } else { tag }..=tag, |_| true).count() as u64
    }
}

/// The encoded properties of every message.
fn properties(args: &Args) -> Vec<u8> {
    let (properties, mut encoded) =
        (Properties { delivery_mode: Some(PERSISTENT), ..Properties::default() }, Vec::new());
    let headers = Table::from_iter(args.header.iter().map(|(name, value)| (name, Value::text(value))));
    if headers.is_empty() {
        properties.encode(&mut encoded)
    } else {
        properties.encode_with(&headers, &mut encoded)
    }
    encoded
}

pub(super) async fn publish(args: Args, node: Node, output: Output) -> Result<()> {
    args.target.refuse(&[
        ("--partition", args.partition.is_some()),
        ("--codec", args.codec != Codec::None),
        ("--key", args.key.is_some() && args.target.is_queue()),
    ])?;
    let key = args.key.clone().unwrap_or_default();
    if args.header.iter().map(|(name, _)| name.len()).chain([key.len()]).any(|length| length > SHORT_BYTES_MAX) {
        return Err(Failure::Usage(format!("a routing key or a header's name has at most {SHORT_BYTES_MAX} bytes")));
    }
    let (exchange, routing_key) = match &node {
        Node::Queue(name) => {
            args.server.get::<Queue>(&args.vhost.one("queues", name)).map(|_| ("", name.as_bytes()))?
        }
        Node::Exchange(name) => {
            args.server.get::<Exchange>(&args.vhost.one("exchanges", name))?;
            (if name == DEFAULT_EXCHANGE { "" } else { name }, key.as_bytes())
        }
    };
    let method = Method::BasicPublish { exchange: exchange.as_bytes(), routing_key, mandatory: true, immediate: false };
    let (mut connection, limit) = args.server.amqp(args.vhost.name()).await?;
    connection.call(Method::ConfirmSelect { no_wait: false }).await?;

    let (properties, mut tally) = (properties(&args), Tally::default());
    let (tray, reader) = Tray::start(args, limit);
    let outcome: Result<()> = async {
        let (mut batch, mut bytes, mut scratch) = (Builder::default(), Vec::new(), Vec::new());
        while tray.has_more().await {
            let Connection { sender, receiver } = &mut connection;
            tray.exchange(&mut batch);
            bytes.clear();
            batch.finish(Codec::None, None, &mut bytes);
            let batch = Batch::parse(&bytes).context("a value is too large")?;
            for record in batch.records(&mut scratch).context("a value is too large")?.flatten() {
                sender.put(method);
                put_content(&mut sender.out, CHANNEL, &properties, record.value.unwrap_or_default(), sender.frame_max);
                tally.sent += 1;
                tally.unanswered.insert(tally.sent);
            }
            tokio::select! {
                // A closed connection fails both halves, and only the receiving one knows why.
                biased;
                heard = tally.hear_all(receiver) => heard?,
                never = async { (sender.flush().await, std::future::pending().await).1 } => never,
            }
        }
        Ok(reader.join().expect("a panic stops the process")?)
    }
    .await;

    let messages = tally.confirmed.saturating_sub(tally.returned);
    let (count, noun) = (units::count(messages), if messages == 1 { "message" } else { "messages" });
    outcome.map_err(|failure| anyhow!("{failure}\nMessages confirmed: {count}."))?;
    // All is confirmed, so a close that fails loses nothing.
    let _ = connection.close().await;
    let published = Published { node, messages };
    output.print(&published, |_| writeln!(std::io::stderr(), "Produced {count} {noun} to {}.", published.node))
}
