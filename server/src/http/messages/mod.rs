//! The messages themselves: looking at them without consuming, publishing one, and sending dead letters back.

mod queues;
mod topics;

use std::sync::Arc;

use axum::Router;
use axum::routing::{get, post};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::Value;

use super::management::fields::Fields;
use super::report::bytes_to_json;
use super::{Refusal, Site};

const COUNT: usize = 20;
const COUNT_MAX: usize = 100;
/// Of a key, a value or a body, no more than this is shown.
const SHOWN_BYTES_MAX: usize = 16 << 10;

pub(super) fn routes() -> Router<Arc<Site>> {
    Router::new()
        .route("/api/topics/{name}/records", get(topics::browse).post(topics::produce))
        .route("/api/queues/{vhost}/{name}/messages", get(queues::browse))
        .route("/api/queues/{vhost}/{name}/send-back", post(queues::send_back))
        .route("/api/exchanges/{vhost}/{name}/publish", post(queues::publish))
}

fn count(asked: Option<usize>) -> Result<usize, Refusal> {
    let count = Some(asked.unwrap_or(COUNT)).filter(|count| (1..=COUNT_MAX).contains(count));
    count.ok_or_else(|| Refusal::bad(format!("`count` is from 1 to {COUNT_MAX}")))
}

/// Text is cut between characters, so that it stays text.
fn shown(bytes: &[u8]) -> Value {
    let front = &bytes[..bytes.len().min(SHOWN_BYTES_MAX)];
    match str::from_utf8(front) {
        Err(cut) if cut.error_len().is_none() && front.len() < bytes.len() => {
            bytes_to_json(&front[..cut.valid_up_to()])
        }
        _ => bytes_to_json(front),
    }
}

/// The field `payload`, as `payload_encoding` says to read it.
fn payload(body: &mut Fields) -> Result<Vec<u8>, Refusal> {
    let text: String = body.required("payload")?;
    match body.optional::<String>("payload_encoding")?.as_deref() {
        None | Some("string") => Ok(text.into()),
        Some("base64") => BASE64_STANDARD.decode(text).map_err(|cause| Refusal::bad(format!("`payload`: {cause}"))),
        Some(_) => Err(Refusal::bad("`payload_encoding` is `string` or `base64`")),
    }
}
