//! Serves the console: one page and its scripts, which are in the binary and get all that they show from the API.

use std::sync::Arc;

use axum::Router;
use axum::http::HeaderValue;
use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};
use axum::response::Response;
use axum::routing::get;

use super::Site;

/// Nothing inline, nothing from elsewhere, no frame around it, and no call that turns a string into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
                      require-trusted-types-for 'script'; trusted-types 'none'";

const PAGES: [&str; 10] = [
    "/",
    "/topics",
    "/topics/{name}",
    "/groups",
    "/groups/{name}",
    "/queues",
    "/queues/{vhost}/{name}",
    "/exchanges",
    "/exchanges/{vhost}/{name}",
    "/connections",
];

macro_rules! assets {
    ($($kind:literal: $($file:literal)+;)+) => {
        &[$($((concat!("/console/", $file), $kind, include_str!($file))),+),+]
    };
}

/// Each with its path and its type.
const ASSETS: &[(&str, &str, &str)] = assets! {
    "text/css; charset=utf-8": "style.css";
    "image/svg+xml": "icon.svg";
    "text/javascript; charset=utf-8":
        "main.js" "api.js" "dom.js" "format.js" "chart.js" "table.js" "dialog.js" "messages.js"
        "overview.js" "topics.js" "groups.js" "queues.js" "exchanges.js" "connections.js";
};

pub(super) fn routes() -> Router<Arc<Site>> {
    let pages = PAGES.iter().map(|&path| (path, "text/html; charset=utf-8", include_str!("index.html")));
    let add = |routes: Router<_>, (path, kind, text)| routes.route(path, get(([(CONTENT_TYPE, kind)], text)));
    pages.chain(ASSETS.iter().copied()).fold(Router::new(), add)
}

/// For every reply, since a browser can be led to any path.
pub(super) async fn confine(mut response: Response) -> Response {
    let headers = [
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (REFERRER_POLICY, "same-origin"),
        (CACHE_CONTROL, "no-store"),
    ];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}
