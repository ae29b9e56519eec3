//! The names, numbers and phrases that all of `top`'s views share.

use bytesize::ByteSize;
use slingrail::diagnostics::{EngineStatus, PeerStatus, RailStatus, WeightsStatus};
use slingrail::topology::text::is_printable;

pub const NO_ENGINE: &str = "No engine of this user runs in this network namespace.";
pub const NO_ANSWER: &str = "does not answer: it is suspended or stuck";

const NAME_WIDTH: usize = 40;
const MOST_SOURCES: usize = 4;

/// Anyone can name an engine, so a name is escaped before it reaches the terminal.
pub fn escaped(name: &str) -> String {
    let visible =
        |it: char| if is_printable(it) { it.into() } else { it.escape_debug().to_string() };
    let mut text: String = name.chars().take(NAME_WIDTH).map(visible).collect();
    text.extend(name.chars().nth(NAME_WIDTH).map(|_| '…'));
    text
}

/// Leaves out the middle of a text that is too long, since names tend to differ at their ends.
pub fn fitted(text: &str, width: usize) -> String {
    let letters: Vec<_> = text.chars().collect();
    if letters.len() <= width {
        return text.into();
    }
    let (head, tail) = (width / 2, width.saturating_sub(1) / 2);
    letters[..head].iter().chain(&['…']).chain(&letters[letters.len() - tail..]).collect()
}

pub fn size(bytes: u64) -> String {
    ByteSize(bytes).display().si().to_string()
}

/// A number in five characters at most, such as `23.4G`.
pub fn short(number: u64) -> String {
    let mut scaled = number as f64;
    for prefix in ['k', 'M', 'G', 'T', 'P', 'E'].into_iter().filter(|_| number >= 1000) {
        scaled /= 1000.0;
        if scaled < 999.5 {
            return format!("{scaled:.*}{prefix}", usize::from(scaled < 99.95));
        }
    }
    number.to_string()
}

pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub fn process(engine: &EngineStatus) -> String {
    let EngineStatus { host, rank, uid, pid, process, .. } = engine;
    let name = if process.is_empty() { String::new() } else { format!(" ({})", escaped(process)) };
    let rank = rank.map(|rank| format!(", rank {rank}")).unwrap_or_default();
    format!("process {pid}{name} of user {uid} on {}{rank}", escaped(host))
}

pub fn rail_state(rail: &RailStatus) -> &'static str {
    match (rail.is_up, rail.failed_peers) {
        (false, _) => "down",
        (true, 0) => "up",
        (true, _) => "fails",
    }
}

pub fn peer_state(peer: &PeerStatus) -> &'static str {
    peer.is_up.map_or("idle", |is_up| if is_up { "up" } else { "down" })
}

pub fn notifications(engine: &EngineStatus) -> String {
    let notes = engine.notifications;
    format!(
        "notifications: {} received, {} waiting, {} dropped",
        notes.received, notes.waiting, notes.dropped
    )
}

/// What the engine knows of the transfers that others start.
pub fn as_target(engine: &EngineStatus) -> String {
    let total = |pick: fn(&RailStatus) -> u64| {
        size(engine.rails.iter().map(pick).fold(0, u64::saturating_add))
    };
    format!(
        "as a target: {}; {} read, {} written, besides direct RMA",
        counted(engine.initiators, "initiator"),
        total(|rail| rail.served.read_bytes),
        total(|rail| rail.served.written_bytes),
    )
}

pub fn weights(weights: &WeightsStatus) -> String {
    let WeightsStatus { name, rank, version, lag, arriving, sources, followers, .. } = weights;
    let role = rank.map_or("subscriber".into(), |rank| format!("publisher {rank}"));
    let mut parts = vec![version.map_or("no version".into(), |it| format!("version {it}"))];
    parts.extend(lag.map(|lag| format!("lag {lag}")));
    parts.extend(arriving.map(|it| {
        format!(
            "pulling version {} ({}%)",
            it.version,
            it.verified_chunks.saturating_mul(100) / it.chunks.max(1)
        )
    }));
    parts.extend((*followers > 0).then(|| format!("serving {followers}")));
    let [delivered, sent] = [weights.counters.bytes_delivered, weights.counters.bytes_sent];
    parts.extend((delivered > sent).then(|| format!("{}B as {}B", short(delivered), short(sent))));
    let mut text = format!("{role} of {}: {}", escaped(name), parts.join(", "));
    if !sources.is_empty() {
        let shown: Vec<_> = sources.iter().take(MOST_SOURCES).map(|it| escaped(it)).collect();
        text += &format!("; from {}", shown.join(", "));
        text.extend(
            sources
                .get(MOST_SOURCES)
                .map(|_| format!(" and {} more", sources.len() - MOST_SOURCES)),
        );
    }
    text
}

#[test]
fn numbers_and_names_keep_to_their_width() {
    let numbers = [0, 999, 1000, 99_949, 99_950, 999_499, 999_500, 23_400_000_000, u64::MAX];
    let texts = ["0", "999", "1.0k", "99.9k", "100k", "999k", "1.0M", "23.4G", "18.4E"];
    assert_eq!(numbers.map(short), texts);
    assert_eq!(
        [0, 1, 6, 13].map(|it| fitted("vllm wörker 7", it)),
        ["…", "…", "vll… 7", "vllm wörker 7"]
    );
}

#[test]
fn a_name_keeps_its_joiners_and_accents_but_no_control_character() {
    let ordinary = "می\u{200c}خواهم-e\u{301}";
    assert_eq!(escaped(ordinary), ordinary);
    assert_eq!(escaped("a\r\u{202e}"), r"a\r\u{202e}");
}
