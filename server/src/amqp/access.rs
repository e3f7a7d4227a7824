//! What an AMQP client may do. The rules are RabbitMQ's, but for the default exchange: there it is the queue that
//! must be writable, or one grant would open every queue.

use millrun_engine::access::{Action, Denied, Resource};
use millrun_engine::message::Properties;
use millrun_engine::routing::Vhost;

use super::fault::{ACCESS_REFUSED, Fault, Outcome, lossy};
use super::reply_to::is_reply_address;
use super::session::Session;

impl From<Denied> for Fault {
    fn from(denied: Denied) -> Self {
        ACCESS_REFUSED.fault(denied)
    }
}

impl Session {
    /// Whether or not it exists, so that a refusal says nothing of that.
    pub fn check_queue(&self, action: Action, vhost: &Vhost, name: &str) -> Outcome {
        let resource = vhost.queue(name).map_or(Resource::Queue(&vhost.name, name), |queue| Resource::queue(queue));
        Ok(self.pass.caller().check(action, resource)?)
    }

    pub fn check_exchange(&self, action: Action, name: &str) -> Outcome {
        Ok(self.pass.caller().check(action, Resource::Exchange(&self.terms.vhost, name))?)
    }

    /// For a message to the default exchange. A reply's address cannot be guessed, so to know it is permission enough.
    #[inline]
    pub fn check_direct(&mut self, vhost: &Vhost, key: &[u8], properties: &Properties<'_>) -> Outcome {
        if self.pass.caller().is_unrestricted() || is_reply_address(key) {
            return Ok(());
        }
        if key.is_empty() || key != self.open_queue {
            self.check_queue(Action::Write, vhost, &lossy(key))?;
            key.clone_into(&mut self.open_queue);
        }
        if properties.headers.is_none() {
            return Ok(());
        }
        let mut copies = properties.copy_keys("CC").chain(properties.copy_keys("BCC"));
        copies.try_for_each(|key| self.check_queue(Action::Write, vhost, &lossy(key)))
    }
}
