//! Field tables as JSON. Widths are lost, and bytes that are not UTF-8 become `{"base64": ...}`.

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::{Map, Value as Json, json};

use super::{Table, Value};

pub fn bytes_to_json(bytes: &[u8]) -> Json {
    str::from_utf8(bytes).map_or_else(|_| json!({ "base64": BASE64_STANDARD.encode(bytes) }), Json::from)
}

/// Of entries with one name, the first is shown, since it is the one that counts.
pub fn table_to_json(table: &Table) -> Map<String, Json> {
    let mut object = Map::new();
    for (name, value) in table.iter() {
        object.entry(String::from_utf8_lossy(name)).or_insert_with(|| value_to_json(value));
    }
    object
}

pub(super) fn value_to_json(value: &Value) -> Json {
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
