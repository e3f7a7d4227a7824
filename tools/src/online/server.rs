//! `--server`: the broker's HTTP API, and the way from there to its other listeners.

use std::fmt;
use std::io::{BufReader, Read};
use std::net::SocketAddr;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, anyhow};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use millrun_server::report::{Directions, GroupDetail, Listener, Problem, TopicDetail};
use millrun_server::{Address, tls_provider};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;
use serde_json::Value;
use ureq::http::{Method, Request, StatusCode, Uri};
use ureq::tls::{Certificate, RootCerts, TlsConfig};

use crate::client::{Connection, Login, Security, Trust, amqp};
use crate::credentials::Credentials;
use crate::failure::{Failure, Result};
use crate::table::escape;

const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, clap::Args)]
pub struct Server {
    /// The broker's HTTP address; https:// for TLS
    #[arg(
        long = "server",
        global = true,
        env = "MILLRUN_SERVER",
        hide_env_values = true,
        value_name = "URL",
        default_value = "http://127.0.0.1:15672"
    )]
    url: String,
    #[command(flatten)]
    credentials: Credentials,
    #[arg(skip)]
    way: OnceLock<Way>,
}

impl fmt::Debug for Server {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Server").finish_non_exhaustive()
    }
}

/// What the flags come to. It is worked out once, since that may mean asking for a password.
#[derive(Clone)]
struct Way {
    /// The scheme and the address.
    origin: String,
    host: String,
    login: Login,
    trust: Option<Trust>,
    agent: ureq::Agent,
}

impl Way {
    /// The URL is parsed here and not by clap, whose message would repeat a password.
    fn new(url: &str, credentials: &Credentials) -> Result<Self> {
        if url.contains('@') {
            return Err(Failure::Usage("--server takes no login; give that with --user".into()));
        }
        let uri = url.parse::<Uri>().ok().filter(|uri| matches!(uri.path(), "" | "/") && uri.query().is_none());
        let parts = uri.as_ref().and_then(|uri| match (uri.scheme_str().unwrap_or("http"), uri.authority()?) {
            (scheme @ "http", at) => Some((scheme, at.as_str().parse::<Address>().ok()?)),
            (scheme @ "https", at) => Some((scheme, at.as_str().parse().or(format!("{at}:443").parse()).ok()?)),
            _ => None,
        });
        let (scheme, address) =
            parts.ok_or_else(|| Failure::Usage("--server: expected http://HOST:PORT or https://HOST:PORT".into()))?;
        let trust = (scheme == "https").then(|| credentials.trust()).transpose()?;
        let roots = trust.iter().flat_map(|trust| &trust.roots).map(|root| Certificate::from_der(root).to_owned());
        let roots = RootCerts::new_with_certs(&Vec::from_iter(roots));
        let tls = TlsConfig::builder().unversioned_rustls_crypto_provider(tls_provider()).root_certs(roots).build();
        // The login must go to the broker alone: through no proxy, and after no redirect.
        let config = ureq::Agent::config_builder().proxy(None).max_redirects(0).http_status_as_error(false);
        let agent = config.tls_config(tls).max_idle_connections(0).timeout_global(Some(PATIENCE)).build().new_agent();
        let login = credentials.login()?.unwrap_or_else(Login::guest);
        Ok(Self { origin: format!("{scheme}://{address}"), host: address.host, login, trust, agent })
    }
}

/// rustls's errors reach us only as text.
fn advice_for(cause: &str) -> &'static str {
    if cause.contains("CaUsedAsEndEntity") {
        "The broker's certificate is marked as an authority's. Make it with -addext basicConstraints=CA:FALSE."
    } else if cause.contains("certificate") {
        "--tls-ca names the certificates to trust, and --server must use a name that the broker's has."
    } else {
        "Is `millrun serve` running there? --server names its HTTP address, with https:// for TLS."
    }
}

/// Users' text, as part of a path or a query.
pub fn quote(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}

impl Server {
    fn way(&self) -> Result<&Way> {
        if let Some(way) = self.way.get() {
            return Ok(way);
        }
        Way::new(&self.url, &self.credentials).map(|way| self.way.get_or_init(|| way))
    }

    /// The inner error is the reason that the broker gave for "not found".
    fn find<T: DeserializeOwned>(&self, path: &str) -> Result<Result<T, String>> {
        self.ask(Method::GET, path, None, |body| serde_json::from_reader(body))
    }

    pub fn change(&self, method: Method, path: &str, body: Option<Value>) -> Result<()> {
        self.ask(method, path, body, |_| Ok(()))?.map_err(|reason| anyhow!(reason).into())
    }

    /// As [`Self::change`], where the broker has an answer.
    pub fn send<T: DeserializeOwned>(&self, method: Method, path: &str, body: Value) -> Result<T> {
        self.ask(method, path, Some(body), |body| serde_json::from_reader(body))?
            .map_err(|reason| anyhow!(reason).into())
    }

    fn ask<T>(
        &self,
        method: Method,
        path: &str,
        body: Option<Value>,
        read: impl FnOnce(&mut dyn Read) -> serde_json::Result<T>,
    ) -> Result<Result<T, String>> {
        let Way { origin, login, agent, .. } = self.way()?;
        let login = format!("Basic {}", BASE64_STANDARD.encode(format!("{}:{}", login.user, login.password)));
        let request = Request::builder().method(method).uri(format!("{origin}{path}")).header("Authorization", login);
        let response = match body {
            Some(body) => {
                request.header("Content-Type", "application/json").body(body.to_string()).map(|it| agent.run(it))
            }
            None => request.body(()).map(|it| agent.run(it)),
        };
        let response = response.context("could not make the request")?.map_err(|cause| {
            let advice = advice_for(&cause.to_string());
            Failure::Unreachable(format!("{origin}: no answer: {cause}. {advice}"))
        })?;
        let is_challenged = response.headers().contains_key("WWW-Authenticate");
        let (status, mut body) = (response.status(), BufReader::new(response.into_body().into_reader()));
        let foreign = || format!("{origin}: the reply ({status}) is not one of Millrun's");
        if status.is_success() {
            return Ok(Ok(read(&mut body).with_context(foreign)?));
        }
        let reason = escape(serde_json::from_reader::<_, Problem>(body).with_context(foreign)?.reason.as_bytes());
        match status {
            StatusCode::NOT_FOUND => Ok(Err(reason)),
            StatusCode::UNAUTHORIZED if is_challenged && self.credentials.user.is_none() => {
                Err(anyhow!("{origin}: {reason}: give --user NAME").into())
            }
            StatusCode::UNAUTHORIZED if is_challenged => {
                Err(anyhow!("{origin}: the login was refused; {reason}").into())
            }
            _ => Err(anyhow!("{origin}: {reason}").into()),
        }
    }

    pub fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.find(path)?.map_err(|reason| anyhow!(reason).into())
    }

    pub fn topic(&self, name: &str) -> Result<TopicDetail> {
        self.get(&format!("/api/topics/{}", quote(name)))
    }

    pub fn group(&self, name: &str) -> Result<GroupDetail> {
        self.get(&format!("/api/groups/{}", quote(name)))
    }

    /// A group whose offsets may be changed from outside, because it has no members or does not exist yet.
    pub fn idle_group(&self, name: &str) -> Result<Option<GroupDetail>> {
        match self.find::<GroupDetail>(&format!("/api/groups/{}", quote(name)))? {
            Ok(group) if !group.members.is_empty() => {
                Err(anyhow!("group {} has members; stop its consumers first", escape(name.as_bytes())).into())
            }
            found => Ok(found.ok()),
        }
    }

    /// The Kafka listener's address, and a connection to it.
    pub async fn kafka(&self) -> Result<(String, Connection)> {
        let (way, directions): (_, Directions) = (self.way()?, self.get("/api/overview")?);
        let (address, trust) = self.listener(&directions, "kafka")?;
        Security { trust, login: directions.needs_login.then(|| way.login.clone()), ..Security::default() }.install();
        let mut connection = Connection::open(&address).await?;
        // Through a tunnel, the broker's own address may lead to another broker, whose topics are not ours to delete.
        if connection.cluster_id().await? != Some(directions.cluster_name) {
            let advice = "Start it with --advertise and an address that leads to it from here.";
            return Err(anyhow!("{address} is not the broker at {}. {advice}", way.origin).into());
        }
        Ok((address, connection))
    }

    /// A connection to a virtual host, and the largest body that it takes.
    pub async fn amqp(&self, vhost: &str) -> Result<(amqp::Connection, usize)> {
        let (way, directions): (_, Directions) = (self.way()?, self.get("/api/overview")?);
        let (address, trust) = self.listener(&directions, "amqp")?;
        let is_local = address.parse().is_ok_and(|at: SocketAddr| at.ip().is_loopback());
        if way.trust.is_some() && trust.is_none() && directions.needs_login && !is_local {
            let advice = "Add amqp to the broker's --tls-listeners.";
            return Err(anyhow!("{address} has no TLS, and AMQP would send the password in the clear. {advice}").into());
        }
        let (login, cluster) = (way.login.clone(), Some(directions.cluster_name));
        let url = amqp::Url { address, login, vhost: vhost.into(), trust, cluster };
        Ok((amqp::Connection::open(&url).await?, directions.max_message_size))
    }

    /// Its address, and whom to trust if it speaks TLS.
    fn listener(&self, directions: &Directions, protocol: &str) -> Result<(String, Option<Trust>)> {
        let (way, listener) = (self.way()?, directions.listeners.iter().find(|listener| listener.protocol == protocol));
        let Listener { ip_address: ip, port, advertised, tls, .. } =
            listener.with_context(|| format!("the broker has no {protocol} listener"))?;
        let host = if ip.is_unspecified() { way.host.clone() } else { ip.to_string() };
        // There is one certificate, so the name that was good for HTTP is good at whatever address.
        let known = way.trust.clone().map(|trust| Ok(trust.for_name(way.host.clone())));
        let trust = tls.then(|| known.unwrap_or_else(|| self.credentials.trust())).transpose()?;
        Ok((advertised.clone().unwrap_or(Address { host, port: *port }.to_string()), trust))
    }
}
