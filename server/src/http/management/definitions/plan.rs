//! Turns a definitions file into changes, and names all in it that Millrun cannot honour.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use millrun_engine::routing::{Change, Declaration, Destination};
use serde::Deserialize;
use serde_json::Value;

use crate::http::Refusal;
use crate::http::management::fields::{Fields, is_blank};
use crate::http::management::{Named, bindings, exchanges, policies, queues, vhosts};
use crate::report::Object;

pub(super) const PROBLEMS_MAX: usize = 100;
pub(super) const SINGLE_FORMAT: &str = "single_virtual_host";
/// A problem quotes the file, which may have anything in it.
const PROBLEM_CHARS_MAX: usize = 1000;

/// These say where the file came from.
const PROVENANCE: [&str; 8] = [
    "rabbit_version",
    "rabbitmq_version",
    "product_name",
    "product_version",
    "rabbitmq_definition_format",
    "original_cluster_name",
    "original_vhost_name",
    "explanation",
];

/// Sections that cannot be imported, and why.
const FOREIGN_SECTIONS: [(&str, &str); 5] = [
    ("users", "RabbitMQ's password hashes cannot become SCRAM verifiers; add each with `millrun user add`"),
    ("permissions", "they belong to users; give them with `millrun user grant`"),
    ("topic_permissions", "there are no permissions by routing key"),
    ("parameters", "there are no shovels, federation, operator policies or limits for a virtual host"),
    ("global_parameters", "there are none here"),
];

/// Settings of a virtual host that cannot be imported, and why.
const FOREIGN_SETTINGS: [(&str, &str); 5] = [
    ("description", "it is not kept"),
    ("tags", "they are not kept"),
    ("limits", "there are no limits for a virtual host"),
    ("default_queue_type", "a queue declared without `x-queue-type` is classic, so clients must give the type"),
    ("protected_from_deletion", "there is no such protection"),
];

/// Whether an entry or a setting is one that RabbitMQ writes without being asked.
fn is_stock(part: &str, value: &Value) -> bool {
    match part {
        "users" => value["name"] == "guest",
        "permissions" => value["user"] == "guest",
        "parameters" => is_blank(&value["value"]),
        "exchanges" => value["name"].as_str().is_some_and(|name| name.starts_with("amq.rabbitmq.")),
        "global_parameters" => {
            is_blank(&value["value"]) || value["name"] == "internal_cluster_id" || value["name"] == "cluster_name"
        }
        "description" => value == "Default virtual host",
        "default_queue_type" => value == "classic" || value == "undefined",
        _ => false,
    }
}

#[derive(Default)]
pub(super) struct Problems {
    lines: Vec<String>,
    /// The parts that have been asked to be passed over, and those that would have to be as well.
    skipped: BTreeSet<&'static str>,
    to_skip: BTreeSet<&'static str>,
}

impl Problems {
    pub fn is_empty(&self) -> bool {
        self.lines.is_empty()
    }

    pub fn add(&mut self, subject: &str, cause: &str) {
        if self.lines.len() < PROBLEMS_MAX {
            self.lines.push(format!("{subject}: {cause}").chars().take(PROBLEM_CHARS_MAX).collect());
        }
    }

    fn add_unless_skipped(&mut self, part: &'static str, subject: &str, cause: &str) {
        if !self.skipped.contains(part) {
            self.to_skip.insert(part);
            self.add(subject, cause);
        }
    }
}

impl fmt::Display for Problems {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Nothing was imported.")?;
        self.lines.iter().try_for_each(|line| write!(out, "\n- {line}"))?;
        if self.lines.len() == PROBLEMS_MAX {
            write!(out, "\nThese are the first {PROBLEMS_MAX}.")?;
        }
        if !self.to_skip.is_empty() {
            let all = Vec::from_iter(self.skipped.union(&self.to_skip).copied()).join(",");
            write!(out, "\nTo do without those that cannot be imported, add ?skip={all}")?;
        }
        Ok(())
    }
}

#[derive(Default)]
pub(super) struct Plan {
    pub changes: Vec<Change>,
    /// Where in the file each change comes from.
    pub subjects: Vec<String>,
    pub problems: Problems,
}

impl Plan {
    /// `only` is the virtual host that the path names, if it does.
    pub fn read(Fields(mut file): Fields, only: Option<Arc<str>>, skip: &str) -> Result<Self, Refusal> {
        if file.is_empty() {
            return Err(Refusal::bad("the file is empty; did the export fail?"));
        }
        let mut plan = Self::default();
        for part in skip.split(',').filter(|part| !part.is_empty()) {
            let parts = Vec::from_iter(FOREIGN_SECTIONS.iter().chain(&FOREIGN_SETTINGS).map(|known| known.0));
            let known = parts.iter().find(|known| **known == part);
            let unknown = || Refusal::bad(format!("`{part}` cannot be skipped; these can: {}", parts.join(", ")));
            plan.problems.skipped.insert(known.ok_or_else(unknown)?);
        }
        if only.is_none() && file.get("rabbitmq_definition_format").is_some_and(|format| format == SINGLE_FORMAT) {
            return Err(Refusal::bad("this is the file of one virtual host: send it to /api/definitions/VHOST"));
        }
        file.retain(|name, _| !PROVENANCE.contains(&&**name));
        for (section, cause) in FOREIGN_SECTIONS {
            let entries = plan.entries(&mut file, section);
            let names = Vec::from_iter(entries.iter().filter(|entry| !is_stock(section, entry)).map(label));
            if !names.is_empty() {
                plan.problems.add_unless_skipped(section, section, &format!("{cause} ({})", names.join(", ")));
            }
        }
        plan.read_vhosts(&mut file, only.as_ref());

        let home = |entry: &mut Fields| match (entry.optional::<Arc<str>>("vhost")?, &only) {
            (Some(named), Some(only)) if named != *only => Err(Refusal::bad(format!("it is not in vhost '{only}'"))),
            (named, only) => named.or(only.clone()).ok_or_else(|| Refusal::bad("`vhost` is missing")),
        };
        let named = |entry: &mut Fields| Ok::<_, Refusal>(Named { vhost: home(entry)?, name: entry.required("name")? });
        // Policies come first, so that each queue's rules are worked out once.
        plan.section(&mut file, "policies", |mut entry| policies::read(named(&mut entry)?, entry));
        plan.section(&mut file, "exchanges", |mut entry| {
            exchanges::read(named(&mut entry)?, durable_unless_said(entry)).map(Change::DeclareExchange)
        });
        plan.section(&mut file, "queues", |mut entry| {
            let queue = queues::read(named(&mut entry)?, durable_unless_said(entry))?;
            Ok(Change::DeclareQueue(Declaration { server_named: queue.name.starts_with("amq.gen-"), ..queue }))
        });
        plan.section(&mut file, "bindings", |mut entry| {
            Ok(Change::Bind { vhost: home(&mut entry)?, binding: read_binding(entry)?, connection: None })
        });
        for (name, _) in file.iter().filter(|(_, value)| !is_blank(value)) {
            plan.problems.add(name, "a definitions file has no such section");
        }
        Ok(plan)
    }

    fn entries(&mut self, file: &mut Object, section: &str) -> Vec<Value> {
        match file.remove(section) {
            Some(Value::Array(entries)) => return entries,
            Some(other) if !is_blank(&other) => self.problems.add(section, "expected a list"),
            _ => {}
        }
        Vec::new()
    }

    fn section(&mut self, file: &mut Object, section: &str, read: impl Fn(Fields) -> Result<Change, Refusal>) {
        let entries = self.entries(file, section).into_iter().enumerate();
        for (index, entry) in entries.filter(|(_, entry)| !is_stock(section, entry)) {
            let subject = format!("{section}[{index}] {}", label(&entry));
            let Value::Object(entry) = entry else {
                self.problems.add(&subject, "expected an object");
                continue;
            };
            match read(Fields(entry)) {
                Ok(change) => {
                    self.changes.push(change);
                    self.subjects.push(subject);
                }
                Err(refusal) => self.problems.add(&subject, &refusal.1),
            }
        }
    }

    fn read_vhosts(&mut self, file: &mut Object, only: Option<&Arc<str>>) {
        if let Some(only) = only {
            self.take_settings(file, &format!("'{only}'"));
        }
        for entry in file.get_mut("vhosts").and_then(Value::as_array_mut).into_iter().flatten() {
            let name = label(entry);
            entry.as_object_mut().into_iter().for_each(|entry| self.take_settings(entry, &name));
        }
        self.section(file, "vhosts", |mut entry| {
            let name = entry.required("name")?;
            if let Some(only) = only.filter(|only| **only != name) {
                return Err(Refusal::bad(format!("it is not vhost '{only}': send the file to /api/definitions")));
            }
            vhosts::check_settings(entry).map(|()| Change::CreateVhost(name))
        });
    }

    /// RabbitMQ writes a virtual host's settings beside its name, under `metadata`, or in both places.
    fn take_settings(&mut self, vhost: &mut Object, name: &str) {
        for (setting, cause) in FOREIGN_SETTINGS {
            let inner = vhost.get_mut("metadata").and_then(|metadata| metadata.as_object_mut()?.remove(setting));
            let values = [inner, vhost.remove(setting)];
            if values.iter().flatten().any(|value| !is_blank(value) && !is_stock(setting, value)) {
                self.problems.add_unless_skipped(setting, &format!("{setting} of vhost {name}"), cause);
            }
        }
    }
}

/// What tells an entry from its neighbours. It never includes a password or a parameter's value.
fn label(entry: &Value) -> String {
    let words = ["component", "name", "user", "source", "destination"].into_iter().filter_map(|it| entry[it].as_str());
    let words = Vec::from_iter(words.map(|word| format!("'{word}'"))).join(" ");
    entry["vhost"].as_str().map_or(words.clone(), |vhost| format!("{words} in '{vhost}'"))
}

/// As in RabbitMQ, the default in a file is the opposite of that in a request.
fn durable_unless_said(mut entry: Fields) -> Fields {
    entry.0.entry("durable").or_insert(true.into());
    entry
}

fn read_binding(mut entry: Fields) -> Result<millrun_engine::routing::Binding, Refusal> {
    #[derive(Deserialize)]
    #[serde(rename_all = "lowercase")]
    enum Kind {
        Queue,
        Exchange,
    }
    let destination = match entry.required("destination_type")? {
        Kind::Queue => Destination::Queue(entry.required("destination")?),
        Kind::Exchange => Destination::Exchange(entry.required("destination")?),
    };
    bindings::read(entry.required("source")?, destination, entry)
}
