//! `/api/bindings`, and the bindings of one queue or exchange. The default exchange's implied ones are listed too.
//! As in RabbitMQ, what does not exist has an empty list.

use std::sync::Arc;

use axum::extract::{Path, State};
use axum::http::header::LOCATION;
use axum::response::IntoResponse;
use axum::{Extension, Json};
use millrun_engine::access::{Action, Caller, Resource};
use millrun_engine::message::Table;
use millrun_engine::routing::{Binding, Change, Destination, Exchange, Topology, Vhost};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use serde::Deserialize;
use siphasher::sip::SipHasher13;

use super::exchanges::{self, real_name};
use super::fields::Fields;
use super::{Named, Outcome, Scope, vhost};
use crate::http::{Refusal, Reply, Site};
use crate::report::{self, table_to_json};

const QUOTED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');

type Rows = Reply<Vec<report::Binding>>;

#[derive(Clone, Copy, Deserialize)]
enum Kind {
    #[serde(rename = "q")]
    Queue,
    #[serde(rename = "e")]
    Exchange,
}

#[derive(Deserialize)]
pub(super) struct Ends {
    vhost: Arc<str>,
    source: Arc<str>,
    kind: Kind,
    destination: Arc<str>,
    /// A `properties_key`, in the paths that have one.
    #[serde(default)]
    key: String,
}

impl Ends {
    fn destination(&self) -> Destination {
        match self.kind {
            Kind::Queue => Destination::Queue(self.destination.clone()),
            Kind::Exchange => Destination::Exchange(real_name(&self.destination)),
        }
    }

    fn all(&self, topology: &Topology) -> Result<Vec<Binding>, Refusal> {
        let (mut bindings, source) =
            (leading_to(vhost(topology, &self.vhost)?, &self.destination()), real_name(&self.source));
        bindings.retain(|binding| binding.source == source);
        Ok(bindings)
    }

    /// Clients that do not quote the key again for the path send the routing key itself.
    fn one(&self, topology: &Topology) -> Result<Binding, Refusal> {
        let all = self.all(topology)?;
        let plain = || all.iter().find(|binding| binding.arguments.is_empty() && binding.key == self.key.as_bytes());
        let found = all.iter().find(|binding| properties_key(binding) == self.key).or_else(plain);
        found.cloned().ok_or_else(|| Refusal::no_such("binding", &self.key))
    }
}

fn implied(queue: &Arc<str>) -> Binding {
    let (destination, key) = (Destination::Queue(queue.clone()), queue.to_string().into());
    Binding { source: "".into(), destination, key, arguments: Table::default() }
}

fn leading_to(vhost: &Vhost, destination: &Destination) -> Vec<Binding> {
    let default = match destination {
        Destination::Queue(name) => vhost.queue(name).map(|_| implied(name)),
        Destination::Exchange(_) => None,
    };
    default.into_iter().chain(vhost.bindings_to(destination).map(|binding| Binding::clone(binding))).collect()
}

fn leading_from(vhost: &Vhost, exchange: &Exchange) -> Vec<Binding> {
    match &*exchange.name {
        "" => vhost.queues().map(|queue| implied(&queue.name)).collect(),
        _ => exchange.bindings().map(|binding| Binding::clone(binding)).collect(),
    }
}

/// The routing key, quoted, and a digest of any arguments.
fn properties_key(binding: &Binding) -> String {
    let key = if binding.key.is_empty() { "~".into() } else { percent_encode(&binding.key, QUOTED).to_string() };
    if binding.arguments.is_empty() {
        return key;
    }
    // A binding that has yet to be stored may have its arguments in any order.
    let mut arguments = Vec::from_iter(binding.arguments.iter().map(|(name, value)| (name, value.clone())));
    arguments.sort_by_key(|argument| argument.0);
    format!("{key}~{:016x}", SipHasher13::new().hash(&Table::from_iter(arguments).to_bytes()))
}

pub(super) fn describe(vhost: &str, binding: &Binding) -> report::Binding {
    let (destination_type, destination) = match &binding.destination {
        Destination::Queue(name) => ("queue", name),
        Destination::Exchange(name) => ("exchange", name),
    };
    report::Binding {
        vhost: vhost.into(),
        source: binding.source.to_string(),
        destination: destination.to_string(),
        destination_type: destination_type.into(),
        routing_key: String::from_utf8_lossy(&binding.key).into(),
        arguments: table_to_json(&binding.arguments),
        properties_key: properties_key(binding),
    }
}

/// Those whose ends the caller may both see. Anyone knows that the default exchange leads to each queue.
fn rows(site: &Site, caller: &Caller, vhost: &str, bindings: &[Binding]) -> Rows {
    let (catalog, sees) =
        (site.engine().catalog(), |name: &str| caller.may(Action::See, Resource::Exchange(vhost, name)));
    let is_seen = |binding: &&Binding| match &binding.destination {
        _ if !binding.source.is_empty() && !sees(&binding.source) => false,
        Destination::Queue(name) => caller.may(Action::See, catalog.queue_resource(vhost, name)),
        Destination::Exchange(name) => sees(name),
    };
    Ok(Json(bindings.iter().filter(is_seen).map(|binding| describe(vhost, binding)).collect()))
}

pub(super) async fn list(
    State(site): State<Arc<Site>>,
    Extension(caller): Extension<Caller>,
    Path(scope): Path<Scope>,
) -> Rows {
    let (topology, mut all) = (site.topology(), Vec::new());
    for vhost in scope.vhosts(&caller, &topology)? {
        let bindings = vhost.exchanges().flat_map(|exchange| leading_from(vhost, exchange));
        all.extend(rows(&site, &caller, &vhost.name, &Vec::from_iter(bindings))?.0);
    }
    Ok(Json(all))
}

pub(super) async fn to_queue(
    State(site): State<Arc<Site>>,
    Extension(caller): Extension<Caller>,
    Path(at): Path<Named>,
) -> Rows {
    rows(&site, &caller, &at.vhost, &leading_to(vhost(&site.topology(), &at.vhost)?, &Destination::Queue(at.name)))
}

pub(super) async fn to_exchange(
    State(site): State<Arc<Site>>,
    Extension(caller): Extension<Caller>,
    Path(at): Path<Named>,
) -> Rows {
    rows(
        &site,
        &caller,
        &at.vhost,
        &leading_to(vhost(&site.topology(), &at.vhost)?, &Destination::Exchange(real_name(&at.name))),
    )
}

pub(super) async fn from_exchange(
    State(site): State<Arc<Site>>,
    Extension(caller): Extension<Caller>,
    Path(at): Path<Named>,
) -> Rows {
    let topology = site.topology();
    let (vhost, source) = (vhost(&topology, &at.vhost)?, exchanges::find(&topology, &at));
    rows(&site, &caller, &at.vhost, &source.map(|source| leading_from(vhost, source)).unwrap_or_default())
}

pub(super) async fn between(
    State(site): State<Arc<Site>>,
    Extension(caller): Extension<Caller>,
    Path(ends): Path<Ends>,
) -> Rows {
    rows(&site, &caller, &ends.vhost, &ends.all(&site.topology()).unwrap_or_default())
}

pub(super) async fn show(State(site): State<Arc<Site>>, Path(ends): Path<Ends>) -> Reply<report::Binding> {
    Ok(Json(describe(&ends.vhost, &ends.one(&site.topology())?)))
}

pub(super) fn read(source: Arc<str>, destination: Destination, mut body: Fields) -> Result<Binding, Refusal> {
    let key = body.optional::<String>("routing_key")?.unwrap_or_default().into();
    let binding = Binding { source, destination, key, arguments: body.table("arguments")? };
    body.finish().map(|()| binding)
}

pub(super) async fn bind(
    State(site): State<Arc<Site>>,
    Extension(caller): Extension<Caller>,
    Path(ends): Path<Ends>,
    body: Fields,
) -> Result<impl IntoResponse, Refusal> {
    let binding = read(real_name(&ends.source), ends.destination(), body)?;
    // Relative to the request's own path.
    let segments = [&*ends.destination, &properties_key(&binding)];
    let location = segments.map(|segment| percent_encode(segment.as_bytes(), QUOTED).to_string()).join("/");
    let status = site.change(&caller, Change::Bind { vhost: ends.vhost, binding, connection: None }, true).await?;
    Ok((status, [(LOCATION, location)]))
}

pub(super) async fn unbind(
    State(site): State<Arc<Site>>,
    Extension(caller): Extension<Caller>,
    Path(ends): Path<Ends>,
) -> Outcome {
    let binding = ends.one(&site.topology())?;
    site.change(&caller, Change::Unbind { vhost: ends.vhost, binding, connection: None }, false).await
}
