//! The plugin's log, on stderr.

use std::sync::Mutex;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::dynamic_filter_fn;
use tracing_subscriber::layer::SubscriberExt;

use crate::sys::fork;
use crate::sys::sync::lock;

/// The process has one log, so the latest engine's setting holds for all.
static LEVEL: Mutex<LevelFilter> = Mutex::new(LevelFilter::WARN);

pub(super) fn start() {
    let _delay = fork::delay();
    let is_wanted =
        dynamic_filter_fn(|metadata, _| fork::delayed(|| *metadata.level() <= *lock(&LEVEL)));
    let log = tracing_subscriber::fmt()
        .with_ansi(false)
        .with_writer(std::io::stderr)
        .with_max_level(LevelFilter::TRACE);
    // The call fails only if `start` has run before.
    let _ = tracing::subscriber::set_global_default(
        log.log_internal_errors(false).finish().with(is_wanted),
    );
}

pub(super) fn set_level(level: LevelFilter) {
    fork::delayed(|| *lock(&LEVEL) = level);
}
