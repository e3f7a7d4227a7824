//! A grant gives rights over the names that match a pattern, in which `*` stands for any text.

use serde::{Deserialize, Serialize};

use super::Action;
use crate::routing::DEFAULT_VHOST;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Topic,
    Group,
    Transaction,
    Queue,
    Exchange,
}

impl Kind {
    pub const ALL: [Self; 5] = [Self::Topic, Self::Group, Self::Transaction, Self::Queue, Self::Exchange];

    pub fn name(self) -> &'static str {
        match self {
            Self::Topic => "topic",
            Self::Group => "group",
            Self::Transaction => "transaction",
            Self::Queue => "queue",
            Self::Exchange => "exchange",
        }
    }

    /// The other kinds count as being in the default virtual host.
    pub fn has_vhosts(self) -> bool {
        matches!(self, Self::Queue | Self::Exchange)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Rights {
    pub read: bool,
    pub write: bool,
    pub configure: bool,
}

impl Rights {
    pub fn allow(self, action: Action) -> bool {
        match action {
            Action::See => self != Self::default(),
            Action::Read => self.read,
            Action::Write => self.write,
            Action::Configure => self.configure,
        }
    }

    pub fn with(self, more: Self) -> Self {
        Self { read: self.read | more.read, write: self.write | more.write, configure: self.configure | more.configure }
    }

    pub fn without(self, less: Self) -> Self {
        let (read, write) = (self.read & !less.read, self.write & !less.write);
        Self { read, write, configure: self.configure & !less.configure }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Grant {
    pub kind: Kind,
    /// A pattern too.
    #[serde(default = "default_vhost")]
    pub vhost: String,
    pub pattern: String,
    pub rights: Rights,
}

fn default_vhost() -> String {
    DEFAULT_VHOST.into()
}

impl Grant {
    /// Only a star matches a star. So if `name` is itself a pattern, this says whether all that it matches is covered.
    pub(super) fn covers(&self, kind: Kind, vhost: &str, name: &str) -> bool {
        self.kind == kind && matches(&self.pattern, name) && matches(&self.vhost, vhost)
    }

    /// Whether it is of use to an AMQP client in that virtual host, where a topic can be a stream.
    pub(super) fn opens(&self, vhost: &str) -> bool {
        (self.kind.has_vhosts() || self.kind == Kind::Topic) && matches(&self.vhost, vhost)
    }

    pub fn has_same_target(&self, other: &Self) -> bool {
        (self.kind, &self.vhost, &self.pattern) == (other.kind, &other.vhost, &other.pattern)
    }
}

/// Takes each piece at its first place, which is never wrong and needs no going back.
fn matches(pattern: &str, name: &str) -> bool {
    let Some((first, rest)) = pattern.split_once('*') else { return pattern == name };
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    let Some(between) = name.strip_prefix(first).and_then(|name| name.strip_suffix(last)) else { return false };
    middle.is_empty() || middle.split('*').try_fold(between, |left, piece| Some(left.split_once(piece)?.1)).is_some()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_pattern_matches_what_its_regular_expression_does() {
        let mut dice = fastrand::Rng::with_seed(1);
        let mut word = || String::from_iter((0..dice.usize(..7)).map(|_| dice.choice(['a', 'é', '*']).unwrap()));
        for _ in 0..300 {
            let pattern = word();
            let model = regex::Regex::new(&format!("^{}$", pattern.replace('*', ".*"))).unwrap();
            for name in (0..50).map(|_| word()) {
                assert_eq!(super::matches(&pattern, &name), model.is_match(&name), "{pattern} on {name}");
            }
        }
    }
}
