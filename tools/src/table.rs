//! Aligned tables, and users' text made safe for a terminal.

use std::io::{self, Write};

/// One long cell does not push the other rows' cells further than this.
const COLUMN_CHARS_MAX: usize = 60;

pub struct Table {
    flush_right: Vec<bool>,
    rows: Vec<Vec<String>>,
}

impl Table {
    /// A heading that starts with `>` is for numbers, and its column is aligned to the right.
    pub fn new(headings: &[&str]) -> Self {
        Self {
            flush_right: headings.iter().map(|heading| heading.starts_with('>')).collect(),
            rows: vec![headings.iter().map(|heading| heading.trim_start_matches('>').into()).collect()],
        }
    }

    /// Takes one cell for each heading, and escapes them.
    pub fn row(&mut self, cells: impl IntoIterator<Item = impl AsRef<[u8]>>) {
        let row: Vec<_> = cells.into_iter().map(|cell| escape(cell.as_ref())).collect();
        assert_eq!(row.len(), self.flush_right.len(), "a row has one cell for each heading");
        self.rows.push(row);
    }

    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let widest = |column: usize| self.rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
        let widths: Vec<_> = (0..self.flush_right.len()).map(|column| widest(column).min(COLUMN_CHARS_MAX)).collect();
        for row in &self.rows {
            let cells = row.iter().zip(&widths).zip(&self.flush_right);
            let pad =
                |((cell, &width), &right)| if right { format!("{cell:>width$}") } else { format!("{cell:width$}") };
            writeln!(out, "{}", cells.map(pad).collect::<Vec<_>>().join("  ").trim_end())?;
        }
        Ok(())
    }
}

/// Spells out whatever could move the cursor or reorder a line, and bytes that are not UTF-8.
pub fn escape(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            match character {
                '\0'..='\x1f' | '\x7f' => text.extend((character as u8).escape_ascii().map(char::from)),
                '\u{80}'..='\u{9f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => {
                    text.extend(character.escape_unicode());
                }
                _ => text.push(character),
            }
        }
        text.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_and_stray_bytes_are_spelt_out() {
        assert_eq!(escape("é\"\t\n\x1b[2J\u{9b}\u{202e}".as_bytes()), r#"é"\t\n\x1b[2J\u{9b}\u{202e}"#);
        assert_eq!(escape(b"a\xffb"), r"a\xffb");
    }

    #[test]
    fn columns_line_up_after_escaping() {
        let (mut table, mut out) = (Table::new(&["NAME", ">LAG", "NOTE"]), Vec::new());
        table.row(["é\nxyz", "1", ""]);
        table.row(["b", "1,000", "x"]);
        table.write(&mut out).unwrap();
        assert_eq!(String::from_utf8(out).unwrap(), "NAME      LAG  NOTE\né\\nxyz      1\nb       1,000  x\n");
    }
}
