//! `millrun exchange`.

use std::io::{self, Write};

use millrun_engine::routing::ExchangeKind;
use millrun_server::report::{Binding, Exchange};
use serde::Serialize;
use serde_json::json;
use ureq::http::Method;

use super::Server;
use super::routing::{Arguments, Vhost, exchange_name, features, parse_name, write_details};
use crate::confirm::Confirmation;
use crate::failure::Result;
use crate::output::Output;
use crate::table::{Table, escape};

const EXAMPLES: &str = "\
Examples:
  millrun exchange list
  millrun exchange create events --type topic
  millrun exchange show events";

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
    /// List the exchanges
    #[command(before_help = "Examples:\n  millrun exchange list")]
    List,
    /// Show an exchange's arguments and bindings
    #[command(before_help = "Examples:\n  millrun exchange show events")]
    Show {
        #[arg(value_parser = parse_name)]
        name: String,
    },
    /// Create a durable exchange
    #[command(
        before_help = "Examples:\n  millrun exchange create events --type topic --argument alternate-exchange=rest"
    )]
    Create {
        #[arg(value_parser = parse_name)]
        name: String,
        /// How it routes
        #[arg(long = "type", value_name = "TYPE", default_value = "direct", value_parser = ExchangeKind::ALL.map(ExchangeKind::name))]
        kind: String,
        /// Let only other exchanges send to it
        #[arg(long)]
        internal: bool,
        #[command(flatten)]
        arguments: Arguments,
    },
    /// Delete an exchange and its bindings
    #[command(before_help = "Examples:\n  millrun exchange delete events --if-unused")]
    Delete {
        #[arg(value_parser = parse_name)]
        name: String,
        /// Only if nothing is bound to it
        #[arg(long)]
        if_unused: bool,
        #[command(flatten)]
        confirmation: Confirmation,
    },
}

#[derive(Serialize)]
struct Detail {
    #[serde(flatten)]
    exchange: Exchange,
    /// From it, and then to it.
    bindings: Vec<Binding>,
}

pub fn run(Args { action, vhost, server }: Args, output: Output) -> Result<()> {
    let path = |name: &str| vhost.one("exchanges", name);
    let look = |name: &str| -> Result<Detail> {
        let (exchange, mut bindings): (_, Vec<Binding>) =
            (server.get(&path(name))?, server.get(&(path(name) + "/bindings/source"))?);
        let inbound: Vec<Binding> = server.get(&(path(name) + "/bindings/destination"))?;
        bindings.extend(inbound.into_iter().filter(|binding| binding.source != name));
        Ok(Detail { exchange, bindings })
    };
    let show = |name: &str| look(name).and_then(|detail| output.print(&detail, |out| write_detail(out, &detail)));
    match action {
        Action::List => {
            let exchanges: Vec<Exchange> = server.get(&vhost.all("exchanges"))?;
            output.print(&exchanges, |out| write_list(out, &exchanges))
        }
        Action::Show { name } => show(&name),
        Action::Create { name, kind, internal, arguments } => {
            let body = json!({ "durable": true, "type": kind, "internal": internal, "arguments": arguments.object() });
            server.change(Method::PUT, &path(&name), Some(body)).and_then(|()| show(&name))
        }
        Action::Delete { name, if_unused, confirmation } => {
            let detail = look(&name)?;
            let what = format!("exchange {}, with {} bindings", escape(name.as_bytes()), detail.bindings.len());
            confirmation.ask(|err| writeln!(err, "This deletes {what}."))?;
            server.change(Method::DELETE, &format!("{}?if-unused={if_unused}", path(&name)), None)?;
            output.print(&detail, |out| writeln!(out, "Deleted {what}."))
        }
    }
}

fn write_list(out: &mut dyn Write, exchanges: &[Exchange]) -> io::Result<()> {
    let mut table = Table::new(&["EXCHANGE", "VHOST", "TYPE", "FEATURES", "POLICY"]);
    for Exchange { name, vhost, kind, durable, auto_delete, internal, policy, .. } in exchanges {
        let features = features([("durable", *durable), ("auto-delete", *auto_delete), ("internal", *internal)]);
        table.row([exchange_name(name), vhost, kind, &features, policy.as_deref().unwrap_or_default()]);
    }
    table.write(out)
}

fn write_detail(out: &mut dyn Write, Detail { exchange, bindings }: &Detail) -> io::Result<()> {
    write_list(out, std::slice::from_ref(exchange))?;
    write_details(out, &[("argument", &exchange.arguments)], bindings)
}
