//! Sockets, whatever is spoken on them: listening, receiving within a memory budget, and sending without copies.

mod budget;
mod listen;
mod receive;
mod send;

pub use budget::{Budget, Charge};
pub use listen::{Address, Bound, ListenError, Places, accept};
pub use receive::Receiver;
pub use send::Outgoing;
