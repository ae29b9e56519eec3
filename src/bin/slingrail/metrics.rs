//! `slingrail metrics`: the running engines, in Prometheus's text format.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use slingrail::Counters;
use slingrail::diagnostics::{EngineStatus, TransferCounts, running_engines};
use tiny_http::{Header, Response, Server};

use crate::failure::Failure;
use crate::output::Output;

const AFTER_HELP: &str = "\
It covers this user's engines in this network namespace, those inside other programs included.

Examples:
  slingrail metrics
  slingrail metrics --listen 127.0.0.1:9464

Exit codes:
  0  Success, also if no engine runs
  1  The engines cannot be listed, or the address cannot be served
  2  A bad argument";

const CONTENT_TYPE: &str = "Content-Type: text/plain; version=0.0.4; charset=utf-8";

/// Print or serve the running engines' counters for Prometheus
#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct MetricsOptions {
    /// Serve /metrics over HTTP at this IP address and port, to anyone who can reach it
    #[arg(long, value_name = "ADDRESS")]
    listen: Option<SocketAddr>,
}

pub fn run(options: &MetricsOptions, output: &Output) -> Result<(), Failure> {
    let Some(address) = options.listen else {
        let engines = running_engines()?;
        return output.report(&serde_json::json!({ "engines": engines }), |_| describe(&engines));
    };
    let server = Server::http(address).map_err(|error| {
        Failure::Failed(format!(
            "cannot listen at {address}: {error}; give --listen another address"
        ))
    })?;
    output.note(format!("serving http://{}/metrics", server.server_addr()));
    for request in server.incoming_requests() {
        let (status, text) = match request.url().split('?').next() {
            Some("/metrics") => running_engines()
                .map_or_else(|error| (500, error.to_string()), |engines| (200, describe(&engines))),
            _ => (404, "The metrics are at /metrics.\n".into()),
        };
        let mut response = Response::from_string(text).with_status_code(status);
        CONTENT_TYPE.parse::<Header>().into_iter().for_each(|header| response.add_header(header));
        // A scraper that has left will ask again.
        let _ = request.respond(response);
    }
    Err(Failure::Failed(format!("cannot accept at {address} any more; check `ulimit -n`")))
}

pub fn bytes_by_path(counters: &Counters) -> [(&'static str, u64); 4] {
    let Counters { bytes, packed_bytes, staged_bytes, mapped_bytes, .. } = *counters;
    let direct = bytes.saturating_sub(packed_bytes + staged_bytes + mapped_bytes);
    [
        ("direct", direct),
        ("mapped", mapped_bytes),
        ("packed", packed_bytes),
        ("staged", staged_bytes),
    ]
}

fn label(name: &str, value: impl ToString) -> String {
    let escape = |letter: char| match letter {
        '\\' | '"' => format!("\\{letter}"),
        '\n' => "\\n".into(),
        // The format has no escape for these, and the text is often read on a terminal.
        _ if letter.is_control() => format!("\\{}", letter.escape_unicode()),
        _ => letter.into(),
    };
    format!("{name}=\"{}\"", value.to_string().chars().map(escape).collect::<String>())
}

/// By name: its type and help, and its samples by their place, suffix and labels.
#[derive(Default)]
struct Families(BTreeMap<String, (&'static str, &'static str, Samples)>);

type Samples = BTreeMap<(usize, String), f64>;

impl Families {
    /// Samples with the same labels add up, as those of two peers with one name do.
    fn add(&mut self, name: &str, help: &'static str, labels: &str, value: u64) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let (.., samples) = self.0.entry(name.into()).or_insert((kind, help, BTreeMap::new()));
        *samples.entry((0, format!("{{{labels}}}"))).or_default() += value as f64;
    }

    fn add_transfers(&mut self, prefix: &str, labels: &str, counts: TransferCounts) {
        let TransferCounts { running, running_bytes, done, failed, cancelled, .. } = counts;
        for (outcome, count) in [("done", done), ("failed", failed), ("cancelled", cancelled)] {
            let labels = format!("{labels},{}", label("outcome", outcome));
            self.add(
                &format!("{prefix}transfers_total"),
                "Transfers that have ended.",
                &labels,
                count,
            );
        }
        self.add(
            &format!("{prefix}running_transfers"),
            "Transfers that have yet to end.",
            labels,
            running,
        );
        self.add(
            &format!("{prefix}running_bytes"),
            "The size of the running transfers.",
            labels,
            running_bytes,
        );
    }

    fn add_counters(&mut self, prefix: &str, labels: &str, counters: &Counters) {
        for (path, bytes) in bytes_by_path(counters) {
            let labels = format!("{labels},{}", label("path", path));
            self.add(&format!("{prefix}bytes_total"), "Bytes delivered.", &labels, bytes);
        }
        for (name, help, count) in [
            ("operations_total", "Operations that completed.", counters.operations),
            ("retries_total", "Operations that had to go again.", counters.retries),
            (
                "failovers_total",
                "Lanes that failed while another could take over.",
                counters.failovers,
            ),
        ] {
            self.add(&format!("{prefix}{name}"), help, labels, count);
        }
    }

    fn add_latency(&mut self, labels: &str, engine: &EngineStatus) {
        let help = "From posting a transfer until its last byte was delivered.";
        let family = self.0.entry("transfer_duration_seconds".into());
        let (.., samples) = family.or_insert(("histogram", help, BTreeMap::new()));
        let within = |limit| -> u64 {
            engine.latency.buckets().filter(|(end, _)| *end <= limit).map(|(_, count)| count).sum()
        };
        let mut push = |sample: String, value| samples.insert((samples.len(), sample), value);
        // From 4 µs to 69 s.
        for limit in (12..=36).map(|power| Duration::from_nanos(1 << power)) {
            push(
                format!("_bucket{{{labels},le=\"{}\"}}", limit.as_secs_f64()),
                within(limit) as f64,
            );
        }
        let all = within(Duration::MAX) as f64;
        push(format!("_bucket{{{labels},le=\"+Inf\"}}"), all);
        push(format!("_sum{{{labels}}}"), engine.latency.seconds());
        push(format!("_count{{{labels}}}"), all);
    }

    fn add_engine(&mut self, engine: &EngineStatus) {
        let identity = [
            label("engine", &engine.name),
            label("pid", engine.pid),
            label("number", engine.number),
        ];
        let (labels, notes) = (&identity.join(","), engine.notifications);
        self.add("engine_up", "Whether the engine answered.", labels, engine.is_answering.into());
        if !engine.is_answering {
            return;
        }
        self.add_transfers("", labels, engine.transfers);
        self.add_latency(labels, engine);
        for (name, help, count) in [
            ("notifications_received_total", "Notifications that have arrived.", notes.received),
            (
                "notifications_dropped_total",
                "Notifications that made room for later ones.",
                notes.dropped,
            ),
            (
                "notifications_waiting",
                "Notifications that have yet to be collected.",
                notes.waiting,
            ),
        ] {
            self.add(name, help, labels, count);
        }
        for rail in &engine.rails {
            let labels = format!(
                "{labels},{},{}",
                label("rail", &rail.name),
                label("provider", &rail.provider)
            );
            self.add_counters("rail_", &labels, &rail.counters);
        }
        for peer in &engine.peers {
            let labels = format!("{labels},{}", label("peer", &peer.name));
            self.add_counters("peer_", &labels, &peer.counters);
            self.add_transfers("peer_", &labels, peer.transfers);
        }
    }
}

fn describe(engines: &[EngineStatus]) -> String {
    let mut families = Families::default();
    families.add("engines", "The engines that were found.", "", engines.len() as u64);
    engines.iter().for_each(|engine| families.add_engine(engine));
    let mut text = String::new();
    for (name, (kind, help, samples)) in families.0 {
        text += &format!("# HELP slingrail_{name} {help}\n# TYPE slingrail_{name} {kind}\n");
        for ((_, sample), value) in samples {
            text += &format!("slingrail_{name}{} {value}\n", sample.trim_start_matches("{}"));
        }
    }
    text
}
