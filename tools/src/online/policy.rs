//! `millrun policy`.

use std::io::{self, Write};

use millrun_server::report::{Object, Policy};
use serde_json::{Value, json};
use ureq::http::Method;

use super::Server;
use super::routing::{Vhost, fields, parse_field, parse_name};
use crate::confirm::Confirmation;
use crate::failure::Result;
use crate::output::Output;
use crate::table::{Table, escape};

const EXAMPLES: &str = "\
Examples:
  millrun policy list
  millrun policy set bounded '^jobs\\.' max-length=100000 overflow=reject-publish --apply-to queues";

const SUBJECTS: [&str; 6] = ["all", "exchanges", "queues", "classic_queues", "quorum_queues", "streams"];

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
    /// List the policies
    #[command(before_help = "Examples:\n  millrun policy list")]
    List,
    /// Create or replace a policy; it applies at once, to messages that are already queued too
    #[command(before_help = "Examples:\n  millrun policy set short-lived '^cache\\.' message-ttl=60000")]
    Set {
        #[arg(value_parser = parse_name)]
        name: String,
        /// A regular expression, which may match anywhere in a name
        pattern: String,
        /// The settings, under RabbitMQ's names. A value is text unless it is JSON
        #[arg(required = true, value_name = "NAME=VALUE", value_parser = parse_field)]
        definition: Vec<(String, Value)>,
        /// What it may apply to
        #[arg(long, value_name = "KIND", default_value = "all", value_parser = SUBJECTS)]
        apply_to: String,
        /// Of the policies that match a name, only the one with the highest applies
        #[arg(long, value_name = "N", default_value_t = 0, allow_negative_numbers = true)]
        priority: i64,
    },
    /// Delete a policy
    #[command(before_help = "Examples:\n  millrun policy delete short-lived")]
    Delete {
        #[arg(value_parser = parse_name)]
        name: String,
        #[command(flatten)]
        confirmation: Confirmation,
    },
}

pub fn run(Args { action, vhost, server }: Args, output: Output) -> Result<()> {
    match action {
        Action::List => {
            let policies: Vec<Policy> = server.get(&vhost.all("policies"))?;
            output.print(&policies, |out| write_list(out, &policies))
        }
        Action::Set { name, pattern, definition, apply_to, priority } => {
            let (path, definition) = (vhost.one("policies", &name), Object::from_iter(definition));
            let body =
                json!({ "pattern": pattern, "definition": definition, "apply-to": apply_to, "priority": priority });
            server.change(Method::PUT, &path, Some(body))?;
            let policy: Policy = server.get(&path)?;
            output.print(&policy, |out| write_list(out, std::slice::from_ref(&policy)))
        }
        Action::Delete { name, confirmation } => {
            let path = vhost.one("policies", &name);
            let policy: Policy = server.get(&path)?;
            let shown = std::slice::from_ref(&policy);
            confirmation.ask(|err| writeln!(err, "This deletes:").and_then(|()| write_list(err, shown)))?;
            server.change(Method::DELETE, &path, None)?;
            output.print(&policy, |out| writeln!(out, "Deleted policy {}.", escape(name.as_bytes())))
        }
    }
}

fn write_list(out: &mut dyn Write, policies: &[Policy]) -> io::Result<()> {
    let mut table = Table::new(&["POLICY", "VHOST", "PATTERN", "APPLY TO", ">PRIORITY", "DEFINITION"]);
    for Policy { vhost, name, pattern, apply_to, definition, priority } in policies {
        let apply_to = json!(apply_to);
        table.row([
            name,
            vhost,
            pattern,
            apply_to.as_str().unwrap_or_default(),
            &priority.to_string(),
            &fields(definition),
        ]);
    }
    table.write(out)
}
