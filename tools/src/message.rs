//! Users' bytes and a queue's messages, as `consume --json` and `dump` show them.

use std::fmt;

use base64::prelude::{BASE64_STANDARD, Engine};
use millrun_engine::message::{Parts, Properties};
use millrun_server::report::{Object, bytes_to_json, properties_to_json};
use serde::{Serialize, Serializer};

use crate::table::escape;

/// A user's bytes. In JSON they are a string, null, or `{"base64": ...}` if they are not UTF-8.
pub struct Data<'a>(pub Option<&'a [u8]>);

impl Serialize for Data<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Some(bytes) = self.0 else { return serializer.serialize_none() };
        match str::from_utf8(bytes) {
            Ok(text) => serializer.serialize_str(text),
            Err(_) => serializer.collect_map([("base64", BASE64_STANDARD.encode(bytes))]),
        }
    }
}

impl fmt::Display for Data<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Some(bytes) => write!(f, "\"{}\"", escape(bytes)),
            None => f.write_str("null"),
        }
    }
}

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
            Ok(properties) => properties_to_json(&properties),
            Err(_) => Object::from_iter([("malformed".into(), bytes_to_json(properties))]),
        };
        let [exchange, routing_key, body] = [exchange, routing_key, body].map(|bytes| Data(Some(bytes)));
        Self { exchange, routing_key, properties, body }
    }
}
