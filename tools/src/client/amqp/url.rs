//! `amqp://USER:PASSWORD@HOST:PORT/VHOST`, where all but the host may be left out.

use std::str::FromStr;

use percent_encoding::percent_decode_str;

/// It has no `Debug` or `Display`, so that the password cannot reach a log.
#[derive(Clone)]
pub struct Url {
    /// `HOST:PORT`.
    pub address: String,
    pub user: Vec<u8>,
    pub password: Vec<u8>,
    pub vhost: Vec<u8>,
}

impl Url {
    /// The default login and virtual host at `HOST:PORT`.
    pub fn guest(address: String) -> Self {
        Self { address, user: b"guest".into(), password: b"guest".into(), vhost: b"/".into() }
    }
}

impl FromStr for Url {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "expected amqp://[USER:PASSWORD@]HOST[:PORT][/VHOST], with no query and no TLS";
        let decode = |part| percent_decode_str(part).collect::<Vec<u8>>();
        let rest = text.strip_prefix("amqp://").filter(|rest| !rest.contains('?')).ok_or(EXPECTED)?;
        let (authority, vhost) = rest.split_once('/').unwrap_or((rest, ""));
        let (login, place) = authority.rsplit_once('@').unwrap_or(("guest:guest", authority));
        let (user, password) = login.split_once(':').unwrap_or((login, ""));
        let (host, port) = place.rsplit_once(':').filter(|_| !place.ends_with(']')).unwrap_or((place, "5672"));
        let vhost = decode(if vhost.is_empty() { "/" } else { vhost });
        if host.is_empty() || port.parse::<u16>().is_err() || vhost.len() > u8::MAX.into() {
            return Err(EXPECTED);
        }
        Ok(Self { address: format!("{host}:{port}"), user: decode(user), password: decode(password), vhost })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_left_out_takes_its_default() {
        for (text, address, parts) in [
            ("amqp://localhost", "localhost:5672", ["guest", "guest", "/"]),
            ("amqp://[::1]/", "[::1]:5672", ["guest", "guest", "/"]),
            ("amqp://ann:p%40ss:w@[::1]:99/%2Fshop", "[::1]:99", ["ann", "p@ss:w", "/shop"]),
        ] {
            let url: Url = text.parse().unwrap();
            assert_eq!(url.address, address);
            assert_eq!([url.user, url.password, url.vhost], parts.map(str::as_bytes));
        }
    }

    #[test]
    fn what_could_not_be_honoured_is_refused() {
        for text in ["localhost:5672", "amqps://localhost", "amqp://", "amqp://localhost:x", "amqp://localhost?a=1"] {
            assert!(text.parse::<Url>().is_err(), "{text}");
        }
    }
}
