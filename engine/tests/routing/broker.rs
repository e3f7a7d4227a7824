//! A topology with short ways to change it. Every change is also held to the promises that all changes make.

use bytes::Bytes;
use millrun_engine::message::{Message, Parts, Properties, Table, Value};
use millrun_engine::routing::{
    Binding, Change, Changed, Declaration, Destination, ExchangeKind, ExchangeRecord, QueueId, Record, Refusal, Rules,
    Topology, Vhost,
};

#[derive(Default)]
pub struct Broker {
    pub topology: Topology,
    pub log: Vec<Record>,
    ids: u64,
}

pub fn queue(name: &str, arguments: Table) -> Declaration {
    Declaration { vhost: "/".into(), name: name.into(), durable: true, arguments, ..Declaration::default() }
}

pub fn exchange(name: &str, kind: ExchangeKind, arguments: Table) -> ExchangeRecord {
    let (vhost, name) = ("/".into(), name.into());
    ExchangeRecord { vhost, name, kind, durable: true, auto_delete: false, internal: false, arguments }
}

/// A destination that begins with `>` is an exchange.
pub fn binding(source: &str, destination: &str, key: &str, arguments: Table) -> Binding {
    let destination = match destination.strip_prefix('>') {
        Some(name) => Destination::Exchange(name.into()),
        None => Destination::Queue(destination.into()),
    };
    Binding { source: source.into(), destination, key: Bytes::copy_from_slice(key.as_bytes()), arguments }
}

pub fn bind(binding: Binding) -> Change {
    Change::Bind { vhost: "/".into(), binding, connection: None }
}

pub fn unbind(binding: Binding) -> Change {
    Change::Unbind { vhost: "/".into(), binding, connection: None }
}

pub fn delete_exchange(name: &str, if_unused: bool) -> Change {
    Change::DeleteExchange { vhost: "/".into(), name: name.into(), if_unused }
}

pub fn message_with(exchange: &str, key: &str, properties: Properties<'_>, headers: Table) -> Message {
    let parts = Parts { exchange: exchange.as_bytes(), routing_key: key.as_bytes(), properties: &[], body: b"body" };
    Message::rebuilt(parts, &properties, &headers)
}

pub fn message(exchange: &str, key: &str, headers: Table) -> Message {
    message_with(exchange, key, Properties::default(), headers)
}

pub fn texts(items: &[&str]) -> Value {
    Value::Array(items.iter().map(Value::text).collect())
}

pub fn snapshot(topology: &Topology) -> Vec<Record> {
    topology.snapshot().collect()
}

impl Broker {
    pub fn try_change(&mut self, change: Change) -> Result<Changed, Refusal> {
        self.ids += 1;
        let before = self.topology.clone();
        let result = self.topology.change(change, QueueId(self.ids));
        match &result {
            Ok(changed) => self.log.extend(changed.records.iter().cloned()),
            Err(_) => assert_eq!(snapshot(&self.topology), snapshot(&before), "a refusal changed something"),
        }
        result
    }

    pub fn change(&mut self, change: Change) -> Changed {
        self.try_change(change).unwrap()
    }

    pub fn refusal(&mut self, change: Change) -> (u16, String) {
        let refusal = self.try_change(change).unwrap_err();
        (refusal.kind.code(), refusal.text)
    }

    pub fn vhost(&self) -> &Vhost {
        self.topology.vhost("/").unwrap()
    }

    pub fn declare(&mut self, name: &str, arguments: Table) -> QueueId {
        self.change(Change::DeclareQueue(queue(name, arguments))).queue.unwrap().id
    }

    pub fn exchange(&mut self, name: &str, kind: ExchangeKind, arguments: Table) {
        self.change(Change::DeclareExchange(exchange(name, kind, arguments)));
    }

    /// Declares the destination too, if it is a queue.
    pub fn bind_with(&mut self, source: &str, destination: &str, key: &str, arguments: Table) {
        if !destination.starts_with('>') {
            self.declare(destination, table! {});
        }
        self.change(bind(binding(source, destination, key, arguments)));
    }

    pub fn bind(&mut self, source: &str, destination: &str, key: &str) {
        self.bind_with(source, destination, key, table! {});
    }

    pub fn rules(&self, queue: &str) -> &Rules {
        &self.vhost().queue(queue).unwrap().rules
    }

    /// The names of the queues that it reaches, in order and with a space between them.
    pub fn send(&self, message: &Message) -> String {
        let mut queues = Vec::new();
        self.vhost().route(message.parts(), &message.properties(), &mut queues).unwrap();
        let mut names: Vec<_> = queues.iter().map(|queue| &*queue.name).collect();
        names.sort_unstable();
        names.join(" ")
    }

    pub fn route(&self, exchange: &str, key: &str) -> String {
        self.send(&message(exchange, key, table! {}))
    }
}
