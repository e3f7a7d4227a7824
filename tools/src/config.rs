//! The config file. Its keys are `serve`'s flags and its values become their defaults, so one parser checks flags,
//! variables and the file, and they take precedence in that order.

use std::path::Path;

use clap::Command;
use toml::Value;

use crate::failure::{Failure, Result};

/// `serve`, with the file's settings as its defaults.
pub fn with_defaults_from(path: &Path, mut serve: Command) -> Result<Command> {
    let refuse = |cause: String| Failure::Usage(format!("{}: {}", path.display(), cause.trim_end()));
    let text = std::fs::read_to_string(path).map_err(|cause| refuse(cause.to_string()))?;
    for (key, value) in text.parse::<toml::Table>().map_err(|cause| refuse(cause.to_string()))? {
        let (id, name) = (key.replace('-', "_"), key.escape_debug());
        if id == "config" || !serve.get_arguments().any(|flag| flag.get_id() == &id) {
            return Err(refuse(format!("there is no setting `{name}`. `millrun serve --help` lists them.")));
        }
        let values = words(&value, "");
        // Checked alone, so that the message can name the file.
        let flag = serve.get_arguments().find(|flag| flag.get_id() == &id).expect("it was found above");
        let repeats = matches!(flag.get_action(), clap::ArgAction::Append);
        if values.len() != 1 && !repeats {
            return Err(refuse(format!("`{name}` takes one value")));
        }
        let alone = clap::Arg::new("value").long(key.clone()).action(clap::ArgAction::Append);
        let alone = Command::new("")
            .no_binary_name(true)
            .arg(alone.value_parser(parser_of(flag)).value_delimiter(flag.get_value_delimiter()));
        if let Err(error) = alone.try_get_matches_from(values.iter().map(|value| format!("--{key}={value}"))) {
            let message = error.to_string();
            return Err(refuse(
                message.lines().next().unwrap_or_default().trim_start_matches("error: ").replace("--", ""),
            ));
        }
        serve = serve.mut_arg(id, |flag| flag.default_values(values));
    }
    Ok(serve)
}

fn parser_of(flag: &clap::Arg) -> clap::builder::ValueParser {
    if flag.get_action().takes_values() { flag.get_value_parser().clone() } else { clap::builder::ValueParser::bool() }
}

/// A value as the words that would follow its flag. A table, whose keys may have dots, gives `NAME=VALUE` words.
fn words(value: &Value, name: &str) -> Vec<String> {
    let word = |text: String| vec![if name.is_empty() { text } else { format!("{name}={text}") }];
    match value {
        Value::String(text) => word(text.clone()),
        Value::Array(items) if name.is_empty() => items.iter().flat_map(|item| words(item, name)).collect(),
        Value::Array(items) => word(items.iter().flat_map(|item| words(item, "")).collect::<Vec<_>>().join(",")),
        Value::Table(table) => {
            table.iter().flat_map(|(key, item)| words(item, format!("{name}.{key}").trim_start_matches('.'))).collect()
        }
        other => word(other.to_string()),
    }
}
