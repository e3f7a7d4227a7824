//! The handshake, calls, and the half of a connection that sends. The two halves work at the same time.

use bytes::BytesMut;
use millrun_engine::message::{Table, Value};
use millrun_server::amqp::codec::{Method, PROTOCOL_HEADER};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::net::tcp::OwnedWriteHalf;
use tokio::time::timeout;

use super::{Error, Incoming, PATIENCE, Receiver, Result, Url};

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
    socket: OwnedWriteHalf,
    /// Whole frames, which [`Sender::flush`] will send.
    pub out: BytesMut,
    pub frame_max: usize,
}

impl Connection {
    /// Logs in, and opens the virtual host and [`CHANNEL`].
    pub async fn open(url: &Url) -> Result<Self> {
        let connect = async { TcpStream::connect(&url.address).await.and_then(|s| s.set_nodelay(true).map(|()| s)) };
        let socket = timeout(PATIENCE, connect).await.unwrap_or_else(|late| Err(late.into()));
        let (read, socket) =
            socket.map_err(|cause| Error::Unreachable { address: url.address.clone(), cause })?.into_split();
        let sender = Sender { socket, out: PROTOCOL_HEADER[..].into(), frame_max: FRAME_BYTES_MAX };
        let mut connection = Self { sender, receiver: Receiver::new(read) };
        connection.answer(|start| matches!(start, Method::ConnectionStart { .. }).then_some(())).await?;

        let (properties, response) = (&client_properties(), &[&[], &*url.user, &*url.password].join(&0));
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
        let written = timeout(PATIENCE, self.socket.write_all_buf(&mut self.out)).await;
        written.map_err(|_| Error::Silent)?.map_err(Error::Lost)
    }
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
