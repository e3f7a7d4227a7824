//! What each path takes, checked before its handler runs. A path that is not named here is for administrators alone.
//!
//! That leaves a handler two things to do: to keep out of a list what the caller may not see, and to check what a
//! request's body leads to.

use axum::http::Method;
use millrun_engine::access::Action::{Configure, Read, See, Write};
use millrun_engine::access::{Caller, Denied, Resource};
use millrun_engine::catalog::Catalog;
use percent_encoding::percent_decode_str;

use super::report::DEFAULT_EXCHANGE;

pub(super) fn check(caller: &Caller, catalog: &Catalog, method: &Method, path: &str) -> Result<(), Denied> {
    if caller.is_unrestricted() {
        return Ok(());
    }
    let segments =
        Vec::from_iter(path.split('/').skip(1).map(|segment| percent_decode_str(segment).decode_utf8_lossy()));
    let segments = Vec::from_iter(segments.iter().map(|segment| &**segment));
    let looks = method == Method::GET || method == Method::HEAD;
    let (action, resource) = match (looks, &segments[..]) {
        (true, ["api", "whoami" | "overview" | "lag" | "topics" | "groups"]) => return Ok(()),
        (true, ["api", "vhosts" | "queues" | "exchanges" | "bindings" | "policies"]) => return Ok(()),
        (true, ["api", "vhosts" | "queues" | "exchanges" | "bindings", vhost] | ["api", "policies", vhost, ..]) => {
            (See, Resource::Vhost(vhost))
        }
        (true, ["api", "connections" | "history"]) => return Ok(()),
        // The console's pages hold no data.
        (true, ["" | "console" | "topics" | "groups" | "queues" | "exchanges" | "connections", ..]) => return Ok(()),
        (true, ["api", "definitions", ..] | ["metrics"]) => (See, Resource::Broker),
        (true, ["api", "topics", name]) => (See, Resource::Topic(name)),
        (true, ["api", "topics", name, "records"]) => (Read, Resource::Topic(name)),
        (false, ["api", "topics", name, "records"]) => (Write, Resource::Topic(name)),
        (true, ["api", "groups", name]) => (See, Resource::Group(name)),

        (true, ["api", "queues", vhost, name] | ["api", "queues", vhost, name, "bindings"]) => {
            (See, catalog.queue_resource(vhost, name))
        }
        (false, ["api", "queues", vhost, name]) if method == Method::PUT => (Configure, Resource::Queue(vhost, name)),
        (false, ["api", "queues", vhost, name]) => (Configure, catalog.queue_resource(vhost, name)),
        (_, ["api", "queues", vhost, name, "contents" | "messages" | "send-back"]) => {
            (Read, catalog.queue_resource(vhost, name))
        }

        (true, ["api", "exchanges", vhost, name] | ["api", "exchanges", vhost, name, "bindings", _]) => {
            (See, exchange(vhost, name))
        }
        (false, ["api", "exchanges", vhost, name]) => (Configure, exchange(vhost, name)),
        // Through the default exchange, it is the queues that the body names which must be writable.
        (false, ["api", "exchanges", vhost, DEFAULT_EXCHANGE, "publish"]) => (Read, Resource::Vhost(vhost)),
        (false, ["api", "exchanges", vhost, name, "publish"]) => (Write, exchange(vhost, name)),
        (_, ["api", "bindings", vhost, "e", source, kind, name, ..]) => {
            caller.check(See, exchange(vhost, source))?;
            (See, if *kind == "q" { catalog.queue_resource(vhost, name) } else { exchange(vhost, name) })
        }
        _ => (Configure, Resource::Broker),
    };
    caller.check(action, resource)
}

fn exchange<'a>(vhost: &'a str, segment: &'a str) -> Resource<'a> {
    Resource::Exchange(vhost, if segment == DEFAULT_EXCHANGE { "" } else { segment })
}
