//! `millrun queue`.

use std::io::{self, Write};

use anyhow::Context;
use millrun_server::report::{Binding, Counts, Queue};
use serde::Serialize;
use serde_json::json;
use ureq::http::Method;

use super::routing::{Arguments, Vhost, features, parse_name, write_details};
use super::server::quote;
use super::{Server, UNKNOWN, count};
use crate::confirm::Confirmation;
use crate::failure::Result;
use crate::output::Output;
use crate::table::{Table, escape};
use crate::units;

const EXAMPLES: &str = "\
Examples:
  millrun queue list
  millrun queue create jobs --argument x-message-ttl=60000
  millrun queue bind jobs amq.topic --key 'orders.#'";

#[derive(Debug, clap::Args)]
#[command(before_help = EXAMPLES)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    vhost: Vhost,
    #[command(flatten)]
    server: Server,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// List the queues
    #[command(before_help = "Examples:\n  millrun queue list\n  millrun queue list --vhost staging")]
    List,
    /// Show a queue's counts, settings and bindings
    #[command(before_help = "Examples:\n  millrun queue show jobs")]
    Show {
        #[arg(value_parser = parse_name)]
        name: String,
    },
    /// Create a durable queue
    #[command(before_help = "Examples:\n  millrun queue create jobs --type quorum --argument x-delivery-limit=5")]
    Create {
        #[arg(value_parser = parse_name)]
        name: String,
        /// The kind of queue [default: classic]
        #[arg(long = "type", value_name = "TYPE", value_parser = ["classic", "quorum", "stream"])]
        kind: Option<String>,
        #[command(flatten)]
        arguments: Arguments,
    },
    /// Have an exchange send matching messages to a queue
    #[command(before_help = "Examples:\n  millrun queue bind jobs amq.topic --key 'orders.#'")]
    Bind(Link),
    /// Undo a bind that had the same key and arguments
    #[command(before_help = "Examples:\n  millrun queue unbind jobs amq.topic --key 'orders.#'")]
    Unbind(Link),
    /// Delete a queue's ready messages
    #[command(before_help = "Examples:\n  millrun queue purge jobs")]
    Purge {
        #[arg(value_parser = parse_name)]
        name: String,
        #[command(flatten)]
        confirmation: Confirmation,
    },
    /// Delete a queue, its messages and its bindings
    #[command(before_help = "Examples:\n  millrun queue delete jobs --if-empty --yes")]
    Delete {
        #[arg(value_parser = parse_name)]
        name: String,
        /// Only if it has no ready messages
        #[arg(long)]
        if_empty: bool,
        /// Only if it has no consumers
        #[arg(long)]
        if_unused: bool,
        #[command(flatten)]
        confirmation: Confirmation,
    },
}

#[derive(Debug, clap::Args)]
struct Link {
    #[arg(value_parser = parse_name)]
    queue: String,
    #[arg(value_parser = parse_name)]
    exchange: String,
    /// The routing key, or a pattern for it
    #[arg(long, default_value = "")]
    key: String,
    #[command(flatten)]
    arguments: Arguments,
}

impl Link {
    fn path(&self, vhost: &Vhost) -> String {
        format!("/api/bindings/{}/e/{}/q/{}", quote(vhost.name()), quote(&self.exchange), quote(&self.queue))
    }
}

#[derive(Serialize)]
struct Detail {
    #[serde(flatten)]
    queue: Queue,
    bindings: Vec<Binding>,
}

pub fn run(Args { action, vhost, server }: Args, output: Output) -> Result<()> {
    let path = |name: &str| vhost.one("queues", name);
    let show = |name: &str| {
        let detail = Detail { queue: server.get(&path(name))?, bindings: server.get(&(path(name) + "/bindings"))? };
        output.print(&detail, |out| write_detail(out, &detail))
    };
    let destroy = |queue: Queue, what: String, path: String, confirmation: Confirmation| {
        confirmation.ask(|err| writeln!(err, "This deletes {what}."))?;
        server.change(Method::DELETE, &path, None)?;
        output.print(&queue, |out| writeln!(out, "Deleted {what}."))
    };
    match action {
        Action::List => {
            let queues: Vec<Queue> = server.get(&vhost.all("queues"))?;
            output.print(&queues, |out| write_list(out, &queues))
        }
        Action::Show { name } => show(&name),
        Action::Create { name, kind, arguments } => {
            let body = json!({ "durable": true, "type": kind, "arguments": arguments.object() });
            server.change(Method::PUT, &path(&name), Some(body)).and_then(|()| show(&name))
        }
        Action::Bind(link) => {
            let path = link.path(&vhost);
            let body = json!({ "routing_key": link.key, "arguments": link.arguments.object() });
            server.change(Method::POST, &path, Some(body)).and_then(|()| show(&link.queue))
        }
        Action::Unbind(link) => {
            let (path, arguments) = (link.path(&vhost), link.arguments.object());
            let mut bindings = server.get::<Vec<Binding>>(&path)?.into_iter();
            let binding = bindings.find(|binding| binding.routing_key == link.key && binding.arguments == arguments);
            let binding = binding.context("there is no binding with that key and those arguments")?;
            server.change(Method::DELETE, &format!("{path}/{}", quote(&binding.properties_key)), None)?;
            show(&link.queue)
        }
        Action::Purge { name, confirmation } => {
            let queue: Queue = server.get(&path(&name))?;
            let ready = count(queue.counts.map(|counts| counts.messages_ready));
            let what = format!("{ready} ready messages from queue {}", escape(name.as_bytes()));
            destroy(queue, what, path(&name) + "/contents", confirmation)
        }
        Action::Delete { name, if_empty, if_unused, confirmation } => {
            let queue: Queue = server.get(&path(&name))?;
            let contents = queue.counts.map_or("all that it holds".into(), |Counts { messages, consumers, .. }| {
                format!("{} messages and {consumers} consumers", units::count(messages))
            });
            let what = match (&*queue.kind, escape(name.as_bytes())) {
                ("stream", name) => format!("stream {name} and, if it created the topic, that too, with {contents}"),
                (_, name) => format!("queue {name}, with {contents}"),
            };
            destroy(queue, what, format!("{}?if-empty={if_empty}&if-unused={if_unused}", path(&name)), confirmation)
        }
    }
}

fn write_list(out: &mut dyn Write, queues: &[Queue]) -> io::Result<()> {
    let mut table =
        Table::new(&["QUEUE", "VHOST", "TYPE", ">READY", ">UNACKED", ">SIZE", ">CONSUMERS", "FEATURES", "POLICY"]);
    for queue @ Queue { counts, .. } in queues {
        table.row([
            queue.name.clone(),
            queue.vhost.clone(),
            queue.kind.clone(),
            count(counts.map(|counts| counts.messages_ready)),
            count(counts.map(|counts| counts.messages_unacknowledged)),
            counts.map_or(UNKNOWN.into(), |counts| units::size(counts.message_bytes)),
            count(counts.map(|counts| counts.consumers)),
            features([
                ("durable", queue.durable),
                ("auto-delete", queue.auto_delete),
                ("exclusive", queue.exclusive),
                ("down", counts.is_none()),
            ]),
            queue.policy.clone().unwrap_or_default(),
        ]);
    }
    table.write(out)
}

fn write_detail(out: &mut dyn Write, Detail { queue, bindings }: &Detail) -> io::Result<()> {
    write_list(out, std::slice::from_ref(queue))?;
    write_details(out, &[("argument", &queue.arguments), ("policy", &queue.effective_policy_definition)], bindings)
}
