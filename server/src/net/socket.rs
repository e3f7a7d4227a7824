//! A client's socket, with or without TLS. Without it, each call here is the socket's own.

use std::cell::RefCell;
use std::io::{self, BufRead, ErrorKind, IoSlice, Read, Write};
use std::os::fd::AsFd;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use rustls::ServerConnection;
use tokio::io::{AsyncRead, AsyncWriteExt, ReadBuf};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};

use super::place::Place;

pub struct Socket {
    /// For its addresses and its state. Bytes go through [`Self::split`].
    pub tcp: TcpStream,
    tls: Option<Box<RefCell<Tls>>>,
    pub place: Place,
}

struct Tls {
    session: ServerConnection,
    /// Bytes that are encrypted but not all sent. They count as unsent until they are, so no writer need flush.
    staged_bytes: usize,
}

pub struct Reader<'a> {
    tcp: ReadHalf<'a>,
    tls: Option<&'a RefCell<Tls>>,
}

pub struct Writer<'a> {
    tcp: WriteHalf<'a>,
    tls: Option<&'a RefCell<Tls>>,
}

/// The socket as rustls wants it: calls that never wait.
struct Now<'a>(&'a TcpStream);

impl Socket {
    /// A session must have finished its handshake.
    pub(super) fn new(tcp: TcpStream, session: Option<Box<ServerConnection>>, place: Place) -> Self {
        let tls = session.map(|session| Box::new(RefCell::new(Tls { session: *session, staged_bytes: 0 })));
        Self { tcp, tls, place }
    }

    /// Has this thread watch the socket. Where there is no descriptor for that, the last one goes on doing so.
    pub fn watch_here(&mut self) {
        if let Ok(tcp) = self.tcp.as_fd().try_clone_to_owned().and_then(|copy| TcpStream::from_std(copy.into())) {
            self.tcp = tcp;
        }
    }

    pub fn is_encrypted(&self) -> bool {
        self.tls.is_some()
    }

    #[inline]
    pub fn split(&mut self) -> (Reader<'_>, Writer<'_>) {
        let ((incoming, outgoing), tls) = (self.tcp.split(), self.tls.as_deref());
        (Reader { tcp: incoming, tls }, Writer { tcp: outgoing, tls })
    }

    #[inline]
    pub fn poll_read_ready(&self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if has_decrypted(self.tls.as_deref()) { Poll::Ready(Ok(())) } else { self.tcp.poll_read_ready(context) }
    }

    /// Sends nothing more.
    pub async fn shutdown(&mut self) {
        self.say_goodbye();
        let _ = self.tcp.shutdown().await;
    }

    fn say_goodbye(&mut self) {
        if let Some(tls) = &mut self.tls {
            tls.get_mut().session.send_close_notify();
            let _ = tls.get_mut().flush(&self.tcp);
        }
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.say_goodbye();
    }
}

#[inline]
fn has_decrypted(tls: Option<&RefCell<Tls>>) -> bool {
    tls.is_some_and(|tls| !tls.borrow().session.wants_read())
}

impl Reader<'_> {
    pub async fn readable(&self) -> io::Result<()> {
        if has_decrypted(self.tls) { Ok(()) } else { self.tcp.readable().await }
    }
}

impl AsyncRead for Reader<'_> {
    #[inline]
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Some(tls) = self.tls else { return Pin::new(&mut self.tcp).poll_read(context, buffer) };
        let (tcp, before) = (self.tcp.as_ref(), buffer.filled().len());
        let turn = ready!(tokio::task::coop::poll_proceed(context));
        loop {
            let outcome = tls.borrow_mut().read(tcp, buffer);
            match outcome {
                // An error comes again with the next read.
                _ if buffer.filled().len() > before => break,
                Err(error) if error.kind() == ErrorKind::WouldBlock => ready!(tcp.poll_read_ready(context))?,
                outcome => return Poll::Ready(outcome),
            }
        }
        turn.made_progress();
        Poll::Ready(Ok(()))
    }
}

impl Writer<'_> {
    /// The socket, if bytes can go to it as they are.
    pub(super) fn plain(&self) -> Option<&TcpStream> {
        self.tls.is_none().then_some(self.tcp.as_ref())
    }

    pub(super) async fn writable(&self) -> io::Result<()> {
        self.tcp.writable().await
    }

    /// After `WouldBlock`, the next call must begin with the same bytes.
    pub(super) fn try_write(&self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let Some(tls) = self.tls else { return self.tcp.try_write_vectored(slices) };
        let mut tls = tls.borrow_mut();
        if tls.staged_bytes == 0 {
            tls.staged_bytes = tls.session.writer().write_vectored(slices)?;
        }
        tls.flush(self.tcp.as_ref())?;
        Ok(std::mem::take(&mut tls.staged_bytes))
    }
}

impl Tls {
    /// Fills the buffer until it is full, the client has said goodbye, or there is an error such as `WouldBlock`.
    fn read(&mut self, tcp: &TcpStream, buffer: &mut ReadBuf<'_>) -> io::Result<()> {
        /// Records that hold nothing must not keep a shard either.
        const RECEIVED_BYTES_MAX: usize = 1 << 20;
        let (mut received, before) = (0, buffer.filled().len());
        while buffer.remaining() > 0 {
            let mut decrypted = self.session.reader();
            match decrypted.fill_buf() {
                Ok([]) => break,
                Ok(bytes) => {
                    let count = bytes.len().min(buffer.remaining());
                    buffer.put_slice(&bytes[..count]);
                    decrypted.consume(count);
                }
                Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error),
                Err(_) if received < RECEIVED_BYTES_MAX => {
                    received += self.session.read_tls(&mut Now(tcp))?;
                    self.session.process_new_packets().map_err(io::Error::other)?;
                }
                Err(_) if buffer.filled().len() > before => break,
                Err(_) => return Err(io::Error::other("the client's TLS records are empty")),
            }
        }
        Ok(())
    }

    fn flush(&mut self, tcp: &TcpStream) -> io::Result<()> {
        while self.session.wants_write() {
            if self.session.write_tls(&mut Now(tcp))? == 0 {
                return Err(ErrorKind::WriteZero.into());
            }
        }
        Ok(())
    }
}

impl Read for Now<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.try_read(buffer)
    }
}

impl Write for Now<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.try_write(bytes)
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        self.0.try_write_vectored(slices)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
