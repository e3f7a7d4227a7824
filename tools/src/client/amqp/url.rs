//! `amqp://USER@HOST:PORT/VHOST`, or `amqps://` for TLS, where all but the host may be left out.

use percent_encoding::percent_decode_str;

use crate::client::{Login, Trust};

/// Where to connect, and how.
#[derive(Clone)]
pub struct Url {
    /// `HOST:PORT`.
    pub address: String,
    pub login: Login,
    pub vhost: Vec<u8>,
    pub trust: Option<Trust>,
    /// The `cluster_name` that the broker must give before it is told the password.
    pub cluster: Option<String>,
}

impl Url {
    /// The default login and virtual host at `HOST:PORT`.
    pub fn guest(address: String) -> Self {
        Self { address, login: Login::guest(), vhost: b"/".into(), trust: None, cluster: None }
    }

    /// The place, as guest and without TLS; the user, if one is named; and whether TLS is asked for.
    pub fn parse(text: &str) -> Result<(Self, Option<String>, bool), &'static str> {
        const EXPECTED: &str = "expected amqp://[USER@]HOST[:PORT][/VHOST], or amqps://, with no query";
        let (scheme, rest) = text.split_once("://").filter(|_| !text.contains('?')).ok_or(EXPECTED)?;
        let (is_tls, usual_port) = match scheme {
            "amqp" => (false, "5672"),
            "amqps" => (true, "5671"),
            _ => return Err(EXPECTED),
        };
        let (authority, vhost) = rest.split_once('/').unwrap_or((rest, ""));
        let (user, place) = match authority.rsplit_once('@') {
            None => (None, authority),
            // This one is no secret.
            Some(("guest:guest", place)) => (None, place),
            Some((login, _)) if login.contains(':') => {
                return Err(
                    "anyone can read a command line, so give the password in --password-file or MILLRUN_PASSWORD",
                );
            }
            Some((user, place)) => (Some(percent_decode_str(user).decode_utf8().map_err(|_| EXPECTED)?.into()), place),
        };
        let (host, port) = place.rsplit_once(':').filter(|_| !place.ends_with(']')).unwrap_or((place, usual_port));
        let vhost = Vec::from_iter(percent_decode_str(if vhost.is_empty() { "/" } else { vhost }));
        if host.is_empty() || port.parse::<u16>().is_err() || vhost.len() > u8::MAX.into() {
            return Err(EXPECTED);
        }
        Ok((Self { vhost, ..Self::guest(format!("{host}:{port}")) }, user, is_tls))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_left_out_takes_its_default() {
        for (text, expected) in [
            ("amqp://localhost", ("localhost:5672", "/", None, false)),
            ("amqps://guest:guest@[::1]/", ("[::1]:5671", "/", None, true)),
            ("amqp://ann%40shop@[::1]:99/%2Fshop", ("[::1]:99", "/shop", Some("ann@shop"), false)),
        ] {
            let (url, user, is_tls) = Url::parse(text).unwrap();
            assert_eq!((&*url.address, str::from_utf8(&url.vhost).unwrap(), user.as_deref(), is_tls), expected);
        }
    }

    #[test]
    fn what_could_not_be_honoured_is_refused() {
        for text in ["localhost:5672", "amqp://a:b@localhost", "amqp://", "amqp://localhost:x", "amqp://localhost?a=1"]
        {
            assert!(Url::parse(text).is_err(), "{text}");
        }
    }
}
