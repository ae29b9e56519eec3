//! The metrics' names, labels and values, which `prometheus-client` encodes.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;
use slingrail::Counters;
use slingrail::diagnostics::{
    EngineStatus, Latency, PeerStatus, RailStatus, TransferCounts, WeightsStatus,
};
use slingrail::topology::text::is_printable;

use super::bytes_by_path;
use crate::failure::Failure;

/// Every scraper takes this format, and node_exporter's textfile collector takes no other.
pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// An engine can claim any count, and the sum of a histogram's 256 or fewer must not overflow.
const MAX_BUCKET_COUNT: u64 = u64::MAX >> 8;

type Labels = Vec<(&'static str, String)>;

fn with(labels: &Labels, name: &'static str, value: impl ToString) -> Labels {
    let mut visible = String::new();
    for letter in value.to_string().chars() {
        // The format has no escape for other control characters, and the text is often read on a
        // terminal.
        match is_printable(letter) || letter == '\n' {
            true => visible.push(letter),
            false => visible.extend(letter.escape_unicode()),
        }
    }
    labels.iter().cloned().chain([(name, visible)]).collect()
}

#[derive(Debug)]
struct Family {
    help: &'static str,
    samples: BTreeMap<Labels, u64>,
}

/// The samples of one scrape.
#[derive(Debug, Default)]
struct Snapshot {
    families: BTreeMap<String, Family>,
    latencies: Vec<(Labels, Latency)>,
}

impl Snapshot {
    fn sample(&mut self, name: &str, help: &'static str, labels: &Labels) -> &mut u64 {
        let empty = Family { help, samples: BTreeMap::new() };
        let family = self.families.entry(name.into()).or_insert(empty);
        family.samples.entry(labels.clone()).or_default()
    }

    /// Samples with the same labels add up, as those of two peers with one name do.
    fn add(&mut self, name: &str, help: &'static str, labels: &Labels, value: u64) {
        let sample = self.sample(name, help, labels);
        *sample = sample.saturating_add(value);
    }

    fn add_transfers(&mut self, prefix: &str, labels: &Labels, counts: TransferCounts) {
        let TransferCounts { running, running_bytes, done, failed, cancelled, .. } = counts;
        for (outcome, count) in [("done", done), ("failed", failed), ("cancelled", cancelled)] {
            let (name, labels) =
                (format!("{prefix}transfers_total"), with(labels, "outcome", outcome));
            self.add(&name, "Transfers that have ended.", &labels, count);
        }
        for (name, help, count) in [
            ("running_transfers", "Transfers that have yet to end.", running),
            ("running_bytes", "The size of the running transfers.", running_bytes),
        ] {
            self.add(&format!("{prefix}{name}"), help, labels, count);
        }
    }

    fn add_counters(&mut self, prefix: &str, labels: &Labels, counters: &Counters) {
        for (path, bytes) in bytes_by_path(counters) {
            let labels = with(labels, "path", path);
            self.add(&format!("{prefix}bytes_total"), "Bytes delivered.", &labels, bytes);
        }
        let Counters { operations, retries, failovers, .. } = *counters;
        for (name, help, count) in [
            ("operations_total", "Operations that completed.", operations),
            ("retries_total", "Operations that had to go again.", retries),
            ("failovers_total", "Lanes that failed while another could take over.", failovers),
        ] {
            self.add(&format!("{prefix}{name}"), help, labels, count);
        }
    }

    fn add_weights(&mut self, labels: &Labels, weights: &WeightsStatus) {
        let WeightsStatus {
            name,
            number,
            rank,
            version,
            newest,
            lag,
            arriving,
            sources,
            followers,
            ..
        } = weights;
        let role = if rank.is_some() { "publisher" } else { "subscriber" };
        let labels = with(&with(&with(labels, "weights", name), "role", role), "member", number);
        let missing = arriving.map_or(0, |it| it.chunks.saturating_sub(it.verified_chunks));
        for (name, help, value) in [
            ("version", "The version that was last published, or that is held whole.", *version),
            ("newest_version", "The newest version that is known of.", *newest),
            ("lag", "By how much the last whole version's number is below the newest.", *lag),
            (
                "missing_chunks",
                "The chunks that the running pull still lacks.",
                Some(missing as u64),
            ),
            ("followers", "The subscribers that are reading from it.", Some(*followers as u64)),
        ] {
            value
                .into_iter()
                .for_each(|it| self.add(&format!("weights_{name}"), help, &labels, it));
        }
        let it = weights.counters;
        for (name, help, value) in [
            (
                "delivered",
                "The bytes of weights that pulls have brought up to date.",
                it.bytes_delivered,
            ),
            ("changes", "The delivered bytes that came as changes.", it.bytes_by_changes),
            ("compressed", "The delivered bytes that came compressed.", it.bytes_compressed),
            ("sent", "The bytes that were read for the delivered ones.", it.bytes_sent),
        ] {
            if rank.is_none() {
                self.add(&format!("weights_{name}_bytes_total"), help, &labels, value);
            }
        }
        for source in sources {
            let help = "An engine from which the subscriber reads, or last did.";
            self.add("weights_source", help, &with(&labels, "source", source), 1);
        }
    }

    fn add_rail(&mut self, labels: &Labels, rail: &RailStatus) {
        let labels = with(&with(labels, "rail", &rail.name), "provider", &rail.provider);
        self.add("rail_up", "Whether the NIC has a link.", &labels, rail.is_up.into());
        let help = "The peers that it has failed to reach, while another rail does.";
        self.add("rail_failed_peers", help, &labels, rail.failed_peers);
        self.add_counters("rail_", &labels, &rail.counters);
        let help = "Bytes of other engines' packed and staged transfers.";
        for (operation, bytes) in
            [("read", rail.served.read_bytes), ("write", rail.served.written_bytes)]
        {
            self.add(
                "rail_served_bytes_total",
                help,
                &with(&labels, "operation", operation),
                bytes,
            );
        }
    }

    fn add_peer(&mut self, labels: &Labels, peer: &PeerStatus) {
        let labels = with(labels, "peer", &peer.name);
        if let Some(is_up) = peer.is_up {
            // A peer that has restarted under its name is up, though its predecessor is still loaded.
            let help = "Whether the peer answered when it was last tried.";
            *self.sample("peer_up", help, &labels) |= u64::from(is_up);
        }
        self.add_counters("peer_", &labels, &peer.counters);
        self.add_transfers("peer_", &labels, peer.transfers);
    }

    fn add_engine(&mut self, engine: &EngineStatus) {
        let mut labels = with(&Labels::new(), "engine", &engine.name);
        labels.extend([("pid", engine.pid.to_string()), ("number", engine.number.to_string())]);
        labels = with(&with(&labels, "host", &engine.host), "uid", engine.uid);
        labels.extend(engine.rank.map(|rank| ("rank", rank.to_string())));
        self.add("engine_up", "Whether the engine answered.", &labels, engine.is_answering.into());
        // A process can rename itself, which must not start all its series anew.
        let with_process = with(&labels, "process", &engine.process);
        self.add("engine_info", "The name of the engine's process.", &with_process, 1);
        if !engine.is_answering {
            return;
        }
        self.add_transfers("", &labels, engine.transfers);
        self.latencies.push((labels.clone(), engine.latency.clone()));
        let notes = engine.notifications;
        for (name, help, count) in [
            ("received_total", "Notifications that have arrived.", notes.received),
            ("dropped_total", "Notifications that made room for later ones.", notes.dropped),
            ("waiting", "Notifications that have yet to be collected.", notes.waiting),
        ] {
            self.add(&format!("notifications_{name}"), help, &labels, count);
        }
        engine.weights.iter().for_each(|weights| self.add_weights(&labels, weights));
        let help = "The engines that are connected to read, write or notify.";
        self.add("initiators", help, &labels, engine.initiators);
        let help = "Peers that ended or fell silent while there was work for them.";
        self.add("lost_peers_total", help, &labels, engine.lost_peers);
        engine.rails.iter().for_each(|rail| self.add_rail(&labels, rail));
        engine.peers.iter().for_each(|peer| self.add_peer(&labels, peer));
    }
}

/// Each bucket's limit in seconds, from 4 µs to 69 s and then infinity, with its non-cumulative
/// count.
fn buckets(latency: &Latency) -> Vec<(f64, u64)> {
    let count = |after, limit| -> u64 {
        let inside = latency.buckets().filter(|&(end, _)| after < end && end <= limit);
        inside.map(|(_, count)| count.min(MAX_BUCKET_COUNT)).sum()
    };
    let (mut buckets, mut after) = (Vec::new(), Duration::ZERO);
    for limit in (12..=36).map(|power| Duration::from_nanos(1 << power)) {
        buckets.push((limit.as_secs_f64(), count(after, limit)));
        after = limit;
    }
    buckets.push((f64::INFINITY, count(after, Duration::MAX)));
    buckets
}

impl Collector for Snapshot {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for (name, Family { help, samples }) in &self.families {
            let is_counter = name.ends_with("_total");
            let kind = if is_counter { MetricType::Counter } else { MetricType::Gauge };
            let mut family = encoder.encode_descriptor(name, help, None, kind)?;
            for (labels, value) in samples {
                // Unlike OpenMetrics, this format gives a counter's samples no further suffix.
                family.encode_family(labels)?.encode_gauge(value)?;
            }
        }
        if self.latencies.is_empty() {
            return Ok(());
        }
        let name = "transfer_duration_seconds";
        let help = "From posting a transfer until its last byte was delivered.";
        let mut family = encoder.encode_descriptor(name, help, None, MetricType::Histogram)?;
        self.latencies.iter().try_for_each(|(labels, latency)| {
            let (sum, buckets) = (latency.seconds(), buckets(latency));
            let count = buckets.iter().map(|(_, count)| count).sum();
            family.encode_family(labels)?.encode_histogram::<NoLabelSet>(sum, count, &buckets, None)
        })
    }
}

pub fn describe(engines: &[EngineStatus]) -> Result<String, Failure> {
    let mut snapshot = Snapshot::default();
    snapshot.add("engines", "The engines that were found.", &Labels::new(), engines.len() as u64);
    engines.iter().for_each(|engine| snapshot.add_engine(engine));
    let (mut registry, mut text) = (Registry::with_prefix("slingrail"), String::new());
    registry.register_collector(Box::new(snapshot));
    match text::encode_registry(&mut text, &registry) {
        Ok(()) => Ok(text),
        Err(_) => Err(Failure::Failed("cannot encode the metrics; please report this".into())),
    }
}
