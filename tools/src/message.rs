//! A queue's message, as `consume --json` and `dump` show it.

use millrun_engine::message::{Parts, Properties};
use millrun_server::report::{Object, bytes_to_json, properties_to_json};
use serde::Serialize;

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
            Ok(properties) => properties_to_json(&properties),
            Err(_) => Object::from_iter([("malformed".into(), bytes_to_json(properties))]),
        };
        let [exchange, routing_key, body] = [exchange, routing_key, body].map(|bytes| Data(Some(bytes)));
        Self { exchange, routing_key, properties, body }
    }
}
