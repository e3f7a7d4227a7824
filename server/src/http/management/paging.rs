//! Filters, sorts and pages any list, by RabbitMQ's query parameters.

use std::cmp::Ordering;

use axum::Json;
use axum::extract::{Query, Request};
use axum::http::{Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use millrun_engine::routing::PATTERN_BYTES_MAX;
use regex::{Regex, RegexBuilder};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::http::Refusal;

const PAGE_ROWS_DEFAULT: usize = 100;
const PAGE_ROWS_MAX: usize = 500;

#[derive(Default, Deserialize, PartialEq)]
#[serde(default)]
struct View {
    name: String,
    use_regex: bool,
    /// A field, with dots to reach into objects.
    sort: String,
    sort_reverse: bool,
    page: Option<usize>,
    page_size: Option<usize>,
}

pub(super) async fn arrange(request: Request, next: Next) -> Result<Response, Refusal> {
    let Query(mut view) =
        Query::<View>::try_from_uri(request.uri()).map_err(|cause| Refusal::bad(cause.body_text()))?;
    // RabbitMQ gives these whole and bare whatever is asked, and its clients rely on that.
    if request.uri().path().split('/').any(|segment| matches!(segment, "bindings" | "policies")) {
        view.page = None;
    }
    if view == View::default() || request.method() != Method::GET {
        return Ok(next.run(request).await);
    }
    let (filter, response) = (view.filter()?, next.run(request).await);
    if response.status() != StatusCode::OK {
        return Ok(response);
    }
    let body = axum::body::to_bytes(response.into_body(), usize::MAX).await.expect("the body is in memory");
    Ok(match serde_json::from_slice(&body).expect("these paths give JSON") {
        Value::Array(rows) => Json(view.apply(rows, &filter)?).into_response(),
        other => Json(other).into_response(),
    })
}

impl View {
    fn filter(&self) -> Result<Regex, Refusal> {
        let pattern = if self.use_regex { self.name.clone() } else { regex::escape(&self.name) };
        let filter = RegexBuilder::new(&pattern).case_insensitive(true).size_limit(PATTERN_BYTES_MAX).build();
        filter.map_err(|cause| Refusal::bad(format!("`name` is not a usable regular expression: {cause}")))
    }

    fn apply(&self, mut rows: Vec<Value>, filter: &Regex) -> Result<Value, Refusal> {
        let (total, field) = (rows.len(), format!("/{}", self.sort.replace('.', "/")));
        rows.retain(|row| filter.is_match(row["name"].as_str().unwrap_or_default()));
        rows.sort_by(|a, b| compare(a.pointer(&field), b.pointer(&field)));
        if self.sort_reverse {
            rows.reverse();
        }
        let Some(page) = self.page else { return Ok(rows.into()) };
        let size = self.page_size.unwrap_or(PAGE_ROWS_DEFAULT);
        if !(1..=PAGE_ROWS_MAX).contains(&size) {
            return Err(Refusal::bad(format!("`page_size` must be from 1 to {PAGE_ROWS_MAX}")));
        }
        let pages = rows.len().div_ceil(size);
        if !(1..=pages.max(1)).contains(&page) {
            return Err(Refusal::bad(format!("`page` must be from 1 to {}", pages.max(1))));
        }
        let items = rows.chunks(size).nth(page - 1).unwrap_or_default();
        Ok(json!({
            "items": items, "item_count": items.len(), "filtered_count": rows.len(), "total_count": total,
            "page": page, "page_count": pages, "page_size": size,
        }))
    }
}

fn compare(a: Option<&Value>, b: Option<&Value>) -> Ordering {
    fn key(value: Option<&Value>) -> Option<(Option<&str>, Option<f64>, Option<bool>)> {
        value.map(|value| (value.as_str(), value.as_f64(), value.as_bool()))
    }
    key(a).partial_cmp(&key(b)).expect("JSON has no NaN")
}
