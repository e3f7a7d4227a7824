//! Filters, sorts and pages any list, by RabbitMQ's query parameters.

use std::cmp::Ordering;

use axum::extract::{FromRequestParts, Query, Request};
use axum::http::request::Parts;
use axum::http::{Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use regex::Regex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::http::Refusal;
use crate::pattern;

const PAGE_ROWS_DEFAULT: usize = 100;
const PAGE_ROWS_MAX: usize = 500;
/// The fields that `name` looks in: a row's own name, or what tells one binding or connection from another.
const NAMES: [&str; 7] = ["name", "source", "destination", "routing_key", "user", "user_provided_name", "software"];

#[derive(Default, Deserialize, PartialEq)]
#[serde(default)]
struct Parameters {
    name: String,
    use_regex: bool,
    /// A field, with dots to reach into objects.
    sort: String,
    sort_reverse: bool,
    page: Option<usize>,
    page_size: Option<usize>,
    /// Asks for pages of the lists that otherwise have none.
    pagination: bool,
}

/// What a request asks of a list. A handler whose rows are costly takes this, and makes only those of the page.
pub(in crate::http) struct View {
    asked: Parameters,
    filter: Regex,
}

/// Marks a reply that is arranged already.
#[derive(Clone)]
struct Arranged;

impl<S: Sync> FromRequestParts<S> for View {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Refusal> {
        let Query(mut asked) =
            Query::<Parameters>::try_from_uri(&parts.uri).map_err(|cause| Refusal::bad(cause.body_text()))?;
        // RabbitMQ gives these whole and bare whatever is asked, and its clients rely on that.
        let segments = Vec::from_iter(parts.uri.path().split('/').skip(2));
        if !asked.pagination && matches!(segments[..], ["bindings" | "policies", ..] | [_, _, _, "bindings", ..]) {
            asked.page = None;
        }
        let filter = pattern::anywhere(&asked.name, asked.use_regex);
        let filter = filter.map_err(|cause| Refusal::bad(format!("`name` is not usable: {cause}")))?;
        Ok(Self { asked, filter })
    }
}

pub(in crate::http) async fn arrange(view: View, request: Request, next: Next) -> Result<Response, Refusal> {
    if view.asked == Parameters::default() || request.method() != Method::GET {
        return Ok(next.run(request).await);
    }
    let response = next.run(request).await;
    if response.status() != StatusCode::OK || response.extensions().get::<Arranged>().is_some() {
        return Ok(response);
    }
    let body = axum::body::to_bytes(response.into_body(), usize::MAX).await.expect("the body is in memory");
    let mut rows = match serde_json::from_slice(&body).expect("these paths give JSON") {
        Value::Array(rows) => rows,
        other => return Ok(Json(other).into_response()),
    };
    let total = rows.len();
    rows.retain(|row| NAMES.iter().filter_map(|field| row[field].as_str()).any(|name| view.admits(name)));
    let filtered = rows.len();
    Ok(view.reply(view.page(rows, |row| view.sort_value(row))?, filtered, total))
}

impl View {
    pub fn admits(&self, name: &str) -> bool {
        self.asked.name.is_empty() || self.filter.is_match(name)
    }

    /// The field to sort by, which is empty if there is none.
    pub fn sort(&self) -> &str {
        &self.asked.sort
    }

    pub fn sort_value(&self, row: &Value) -> Value {
        self.sort().split('.').fold(row, |inner, name| &inner[name]).clone()
    }

    /// Sorts the rows, and keeps those of the page.
    pub fn page<T>(&self, rows: Vec<T>, sort_value: impl Fn(&T) -> Value) -> Result<Vec<T>, Refusal> {
        let kept = match self.asked.page {
            None => 0..rows.len(),
            Some(page) => {
                let size = self.page_size();
                if !(1..=PAGE_ROWS_MAX).contains(&size) {
                    return Err(Refusal::bad(format!("`page_size` must be from 1 to {PAGE_ROWS_MAX}")));
                }
                let pages = rows.len().div_ceil(size).max(1);
                if !(1..=pages).contains(&page) {
                    return Err(Refusal::bad(format!("`page` must be from 1 to {pages}")));
                }
                (page - 1) * size..page * size
            }
        };
        let value = |row: &T| if self.sort().is_empty() { Value::Null } else { sort_value(row) };
        let mut rows = Vec::from_iter(rows.into_iter().map(|row| (value(&row), row)));
        rows.sort_by(|a, b| compare(&a.0, &b.0));
        if self.asked.sort_reverse {
            rows.reverse();
        }
        Ok(rows.into_iter().skip(kept.start).take(kept.len()).map(|(_, row)| row).collect())
    }

    fn page_size(&self) -> usize {
        self.asked.page_size.unwrap_or(PAGE_ROWS_DEFAULT)
    }

    /// `items` are what [`Self::page`] kept of `filtered` rows, which the filter left of `total`.
    pub fn reply(&self, items: Vec<impl Serialize>, filtered: usize, total: usize) -> Response {
        let Some(page) = self.asked.page else { return (Extension(Arranged), Json(items)).into_response() };
        let page = json!({
            "items": items, "item_count": items.len(), "filtered_count": filtered, "total_count": total,
            "page": page, "page_count": filtered.div_ceil(self.page_size()), "page_size": self.page_size(),
        });
        (Extension(Arranged), Json(page)).into_response()
    }
}

fn compare(a: &Value, b: &Value) -> Ordering {
    fn key(value: &Value) -> (Option<&str>, Option<f64>, Option<bool>) {
        (value.as_str(), value.as_f64(), value.as_bool())
    }
    key(a).partial_cmp(&key(b)).expect("JSON has no NaN")
}
