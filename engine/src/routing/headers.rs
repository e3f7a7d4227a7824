//! A headers exchange compares a binding's arguments with a message's headers.

use super::Refusal;
use crate::message::{EncodedValue, Properties, Table, Value};

const MODE: &str = "x-match";

struct Mode {
    needs_all: bool,
    /// Whether arguments that begin with `x-` count.
    with_x: bool,
}

fn mode(arguments: &Table) -> Option<Mode> {
    let (needs_all, with_x) = match arguments.get(MODE).map_or(Some(&b"all"[..]), Value::as_text)? {
        b"all" => (true, false),
        b"any" => (false, false),
        b"all-with-x" => (true, true),
        b"any-with-x" => (false, true),
        _ => return None,
    };
    Some(Mode { needs_all, with_x })
}

pub(super) fn check(arguments: &Table) -> Result<(), Refusal> {
    match arguments.get(MODE) {
        Some(value) if mode(arguments).is_none() => Err(Refusal::precondition(format!(
            "Invalid x-match field value {value}; expected all, any, all-with-x, or any-with-x"
        ))),
        _ => Ok(()),
    }
}

pub(super) fn matches(arguments: &Table, properties: &Properties<'_>) -> bool {
    let Some(Mode { needs_all, with_x }) = mode(arguments) else { return false };
    let counted = arguments.iter().filter(|(name, _)| *name != MODE.as_bytes() && (with_x || !name.starts_with(b"x-")));
    let mut results = counted.map(|(name, wanted)| properties.header(name).is_some_and(|given| agrees(wanted, given)));
    if needs_all { results.all(|agreed| agreed) } else { results.any(|agreed| agreed) }
}

/// Widths do not matter, nor whether a string is text or bytes. A void asks only that the header be there.
fn agrees(wanted: &Value, given: EncodedValue<'_>) -> bool {
    match (wanted, given.letter()) {
        (Value::Void, _) => true,
        (Value::Text(wanted) | Value::Bytes(wanted), b'S' | b'x') => *wanted == given.content(),
        (_, b'S' | b'x') => false,
        (_, letter @ (b'A' | b'F')) if letter != wanted.kind().0 => false,
        _ => {
            let given = given.to_value();
            *wanted == given || widened(wanted).is_some_and(|wanted| Some(wanted) == widened(&given))
        }
    }
}

fn widened(value: &Value) -> Option<Value> {
    match value {
        Value::F32(number) => Some(Value::F64((*number).into())),
        _ => value.as_integer().map(Value::I64),
    }
}
