//! The metrics that have Millrun's own names, and the usual ones of a process.

use std::fmt;

use millrun_engine::queue::Status;
use prometheus_client::metrics::MetricType::{self, Counter, Gauge};
use rustix::process::{Resource, getrlimit};

use super::Scrape;
use super::sheet::{About, NO_LABELS, Sheet};
use crate::census::{Protocol, Totals};
use crate::http::process::Process;
use crate::report::FeedState;

type Metric<T> = (MetricType, About, fn(&T) -> u64);

const LISTENERS: [Metric<Totals>; 4] = [
    (Gauge, ("millrun_connections", "Open connections"), |totals| totals.open),
    (Counter, ("millrun_connections_opened", "Connections accepted"), |totals| totals.opened),
    (Counter, ("millrun_received_bytes", "Bytes from clients, without TLS's own"), |totals| totals.received_bytes),
    (Counter, ("millrun_sent_bytes", "Bytes to clients, without TLS's own"), |totals| totals.sent_bytes),
];

const QUEUES: [Metric<Status>; 6] = [
    (Gauge, ("millrun_queue_messages_ready", "Messages that wait for a consumer"), |queue| queue.ready),
    (Gauge, ("millrun_queue_messages_unacknowledged", "Messages that consumers hold"), |queue| queue.unacknowledged),
    (Gauge, ("millrun_queue_message_bytes", "The bodies of both"), |queue| queue.bytes),
    (Gauge, ("millrun_queue_consumers", "A queue's consumers"), |queue| queue.consumers.into()),
    (Counter, ("millrun_queue_messages_entered", "Messages that a queue took"), |queue| queue.entered),
    (Counter, ("millrun_queue_messages_left", "Messages acknowledged, dropped or purged"), |queue| queue.left),
];

/// Each of a feed's lag and its state.
const FEEDS: [Metric<(u64, FeedState)>; 4] = [
    (Gauge, ("millrun_feed_lag", "Records that a feed has yet to route"), |(lag, _)| *lag),
    (Gauge, ("millrun_feed_paused", "1 while a feed is held up"), |(_, feed)| feed.paused.is_some().into()),
    (Counter, ("millrun_feed_unrouted", "Records that matched no queue"), |(_, feed)| feed.unrouted),
    (Counter, ("millrun_feed_missed", "Records deleted before the feed came to them"), |(_, feed)| feed.missed),
];

impl Scrape {
    pub(super) fn write_own(&self, sheet: &mut Sheet) -> fmt::Result {
        let build = [("version", env!("CARGO_PKG_VERSION")), ("io", self.site.engine().io())];
        sheet.gauges(("millrun_build_info", "The version, and how the disk is reached"), [(build, 1)])?;
        self.write_traffic(sheet)?;
        self.write_storage(sheet)?;
        self.write_process(sheet)?;
        for (kind, about, value) in QUEUES {
            let samples = self.queues.iter().filter_map(|(queue, status)| {
                Some(([("vhost", &*queue.vhost), ("queue", &*queue.name)], value(status.as_ref()?)))
            });
            sheet.family(kind, about, samples)?;
        }
        for (kind, about, value) in FEEDS {
            let samples = self.feeds.iter().filter_map(|row| {
                let feed = row.feed.as_ref()?;
                let labels = [("vhost", &*feed.vhost), ("exchange", &*row.name), ("topic", &*row.source)];
                Some((labels, value(&(row.backlog.lag.unwrap_or(0), feed.clone()))))
            });
            sheet.family(kind, about, samples)?;
        }
        Ok(())
    }

    fn write_traffic(&self, sheet: &mut Sheet) -> fmt::Result {
        let census = &self.site.broker.census;
        let totals = Protocol::ALL.map(|protocol| ([("protocol", protocol.name())], census.totals(protocol)));
        for (kind, about, value) in LISTENERS {
            sheet.family(kind, about, totals.map(|(labels, totals)| (labels, value(&totals))))?;
        }
        let requests = census.request_latencies().into_iter().filter(|(_, times)| times.count() > 0);
        sheet.histograms(
            ("millrun_kafka_request_duration_seconds", "From reading a request until its answer is ready"),
            requests.map(|(key, times)| ([("api", format!("{key:?}"))], times)),
        )?;
        sheet.histograms(
            ("millrun_amqp_publish_duration_seconds", "From one read's messages until they can be confirmed"),
            [(NO_LABELS, census.publication_latencies())],
        )
    }

    fn write_storage(&self, sheet: &mut Sheet) -> fmt::Result {
        let (engine, usage) = (self.site.engine(), self.site.engine().usage());
        sheet.histograms(
            ("millrun_commit_duration_seconds", "From the start of a group commit until it is durable"),
            engine.commit_latencies().into_iter().enumerate().map(|(shard, times)| ([("shard", shard)], times)),
        )?;
        sheet.gauge(("millrun_disk_used_bytes", "The size of the data directory"), usage.used_bytes)?;
        sheet.gauge(("millrun_disk_free_bytes", "What is free on its file system"), usage.free_bytes)?;
        sheet.gauge(("millrun_disk_full", "1 while producers are refused or held back"), u64::from(usage.is_full))?;
        if let Some(limit) = engine.settings().disk_bytes {
            sheet.gauge(("millrun_disk_limit_bytes", "The setting --disk"), limit)?;
        }
        let down = self.queues.iter().filter(|(_, status)| status.is_none()).count();
        sheet.gauge(("millrun_queues_down", "Queues that cannot be read"), down)?;
        let sizes = self.catalog.topics().map(|topic| {
            let logs = topic.logs.iter().filter_map(|log| self.logs.get(log));
            ([("topic", &*topic.name)], logs.map(|log| log.size_bytes).sum::<u64>())
        });
        sheet.gauges(("millrun_topic_size_bytes", "The size of a topic's records"), sizes)
    }

    fn write_process(&self, sheet: &mut Sheet) -> fmt::Result {
        let broker = &self.site.broker;
        sheet.gauge(("millrun_memory_limit_bytes", "The setting --memory"), broker.engine.settings().memory_bytes)?;
        let pools = [("requests", &broker.requests), ("replies", &broker.replies)];
        let used = pools.map(|(pool, budget)| ([("pool", pool)], budget.used()));
        sheet.gauges(("millrun_buffer_used_bytes", "Memory that connections hold"), used)?;
        let limits = pools.map(|(pool, budget)| ([("pool", pool)], budget.limit()));
        sheet.gauges(("millrun_buffer_limit_bytes", "Past this, connections wait for memory"), limits)?;

        let started_seconds = self.site.started_ms as f64 / 1000.0;
        sheet.gauge(("process_start_time_seconds", "When the listeners opened"), started_seconds)?;
        if let Some(Process { cpu_seconds, resident_bytes }) = Process::read() {
            sheet.family(Counter, ("process_cpu_seconds", "User and system time"), [(NO_LABELS, cpu_seconds)])?;
            sheet.gauge(("process_resident_memory_bytes", "Resident memory, with mapped files"), resident_bytes)?;
        }
        if let (Ok(open), Some(limit)) = (std::fs::read_dir("/proc/self/fd"), getrlimit(Resource::Nofile).current) {
            sheet.gauge(("process_open_fds", "Open descriptors"), open.count())?;
            sheet.gauge(("process_max_fds", "The limit on them"), limit)?;
        }
        Ok(())
    }
}
