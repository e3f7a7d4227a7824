//! The tables in the manual say what the code does.

use millrun_engine::catalog::{DEFINITIONS, Effect};
use millrun_server::kafka::APIS;

/// The rows of the table in a section, without its heading.
fn table(section: &str) -> Vec<Vec<&'static str>> {
    let lines = include_str!("../../../docs/kafka.md").lines().skip_while(|line| *line != section);
    let rows = lines.skip_while(|line| !line.starts_with('|')).take_while(|line| line.starts_with('|')).skip(2);
    rows.map(|row| row.split('|').skip(1).map(|cell| cell.trim_matches([' ', '`'])).collect()).collect()
}

#[test]
fn every_api_is_listed_with_its_versions() {
    let served = APIS
        .iter()
        .map(|api| format!("{} {:?} {}-{}", api.key as i16, api.key, api.versions.start(), api.versions.end()));
    assert_eq!(Vec::from_iter(table("## APIs").iter().map(|row| row[..3].join(" "))), Vec::from_iter(served));
}

#[test]
fn every_topic_config_is_listed_with_its_default_and_effect() {
    let defined = DEFINITIONS.iter().map(|definition| {
        let effect = match definition.effect {
            Effect::Honoured | Effect::Internal => "honoured",
            Effect::Meaningless | Effect::Retired => "meaningless",
            Effect::Refused => "refused",
        };
        format!("{} {} {effect}", definition.name, definition.default.replace(&i64::MAX.to_string(), "max"))
    });
    assert_eq!(Vec::from_iter(table("## Topic configs").iter().map(|row| row[..3].join(" "))), Vec::from_iter(defined));
}
