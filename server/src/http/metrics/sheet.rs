//! Writes families of metrics whose values are already known.

use std::fmt;

use millrun_engine::latency::Latencies;
use prometheus_client::encoding::{DescriptorEncoder, EncodeGaugeValue, EncodeLabelSet, NoLabelSet};
use prometheus_client::metrics::MetricType;

/// A metric's name and its help.
pub type About = (&'static str, &'static str);

pub const NO_LABELS: [(&str, &str); 0] = [];

pub struct Sheet<'a>(pub DescriptorEncoder<'a>);

impl Sheet<'_> {
    /// A counter's name gets `_total` added.
    pub fn family<L: EncodeLabelSet>(
        &mut self,
        kind: MetricType,
        (name, help): About,
        samples: impl IntoIterator<Item = (L, impl EncodeGaugeValue)>,
    ) -> fmt::Result {
        let mut family = self.0.encode_descriptor(name, help, None, kind)?;
        // In this format a sample of any kind but a histogram is written alike.
        samples.into_iter().try_for_each(|(labels, value)| family.encode_family(&labels)?.encode_gauge(&value))
    }

    pub fn gauges<L: EncodeLabelSet>(
        &mut self,
        about: About,
        samples: impl IntoIterator<Item = (L, impl EncodeGaugeValue)>,
    ) -> fmt::Result {
        self.family(MetricType::Gauge, about, samples)
    }

    pub fn gauge(&mut self, about: About, value: impl EncodeGaugeValue) -> fmt::Result {
        self.gauges(about, [(NO_LABELS, value)])
    }

    pub fn histograms<L: EncodeLabelSet>(
        &mut self,
        (name, help): About,
        samples: impl IntoIterator<Item = (L, Latencies)>,
    ) -> fmt::Result {
        let mut family = self.0.encode_descriptor(name, help, None, MetricType::Histogram)?;
        samples.into_iter().try_for_each(|(labels, times)| {
            let (buckets, mut sample) = (Vec::from_iter(times.buckets()), family.encode_family(&labels)?);
            sample.encode_histogram::<NoLabelSet>(times.total_seconds(), times.count(), &buckets, None)
        })
    }
}
