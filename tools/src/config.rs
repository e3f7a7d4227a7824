//! The config file. Its keys are `serve`'s flags and its values become their defaults, so one parser checks flags,
//! variables and the file, and they take precedence in that order.

use std::error::Error;
use std::path::Path;

use clap::error::ContextKind;
use clap::{Arg, ArgAction, Command};
use toml::Value;

use crate::failure::{Failure, Result};

/// `serve`, with the file's settings as its defaults. A refusal is one line.
pub fn with_defaults_from(path: &Path, mut serve: Command) -> Result<Command> {
    let refuse = |cause: String| Failure::Usage(format!("{}: {cause}", path.display()));
    let text = std::fs::read_to_string(path)
        .map_err(|cause| refuse(format!("{cause}. --config takes a TOML file, saved as UTF-8.")))?;
    let table = text.parse::<toml::Table>().map_err(|cause| {
        let before = &text.as_bytes()[..cause.span().map_or(0, |span| span.start)];
        let line = before.split(|&byte| byte == b'\n').count();
        refuse(format!("line {line}: {}. A setting looks like this: memory = \"2GiB\"", cause.message()))
    })?;
    for (key, value) in &table {
        let (id, usual) = (key.replace('-', "_"), key.replace('_', "-"));
        let Some(flag) = serve.get_arguments().find(|flag| flag.get_id() == &id && id != "config") else {
            return Err(refuse(unknown(key, &serve)));
        };
        if *key != usual && table.contains_key(&usual) {
            return Err(refuse(format!("`{key}` and `{usual}` are the same setting. Keep one.")));
        }
        let values = words(value, "");
        check(flag, key, &values).map_err(refuse)?;
        serve = serve.mut_arg(id, |flag| flag.default_values(values));
    }
    Ok(serve)
}

fn unknown(key: &str, serve: &Command) -> String {
    let as_flag = serve.clone().try_get_matches_from(["serve", &format!("--{key}")]).err();
    let advice = match as_flag.as_ref().and_then(|error| error.get(ContextKind::SuggestedArg)) {
        Some(similar) => format!("Did you mean `{}`?", similar.to_string().trim_start_matches('-')),
        None => "`millrun serve --help` lists them.".into(),
    };
    format!("there is no setting `{}`. {advice}", key.escape_debug())
}

/// Parses one setting alone, so that the message can name the file.
fn check(flag: &Arg, key: &str, values: &[String]) -> Result<(), String> {
    if values.len() != 1 && !matches!(flag.get_action(), ArgAction::Append) {
        return Err(format!("`{key}` takes one value"));
    }
    let alone = Arg::new("value").long("value").value_parser(parser_of(flag));
    let mut alone = Command::new("").arg(alone.value_delimiter(flag.get_value_delimiter()));
    values.iter().try_for_each(|value| {
        let Err(error) = alone.try_get_matches_from_mut(["", &format!("--value={value}")]) else { return Ok(()) };
        let cause = match (error.source(), error.get(ContextKind::ValidValue)) {
            (Some(cause), _) => cause.to_string(),
            _ if value.is_empty() => "it is empty".into(),
            (None, Some(choices)) => format!("expected one of {choices}"),
            (None, None) => error.kind().to_string(),
        };
        Err(format!("invalid value '{}' for `{key}`: {cause}", value.escape_debug()))
    })
}

fn parser_of(flag: &Arg) -> clap::builder::ValueParser {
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
