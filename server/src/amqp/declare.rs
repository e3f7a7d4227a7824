//! The methods that make, bind and delete exchanges and queues. Each is answered once its change is durable.

use std::sync::Arc;

use bytes::Bytes;
use millrun_engine::access::Action;
use millrun_engine::message::Table;
use millrun_engine::queue::{Command, Reply, Status};
use millrun_engine::routing::{
    Binding, Change, Declaration, Destination, ExchangeKind, ExchangeRecord, QueueKind, Refusal,
};

use super::channel::{Channel, refuse_method};
use super::codec::Method;
use super::consume::not_for_streams;
use super::fault::{ACCESS_REFUSED, NOT_FOUND, Outcome, PRECONDITION_FAILED, lossy};
use super::reply_to::{REPLY_TO, is_reply_address};
use super::session::{Session, fresh_name};

/// A queue can be deleted between being declared and being counted. Then it is declared again.
const DECLARE_ATTEMPTS: usize = 8;

/// Line breaks are dropped from names, as RabbitMQ drops them.
fn name(bytes: &[u8]) -> Outcome<Arc<str>> {
    match str::from_utf8(bytes) {
        Ok(name) if name.contains(['\n', '\r']) => Ok(name.replace(['\n', '\r'], "").into()),
        Ok(name) => Ok(name.into()),
        Err(_) => PRECONDITION_FAILED.refuse(format_args!("the name '{}' is not UTF-8", lossy(bytes))),
    }
}

fn count(messages: u64) -> u32 {
    messages.try_into().unwrap_or(u32::MAX)
}

fn inspect(reply: Reply<Status>) -> Command {
    Command::Inspect { is_use: true, with_oldest: false, reply }
}

impl Channel {
    /// An empty name means the queue that the channel last declared.
    pub fn queue_name(&self, given: &[u8]) -> Outcome<Arc<str>> {
        match given {
            [] => self.last_queue.clone().ok_or_else(|| NOT_FOUND.fault("no previously declared queue")),
            _ => name(given),
        }
    }

    pub async fn call_exchange(&mut self, session: &mut Session, method: Method<'_>) -> Outcome {
        let vhost = session.terms.vhost.clone();
        let (no_wait, answer) = match method {
            Method::ExchangeDeclare { exchange: [], .. } => {
                return ACCESS_REFUSED.refuse("operation not permitted on the default exchange");
            }
            Method::ExchangeDeclare { exchange, passive: true, no_wait, .. } => {
                let (name, catalog) = (name(exchange)?, session.engine().catalog());
                session.check_exchange(Action::See, &name)?;
                session.vhost(&catalog)?.exchange(&name).ok_or_else(|| Refusal::no_exchange(&vhost, &name))?;
                (no_wait, Method::ExchangeDeclareOk)
            }
            Method::ExchangeDeclare { exchange, kind, durable, auto_delete, internal, no_wait, arguments, .. } => {
                let (name, kind) = (name(exchange)?, ExchangeKind::parse(&lossy(kind))?);
                let arguments = Table::decode_entries(arguments)?;
                let exchange = ExchangeRecord { vhost, name, kind, durable, auto_delete, internal, arguments };
                session.change(Change::DeclareExchange(exchange)).await?;
                (no_wait, Method::ExchangeDeclareOk)
            }
            Method::ExchangeDelete { exchange, if_unused, no_wait } => {
                session.change(Change::DeleteExchange { vhost, name: name(exchange)?, if_unused }).await?;
                (no_wait, Method::ExchangeDeleteOk)
            }
            Method::ExchangeBind { destination, source, routing_key, no_wait, arguments } => {
                session.bind(true, source, Destination::Exchange(name(destination)?), routing_key, arguments).await?;
                (no_wait, Method::ExchangeBindOk)
            }
            Method::ExchangeUnbind { destination, source, routing_key, no_wait, arguments } => {
                session.bind(false, source, Destination::Exchange(name(destination)?), routing_key, arguments).await?;
                (no_wait, Method::ExchangeUnbindOk)
            }
            _ => return refuse_method(method),
        };
        self.answer(session, no_wait, answer);
        Ok(())
    }

    pub async fn call_queue(&mut self, session: &mut Session, method: Method<'_>) -> Outcome {
        let declared;
        let (no_wait, answer) = match method {
            Method::QueueDeclare { queue, no_wait, .. } if queue == REPLY_TO || is_reply_address(queue) => {
                if queue != REPLY_TO && !session.broker.requesters.has(&session.terms.vhost, queue) {
                    return Err(Refusal::no_queue(&session.terms.vhost, &lossy(queue)).into());
                }
                (no_wait, Method::QueueDeclareOk { queue, messages: 0, consumers: 1 })
            }
            Method::QueueDeclare { queue, passive, durable, exclusive, auto_delete, no_wait, arguments } => {
                let server_named = queue.is_empty() && !passive;
                declared = if server_named { fresh_name("amq.gen-").into() } else { name(queue)? };
                let status = if passive {
                    session.ask(&*session.queue(Action::See, &declared)?, inspect).await?
                } else {
                    let (vhost, name) = (session.terms.vhost.clone(), declared.clone());
                    let (owner, arguments) = (exclusive.then_some(session.id), Table::decode_entries(arguments)?);
                    let wish = Declaration { vhost, name, server_named, durable, owner, auto_delete, arguments };
                    session.declare_queue(wish).await?
                };
                self.last_queue = Some(declared.clone());
                let (messages, consumers) = (count(status.ready), status.consumers);
                (no_wait, Method::QueueDeclareOk { queue: declared.as_bytes(), messages, consumers })
            }
            Method::QueueBind { queue, exchange, routing_key, no_wait, arguments } => {
                self.bind_queue(session, true, queue, exchange, routing_key, arguments).await?;
                (no_wait, Method::QueueBindOk)
            }
            Method::QueueUnbind { queue, exchange, routing_key, arguments } => {
                self.bind_queue(session, false, queue, exchange, routing_key, arguments).await?;
                (false, Method::QueueUnbindOk)
            }
            Method::QueuePurge { queue, no_wait } => {
                let queue = session.queue(Action::Read, &self.queue_name(queue)?)?;
                if queue.kind == QueueKind::Stream {
                    return Err(not_for_streams("queue.purge", &queue));
                }
                (no_wait, Method::QueuePurgeOk { messages: count(session.ask(&queue, Command::Purge).await?) })
            }
            Method::QueueDelete { queue, if_unused, if_empty, no_wait } => {
                let messages = match session.find_queue(Action::Configure, &self.queue_name(queue)?)? {
                    Some(queue) => {
                        session.try_ask(&queue, |reply| Command::Delete { if_unused, if_empty, reply }).await?
                    }
                    None => None,
                };
                (no_wait, Method::QueueDeleteOk { messages: messages.map_or(0, count) })
            }
            _ => return refuse_method(method),
        };
        self.answer(session, no_wait, answer);
        Ok(())
    }

    /// If both the queue and the key are left empty, the key too is the name of the last queue declared.
    async fn bind_queue(
        &self,
        session: &Session,
        bound: bool,
        queue: &[u8],
        exchange: &[u8],
        key: &[u8],
        arguments: &[u8],
    ) -> Outcome {
        let name = self.queue_name(queue)?;
        let key = if queue.is_empty() && key.is_empty() { name.as_bytes() } else { key };
        session.bind(bound, exchange, Destination::Queue(name.clone()), key, arguments).await
    }
}

impl Session {
    async fn declare_queue(&mut self, declaration: Declaration) -> Outcome<Status> {
        for _ in 0..DECLARE_ATTEMPTS {
            let queue = self.change(Change::DeclareQueue(declaration.clone())).await?;
            let queue = queue.expect("a declaration gives its queue");
            if queue.owner.is_some() {
                self.exclusive_queues.insert(&self.broker.engine, queue.id);
            }
            if let Some(status) = self.try_ask(&queue, inspect).await? {
                return Ok(status);
            }
        }
        Err(Refusal::no_queue(&declaration.vhost, &declaration.name).into())
    }

    async fn bind(
        &self,
        bound: bool,
        source: &[u8],
        destination: Destination,
        key: &[u8],
        arguments: &[u8],
    ) -> Outcome {
        let (key, arguments) = (Bytes::copy_from_slice(key), Table::decode_entries(arguments)?);
        let binding = Binding { source: name(source)?, destination, key, arguments };
        let (vhost, connection) = (self.terms.vhost.clone(), Some(self.id));
        let change = match bound {
            true => Change::Bind { vhost, binding, connection },
            false => Change::Unbind { vhost, binding, connection },
        };
        self.change(change).await.map(drop)
    }
}
