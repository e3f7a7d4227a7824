//! How messages reach their queues: straight, or through a topic exchange.
//!
//! Either way, copy `j` of message `n` goes to queue `(n * fan_out + j) % queues`, so the consumer knows what each
//! queue owes it. The exchange's bindings come in routes of `fan_out`, and a message's key matches one whole route.

use bytes::BytesMut;
use millrun_engine::message::Table;
use millrun_server::amqp::codec::Method;

use super::plan::QueueLoad;
use crate::client::amqp::{CHANNEL, Connection};
use crate::failure::Result;

/// At least this many different keys are sent, so that a broker cannot just remember a few answers.
const KEYS_MIN: u32 = 20_000;

/// The routing key of each message in turn, round and round.
pub fn keys(queues: &[String], load: &QueueLoad) -> Vec<String> {
    let Some(bindings) = load.bindings else { return queues.to_vec() };
    let routes = bindings / load.fan_out;
    (0..KEYS_MIN.next_multiple_of(routes)).map(|n| key(n % routes, n / routes)).collect()
}

/// `basic.publish` for each of those.
pub fn publishes(exchange: &str, queues: &[String], load: &QueueLoad) -> Vec<BytesMut> {
    let exchange = load.bindings.map_or("", |_| exchange).as_bytes();
    let publish = |key: &String| {
        let (routing_key, mut frame) = (key.as_bytes(), BytesMut::new());
        Method::BasicPublish { exchange, routing_key, mandatory: false, immediate: false }.put(&mut frame, CHANNEL);
        frame
    };
    keys(queues, load).iter().map(publish).collect()
}

/// Declares the exchange, if the load has one, and binds the queues to it. Any topic that feeds it has its name.
pub async fn bind(connection: &mut Connection, exchange: &str, queues: &[String], load: &QueueLoad) -> Result<()> {
    let (kind, patterns) = match load.bindings {
        Some(bindings) => ("topic", (0..bindings).map(|n| pattern(n / load.fan_out, n % load.fan_out)).collect()),
        None if load.via_topic => ("direct", queues.to_vec()),
        None => return Ok(()),
    };
    let source = [("x-source-topic", exchange.into()), ("x-source-offset", "first".into())];
    let arguments = Table::from_iter(source.into_iter().filter(|_| load.via_topic)).to_bytes();
    let exchange = exchange.as_bytes();
    let declare = Method::ExchangeDeclare {
        exchange,
        kind: kind.as_bytes(),
        passive: false,
        durable: true,
        auto_delete: false,
        internal: false,
        no_wait: false,
        arguments: &arguments,
    };
    connection.call(declare).await?;
    let binds = patterns.iter().zip(queues.iter().cycle()).map(|(pattern, queue)| Method::QueueBind {
        queue: queue.as_bytes(),
        exchange,
        routing_key: pattern.as_bytes(),
        no_wait: false,
        arguments: &[],
    });
    Ok(connection.call_each(binds, |_| {}).await?)
}

fn key(route: u32, host: u32) -> String {
    format!("region{}.service{}.host{host}.event{route}", route % 10, route / 10)
}

/// A pattern that matches the keys of this route, and of no other.
fn pattern(route: u32, copy: u32) -> String {
    let (region, service) = (route % 10, route / 10);
    match copy % 5 {
        0 => format!("region{region}.service{service}.*.*"),
        1 => format!("region{region}.service{service}.#"),
        2 => format!("region{region}.*.*.event{route}"),
        3 => format!("*.service{service}.#.event{route}"),
        _ => format!("#.event{route}"),
    }
}
