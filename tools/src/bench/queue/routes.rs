//! How messages reach their queues: straight, or through a topic exchange.
//!
//! Either way, copy `j` of message `n` goes to queue `(n * fan_out + j) % queues`, so the consumer knows what each
//! queue owes it. The exchange's bindings come in routes of `fan_out`, and a message's key matches one whole route.

use bytes::BytesMut;
use millrun_server::amqp::codec::Method;

use super::plan::QueueLoad;
use crate::client::amqp::{CHANNEL, Connection};
use crate::failure::Result;

/// At least this many different keys are sent, so that a broker cannot just remember a few answers.
const KEYS_MIN: u32 = 20_000;

/// `basic.publish` for each message in turn, round and round.
pub fn publishes(exchange: &str, queues: &[String], load: &QueueLoad) -> Vec<BytesMut> {
    let publish = |exchange: &str, key: &str| {
        let (exchange, routing_key, mut frame) = (exchange.as_bytes(), key.as_bytes(), BytesMut::new());
        Method::BasicPublish { exchange, routing_key, mandatory: false, immediate: false }.put(&mut frame, CHANNEL);
        frame
    };
    let Some(bindings) = load.bindings else { return queues.iter().map(|queue| publish("", queue)).collect() };
    let routes = bindings / load.fan_out;
    (0..KEYS_MIN.next_multiple_of(routes)).map(|n| publish(exchange, &key(n % routes, n / routes))).collect()
}

/// Declares the exchange, if the load has one, and binds the queues to it.
pub async fn bind(connection: &mut Connection, exchange: &str, queues: &[String], load: &QueueLoad) -> Result<()> {
    let (Some(bindings), exchange) = (load.bindings, exchange.as_bytes()) else { return Ok(()) };
    let declare = Method::ExchangeDeclare {
        exchange,
        kind: b"topic",
        passive: false,
        durable: true,
        auto_delete: false,
        internal: false,
        no_wait: false,
        arguments: &[],
    };
    connection.call(declare).await?;
    let patterns: Vec<_> = (0..bindings).map(|n| pattern(n / load.fan_out, n % load.fan_out)).collect();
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
