//! AMQP field tables as JSON. Widths are lost, and bytes that are not UTF-8 become `{"base64": ...}`.

use base64::prelude::{BASE64_STANDARD, Engine as _};
use millrun_engine::message::{NESTING_MAX, SHORT_BYTES_MAX, Table, Value};
use serde_json::{Value as Json, json};

pub type Object = serde_json::Map<String, Json>;

pub fn bytes_to_json(bytes: &[u8]) -> Json {
    str::from_utf8(bytes).map_or_else(|_| json!({ "base64": BASE64_STANDARD.encode(bytes) }), Json::from)
}

/// Of entries with one name, the first is shown, since it is the one that counts.
pub fn table_to_json(table: &Table) -> Object {
    let mut object = Object::new();
    for (name, value) in table.iter() {
        object.entry(String::from_utf8_lossy(name)).or_insert_with(|| value_to_json(value));
    }
    object
}

fn value_to_json(value: &Value) -> Json {
    match value {
        Value::Bool(flag) => (*flag).into(),
        Value::I8(_) | Value::U8(_) | Value::I16(_) | Value::U16(_) | Value::I32(_) | Value::U32(_) | Value::I64(_) => {
            value.as_integer().into()
        }
        Value::F32(_) | Value::F64(_) | Value::Decimal { .. } => value.to_string().parse::<f64>().ok().into(),
        Value::Text(bytes) | Value::Bytes(bytes) => bytes_to_json(bytes),
        Value::Timestamp(seconds) => (*seconds).into(),
        Value::Array(items) => items.iter().map(value_to_json).collect(),
        Value::Table(table) => table_to_json(table).into(),
        Value::Void => Json::Null,
    }
}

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
