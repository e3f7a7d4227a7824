//! The lines of a file or of standard input, as bytes.
//!
//! CRLF, a UTF-8 byte order mark and a missing last newline make no difference. Bytes that are not UTF-8 are kept.
//! UTF-16 is refused, since splitting it at newline bytes would cut characters in half.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::units;

pub struct Lines {
    /// For messages.
    pub name: String,
    source: Box<dyn BufRead>,
    line: Vec<u8>,
    line_bytes_max: u64,
    number: u64,
}

impl Lines {
    /// `-` is standard input. A line longer than `line_bytes_max` is an error, and is never held whole.
    pub fn open(path: &Path, line_bytes_max: u64) -> Result<Self> {
        if path == Path::new("-") {
            return Ok(Self::new("standard input".into(), std::io::stdin().lock(), line_bytes_max));
        }
        let file = File::open(path).with_context(|| format!("{}: could not open", path.display()))?;
        Ok(Self::new(path.display().to_string(), BufReader::with_capacity(1 << 16, file), line_bytes_max))
    }

    fn new(name: String, source: impl BufRead + 'static, line_bytes_max: u64) -> Self {
        Self { name, source: Box::new(source), line: Vec::new(), line_bytes_max, number: 0 }
    }

    /// The next line, without its ending. An empty line is a line.
    pub fn next_line(&mut self) -> Result<Option<&[u8]>> {
        const MARK: &[u8] = "\u{feff}".as_bytes();
        let name = &self.name;
        self.line.clear();
        self.number += 1;
        let mut source = self.source.by_ref().take(self.line_bytes_max.saturating_add(MARK.len() as u64 + 2));
        source.read_until(b'\n', &mut self.line).with_context(|| format!("{name}: could not read"))?;

        let mut line = &self.line[..];
        if self.number == 1 {
            ensure!(!is_utf16(line), "{name}: the text is UTF-16. Convert it first: iconv -f UTF-16 -t UTF-8");
            line = line.strip_prefix(MARK).unwrap_or(line);
        }
        if line.is_empty() {
            return Ok(None);
        }
        line = line.strip_suffix(b"\n").unwrap_or(line);
        line = line.strip_suffix(b"\r").unwrap_or(line);
        let fits = line.len() as u64 <= self.line_bytes_max;
        ensure!(fits, "{name}: line {} is longer than {}", self.number, units::size(self.line_bytes_max));
        Ok(Some(line))
    }
}

/// By its byte order mark, or by the zero bytes that Latin text has in every other place.
fn is_utf16(start: &[u8]) -> bool {
    matches!(
        start,
        [0xff, 0xfe, ..]
            | [0xfe, 0xff, ..]
            | [1..=255, 0, 1..=255, 0, 1..=255, 0, ..]
            | [0, 1..=255, 0, 1..=255, 0, 1..=255, ..]
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(bytes: &'static [u8]) -> Result<Vec<Vec<u8>>> {
        let mut lines = Lines::new("input".into(), bytes, 8);
        std::iter::from_fn(|| lines.next_line().map(|line| line.map(<[u8]>::to_vec)).transpose()).collect()
    }

    #[test]
    fn the_way_a_file_was_saved_makes_no_difference() {
        for saved in [&b"12345678\n\n\xe9\n"[..], b"12345678\n\n\xe9", b"\xef\xbb\xbf12345678\r\n\r\n\xe9\r\n"] {
            assert_eq!(read(saved).unwrap(), [&b"12345678"[..], b"", b"\xe9"]);
        }
    }

    #[test]
    fn what_cannot_be_read_is_refused_with_the_cause() {
        for (bytes, cause) in [(&b"\xff\xfea\0"[..], "UTF-16"), (b"a\0b\0c\0", "UTF-16"), (b"a\n123456789", "line 2")] {
            assert!(read(bytes).unwrap_err().to_string().contains(cause));
        }
    }
}
