//! Sockets, whatever is spoken on them: listening, TLS, receiving within a memory budget, and sending without copies.

mod budget;
mod listen;
mod place;
mod receive;
mod send;
mod socket;
mod tls;

pub use budget::{Budget, Charge};
pub use listen::{Address, Bound, ListenError, Places, accept, next_connection};
pub use receive::Receiver;
pub use send::Outgoing;
pub use socket::{Reader, Socket, Writer};
pub use tls::{Handshaker, Identity, PemError, Tls, read_certificates, tls_provider};
