//! A message's properties as JSON.

use millrun_engine::message::Properties;
use serde_json::Value;

use super::{Object, bytes_to_json, table_to_json};

/// Those that are set, under AMQP's names.
pub fn properties_to_json(properties: &Properties<'_>) -> Object {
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
