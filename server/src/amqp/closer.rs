//! Lets a broker that is stopping say so to its AMQP clients, as RabbitMQ does.

use std::time::Duration;

use tokio::sync::watch;

/// Clients that have not answered by then are cut off with the process.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone, Default)]
pub struct Closer(watch::Sender<bool>);

/// Held by a connection until it has said its farewell.
pub(super) struct Notice(watch::Receiver<bool>);

impl Closer {
    pub(super) const REASON: &str = "broker forced connection closure with reason 'shutdown'";

    /// Closes every connection with 320, and waits a moment for the clients to agree.
    pub async fn close(&self) {
        self.0.send_replace(true);
        let _ = tokio::time::timeout(PATIENCE, self.0.closed()).await;
    }

    pub(super) fn notice(&self) -> Notice {
        Notice(self.0.subscribe())
    }
}

impl Notice {
    pub async fn given(&mut self) {
        let _ = self.0.wait_for(|&is_stopping| is_stopping).await;
    }

    pub fn is_given(&self) -> bool {
        *self.0.borrow()
    }
}
