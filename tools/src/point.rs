//! A place in a partition, as people type it: `start`, `end`, `1200`, `end-10`, `15m-ago` or a time.

use std::str::FromStr;

use jiff::Timestamp;

use crate::units;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Point {
    Start,
    /// So many offsets before the end. `end` is 0.
    BeforeEnd(u64),
    Offset(u64),
    /// The first record stamped at or after this many milliseconds since 1970, which is never negative.
    Time(i64),
}

impl Point {
    fn parse(text: &str, now_ms: i64) -> Option<Self> {
        let offset = |digits: &str| digits.parse::<i64>().ok()?.try_into().ok();
        if let Some(count) = text.strip_prefix("end-") {
            return offset(count).map(Self::BeforeEnd);
        }
        if let Some(age) = text.strip_suffix("-ago") {
            return Some(Self::Time((now_ms - units::parse_duration(age).ok()?.as_millis() as i64).max(0)));
        }
        let time = || Some(Self::Time(text.parse::<Timestamp>().ok()?.as_millisecond().max(0)));
        match text {
            "start" => Some(Self::Start),
            "end" => Some(Self::BeforeEnd(0)),
            _ => offset(text).map(Self::Offset).or_else(time),
        }
    }

    /// The nearest offset in `start..=end`. A time has none until records are looked at.
    pub fn offset_within(self, start: u64, end: u64) -> Option<u64> {
        let offset = match self {
            Self::Start => start,
            Self::BeforeEnd(count) => end.saturating_sub(count),
            Self::Offset(offset) => offset,
            Self::Time(_) => return None,
        };
        Some(offset.max(start).min(end))
    }
}

impl FromStr for Point {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::parse(text, Timestamp::now().as_millisecond()).ok_or(
            "expected start, end, an offset, end-10, 15m-ago or a time with a zone, such as 2027-01-02T09:00:00Z",
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_is_read_and_nothing_else() {
        for (text, point) in [
            ("start", Point::Start),
            ("end", Point::BeforeEnd(0)),
            ("end-10", Point::BeforeEnd(10)),
            ("1200", Point::Offset(1200)),
            ("15m-ago", Point::Time(100_000)),
            ("7d-ago", Point::Time(0)),
            ("1970-01-01T01:00:02+01:00", Point::Time(2000)),
        ] {
            assert_eq!(Point::parse(text, 1_000_000), Some(point));
        }
        for text in ["", "-1", "end-", "end--1", "15-ago", "2027-01-02T09:00:00", "9223372036854775808"] {
            assert_eq!(Point::parse(text, 0), None, "{text}");
        }
    }

    #[test]
    fn an_offset_outside_the_log_moves_to_its_nearer_end() {
        let points = [Point::Start, Point::BeforeEnd(3), Point::BeforeEnd(99), Point::Offset(99), Point::Time(1)];
        assert_eq!(points.map(|point| point.offset_within(5, 20)), [Some(5), Some(17), Some(5), Some(20), None]);
    }
}
