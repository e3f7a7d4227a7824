//! What the commands for queues, exchanges and policies share: `--vhost`, tables on the command line, and bindings.

use std::io::{self, Write};

use millrun_engine::message::SHORT_BYTES_MAX;
use millrun_engine::routing::DEFAULT_VHOST;
use millrun_server::report::{Binding, DEFAULT_EXCHANGE, Object};
use serde_json::Value;

use super::server::quote;
use crate::table::Table;
use crate::units::parse_assignment;

#[derive(Clone, Debug, clap::Args)]
pub struct Vhost {
    /// The virtual host [default: /, or all of them for a list]
    #[arg(long, global = true, value_name = "NAME", value_parser = parse_name)]
    pub vhost: Option<String>,
}

impl Vhost {
    pub fn name(&self) -> &str {
        self.vhost.as_deref().unwrap_or(DEFAULT_VHOST)
    }

    /// Where the API lists `queues`, `exchanges` or `policies`.
    pub fn all(&self, things: &str) -> String {
        self.vhost.as_ref().map_or(format!("/api/{things}"), |vhost| format!("/api/{things}/{}", quote(vhost)))
    }

    pub fn one(&self, things: &str, name: &str) -> String {
        format!("/api/{things}/{}/{}", quote(self.name()), quote(name))
    }
}

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// An argument, under RabbitMQ's name; may be repeated. A value is text unless it is JSON
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_field)]
    argument: Vec<(String, Value)>,
}

impl Arguments {
    pub fn object(self) -> Object {
        self.argument.into_iter().collect()
    }
}

pub fn parse_field(text: &str) -> Result<(String, Value), String> {
    parse_assignment(text).map(|(name, value)| (name, serde_json::from_str(&value).unwrap_or(Value::String(value))))
}

pub fn parse_name(text: &str) -> Result<String, String> {
    let fits = (1..=SHORT_BYTES_MAX).contains(&text.len());
    fits.then(|| text.into()).ok_or_else(|| format!("a name has from 1 to {SHORT_BYTES_MAX} bytes"))
}

pub fn exchange_name(name: &str) -> &str {
    if name.is_empty() { DEFAULT_EXCHANGE } else { name }
}

/// As it would be typed.
pub fn fields(object: &Object) -> String {
    let field = |(name, value): (&String, &Value)| match value {
        Value::String(text) if serde_json::from_str::<Value>(text).is_err() => format!("{name}={text}"),
        _ => format!("{name}={value}"),
    };
    Vec::from_iter(object.iter().map(field)).join(" ")
}

/// The names of the flags that are set.
pub fn features<const N: usize>(flags: [(&str, bool); N]) -> String {
    Vec::from_iter(flags.into_iter().filter_map(|(name, is_set)| is_set.then_some(name))).join(",")
}

/// Each table is left out if it would be empty.
pub fn write_details(out: &mut dyn Write, settings: &[(&str, &Object)], bindings: &[Binding]) -> io::Result<()> {
    let mut table = Table::new(&["SETTING", "VALUE", "SOURCE"]);
    for (source, object) in settings {
        object.iter().for_each(|(name, value)| table.row([name, &value.to_string(), *source]));
    }
    if settings.iter().any(|(_, object)| !object.is_empty()) {
        writeln!(out).and_then(|()| table.write(out))?;
    }
    let mut table = Table::new(&["FROM", "TO", "KEY", "ARGUMENTS"]);
    for Binding { source, destination_type, destination, routing_key, arguments, .. } in bindings {
        let from = format!("exchange:{}", exchange_name(source));
        table.row([&from, &format!("{destination_type}:{destination}"), routing_key, &fields(arguments)]);
    }
    if bindings.is_empty() { Ok(()) } else { writeln!(out).and_then(|()| table.write(out)) }
}
