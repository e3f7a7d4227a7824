//! Who may ask. Everyone knows guest's password, so it is the checks on `Host` and `Origin` that keep a page in the
//! operator's browser away from a broker on loopback.
//!
//! A handler behind this guard takes `Extension(caller): Extension<Caller>`, and asks `caller.check(action, resource)?`.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::{AUTHORIZATION, HOST, ORIGIN, WWW_AUTHENTICATE};
use axum::http::uri::Authority;
use axum::http::{HeaderValue, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use millrun_engine::access::{Caller, Denied};

use super::{Refusal, Site};

pub(super) async fn admit(State(site): State<Arc<Site>>, mut request: Request, next: Next) -> Response {
    let headers = request.headers();
    let host = headers.get(HOST).map_or(&[][..], HeaderValue::as_bytes);
    let is_own = |origin: &HeaderValue| {
        ["http://", "https://"]
            .iter()
            .any(|scheme| origin.as_bytes().eq_ignore_ascii_case(&[scheme.as_bytes(), host].concat()))
    };
    let forbidden = |reason: &str| Refusal(StatusCode::FORBIDDEN, reason.into()).into_response();
    if site.addresses.http.ip().to_canonical().is_loopback() && !is_local(host, &site.broker.settings.http.host) {
        forbidden("this listener is on loopback, so the Host header must be localhost or a loopback address")
    } else if !headers.get(ORIGIN).is_none_or(is_own) {
        forbidden("the request comes from another site's page")
    } else if headers.get(AUTHORIZATION).and_then(login).is_none_or(|login| login != b"guest:guest") {
        let refusal = Refusal(StatusCode::UNAUTHORIZED, "log in as guest, with the password guest".into());
        ([(WWW_AUTHENTICATE, "Basic realm=\"Millrun\"")], refusal).into_response()
    } else {
        request.extensions_mut().insert(Caller::Anyone);
        next.run(request).await
    }
}

impl From<Denied> for Refusal {
    fn from(denied: Denied) -> Self {
        Self(StatusCode::FORBIDDEN, denied.to_string())
    }
}

/// Any port will do, since a tunnel changes it.
fn is_local(host: &[u8], own_name: &str) -> bool {
    let Ok(authority) = Authority::try_from(host) else { return false };
    let name = authority.host().trim_matches(['[', ']']);
    ["localhost", own_name].iter().any(|known| known.eq_ignore_ascii_case(name))
        || name.parse().is_ok_and(|ip: IpAddr| ip.to_canonical().is_loopback())
}

fn login(header: &HeaderValue) -> Option<Vec<u8>> {
    let (scheme, encoded) = header.to_str().ok()?.split_once(' ')?;
    BASE64_STANDARD.decode(encoded.trim()).ok().filter(|_| scheme.eq_ignore_ascii_case("basic"))
}
