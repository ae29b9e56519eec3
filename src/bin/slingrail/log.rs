//! The library's log. Its warnings are kept for the command to report, each once. With the setting
//! `log` at `info` or beyond, everything also goes to stderr as it happens.

use std::fmt::Debug;
use std::sync::{Mutex, PoisonError};

use slingrail::Settings;
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

static WARNINGS: Mutex<Vec<String>> = Mutex::new(Vec::new());
const MAX_WARNINGS: usize = 100;

struct WarningCollector;

impl<S: Subscriber> Layer<S> for WarningCollector {
    fn on_event(&self, event: &Event, _: Context<S>) {
        if *event.metadata().level() > Level::WARN {
            return;
        }
        event.record(&mut |field: &Field, value: &dyn Debug| {
            let text = format!("{value:?}");
            let mut warnings = WARNINGS.lock().unwrap_or_else(PoisonError::into_inner);
            if field.name() == "message"
                && warnings.len() < MAX_WARNINGS
                && !warnings.contains(&text)
            {
                warnings.push(text);
            }
        });
    }
}

pub fn start() {
    // A bad setting is reported by the command that needs it.
    let level = Settings::default().with_environment().unwrap_or_default().log;
    let printer = tracing_subscriber::fmt::layer()
        .with_ansi(false)
        .with_writer(std::io::stderr)
        .log_internal_errors(false);
    let printer = (level > LevelFilter::WARN).then_some(printer);
    let log = tracing_subscriber::registry().with(WarningCollector).with(printer).with(level);
    let _ = tracing::subscriber::set_global_default(log);
}

/// The warnings so far.
pub fn warnings() -> Vec<String> {
    WARNINGS.lock().unwrap_or_else(PoisonError::into_inner).clone()
}
