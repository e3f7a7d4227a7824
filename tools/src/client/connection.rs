//! One connection to one broker: framing, versions and correlation.
//!
//! Its halves work at the same time, so any number of requests can be in flight. Responses come in request order.

use std::io::{self, IoSlice};
use std::marker::PhantomData;

use bytes::{BufMut, Bytes, BytesMut};
use kafka_protocol::messages::{ApiKey, ApiVersionsRequest, RequestHeader, ResponseHeader};
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request, StrBytes, VersionRange};
use rustc_hash::FxHashMap;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::security::{ReadHalf, WriteHalf, connect};
use super::{Error, PATIENCE, Result, Security, accepted};

/// Room for the largest fetch, and less than the first bytes of an HTTP or TLS reply would claim.
const RESPONSE_BYTES_MAX: usize = 256 << 20;

pub struct Connection {
    pub sender: Sender,
    pub receiver: Receiver,
}

pub struct Sender {
    address: String,
    socket: WriteHalf,
    served: FxHashMap<i16, VersionRange>,
    correlation: i32,
}

pub struct Receiver {
    address: String,
    socket: ReadHalf,
    buffer: BytesMut,
    /// How much of the buffer's memory [`Receiver::make_room`] has touched.
    room: usize,
}

/// A request that has been sent. Hand these to [`Receiver::receive`] in the order that they were made.
#[must_use]
pub struct Pending<R> {
    correlation: i32,
    pub(super) version: i16,
    request: PhantomData<R>,
}

impl Connection {
    pub async fn open(address: &str) -> Result<Self> {
        Self::open_with(address, Security::installed().unwrap_or(&Security::default())).await
    }

    pub async fn open_with(address: &str, security: &Security) -> Result<Self> {
        let halves = bounded(connect(address, security.trust.as_ref())).await;
        let (read, write) = halves.map_err(|cause| Error::Unreachable { address: address.into(), cause })?;
        // Every broker answers version 0.
        let served = FxHashMap::from_iter([(ApiVersionsRequest::KEY, VersionRange { min: 0, max: 0 })]);
        let mut connection = Self {
            sender: Sender { address: address.into(), socket: write, served, correlation: 0 },
            receiver: Receiver { address: address.into(), socket: read, buffer: BytesMut::new(), room: 0 },
        };
        let versions = connection.call(&ApiVersionsRequest::default()).await?;
        accepted("list its versions", versions.error_code, None)?;
        let ranges = versions.api_keys.iter();
        connection.sender.served =
            ranges.map(|api| (api.api_key, VersionRange { min: api.min_version, max: api.max_version })).collect();
        if let Some(login) = &security.login {
            connection.log_in(security.mechanism, login).await?;
        }
        Ok(connection)
    }

    /// Sends a request and waits for its response. Nothing else may be in flight.
    pub async fn call<R: Request>(&mut self, request: &R) -> Result<R::Response> {
        let pending = self.sender.send(request).await?;
        self.receiver.receive(pending).await
    }
}

impl Sender {
    pub async fn send<R: Request>(&mut self, request: &R) -> Result<Pending<R>> {
        let (mut frame, pending) = self.begin::<R>()?;
        request.encode(&mut frame, pending.version).map_err(Error::protocol)?;
        seal(&mut frame, 0);
        self.write(&mut [IoSlice::new(&frame)]).await?;
        Ok(pending)
    }

    /// Keeps to versions of a request up to `max`.
    pub(super) fn limit(&mut self, key: ApiKey, max: i16) {
        self.served.entry(key as i16).and_modify(|served| served.max = served.max.min(max));
    }

    /// The start of a frame, at the newest version that both sides speak.
    pub(super) fn begin<R: Request>(&mut self) -> Result<(Vec<u8>, Pending<R>)> {
        let key = ApiKey::try_from(R::KEY).expect("a request has a key");
        let common = self.served.get(&R::KEY).map(|served| served.intersect(&spoken(key, R::VERSIONS)));
        let version =
            common.filter(|common| !common.is_empty()).ok_or_else(|| Error::Unsupported(format!("{key:?}")))?.max;
        self.correlation = self.correlation.wrapping_add(1);
        let header = RequestHeader::default()
            .with_request_api_key(R::KEY)
            .with_request_api_version(version)
            .with_correlation_id(self.correlation)
            .with_client_id(Some(StrBytes::from_static_str("millrun")));
        let mut frame = Vec::with_capacity(256);
        frame.put_u32(0);
        header.encode(&mut frame, R::header_version(version)).map_err(Error::protocol)?;
        Ok((frame, Pending { correlation: self.correlation, version, request: PhantomData }))
    }

    pub(super) async fn write(&mut self, mut slices: &mut [IoSlice<'_>]) -> Result<()> {
        let write = async {
            while !slices.is_empty() {
                let written = self.socket.write_vectored(slices).await?;
                IoSlice::advance_slices(&mut slices, written);
            }
            self.socket.flush().await
        };
        bounded(write).await.map_err(|cause| Error::Lost { address: self.address.clone(), cause })
    }
}

impl Receiver {
    pub async fn receive<R: Request>(&mut self, pending: Pending<R>) -> Result<R::Response> {
        let frame = bounded(self.frame()).await;
        let mut frame = frame.map_err(|cause| Error::Lost { address: self.address.clone(), cause })?;
        let header_version = R::Response::header_version(pending.version);
        let header = ResponseHeader::decode(&mut frame, header_version).map_err(Error::protocol)?;
        if header.correlation_id != pending.correlation {
            return Err(Error::protocol("a response came out of order"));
        }
        R::Response::decode(&mut frame, pending.version).map_err(Error::protocol)
    }

    /// Takes now the page faults that a response of this size would cause. Nothing may be in flight.
    pub fn make_room(&mut self, bytes: usize) {
        // Not zeros, which an allocator can give without touching them.
        self.buffer.resize(bytes, 1);
        self.buffer.clear();
        self.room = bytes;
    }

    /// The buffer's memory is used again once the last response has been dropped.
    async fn frame(&mut self) -> io::Result<Bytes> {
        if self.buffer.is_empty() {
            // Back to the start of the room, which is still in the processor's cache.
            _ = self.buffer.try_reclaim(self.room);
        }
        self.fill(4).await?;
        let length = u32::from_be_bytes(*self.buffer.first_chunk().expect("just filled")) as usize;
        if length > RESPONSE_BYTES_MAX {
            return Err(io::Error::other("the reply is not in Kafka's protocol; does the broker speak TLS?"));
        }
        self.fill(4 + length).await?;
        Ok(self.buffer.split_to(4 + length).freeze().slice(4..))
    }

    async fn fill(&mut self, length: usize) -> io::Result<()> {
        while self.buffer.len() < length {
            self.buffer.reserve((length - self.buffer.len()).max(4096));
            if self.socket.read_buf(&mut self.buffer).await? == 0 {
                return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the broker closed it"));
            }
        }
        Ok(())
    }
}

/// Writes the length of a frame that is `head` and `more` bytes besides.
pub(super) fn seal(head: &mut [u8], more: usize) {
    let length = u32::try_from(head.len() - 4 + more).expect("a request is under 4 GiB");
    head[..4].copy_from_slice(&length.to_be_bytes());
}

/// Where a request changes shape, such as from topic names to ids, this client keeps to one shape.
fn spoken(key: ApiKey, known: VersionRange) -> VersionRange {
    let (min, max) = match key {
        ApiKey::Produce | ApiKey::Fetch => (known.min, 12),
        ApiKey::Metadata => (4, known.max),
        ApiKey::CreateTopics => (4, known.max),
        ApiKey::DeleteTopics | ApiKey::InitProducerId => (known.min, 5),
        ApiKey::FindCoordinator => (known.min, 3),
        ApiKey::OffsetCommit => (known.min, 9),
        ApiKey::OffsetFetch => (2, 7),
        ApiKey::SaslHandshake => (1, known.max),
        ApiKey::LeaveGroup => (3, known.max),
        _ => (known.min, known.max),
    };
    VersionRange { min, max }
}

async fn bounded<T>(work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    let silent = |_| io::Error::new(io::ErrorKind::TimedOut, format!("no answer in {PATIENCE:?}"));
    tokio::time::timeout(PATIENCE, work).await.map_err(silent)?
}
