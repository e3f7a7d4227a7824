//! Topics and groups under kafka_exporter's names and labels, so that its dashboards and alerts work unchanged.

use std::fmt;

use millrun_engine::Status;
use prometheus_client::metrics::MetricType;

use super::Scrape;
use super::sheet::{About, Sheet};
use crate::http::lag::{Place, total};
use crate::kafka::NODE;

/// From a partition's status, which a damaged one does not have.
type OfPartition = fn(Option<&Status>) -> Option<u64>;

const PARTITIONS: [(About, OfPartition); 7] = [
    (("kafka_topic_partition_current_offset", "The offset after the last record"), |log| Some(log?.bounds.end)),
    (("kafka_topic_partition_oldest_offset", "The first offset"), |log| Some(log?.bounds.start)),
    (("kafka_topic_partition_leader", "The id of the one broker"), |log| log.map(|_| NODE.0 as u64)),
    (("kafka_topic_partition_leader_is_preferred", "1 unless it is damaged"), |log| Some(log.is_some().into())),
    (("kafka_topic_partition_replicas", "Always 1"), |_| Some(1)),
    (("kafka_topic_partition_in_sync_replica", "1 unless it is damaged"), |log| Some(log.is_some().into())),
    (("kafka_topic_partition_under_replicated_partition", "1 if it is damaged"), |log| Some(log.is_none().into())),
];

type OfPlace = fn(&Place) -> Option<u64>;

/// For each partition, and for their sum.
const PLACES: [(About, About, OfPlace); 2] = [
    (
        ("kafka_consumergroup_current_offset", "The committed offset, or -1"),
        ("kafka_consumergroup_current_offset_sum", "The committed offsets of a topic's partitions"),
        |place| place.committed,
    ),
    (
        ("kafka_consumergroup_lag", "Offsets between the commit and the end, or -1 without a commit"),
        ("kafka_consumergroup_lag_sum", "The lag in all of a topic's partitions"),
        Place::lag,
    ),
];

impl Scrape {
    pub(super) fn write_kafka_exporters(&self, sheet: &mut Sheet) -> fmt::Result {
        let address = self.site.broker.settings.advertise.clone().unwrap_or(self.site.addresses.kafka.into());
        let labels = [("address", address.to_string()), ("id", NODE.0.to_string())];
        sheet.gauge(("kafka_brokers", "Always 1"), 1)?;
        sheet.gauges(("kafka_broker_info", "The broker's address and id"), [(labels, 1)])?;
        let counts = self.catalog.topics().map(|topic| ([("topic", &*topic.name)], topic.logs.len()));
        sheet.gauges(("kafka_topic_partitions", "A topic's partitions"), counts)?;
        for (about, value) in PARTITIONS {
            let samples = self.catalog.topics().flat_map(|topic| {
                topic.logs.iter().zip(0..).filter_map(|(log, index): (_, i32)| {
                    Some((([("partition", index)], [("topic", &*topic.name)]), value(self.logs.get(log))?))
                })
            });
            sheet.gauges(about, samples)?;
        }
        self.write_groups(sheet)
    }

    fn write_groups(&self, sheet: &mut Sheet) -> fmt::Result {
        let members = self.groups.iter().map(|it| ([("consumergroup", it.name())], it.group.members.len()));
        sheet.gauges(("kafka_consumergroup_members", "A group's members"), members)?;
        let topics = self.groups.iter().flat_map(|standing| {
            let topics = standing.topics.iter();
            topics.map(|(topic, places)| ([("consumergroup", standing.name()), ("topic", &**topic)], places))
        });
        let read = topics.filter(|(_, places)| places.values().any(|place| place.committed.is_some()));
        for (about_each, about_sum, value) in PLACES {
            let each = read.clone().flat_map(|(labels, places)| {
                let count = self.catalog.topic(labels[1].1).map_or(0, |topic| topic.logs.len() as i32);
                let signed = move |index| places.get(&index).and_then(value).map_or(-1, |value| value as i64);
                (0..count).map(move |index| ((labels, [("partition", index)]), signed(index)))
            });
            sheet.gauges(about_each, each)?;
            // promtool refuses a gauge whose name ends in `_sum`. Queries do not look at the type.
            let sums =
                read.clone().filter_map(|(labels, places)| Some((labels, total(places.values().map(value))? as f64)));
            sheet.family(MetricType::Unknown, about_sum, sums)?;
        }
        Ok(())
    }
}
