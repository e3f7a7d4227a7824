//! The patterns with which clients filter a list.
//!
//! The limit on an expression's compiled size acts only after it has been parsed, and `\pL` parses into kilobytes.
//! So the text has a limit too.

use regex::{Regex, RegexBuilder};

const TEXT_BYTES_MAX: usize = 1 << 10;
const COMPILED_BYTES_MAX: usize = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub enum Unusable {
    #[error("it is longer than {TEXT_BYTES_MAX} bytes")]
    Long,
    #[error(transparent)]
    Invalid(#[from] regex::Error),
}

fn compile(text: &str, to_expression: impl FnOnce(&str) -> String) -> Result<Regex, Unusable> {
    if text.len() > TEXT_BYTES_MAX {
        return Err(Unusable::Long);
    }
    Ok(RegexBuilder::new(&to_expression(text)).size_limit(COMPILED_BYTES_MAX).build()?)
}

/// A regular expression that must match all of a name.
pub fn whole(text: &str) -> Result<Regex, Unusable> {
    // Alone first: `a)(b` would pass inside the anchors' group.
    compile(text, str::to_owned)?;
    compile(text, |text| format!("^(?:{text})$"))
}

/// Text, or a regular expression, that may be anywhere in a name and in any case.
pub fn anywhere(text: &str, is_expression: bool) -> Result<Regex, Unusable> {
    compile(text, |text| format!("(?i){}", if is_expression { text.into() } else { regex::escape(text) }))
}

/// All of a name, where `*` stands for any text and `?` for any one character.
pub fn glob(text: &str) -> Result<Regex, Unusable> {
    let piece = |character| match character {
        '*' => ".*".into(),
        '?' => ".".into(),
        _ => regex::escape(&String::from(character)),
    };
    compile(text, |text| format!("^(?s:{})$", text.chars().map(piece).collect::<String>()))
}
