//! The handshake, calls, and the half of a connection that sends. The two halves work at the same time.

use bytes::BytesMut;
use millrun_engine::message::{EncodedTable, Table, Value};
use millrun_server::amqp::codec::{Method, PROTOCOL_HEADER};
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

use super::{Error, Incoming, PATIENCE, Receiver, Result, Url};
use crate::client::security::{WriteHalf, connect};

/// The one channel that is opened.
pub const CHANNEL: u16 = 1;
pub(super) const FRAME_BYTES_MAX: usize = 128 << 10;
/// The least that the protocol lets a broker ask for.
const FRAME_BYTES_MIN: usize = 4096;
/// So few answers fit in the socket's buffers, so neither side waits for the other to read.
const CALLS_AT_ONCE: usize = 100;

pub struct Connection {
    pub sender: Sender,
    pub receiver: Receiver,
}

pub struct Sender {
    socket: WriteHalf,
    /// Whole frames, which [`Sender::flush`] will send.
    pub out: BytesMut,
    /// How much of that the socket has taken. It stays there until TLS has passed it on too.
    written: usize,
    pub frame_max: usize,
}

impl Connection {
    /// Logs in, and opens the virtual host and [`CHANNEL`].
    pub async fn open(url: &Url) -> Result<Self> {
        let halves =
            timeout(PATIENCE, connect(&url.address, url.trust.as_ref())).await.unwrap_or_else(|late| Err(late.into()));
        let (read, socket) = halves.map_err(|cause| Error::Unreachable { address: url.address.clone(), cause })?;
        let sender = Sender { socket, out: PROTOCOL_HEADER[..].into(), written: 0, frame_max: FRAME_BYTES_MAX };
        let mut connection = Self { sender, receiver: Receiver::new(read) };
        let is_expected = connection.answer(|start| {
            let Method::ConnectionStart { properties, .. } = start else { return None };
            let name = EncodedTable::parse(properties).ok()?.get("cluster_name").and_then(|name| name.as_text());
            Some(url.cluster.as_ref().is_none_or(|expected| name == Some(expected.as_bytes())))
        });
        if !is_expected.await? {
            return Err(Error::Stranger(url.address.clone()));
        }

        let response = format!("\0{}\0{}", url.login.user, url.login.password);
        let (properties, response) = (&client_properties(), response.as_bytes());
        let login = Method::ConnectionStartOk { properties, mechanism: b"PLAIN", response, locale: b"en_US" };
        login.put(&mut connection.sender.out, 0);
        let tune = connection.answer(|tune| match tune {
            Method::ConnectionTune { frame_max: 0, .. } => Some(FRAME_BYTES_MAX),
            Method::ConnectionTune { frame_max, .. } => Some(frame_max as usize),
            _ => None,
        });
        connection.sender.frame_max = tune.await?.clamp(FRAME_BYTES_MIN, FRAME_BYTES_MAX);

        let Sender { out, frame_max, .. } = &mut connection.sender;
        Method::ConnectionTuneOk { channel_max: CHANNEL, frame_max: *frame_max as u32, heartbeat: 0 }.put(out, 0);
        Method::ConnectionOpen { vhost: &url.vhost }.put(out, 0);
        connection.answer(|answer| (answer == Method::ConnectionOpenOk).then_some(())).await?;
        connection.call(Method::ChannelOpen).await?;
        Ok(connection)
    }

    /// Sends a method on the channel, and waits for the one that follows it in the protocol's numbering.
    pub async fn call(&mut self, method: Method<'_>) -> Result<()> {
        self.call_each([method], |_| {}).await
    }

    /// Makes many calls without a round trip for each, and shows their answers to `each`.
    pub async fn call_each<'a>(
        &mut self,
        methods: impl IntoIterator<Item = Method<'a>>,
        mut each: impl FnMut(Method<'_>),
    ) -> Result<()> {
        for calls in Vec::from_iter(methods).chunks(CALLS_AT_ONCE) {
            calls.iter().for_each(|method| self.sender.put(*method));
            for (class, id) in calls.iter().map(Method::id) {
                self.answer(|answer| (answer.id() == (class, id + 1)).then(|| each(answer))).await?;
            }
        }
        Ok(())
    }

    /// Declares a queue that ends with the connection, and returns the name that the broker gave it.
    pub async fn temporary_queue(&mut self) -> Result<String> {
        self.sender.put(Method::QueueDeclare {
            queue: b"",
            passive: false,
            durable: false,
            exclusive: true,
            auto_delete: false,
            no_wait: false,
            arguments: &[],
        });
        self.answer(|answer| match answer {
            Method::QueueDeclareOk { queue, .. } => Some(String::from_utf8_lossy(queue).into()),
            _ => None,
        })
        .await
    }

    /// Returns once the broker has dealt with all that was sent.
    pub async fn close(mut self) -> Result<()> {
        self.call(Method::ChannelClose { code: 200, text: b"", class: 0, method: 0 }).await?;
        Method::ConnectionClose { code: 200, text: b"", class: 0, method: 0 }.put(&mut self.sender.out, 0);
        self.answer(|answer| (answer == Method::ConnectionCloseOk).then_some(())).await
    }

    /// Flushes, and gives the next method to `expect`, which must recognise it.
    async fn answer<T>(&mut self, expect: impl FnOnce(Method<'_>) -> Option<T>) -> Result<T> {
        self.sender.flush().await?;
        loop {
            if let Some(incoming @ Incoming { method, .. }) = self.receiver.take()? {
                return expect(method).ok_or_else(|| incoming.unexpected());
            }
            self.receiver.fill().await?;
        }
    }
}

impl Sender {
    /// Adds a method on the channel to what will be sent.
    pub fn put(&mut self, method: Method<'_>) {
        method.put(&mut self.out, CHANNEL);
    }

    /// If it is cancelled, the next call goes on from where it stopped.
    pub async fn flush(&mut self) -> Result<()> {
        let write = async {
            while self.written < self.out.len() {
                self.written += self.socket.write(&self.out[self.written..]).await?;
            }
            self.socket.flush().await
        };
        timeout(PATIENCE, write).await.map_err(|_| Error::Silent)?.map_err(Error::Lost)?;
        self.out.clear();
        self.written = 0;
        Ok(())
    }
}

/// `basic.consume`, with no arguments.
pub fn subscription<'a>(queue: &'a str, tag: &'a str, no_ack: bool, no_wait: bool) -> Method<'a> {
    let (queue, consumer_tag) = (queue.as_bytes(), tag.as_bytes());
    Method::BasicConsume { queue, consumer_tag, no_local: false, no_ack, exclusive: false, no_wait, arguments: &[] }
}

fn client_properties() -> Vec<u8> {
    let (mut properties, mut capabilities) = (Table::default(), Table::default());
    for name in ["authentication_failure_close", "connection.blocked", "consumer_cancel_notify"] {
        capabilities.push(name, true);
    }
    properties.push("product", "millrun");
    properties.push("capabilities", Value::Table(capabilities));
    let mut entries = Vec::new();
    properties.encode_entries(&mut entries);
    entries
}
