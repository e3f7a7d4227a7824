//! What a change to the topology takes. A route acts later and for nobody, so whoever lays it must be free to read
//! where it starts and to write where it ends.

use super::Action::{Configure, Read, Write};
use super::{Caller, Denied, Resource};
use crate::catalog::Catalog;
use crate::message::Value;
use crate::routing::{Change, DEFAULT_VHOST, Declaration, Destination, ExchangeRecord};

impl Catalog {
    /// What the name of a queue stands for, whether or not there is one.
    pub fn queue_resource<'a>(&'a self, vhost: &'a str, name: &'a str) -> Resource<'a> {
        let queue = self.topology.vhost(vhost).and_then(|vhost| vhost.queue(name));
        queue.map_or(Resource::Queue(vhost, name), |queue| Resource::queue(queue))
    }
}

impl Caller {
    pub fn check_change(&self, catalog: &Catalog, change: &Change) -> Result<(), Denied> {
        match change {
            _ if self.is_unrestricted() => Ok(()),
            Change::DeclareQueue(declaration) => self.check_queue(catalog, declaration),
            Change::DeleteQueue(id) => {
                catalog.topology.queue(*id).map_or(Ok(()), |queue| self.check(Configure, Resource::queue(queue)))
            }
            Change::DeclareExchange(exchange) => self.check_exchange(exchange),
            Change::DeleteExchange { vhost, name, .. } => self.check(Configure, Resource::Exchange(vhost, name)),
            Change::Bind { vhost, binding, .. } | Change::Unbind { vhost, binding, .. } => {
                let destination = match &binding.destination {
                    Destination::Queue(name) => catalog.queue_resource(vhost, name),
                    Destination::Exchange(name) => Resource::Exchange(vhost, name),
                };
                self.check(Write, destination)?;
                self.check(Read, Resource::Exchange(vhost, &binding.source))
            }
            // A policy can lay routes from queues that have yet to be declared.
            Change::CreateVhost(vhost)
            | Change::DeleteVhost(vhost)
            | Change::SetPolicy { vhost, .. }
            | Change::DeletePolicy { vhost, .. } => self.check(Configure, Resource::Vhost(vhost)),
            _ => self.check(Configure, Resource::Broker),
        }
    }

    fn check_queue(&self, catalog: &Catalog, declaration: &Declaration) -> Result<(), Denied> {
        let Declaration { vhost, name, arguments, .. } = declaration;
        let text = |argument| arguments.get(argument).and_then(Value::as_str);
        self.check(Configure, Resource::Queue(vhost, name))?;
        if text("x-queue-type") == Some("stream") {
            self.check(Configure, Resource::Topic(name))?;
        }
        let Some(exchange) = text("x-dead-letter-exchange") else { return Ok(()) };
        self.check(Read, Resource::Queue(vhost, name))?;
        if !exchange.is_empty() {
            return self.check(Write, Resource::Exchange(vhost, exchange));
        }
        // Without a key of its own, the default exchange takes a dead letter to whichever queue its publisher chose.
        let key = text("x-dead-letter-routing-key");
        let is_topic = **vhost == *DEFAULT_VHOST && key.is_none_or(|key| catalog.topic(key).is_some());
        if is_topic {
            self.check(Write, Resource::Topic(key.unwrap_or("*")))?;
        }
        self.check(Write, key.map_or(Resource::Queue(vhost, "*"), |key| catalog.queue_resource(vhost, key)))
    }

    fn check_exchange(&self, ExchangeRecord { vhost, name, arguments, .. }: &ExchangeRecord) -> Result<(), Denied> {
        let (text, own) = (|argument| arguments.get(argument).and_then(Value::as_str), Resource::Exchange(vhost, name));
        self.check(Configure, own)?;
        if let Some(alternate) = text("alternate-exchange") {
            self.check(Read, own)?;
            self.check(Write, Resource::Exchange(vhost, alternate))?;
        }
        if let Some(topic) = text("x-source-topic") {
            self.check(Read, Resource::Topic(topic))?;
            self.check(Write, own)?;
        }
        Ok(())
    }
}
