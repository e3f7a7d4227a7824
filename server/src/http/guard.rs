//! Who may ask. The checks on `Host` and `Origin` keep another site's page from using the operator's browser, which
//! may remember a login, and can always give guest's.
//!
//! A handler behind this guard can take `Extension<Caller>`. What its path takes is in [`super::permits`].

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::{AUTHORIZATION, HOST, ORIGIN, WWW_AUTHENTICATE};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use millrun_engine::access::{Caller, Denied};

use super::{Refusal, Site, permits};
use crate::Settings;

pub(super) async fn admit(State(site): State<Arc<Site>>, mut request: Request, next: Next) -> Response {
    let headers = request.headers();
    let host = headers.get(HOST).map_or(&[][..], HeaderValue::as_bytes);
    let is_own = |origin: &HeaderValue| {
        ["http://", "https://"]
            .iter()
            .any(|scheme| origin.as_bytes().eq_ignore_ascii_case(&[scheme.as_bytes(), host].concat()))
    };
    let forbidden = |reason: &str| Refusal(StatusCode::FORBIDDEN, reason.into()).into_response();
    if !is_own_host(&site.broker.settings, site.addresses.http.ip(), host) {
        forbidden("the Host header is not a name of this broker; if it should be, give it to --http-host")
    } else if !headers.get(ORIGIN).is_none_or(is_own) {
        forbidden("the request comes from another site's page")
    } else if let Some(caller) = site.log_in(headers).await {
        if let Err(denied) = permits::check(&caller, &site.engine().catalog(), request.method(), request.uri().path()) {
            return Refusal::from(denied).into_response();
        }
        request.extensions_mut().insert(caller);
        next.run(request).await
    } else {
        let reason = match site.engine().catalog().users.is_empty() {
            true => "there are no users yet, so log in as guest, with the password guest",
            false => "log in with the name and password of a user",
        };
        let refusal = Refusal(StatusCode::UNAUTHORIZED, reason.into());
        ([(WWW_AUTHENTICATE, "Basic realm=\"Millrun\", charset=\"UTF-8\"")], refusal).into_response()
    }
}

impl From<Denied> for Refusal {
    fn from(denied: Denied) -> Self {
        Self(StatusCode::FORBIDDEN, denied.to_string())
    }
}

impl Site {
    async fn log_in(&self, headers: &HeaderMap) -> Option<Caller> {
        let (scheme, encoded) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
        let login = BASE64_STANDARD.decode(encoded.trim()).ok().filter(|_| scheme.eq_ignore_ascii_case("basic"))?;
        let mut parts = login.splitn(2, |&byte| byte == b':');
        self.broker.logins.check(self.engine(), parts.next()?, parts.next()?).await
    }
}

/// A stranger can make a name of their own lead here, but not an address. Any port will do: a tunnel changes it.
fn is_own_host(settings: &Settings, listener: IpAddr, host: &[u8]) -> bool {
    let Ok(authority) = Authority::try_from(host) else { return false };
    let (name, is_exposed) = (authority.host().trim_matches(['[', ']']), !listener.to_canonical().is_loopback());
    let given = [&settings.http].into_iter().chain(&settings.advertise).map(|address| &address.host);
    name.parse().is_ok_and(|ip: IpAddr| is_exposed || ip.to_canonical().is_loopback())
        || name.eq_ignore_ascii_case("localhost")
        || given.chain(&settings.http_hosts).any(|known| known.eq_ignore_ascii_case(name))
        || settings.tls.http.as_ref().is_some_and(|identity| identity.is_for(name))
        || is_exposed && rustix::system::uname().nodename().to_bytes().eq_ignore_ascii_case(name.as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn beyond_loopback_any_address_will_do_but_only_known_names() {
        let advertise = "kafka.example:9092".parse().ok();
        let settings = Settings { advertise, http_hosts: vec!["proxy.example".into()], ..Settings::default() };
        let is_own = |listener: [u8; 4], host: &str| is_own_host(&settings, listener.into(), host.as_bytes());
        for host in ["192.0.2.1:15672", "[2001:db8::1]", "localhost:1", "Kafka.example", "proxy.example:443"] {
            assert!(is_own([0; 4], host), "{host}");
        }
        for host in ["site.example", "proxy.example.site.example", "192.0.2.1.example", ""] {
            assert!(!is_own([0; 4], host), "{host}");
        }
        assert!(!is_own([127, 0, 0, 1], "192.0.2.1"));
    }
}
