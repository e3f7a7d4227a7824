//! Dead letters, and the history that they carry in `x-death`.
//!
//! Like RabbitMQ 4, the broker believes only a history that it wrote. One that a publisher sends is passed on, and
//! replaced at the message's next death. Order tells them apart: the broker's own is the first header and has
//! `x-first-death-reason` after it, and a published message that looks like that has its `x-death` moved to the end.

use super::{EncodedTable, EncodedValue, Message, Parts, Properties, Table, Value};
use crate::routing::DeadLetter;

const HISTORY: &str = "x-death";
const FIRST: [&str; 3] = ["x-first-death-reason", "x-first-death-queue", "x-first-death-exchange"];
const LAST: [&str; 3] = ["x-last-death-reason", "x-last-death-queue", "x-last-death-exchange"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    Rejected,
    Expired,
    MaxLength,
    DeliveryLimit,
}

impl Reason {
    pub fn name(self) -> &'static str {
        match self {
            Self::Rejected => "rejected",
            Self::Expired => "expired",
            Self::MaxLength => "maxlen",
            Self::DeliveryLimit => "delivery_limit",
        }
    }
}

fn own_history<'a>(properties: &Properties<'a>) -> Option<EncodedValue<'a>> {
    let mut headers = properties.headers?.iter();
    let (_, history) = headers.next().filter(|header| header.0 == HISTORY.as_bytes())?;
    (headers.next()?.0 == FIRST[0].as_bytes()).then_some(history)
}

/// One for each queue and reason, the latest first.
fn deaths<'a>(properties: &Properties<'a>) -> impl Iterator<Item = EncodedTable<'a>> {
    own_history(properties).and_then(EncodedValue::as_array).into_iter().flatten().filter_map(EncodedValue::as_table)
}

fn says(death: EncodedTable<'_>, field: &str, text: &str) -> bool {
    death.get(field).and_then(EncodedValue::as_text) == Some(text.as_bytes())
}

/// A published message as queues must get it, if that differs from how it came: without its `BCC` header, and with
/// nothing that could pass for the broker's own history. Every publish goes through this after it is routed.
#[inline]
pub fn without_bcc(message: &Message, properties: &Properties<'_>) -> Option<Message> {
    if properties.header("BCC").is_none() && own_history(properties).is_none() {
        return None;
    }
    let mut headers = properties.header_table();
    headers.remove("BCC");
    if let Some(history) = properties.header(HISTORY) {
        headers.set(HISTORY, history.to_value());
    }
    Some(Message::rebuilt(message.parts(), properties, &headers))
}

/// The message to publish to `target` now that this one has died in `queue`.
pub fn dead_letter(message: &Message, queue: &str, reason: Reason, target: &DeadLetter, now_ms: i64) -> Message {
    let (parts, properties) = (message.parts(), message.properties());
    let is_same = |death: &EncodedTable<'_>| says(*death, "queue", queue) && says(*death, "reason", reason.name());
    let latest = match deaths(&properties).find(is_same) {
        Some(earlier) => counted_again(earlier),
        None => first_death(parts, &properties, queue, reason, now_ms),
    };
    let others = deaths(&properties).filter(|death| !is_same(death)).map(EncodedTable::to_table);
    let history = [latest].into_iter().chain(others).map(Value::Table).collect();

    let now = [reason.name().into(), queue.into(), Value::text(parts.exchange)];
    let has_died = own_history(&properties).is_some();
    let mut headers = Table::from_iter([(HISTORY, Value::Array(history))]);
    for (name, value) in FIRST.into_iter().zip(now.clone()) {
        headers.push(name, properties.header(name).filter(|_| has_died).map_or(value, EncodedValue::to_value));
    }
    headers.extend(LAST.into_iter().zip(now));
    let replaced = [HISTORY].iter().chain(&FIRST).chain(&LAST).chain(target.routing_key.as_ref().map(|_| &"CC"));
    let kept = properties.headers.unwrap_or_default().iter();
    let kept = kept.filter(|header| !replaced.clone().any(|name| name.as_bytes() == header.0));
    headers.extend(kept.map(|(name, value)| (name, value.to_value())));

    let routing_key = target.routing_key.as_deref().unwrap_or(parts.routing_key);
    let parts = Parts { exchange: target.exchange.as_bytes(), routing_key, ..parts };
    Message::rebuilt(parts, &Properties { expiration: None, ..properties }, &headers)
}

fn first_death(parts: Parts<'_>, properties: &Properties<'_>, queue: &str, reason: Reason, now_ms: i64) -> Table {
    let keys = [parts.routing_key].into_iter().chain(properties.copy_keys("CC"));
    let mut death = Table::from_iter([
        ("count", 1.into()),
        ("reason", reason.name().into()),
        ("queue", queue.into()),
        ("time", Value::Timestamp(now_ms.max(0) as u64 / 1000)),
        ("exchange", Value::text(parts.exchange)),
        ("routing-keys", Value::Array(keys.map(Value::text).collect())),
    ]);
    death.extend(properties.expiration.map(|expiration| ("original-expiration", Value::text(expiration))));
    death
}

fn counted_again(death: EncodedTable<'_>) -> Table {
    let fields = death.iter().map(|(name, value)| match (name, value.to_value()) {
        (b"count", Value::I64(count)) => (name, count.saturating_add(1).into()),
        other => other,
    });
    fields.collect()
}

/// The queue in which a dead letter last died, and the message with the exchange and routing key that it had there.
/// It keeps its history.
pub fn revived(letter: &Message) -> Option<(&str, Message)> {
    let properties = letter.properties();
    let death = deaths(&properties).next()?;
    let text = |field| death.get(field)?.as_text();
    let routing_key = death.get("routing-keys")?.as_array()?.next()?.as_text()?;
    let parts = Parts { exchange: text("exchange")?, routing_key, ..letter.parts() };
    let mut headers = properties.header_table();
    headers.remove("x-delivery-count");
    Some((str::from_utf8(text("queue")?).ok()?, Message::rebuilt(parts, &properties, &headers)))
}

/// Whether a dead letter has been in `queue` before and no consumer has rejected it since, so that it would go round
/// for ever. The properties are those of what [`dead_letter`] returned.
pub fn would_cycle(properties: &Properties<'_>, queue: &str) -> bool {
    let mut unattended = deaths(properties).take_while(|death| !says(*death, "reason", Reason::Rejected.name()));
    unattended.any(|death| says(death, "queue", queue))
}
