//! The subscriptions and assignments that classic consumers put inside their opaque bytes.
//!
//! A classic group runs without reading them. They are read to describe it, to tell which offsets are in use,
//! and to let classic members share a consumer group. Every version extends the last, so later ones read too.

use bytes::{Buf, BufMut};

use super::roster::sorted;
use super::{Blob, Name, Partition, TopicPartitions, Topics};

/// The protocol type of the groups whose bytes have this form.
pub(super) const CONSUMER: &str = "consumer";

const NEWEST_VERSION: i16 = 3;

pub(super) struct EmbeddedSubscription {
    /// Sorted, without repeats.
    pub topics: Vec<Name>,
    /// Sorted. Empty from an eager member, which gives up everything before it joins.
    pub owned: Vec<Partition>,
    pub rack: Option<Name>,
}

pub(super) struct EmbeddedAssignment {
    /// Sorted.
    pub partitions: Vec<Partition>,
    pub has_user_data: bool,
}

/// Reads no further than the names, so it also suits clients that get the later fields wrong.
pub(super) fn read_topics(bytes: &[u8]) -> Option<Vec<Name>> {
    Reader(bytes).version_and_topics().map(|(_, topics)| topics)
}

pub(super) fn read_subscription(bytes: &[u8], catalog: &dyn Topics) -> Option<EmbeddedSubscription> {
    let mut reader = Reader(bytes);
    let (version, topics) = reader.version_and_topics()?;
    reader.user_data()?;
    let owned = if version >= 1 { reader.partitions(catalog)? } else { Vec::new() };
    let mut rack = None;
    if version >= 3 {
        let _generation = reader.int32()?;
        rack = Some(reader.text()?).filter(|rack| !rack.is_empty()).map(Name::from);
    }
    Some(EmbeddedSubscription { topics, owned, rack })
}

pub(super) fn read_assignment(bytes: &[u8], catalog: &dyn Topics) -> Option<EmbeddedAssignment> {
    if bytes.is_empty() {
        return Some(EmbeddedAssignment { partitions: Vec::new(), has_user_data: false });
    }
    let mut reader = Reader(bytes);
    let _version = reader.int16()?;
    Some(EmbeddedAssignment { partitions: reader.partitions(catalog)?, has_user_data: !reader.user_data()?.is_empty() })
}

/// In the version of the member's own `subscription`.
pub(super) fn write_assignment(topics: &[TopicPartitions], subscription: &[u8]) -> Blob {
    let count = |length: usize| i32::try_from(length).expect("the catalog bounds topics and partitions");
    let mut bytes = Vec::new();
    bytes.put_i16(Reader(subscription).int16().unwrap_or(0).clamp(0, NEWEST_VERSION));
    bytes.put_i32(count(topics.len()));
    for topic in topics {
        bytes.put_i16(topic.name.len().try_into().expect("the catalog bounds names"));
        bytes.put_slice(topic.name.as_bytes());
        bytes.put_i32(count(topic.partitions.len()));
        topic.partitions.iter().for_each(|&index| bytes.put_i32(index));
    }
    bytes.put_i32(-1);
    bytes.into()
}

/// Null reads as empty throughout.
struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn int16(&mut self) -> Option<i16> {
        self.0.try_get_i16().ok()
    }

    fn int32(&mut self) -> Option<i32> {
        self.0.try_get_i32().ok()
    }

    fn take(&mut self, length: i32) -> Option<&'a [u8]> {
        self.0.split_off(..usize::try_from(length).unwrap_or(0))
    }

    fn text(&mut self) -> Option<&'a str> {
        let length = self.int16()?;
        str::from_utf8(self.take(length.into())?).ok()
    }

    fn user_data(&mut self) -> Option<&'a [u8]> {
        let length = self.int32()?;
        self.take(length)
    }

    fn version_and_topics(&mut self) -> Option<(i16, Vec<Name>)> {
        let version = self.int16()?;
        let topics: Option<Vec<Name>> = (0..self.int32()?).map(|_| self.text().map(Name::from)).collect();
        Some((version, sorted(topics?)))
    }

    /// Leaves out the topics that do not exist.
    fn partitions(&mut self, catalog: &dyn Topics) -> Option<Vec<Partition>> {
        let mut partitions = Vec::new();
        for _ in 0..self.int32()? {
            let topic = catalog.by_name(self.text()?);
            for _ in 0..self.int32()? {
                let index = self.int32()?;
                partitions.extend(topic.map(|topic| Partition { topic: topic.id, index }));
            }
        }
        Some(sorted(partitions))
    }
}
