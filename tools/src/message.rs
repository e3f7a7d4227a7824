//! A queue's message, as `consume --json` and `dump` show it.

use millrun_engine::message::{Parts, Properties};
use millrun_server::report::{Object, bytes_to_json, table_to_json};
use serde::Serialize;
use serde_json::Value;

use crate::dump::lines::Data;

#[derive(Serialize)]
pub struct Shown<'a> {
    pub exchange: Data<'a>,
    pub routing_key: Data<'a>,
    /// Those that are set, under AMQP's names.
    pub properties: Object,
    pub body: Data<'a>,
}

impl<'a> Shown<'a> {
    pub fn of(Parts { exchange, routing_key, properties, body }: Parts<'a>) -> Self {
        let properties = match Properties::parse(properties) {
            Ok(properties) => named(&properties),
            Err(_) => Object::from_iter([("malformed".into(), bytes_to_json(properties))]),
        };
        let [exchange, routing_key, body] = [exchange, routing_key, body].map(|bytes| Data(Some(bytes)));
        Self { exchange, routing_key, properties, body }
    }
}

fn named(properties: &Properties<'_>) -> Object {
    let text = |bytes: Option<&[u8]>| bytes.map(bytes_to_json);
    let all = [
        ("content_type", text(properties.content_type)),
        ("content_encoding", text(properties.content_encoding)),
        ("headers", properties.headers.map(|headers| table_to_json(&headers.to_table()).into())),
        ("delivery_mode", properties.delivery_mode.map(Value::from)),
        ("priority", properties.priority.map(Value::from)),
        ("correlation_id", text(properties.correlation_id)),
        ("reply_to", text(properties.reply_to)),
        ("expiration", text(properties.expiration)),
        ("message_id", text(properties.message_id)),
        ("timestamp", properties.timestamp.map(Value::from)),
        ("type", text(properties.kind)),
        ("user_id", text(properties.user_id)),
        ("app_id", text(properties.app_id)),
        ("cluster_id", text(properties.cluster_id)),
    ];
    all.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect()
}
