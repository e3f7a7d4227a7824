//! The orders scenario on lapin: URL NAME KEY...

use std::collections::VecDeque;
use std::pin::Pin;

use futures_core::Stream;
use lapin::message::Delivery;
use lapin::options::{BasicNackOptions, ExchangeDeclareOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Channel, Connection, Consumer, ExchangeKind, Result};

#[tokio::main]
async fn main() -> Result<()> {
    let words: Vec<String> = std::env::args().collect();
    let (name, dead, keys) = (words[2].as_str(), &*format!("{}.dead", words[2]), &words[3..]);
    let connection = Connection::connect(&words[1], default()).await?;
    let channel = connection.create_channel().await?;
    let durable = ExchangeDeclareOptions { durable: true, ..default() };
    channel.exchange_declare(name.into(), ExchangeKind::Topic, durable, default()).await?;
    let (durable, mut route) = (QueueDeclareOptions { durable: true, ..default() }, FieldTable::default());
    route.insert("x-dead-letter-exchange".into(), AMQPValue::LongString("".into()));
    route.insert("x-dead-letter-routing-key".into(), AMQPValue::LongString(dead.into()));
    channel.queue_declare(dead.into(), durable, default()).await?;
    channel.queue_declare(name.into(), durable, route).await?;
    channel.queue_bind(name.into(), name.into(), "order.*.#".into(), default(), default()).await?;

    channel.confirm_select(default()).await?;
    let mut confirmed = 0;
    for key in keys {
        let (body, persistent) = (format!("about {key}"), BasicProperties::default().with_delivery_mode(2));
        let confirm = channel.basic_publish(name.into(), key.as_str().into(), default(), body.as_bytes(), persistent);
        confirmed += usize::from(confirm.await?.await?.is_ack());
    }
    println!("confirmed {confirmed}");

    channel.basic_qos(2, default()).await?;
    let mut deliveries = subscribe(&channel, name).await?;
    let mut held = VecDeque::from([next(&mut deliveries).await?, next(&mut deliveries).await?]);
    let passive = QueueDeclareOptions { passive: true, ..default() };
    let ready = channel.queue_declare(name.into(), passive, default()).await?.message_count();
    println!("ready {ready}");
    for _ in 0..2 + ready {
        let order = if let Some(order) = held.pop_front() { order } else { next(&mut deliveries).await? };
        println!("received {} {}", order.routing_key, String::from_utf8_lossy(&order.data));
        match order.routing_key.as_str().ends_with(".bad") {
            true => order.nack(BasicNackOptions { requeue: false, multiple: false }).await?,
            false => order.ack(default()).await?,
        };
    }

    let mut letters = subscribe(&channel, dead).await?;
    let letter = next(&mut letters).await?;
    let (reason, count) = death(&letter).expect("x-death has a reason and a count");
    println!("dead {} {reason} {count}", String::from_utf8_lossy(&letter.data));
    letter.ack(default()).await?;
    channel.close(200, "done".into()).await?;
    connection.close(200, "done".into()).await
}

async fn subscribe(channel: &Channel, queue: &str) -> Result<Consumer> {
    channel.basic_consume(queue.into(), "".into(), default(), default()).await
}

async fn next(consumer: &mut Consumer) -> Result<Delivery> {
    std::future::poll_fn(|context| Pin::new(&mut *consumer).poll_next(context)).await.expect("not cancelled")
}

fn death(letter: &Delivery) -> Option<(String, i64)> {
    let deaths = letter.properties.headers().as_ref()?.inner().get("x-death")?.as_array()?;
    let death = deaths.as_slice().first()?.as_field_table()?.inner();
    Some((death.get("reason")?.as_long_string()?.to_string(), death.get("count")?.as_long_long_int()?))
}

fn default<T: Default>() -> T {
    T::default()
}
