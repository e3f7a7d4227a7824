//! `/metrics`, in Prometheus's text format. Nothing is kept for it: the shards are asked at each scrape.

mod kafka;
mod own;
mod sheet;

use std::fmt;
use std::sync::Arc;

use axum::Extension;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use millrun_engine::Stopped;
use millrun_engine::access::Caller;
use millrun_engine::catalog::Catalog;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, prometheus_text};
use prometheus_client::registry::Registry;

use self::sheet::Sheet;
use super::figures::{Inspected, Statuses};
use super::groups::{Standing, standings};
use super::lag::feeds;
use super::report::Lag;
use super::{Refusal, Site};

/// What the shards said.
struct Scrape {
    site: Arc<Site>,
    catalog: Arc<Catalog>,
    logs: Statuses,
    groups: Vec<Standing>,
    /// Without streams, which are among the topics.
    queues: Vec<Inspected>,
    feeds: Vec<Lag>,
}

impl fmt::Debug for Scrape {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Scrape").finish_non_exhaustive()
    }
}

impl Collector for Scrape {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        let sheet = &mut Sheet(encoder);
        self.write_own(sheet)?;
        self.write_kafka_exporters(sheet)
    }
}

pub(super) async fn show(
    State(site): State<Arc<Site>>,
    Extension(caller): Extension<Caller>,
) -> Result<impl IntoResponse, Refusal> {
    let turn = site.scrape_turn.clone().lock_owned().await;
    let (groups, catalog) = (standings(&site, &caller, site.groups().await?).await?, site.engine().catalog());
    let ((logs, queues), feeds) = (site.survey(&catalog).await?, feeds::rows(&site, &caller, false, |_| true).await?);
    let scrape = Scrape { site, catalog, logs, groups, queues, feeds };
    // A large broker has megabytes of this, and this thread also accepts connections.
    let writing = tokio::task::spawn_blocking(move || {
        let (mut registry, mut text, _turn) = (Registry::default(), String::new(), turn);
        registry.register_collector(Box::new(scrape));
        prometheus_text::encode(&mut text, &registry).expect("encoding into memory cannot fail");
        text
    });
    Ok(([(CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], writing.await.map_err(|_| Stopped)?))
}
