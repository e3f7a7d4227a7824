//! Sizes, durations, counts and settings as people type and read them. The parsers suit clap's `value_parser`.

use std::time::Duration;

const BINARY: [(&str, u64); 5] = [("TiB", 1 << 40), ("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10), ("B", 1)];
const DECIMAL: [(&str, u64); 5] =
    [("TB", 1_000_000_000_000), ("GB", 1_000_000_000), ("MB", 1_000_000), ("kB", 1_000), ("", 1)];
const SECOND: u64 = 1_000_000_000;
const NANOSECONDS: [(&str, u64); 6] = [
    ("d", 86_400 * SECOND),
    ("h", 3_600 * SECOND),
    ("m", 60 * SECOND),
    ("s", SECOND),
    ("ms", 1_000_000),
    ("us", 1_000),
];

/// Bytes, from `100`, `1KiB`, `1.5 GiB` or `10MB`.
pub fn parse_size(text: &str) -> Result<u64, String> {
    parse(text, BINARY.iter().chain(&DECIMAL)).ok_or_else(|| "expected a size such as 100, 1KiB, 1.5GiB or 10MB".into())
}

/// From `250ms`, `10s`, `1.5m`, `2h` or `7d`. Only `0` needs no unit.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    // Elsewhere, as in RabbitMQ's x-max-age, this means months. As minutes it would delete what was to be kept.
    if text.ends_with('M') {
        return Err("M could be minutes or months; write m for minutes, or a number of days such as 30d".into());
    }
    let nanoseconds = if text == "0" { Some(0) } else { parse(text, &NANOSECONDS) };
    nanoseconds.map(Duration::from_nanos).ok_or_else(|| "expected a duration such as 250ms, 10s, 5m, 2h or 7d".into())
}

/// From `NAME=VALUE`, whose value may have more equals signs.
pub fn parse_assignment(text: &str) -> Result<(String, String), String> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("expected NAME=VALUE".into())
}

fn parse<'a>(text: &str, units: impl IntoIterator<Item = &'a (&'a str, u64)>) -> Option<u64> {
    let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let (_, scale) = units.into_iter().find(|(name, _)| name.eq_ignore_ascii_case(&text[number.len()..]))?;
    let (whole, fraction) = number.trim().split_once('.').unwrap_or((number.trim(), ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let divisor = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
    (digits.checked_mul((*scale).into())? / divisor).try_into().ok()
}

/// `1.5 MiB`, to three figures.
pub fn size(bytes: u64) -> String {
    show(bytes, &BINARY)
}

/// `12.3 ms`, to three figures.
pub fn duration(duration: Duration) -> String {
    show(duration.as_nanos().try_into().unwrap_or(u64::MAX), &NANOSECONDS)
}

fn show(amount: u64, units: &[(&str, u64)]) -> String {
    let (name, scale) = units.iter().find(|(_, scale)| amount >= *scale).unwrap_or(&units[units.len() - 1]);
    let value = amount as f64 / *scale as f64;
    let steps = [1.0, 10.0, 100.0][usize::from(value < 100.0) + usize::from(value < 10.0)];
    format!("{} {name}", (value * steps).round() / steps)
}

/// `1,234,567`.
pub fn count(number: u64) -> String {
    match number {
        0..1000 => number.to_string(),
        _ => format!("{},{:03}", count(number / 1000), number % 1000),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_exactly_or_refused() {
        for (text, bytes) in [("100", 100), ("1KiB", 1024), ("1.5 gib", 3 << 29), ("10MB", 10_000_000)] {
            assert_eq!(parse_size(text), Ok(bytes));
        }
        for text in ["", "KiB", "-1", "1K", "1.2.3", "1é", "99999999TiB"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_duration_needs_a_unit_unless_it_is_zero() {
        assert_eq!(parse_duration("1.5m"), Ok(Duration::from_secs(90)));
        assert_eq!(parse_duration("0"), Ok(Duration::ZERO));
        assert!(parse_duration("10").is_err());
    }

    #[test]
    fn a_capital_m_is_not_taken_for_minutes() {
        assert!(parse_duration("6M").unwrap_err().contains("months"));
        assert_eq!(["7D", "5MS"].map(parse_duration), [604_800_000, 5].map(|ms| Ok(Duration::from_millis(ms))));
    }

    #[test]
    fn amounts_are_shown_to_three_figures() {
        assert_eq!([size(0), size(1536), size(123_456_789)], ["0 B", "1.5 KiB", "118 MiB"]);
        assert_eq!(duration(Duration::from_micros(12_345)), "12.3 ms");
        assert_eq!(count(1_002_003), "1,002,003");
    }
}
