//! Messages and the topology, through their public interfaces.

/// `table! { "x-max-length" => 5 }`
macro_rules! table {
    ($($name:expr => $value:expr),* $(,)?) => {{
        let entries: Vec<(&str, Value)> = vec![$(($name, Value::from($value))),*];
        millrun_engine::message::Table::from_iter(entries)
    }};
}

mod allocation;
mod broker;
mod dead_letters;
mod declarations;
mod encoding;
mod exchanges;
mod model;
mod policies;
mod streams;
