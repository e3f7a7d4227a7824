//! A request's JSON body, read as leniently as RabbitMQ reads it. A field that asks for what is not done is refused.

use axum::body::Bytes;
use axum::extract::{FromRequest, Request};
use millrun_engine::message::Table;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::http::Refusal;
use crate::report::{Object, table_from_json};

/// Clients send back what they were given. The path says all this, and there is only one node.
const REDUNDANT: [&str; 7] = ["vhost", "name", "node", "source", "destination", "destination_type", "properties_key"];

pub(in crate::http) struct Fields(pub Object);

impl<S: Sync + Send> FromRequest<S> for Fields {
    type Rejection = Refusal;

    async fn from_request(request: Request, state: &S) -> Result<Self, Refusal> {
        let body = Bytes::from_request(request, state).await;
        let body = body.map_err(|rejection| Refusal(rejection.status(), rejection.body_text()))?;
        match body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&body).trim_ascii() {
            [] => Ok(Self(Object::new())),
            text => serde_json::from_slice(text)
                .map(Self)
                .map_err(|cause| Refusal::bad(format!("the body is not a JSON object in UTF-8: {cause}"))),
        }
    }
}

pub(super) fn is_blank(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => true,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(object) => object.is_empty(),
        Value::Bool(true) | Value::Number(_) => false,
    }
}

impl Fields {
    /// A flag or a number may come in quotes.
    pub fn optional<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>, Refusal> {
        let Some(value) = self.0.remove(name) else { return Ok(None) };
        let unquoted = || serde_json::from_str(value.as_str()?).ok();
        let read = serde::Deserialize::deserialize(&value).or_else(|cause| unquoted().ok_or(cause));
        read.or_else(|cause| if is_blank(&value) { Ok(None) } else { Err(Refusal::bad(format!("`{name}`: {cause}"))) })
    }

    pub fn required<T: DeserializeOwned>(&mut self, name: &str) -> Result<T, Refusal> {
        self.optional(name)?.ok_or_else(|| Refusal::bad(format!("`{name}` is missing")))
    }

    pub fn flag(&mut self, name: &str) -> Result<bool, Refusal> {
        Ok(self.optional(name)? == Some(true))
    }

    pub fn table(&mut self, name: &str) -> Result<Table, Refusal> {
        table_from_json(&self.optional(name)?.unwrap_or_default()).map_err(Refusal::bad)
    }

    pub fn finish(self) -> Result<(), Refusal> {
        let unread = self.0.iter().find(|(name, value)| !REDUNDANT.contains(&name.as_str()) && !is_blank(value));
        unread.map_or(Ok(()), |(name, _)| Err(Refusal::bad(format!("`{name}` is not supported"))))
    }
}
