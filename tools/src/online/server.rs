//! `--server`: the broker's HTTP API, and the way from there to its Kafka listener.

use std::io::BufReader;
use std::time::Duration;

use anyhow::{Context, anyhow};
use millrun_server::Address;
use millrun_server::report::{Directions, GroupDetail, Problem, TopicDetail};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;
use ureq::http::{StatusCode, Uri};

use crate::client::Connection;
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
        let Url { login, address } = &self.url;
        // The login must go to the broker alone: through no proxy, and after no redirect.
        let config = ureq::Agent::config_builder().proxy(None).max_redirects(0).http_status_as_error(false);
        let agent = config.timeout_global(Some(PATIENCE)).build().new_agent();
        let response = agent.get(format!("http://{login}@{address}{path}")).call().map_err(|cause| {
            let advice = "Is `millrun serve` running there? --server names its HTTP address.";
            Failure::Unreachable(format!("http://{address}: no answer: {cause}\n{advice}"))
        })?;
        let (status, body) = (response.status(), BufReader::new(response.into_body().into_reader()));
        let foreign = || format!("http://{address}: the reply ({status}) is not one of Millrun's");
        if status.is_success() {
            return Ok(Ok(serde_json::from_reader(body).with_context(foreign)?));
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
        let listener = directions.listeners.into_iter().find(|listener| listener.protocol == "kafka");
        let listener = listener.context("the broker has no Kafka listener")?;
        let ip = listener.ip_address;
        let host = if ip.is_unspecified() { self.url.address.host.clone() } else { ip.to_string() };
        let address = listener.advertised.unwrap_or(Address { host, port: listener.port }.to_string());
        let mut connection = Connection::open(&address).await?;
        // Through a tunnel, the broker's own address may lead to another broker, whose topics are not ours to delete.
        if connection.cluster_id().await? != Some(directions.cluster_name) {
            let advice = "Start it with --advertise and an address that leads to it from here.";
            return Err(anyhow!("{address} is not the broker at http://{}\n{advice}", self.url.address).into());
        }
        Ok((address, connection))
    }
}
