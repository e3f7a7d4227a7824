//! The changes that clients may ask for, and the checks that turn each into a record.

use std::sync::Arc;

use uuid::Uuid;

use super::config::items;
use super::{Catalog, ConfigError, Definition, Done, Kind, Overrides, Record, Topic, TopicRecord};
use crate::log::LogId;
use crate::routing;

/// Across all topics.
pub const PARTITIONS_MAX: usize = 200_000;
const NAME_BYTES_MAX: usize = 249;
/// Clients take these for Kafka's own state, which Millrun does not keep in topics.
const RESERVED_NAMES: [&str; 4] =
    ["__cluster_metadata", "__consumer_offsets", "__share_group_state", "__transaction_state"];

#[derive(Clone, Debug)]
pub enum Change {
    /// Without a number of partitions, the broker's default.
    Create {
        name: String,
        partitions: Option<u32>,
        overrides: Overrides,
    },
    Delete {
        id: Uuid,
    },
    Grow {
        id: Uuid,
        partitions: u32,
    },
    /// With `replace`, the edits start from no overrides at all.
    Configure {
        id: Uuid,
        replace: bool,
        edits: Vec<(String, Edit)>,
    },
}

#[derive(Clone, Debug)]
pub enum Edit {
    Set(String),
    Unset,
    /// Adds to a list.
    Append(String),
    Subtract(String),
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TopicError {
    #[error("Topic name is invalid: {0}.")]
    Name(&'static str),
    #[error("Topic '{0}' already exists.")]
    Exists(String),
    #[error("There is no such topic.")]
    Unknown,
    #[error("The number of partitions must be greater than {0}.")]
    TooFewPartitions(usize),
    #[error("The broker holds at most {PARTITIONS_MAX} partitions.")]
    TooManyPartitions,
    #[error(transparent)]
    Config(#[from] ConfigError),
}

pub fn is_reserved(name: &str) -> bool {
    RESERVED_NAMES.contains(&name)
}

pub fn check_name(name: &str) -> Result<(), TopicError> {
    let fault = if matches!(name, "" | "." | "..") {
        "it cannot be empty, '.' or '..'"
    } else if name.len() > NAME_BYTES_MAX {
        "it is longer than 249 characters"
    } else if !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte)) {
        "it may hold only ASCII letters, digits, '.', '_' and '-'"
    } else if is_reserved(name) {
        "it is one of Kafka's internal topics, which Millrun does not have"
    } else {
        return Ok(());
    };
    Err(TopicError::Name(fault))
}

impl Catalog {
    /// Makes a change, and returns the topic as it is now, or as it was if it has been deleted.
    pub fn change(&mut self, change: Change, fresh_id: Uuid, done: &mut Done) -> Result<Arc<Topic>, TopicError> {
        let existing = |id| self.topic_by_id(id).ok_or(TopicError::Unknown);
        let record = match change {
            Change::Create { name, partitions, overrides } => {
                check_name(&name)?;
                if self.topic(&name).is_some() {
                    return Err(TopicError::Exists(name));
                }
                let overrides = self.policy.check(&overrides)?;
                let empty = TopicRecord { name: name.into(), id: fresh_id, logs: Vec::new(), overrides };
                self.grown(empty, partitions.unwrap_or(self.policy.partitions))?
            }
            Change::Grow { id, partitions } => self.grown(existing(id)?.record.clone(), partitions)?,
            Change::Configure { id, replace, edits } => {
                let mut record = existing(id)?.record.clone();
                if replace {
                    record.overrides.clear();
                }
                for (name, edit) in edits {
                    self.edit(&mut record.overrides, name, edit)?;
                }
                TopicRecord { overrides: self.policy.check(&record.overrides)?, ..record }
            }
            Change::Delete { id } => {
                let topic = existing(id)?.clone();
                self.apply(Record::TopicDeleted(id));
                done.records.push(Record::TopicDeleted(id));
                done.topics.push((topic.clone(), true));
                if let Some(stream) = self.stream(&topic.name) {
                    self.change_topology(routing::Change::DeleteQueue(stream.id), fresh_id, done)
                        .expect("the stream is there");
                }
                return Ok(topic);
            }
        };
        let id = record.id;
        self.apply(Record::Topic(record.clone()));
        done.records.push(Record::Topic(record));
        done.topics.push((self.by_id[&id].clone(), false));
        Ok(self.by_id[&id].clone())
    }

    fn grown(&self, mut record: TopicRecord, partitions: u32) -> Result<TopicRecord, TopicError> {
        let added = (partitions as usize).saturating_sub(record.logs.len());
        if added == 0 {
            return Err(TopicError::TooFewPartitions(record.logs.len()));
        }
        if self.partitions + added > PARTITIONS_MAX {
            return Err(TopicError::TooManyPartitions);
        }
        record.logs.extend((self.next_log..).take(added).map(LogId));
        Ok(record)
    }

    fn edit(&self, overrides: &mut Overrides, name: String, edit: Edit) -> Result<(), ConfigError> {
        let definition = Definition::find(&name)?;
        let value = match &edit {
            Edit::Unset => {
                overrides.remove(&name);
                return Ok(());
            }
            Edit::Set(value) => value.clone(),
            Edit::Append(given) | Edit::Subtract(given) => {
                if !matches!(definition.kind, Kind::ListOf(_)) {
                    return Err(definition.invalid(given, "it is not a list"));
                }
                let changed: std::collections::BTreeSet<_> = items(given).collect();
                let kept = items(self.policy.value(overrides, definition).0).filter(|item| !changed.contains(item));
                let added = changed.iter().copied().filter(|_| matches!(edit, Edit::Append(_)));
                kept.chain(added).collect::<Vec<_>>().join(",")
            }
        };
        overrides.insert(name, value);
        Ok(())
    }
}
