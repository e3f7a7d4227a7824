//! Every queue argument and policy key that is known: what it may hold, and which kinds of queue take it.

use super::refusal::Resource;
use super::{ARGUMENTS_BYTES_MAX, NAME_BYTES_MAX, QueueKind, Refusal};
use crate::message::{EXPIRY_MS_MAX, EncodedTable, Table, Value};

#[derive(Clone, Copy)]
pub(super) enum Shape {
    Integer(i64, i64),
    Flag,
    OneOf(&'static [&'static str]),
    /// UTF-8 that fits a short string.
    Name,
    /// Any bytes that fit a short string.
    Key,
    Age,
}

/// Kinds of queue, one bit each.
type Kinds = u8;
const NONE: Kinds = 0;
const CLASSIC: Kinds = 1 << QueueKind::Classic as u8;
const QUORUM: Kinds = 1 << QueueKind::Quorum as u8;
const STREAM: Kinds = 1 << QueueKind::Stream as u8;
const WORK: Kinds = CLASSIC | QUORUM;
const ALL: Kinds = WORK | STREAM;

struct Setting {
    /// As a policy's key. As an argument it has `x-` before it.
    name: &'static str,
    shape: Shape,
    /// The kinds that may be declared with it. If none may, it is not an argument, and is ignored as one.
    argument: Kinds,
    /// The kinds that a policy with it applies to. If there are none, no policy may have it.
    policy: Kinds,
}

const SETTINGS: &[Setting] = {
    use Shape::{Age, Flag, Integer, Key, Name, OneOf};
    const fn setting(name: &'static str, shape: Shape, argument: Kinds, policy: Kinds) -> Setting {
        Setting { name, shape, argument, policy }
    }
    const COUNT: Shape = Integer(0, i64::MAX);
    const LOCATOR: Shape = OneOf(&["client-local", "balanced", "random", "least-leaders", "min-masters"]);
    &[
        setting("alternate-exchange", Name, NONE, ALL),
        setting("consumer-timeout", COUNT, ALL, ALL),
        setting("dead-letter-exchange", Name, WORK, WORK),
        setting("dead-letter-routing-key", Key, WORK, WORK),
        setting("dead-letter-strategy", OneOf(&["at-most-once", "at-least-once"]), QUORUM, QUORUM),
        setting("delivery-limit", Integer(i64::MIN, i64::MAX), QUORUM, QUORUM),
        setting("expires", Integer(1, EXPIRY_MS_MAX as i64), WORK, WORK),
        setting("max-age", Age, STREAM, STREAM),
        setting("max-length", COUNT, WORK, WORK),
        setting("max-length-bytes", COUNT, ALL, ALL),
        setting("max-priority", Integer(0, 255), CLASSIC, NONE),
        setting("message-ttl", Integer(0, EXPIRY_MS_MAX as i64), WORK, WORK),
        setting("overflow", OneOf(&["drop-head", "reject-publish", "reject-publish-dlx"]), WORK, WORK),
        setting("single-active-consumer", Flag, WORK, NONE),
        setting("stream-max-segment-size-bytes", COUNT, STREAM, STREAM),
        // These tune clusters, or storage that Millrun does not have. They are checked and mean nothing.
        setting("initial-cluster-size", Integer(1, i64::MAX), STREAM, STREAM),
        setting("max-in-memory-bytes", COUNT, QUORUM, QUORUM),
        setting("max-in-memory-length", COUNT, QUORUM, QUORUM),
        setting("queue-leader-locator", LOCATOR, ALL, ALL),
        setting("queue-master-locator", LOCATOR, CLASSIC, CLASSIC),
        setting("queue-mode", OneOf(&["default", "lazy"]), CLASSIC, CLASSIC),
        setting("queue-version", Integer(1, 2), CLASSIC, ALL),
        setting("quorum-initial-group-size", Integer(1, i64::MAX), QUORUM, NONE),
        setting("stream-filter-size-bytes", Integer(16, 255), NONE, ALL),
        setting("target-group-size", Integer(1, i64::MAX), NONE, QUORUM),
    ]
};

fn setting(name: &[u8]) -> Option<&'static Setting> {
    SETTINGS.iter().find(|setting| setting.name.as_bytes() == name)
}

fn has(kinds: Kinds, kind: QueueKind) -> bool {
    kinds & 1 << kind as u8 != 0
}

impl Shape {
    pub fn check(self, value: &Value) -> Result<(), String> {
        let wrong_type = || format!("{{unacceptable_type,{}}}", value.kind().1);
        let text = || value.as_text().ok_or_else(wrong_type);
        let fault = match self {
            Self::Integer(least, most) => match value.as_integer() {
                None => format!("\"expected integer, got {}\"", value.kind().1),
                Some(number) if (least..=most).contains(&number) => return Ok(()),
                Some(number @ ..0) => format!("{{value_negative,{number}}}"),
                Some(0) => "{value_zero,0}".into(),
                Some(number) if number < least => format!("{{value_too_small,{number}}}"),
                Some(number) => format!("{{value_too_large,{number}}}"),
            },
            Self::Flag if value.as_bool().is_none() => wrong_type(),
            Self::OneOf(words) if !text().map(|text| words.iter().any(|word| word.as_bytes() == text))? => {
                format!("'{value}' is not one of {}", words.join(", "))
            }
            Self::Name | Self::Key if text()?.len() > NAME_BYTES_MAX => format!("longer than {NAME_BYTES_MAX} bytes"),
            Self::Name if value.as_str().is_none() => "not UTF-8".into(),
            Self::Age if age_ms(text()?).is_none() => "invalid_max_age".into(),
            _ => return Ok(()),
        };
        Err(fault)
    }
}

/// Reads an age such as `7D`.
pub fn age_ms(text: &[u8]) -> Option<u64> {
    const DAY: u64 = 86_400;
    let (unit, count) = text.split_last()?;
    let units = [(b'Y', 365 * DAY), (b'M', 30 * DAY), (b'D', DAY), (b'h', 3600), (b'm', 60), (b's', 1)];
    let (_, seconds) = units.into_iter().find(|known| known.0 == *unit)?;
    let count = str::from_utf8(count).ok()?.parse::<u64>().ok().filter(|&count| count > 0)?;
    Some(count.saturating_mul(seconds * 1000).min(i64::MAX as u64))
}

/// A table that did not come from a frame may be one that could not be read back.
pub(super) fn check_storable(table: &Table) -> Result<(), Refusal> {
    let encoded = table.to_bytes();
    if encoded.len() > ARGUMENTS_BYTES_MAX {
        return Err(Refusal::precondition(format!("the arguments are larger than {ARGUMENTS_BYTES_MAX} bytes")));
    }
    EncodedTable::parse(&encoded).map(drop).map_err(|fault| Refusal::precondition(format!("in the arguments, {fault}")))
}

pub(super) fn check_queue(queue: Resource<'_>, kind: QueueKind, arguments: &Table) -> Result<(), Refusal> {
    check_storable(arguments)?;
    for (name, value) in arguments.iter() {
        let known = name.strip_prefix(b"x-").and_then(setting).filter(|setting| setting.argument != NONE);
        let Some(setting) = known else { continue };
        let name = String::from_utf8_lossy(name);
        if !has(setting.argument, kind) {
            let module = format!("rabbit_{}_queue", kind.name());
            return Err(Refusal::precondition(format!("invalid arg '{name}' for {queue} of queue type {module}")));
        }
        setting.shape.check(value).map_err(|fault| queue.invalid(&name, fault))?;
    }
    if arguments.get("x-dead-letter-routing-key").is_some() && arguments.get("x-dead-letter-exchange").is_none() {
        return Err(queue.invalid("x-dead-letter-routing-key", "routing_key_but_no_dlx_defined"));
    }
    Ok(())
}

/// A redeclaration must repeat the arguments that its kind of queue knows, except for the consumer timeout.
pub(super) fn check_same_queue(queue: Resource<'_>, kind: QueueKind, new: &Table, old: &Table) -> Result<(), Refusal> {
    let known = SETTINGS.iter().filter(|setting| has(setting.argument, kind) && setting.name != "consumer-timeout");
    known.map(|setting| format!("x-{}", setting.name)).try_for_each(|name| check_same(queue, &name, new, old))
}

pub(super) fn check_same(resource: Resource<'_>, name: &str, new: &Table, old: &Table) -> Result<(), Refusal> {
    let describe = |value: Option<&Value>| match value {
        Some(value) => format!("the value '{value}' of type '{}'", value.kind().1),
        None => "none".into(),
    };
    match (new.get(name), old.get(name)) {
        (None, None) => Ok(()),
        (Some(new), Some(old)) if new == old || new.as_integer().is_some_and(|new| old.as_integer() == Some(new)) => {
            Ok(())
        }
        (Some(new), Some(old)) if new.kind() == old.kind() => {
            Err(resource.inequivalent(name, format_args!("'{new}'"), format_args!("'{old}'")))
        }
        (new, old) => Err(resource.inequivalent(name, describe(new), describe(old))),
    }
}

pub(super) fn check_definition(definition: &Table) -> Result<(), Refusal> {
    check_storable(definition)?;
    if definition.is_empty() {
        return Err(Refusal::precondition("no policy provided"));
    }
    definition.iter().try_for_each(|(key, value)| {
        let known = setting(key).filter(|setting| setting.policy != NONE);
        let key = String::from_utf8_lossy(key);
        let known =
            known.ok_or_else(|| Refusal::precondition(format!("'{key}' is not a recognised policy setting")))?;
        known.shape.check(value).map_err(|fault| Refusal::precondition(format!("invalid '{key}' in policy: {fault}")))
    })
}

/// Whether a kind of queue supports every key of a policy's definition.
pub(super) fn supports(kind: QueueKind, definition: &Table) -> bool {
    definition.iter().filter_map(|(key, _)| setting(key)).all(|setting| has(setting.policy, kind))
}
