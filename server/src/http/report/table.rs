//! AMQP field tables, from JSON.

use millrun_engine::message::{NESTING_MAX, SHORT_BYTES_MAX, Table, Value};
pub use millrun_engine::message::{bytes_to_json, table_to_json};
use serde_json::Value as Json;

pub type Object = serde_json::Map<String, Json>;

pub(crate) fn table_from_json(object: &Object) -> Result<Table, String> {
    table_at(object, 1)
}

fn table_at(object: &Object, depth: usize) -> Result<Table, String> {
    let entries = object.iter().map(|(name, value)| match name.len() {
        ..=SHORT_BYTES_MAX => Ok((name, value_at(value, depth + 1)?)),
        _ => Err(format!("a name in a table is longer than {SHORT_BYTES_MAX} bytes")),
    });
    entries.collect()
}

fn value_at(json: &Json, depth: usize) -> Result<Value, String> {
    Ok(match json {
        Json::Null => Value::Void,
        Json::Bool(flag) => Value::Bool(*flag),
        Json::String(text) => Value::text(text),
        Json::Number(number) => {
            let float = number.as_f64().filter(|_| number.is_f64()).map(Value::F64);
            number.as_i64().map(Value::I64).or(float).ok_or_else(|| format!("{number} is too large for a table"))?
        }
        Json::Array(_) | Json::Object(_) if depth > NESTING_MAX => {
            return Err(format!("tables and arrays are nested more than {NESTING_MAX} deep"));
        }
        Json::Array(items) => {
            Value::Array(items.iter().map(|item| value_at(item, depth + 1)).collect::<Result<_, _>>()?)
        }
        Json::Object(object) => Value::Table(table_at(object, depth)?),
    })
}
