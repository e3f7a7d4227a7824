//! `--server`: the broker's HTTP API, and the way from there to its other listeners.

use std::io::{BufReader, Read};
use std::time::Duration;

use anyhow::{Context, anyhow};
use millrun_server::Address;
use millrun_server::amqp::codec::Method as Amqp;
use millrun_server::report::{Directions, GroupDetail, Listener, Problem, Queue, TopicDetail};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;
use serde_json::Value;
use ureq::http::{Method, Request, StatusCode, Uri};

use crate::client::{Connection, amqp};
use crate::failure::{Failure, Result};
use crate::table::escape;

const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, clap::Args)]
pub struct Server {
    /// The broker's HTTP address
    #[arg(long = "server", global = true, env = "MILLRUN_SERVER", hide_env_values = true, value_name = "URL", default_value = "http://127.0.0.1:15672", value_parser = parse_url)]
    url: Url,
}

#[derive(Clone, Debug)]
struct Url {
    login: String,
    address: Address,
}

fn parse_url(text: &str) -> Result<Url, &'static str> {
    let uri = text.parse::<Uri>().ok();
    let uri = uri.filter(|uri| matches!((uri.scheme_str(), uri.path()), (None | Some("http"), "" | "/")));
    let authority = uri.as_ref().and_then(Uri::authority).ok_or("expected http://HOST:PORT")?.as_str();
    let (login, address) = authority.rsplit_once('@').unwrap_or(("guest:guest", authority));
    Ok(Url { login: login.into(), address: address.parse().map_err(|_| "expected http://HOST:PORT")? })
}

/// Users' text, as part of a path or a query.
pub fn quote(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}

impl Server {
    /// The inner error is the reason that the broker gave for "not found".
    fn find<T: DeserializeOwned>(&self, path: &str) -> Result<Result<T, String>> {
        self.ask(Method::GET, path, None, |body| serde_json::from_reader(body))
    }

    pub fn change(&self, method: Method, path: &str, body: Option<Value>) -> Result<()> {
        self.ask(method, path, body, |_| Ok(()))?.map_err(|reason| anyhow!(reason).into())
    }

    fn ask<T>(
        &self,
        method: Method,
        path: &str,
        body: Option<Value>,
        read: impl FnOnce(&mut dyn Read) -> serde_json::Result<T>,
    ) -> Result<Result<T, String>> {
        let Url { login, address } = &self.url;
        // The login must go to the broker alone: through no proxy, and after no redirect.
        let config = ureq::Agent::config_builder().proxy(None).max_redirects(0).http_status_as_error(false);
        let agent = config.timeout_global(Some(PATIENCE)).build().new_agent();
        let request = Request::builder().method(method).uri(format!("http://{login}@{address}{path}"));
        let response = match body {
            Some(body) => {
                request.header("Content-Type", "application/json").body(body.to_string()).map(|it| agent.run(it))
            }
            None => request.body(()).map(|it| agent.run(it)),
        };
        let response = response.context("could not make the request")?.map_err(|cause| {
            let advice = "Is `millrun serve` running there? --server names its HTTP address.";
            Failure::Unreachable(format!("http://{address}: no answer: {cause}\n{advice}"))
        })?;
        let (status, mut body) = (response.status(), BufReader::new(response.into_body().into_reader()));
        let foreign = || format!("http://{address}: the reply ({status}) is not one of Millrun's");
        if status.is_success() {
            return Ok(Ok(read(&mut body).with_context(foreign)?));
        }
        let reason = escape(serde_json::from_reader::<_, Problem>(body).with_context(foreign)?.reason.as_bytes());
        if status == StatusCode::NOT_FOUND {
            Ok(Err(reason))
        } else {
            Err(anyhow!("http://{address}: {reason}").into())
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
        let directions: Directions = self.get("/api/overview")?;
        let address = self.address(&directions, "kafka")?;
        let mut connection = Connection::open(&address).await?;
        // Through a tunnel, the broker's own address may lead to another broker, whose topics are not ours to delete.
        if connection.cluster_id().await? != Some(directions.cluster_name) {
            let advice = "Start it with --advertise and an address that leads to it from here.";
            return Err(anyhow!("{address} is not the broker at http://{}\n{advice}", self.url.address).into());
        }
        Ok((address, connection))
    }

    /// A connection to a virtual host, and the largest body that it takes.
    pub async fn amqp(&self, vhost: &str) -> Result<(amqp::Connection, usize)> {
        let directions: Directions = self.get("/api/overview")?;
        let (address, login) = (self.address(&directions, "amqp")?, &self.url.login);
        let (user, password) = login.split_once(':').unwrap_or((login, ""));
        let url = amqp::Url { address, user: user.into(), password: password.into(), vhost: vhost.into() };
        let mut connection = amqp::Connection::open(&url).await?;
        // As above. AMQP has no cluster id, so the proof is a queue with a random name that both listeners see.
        let probe = temporary_queue(&mut connection).await?;
        if self.find::<Queue>(&format!("/api/queues/{}/{}", quote(vhost), quote(&probe)))?.is_err() {
            return Err(anyhow!("{} is not the broker at http://{}", url.address, self.url.address).into());
        }
        let delete = Amqp::QueueDelete { queue: probe.as_bytes(), if_unused: false, if_empty: false, no_wait: false };
        connection.call(delete).await?;
        Ok((connection, directions.max_message_size))
    }

    fn address(&self, directions: &Directions, protocol: &str) -> Result<String> {
        let listener = directions.listeners.iter().find(|listener| listener.protocol == protocol);
        let Listener { ip_address: ip, port, advertised, .. } =
            listener.with_context(|| format!("the broker has no {protocol} listener"))?;
        let host = if ip.is_unspecified() { self.url.address.host.clone() } else { ip.to_string() };
        Ok(advertised.clone().unwrap_or(Address { host, port: *port }.to_string()))
    }
}

/// Declares a queue that ends with the connection, and returns the name that the broker gave it.
pub async fn temporary_queue(connection: &mut amqp::Connection) -> Result<String> {
    let declare = Amqp::QueueDeclare {
        queue: b"",
        passive: false,
        durable: false,
        exclusive: true,
        auto_delete: false,
        no_wait: false,
        arguments: &[],
    };
    let mut name = String::new();
    let keep = |answer: Amqp<'_>| {
        if let Amqp::QueueDeclareOk { queue, .. } = answer {
            name = String::from_utf8_lossy(queue).into();
        }
    };
    connection.call_each([declare], keep).await?;
    Ok(name)
}
