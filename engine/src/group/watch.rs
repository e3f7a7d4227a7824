//! Resolves subscriptions to topics, and remembers which facts about the catalog the groups rely on.
//!
//! A change to the catalog is checked against those facts, so the groups are visited only if one of them broke.
//! Each regular expression is compiled once and tried once on each topic, however many groups use it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use regex::bytes::{Regex, RegexBuilder};
use rustc_hash::{FxHashMap, FxHashSet};
use uuid::Uuid;

use super::limits::{MAX_COMPILED_REGEX_BYTES, MAX_REGEX_BYTES, MAX_REGEXES, MAX_UNICODE_REGEX_BYTES};
use super::{Name, Refusal, Subscription, TopicView, Topics};

/// How many names and patterns may pile up, beyond twice those in use, before the unused are looked for.
const SLACK: usize = 32;

/// Finds `(?u)` and its like. Under `(?x)`, a space or a comment's end may come before the question mark.
static UNICODE_FLAG: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"[(\s]\?[a-zA-Z]*u").expect("it is valid"));

/// Partition counts by topic id.
pub(super) type Resolved = BTreeMap<Uuid, u32>;

#[derive(Default)]
pub(super) struct Watch {
    /// Topics with offsets or subscribers, and their partition counts when first relied on.
    present: FxHashMap<Uuid, u32>,
    /// Subscribed names that no topic has.
    absent: BTreeSet<Name>,
    patterns: BTreeMap<Name, Pattern>,
    /// The topics that every pattern has been tried on.
    tried: FxHashSet<Uuid>,
    size_after_review: usize,
    /// An expression was refused for want of room, which a review may make.
    is_full: bool,
}

struct Pattern {
    regex: Regex,
    matches: BTreeSet<Uuid>,
    in_use: bool,
}

impl Watch {
    pub fn rely_on(&mut self, topic: TopicView) {
        self.present.entry(topic.id).or_insert(topic.partitions);
    }

    /// Whether a member may subscribe with this expression.
    pub fn admit(&mut self, source: &Name, topics: &dyn Topics) -> Result<(), Refusal> {
        self.is_full = self.patterns.len() >= MAX_REGEXES && !self.patterns.contains_key(source);
        Refusal::OverLimit("regular expressions").unless(!self.is_full)?;
        self.matches(source, topics).map(drop)
    }

    /// The topics whose whole name matches.
    fn matches(&mut self, source: &Name, topics: &dyn Topics) -> Result<&BTreeSet<Uuid>, Refusal> {
        if !self.patterns.contains_key(source) {
            let regex = compile(source)?;
            let matches = topics.all().filter(|t| regex.is_match(t.name.as_bytes())).map(|t| t.id).collect();
            self.patterns.insert(source.clone(), Pattern { regex, matches, in_use: true });
        }
        let pattern = self.patterns.get_mut(source).expect("the pattern was just compiled");
        pattern.in_use = true;
        Ok(&pattern.matches)
    }

    pub fn resolve(&mut self, subscription: &Subscription, topics: &dyn Topics) -> Resolved {
        let mut found = Vec::new();
        for name in &subscription.topics {
            match topics.by_name(name) {
                Some(topic) => found.push(topic),
                None => drop(self.absent.insert(name.clone())),
            }
        }
        // A stored expression compiled when it was accepted. Should a later build refuse it, it matches nothing.
        if let Some(Ok(matches)) = subscription.regex.as_ref().map(|regex| self.matches(regex, topics)) {
            found.extend(matches.iter().filter_map(|&id| topics.by_id(id)));
        }
        found.iter().for_each(|&topic| self.rely_on(topic));
        found.iter().map(|topic| (topic.id, topic.partitions)).collect()
    }

    /// Whether the catalog has changed in a way that matters to some group.
    pub fn is_outdated(&mut self, topics: &dyn Topics) -> bool {
        self.match_new_topics(topics)
            || self.present.iter().any(|(&id, &count)| topics.by_id(id).is_none_or(|topic| topic.partitions != count))
            || self.absent.iter().any(|name| topics.by_name(name).is_some())
    }

    /// Whether enough has piled up to pay for a review.
    pub fn is_cluttered(&self) -> bool {
        self.is_full || self.size() > 2 * self.size_after_review + SLACK
    }

    /// Forgets every fact. Each group must state its own again before `end_review`.
    pub fn begin_review(&mut self) {
        self.present.clear();
        self.absent.clear();
        self.patterns.values_mut().for_each(|pattern| pattern.in_use = false);
    }

    pub fn end_review(&mut self, topics: &dyn Topics) {
        self.patterns.retain(|_, pattern| {
            pattern.matches.retain(|&id| topics.by_id(id).is_some());
            pattern.in_use
        });
        (self.size_after_review, self.is_full) = (self.size(), false);
    }

    fn size(&self) -> usize {
        self.absent.len() + self.patterns.len()
    }

    fn match_new_topics(&mut self, topics: &dyn Topics) -> bool {
        if self.patterns.is_empty() {
            self.tried.clear();
            return false;
        }
        let (mut matched, mut count) = (false, 0);
        for topic in topics.all().inspect(|_| count += 1).filter(|topic| self.tried.insert(topic.id)) {
            for pattern in self.patterns.values_mut().filter(|p| p.regex.is_match(topic.name.as_bytes())) {
                matched |= pattern.matches.insert(topic.id);
            }
        }
        if self.tried.len() > 2 * count {
            self.tried.retain(|&id| topics.by_id(id).is_some());
        }
        matched
    }
}

fn compile(source: &str) -> Result<Regex, Refusal> {
    if source.len() > MAX_REGEX_BYTES {
        return Err(Refusal::InvalidRegex(format!("it is longer than {MAX_REGEX_BYTES} bytes").into()));
    }
    let is_short = source.len() <= MAX_UNICODE_REGEX_BYTES;
    let source = expand_quotes(source);
    if !is_short && UNICODE_FLAG.is_match(source.as_bytes()) {
        let reason = format!("it uses Unicode and is longer than {MAX_UNICODE_REGEX_BYTES} bytes");
        return Err(Refusal::InvalidRegex(reason.into()));
    }
    let build = |text: &str| {
        let with = |unicode| RegexBuilder::new(text).unicode(unicode).size_limit(MAX_COMPILED_REGEX_BYTES).build();
        // Topic names are ASCII, and a Unicode `\w` is a hundred times the size; but `\pL` needs the tables.
        with(false).or_else(|error| if is_short { with(true) } else { Err(error) }).map_err(|error| {
            // The lines before the last repeat the expression.
            Refusal::InvalidRegex(error.to_string().lines().last().unwrap_or_default().into())
        })
    };
    // Alone first: `a)(b` would pass inside the anchors' group.
    build(&source)?;
    build(&format!("^(?:{source})$"))
}

/// Rewrites RE2's `\Q...\E`, which Java's `Pattern.quote` makes and the `regex` crate lacks.
fn expand_quotes(mut rest: &str) -> String {
    let mut expanded = String::new();
    while let Some((before, after)) = rest.split_once('\\') {
        expanded.push_str(before);
        if let Some(quoted) = after.strip_prefix('Q') {
            let literal;
            (literal, rest) = quoted.split_once("\\E").unwrap_or((quoted, ""));
            expanded.push_str(&regex::escape(literal));
        } else {
            let escaped;
            (escaped, rest) = after.split_at(after.ceil_char_boundary(1));
            expanded.extend(["\\", escaped]);
        }
    }
    expanded + rest
}
