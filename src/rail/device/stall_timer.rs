//! For how long a GPU has had work of ours and ended none.

use std::time::{Duration, Instant};

use crate::sys::logging;

/// A GPU's copy has no descriptor to sleep on, and is usually over within this.
const USUAL: Duration = Duration::from_millis(2);

#[derive(Default)]
pub(crate) struct StallTimer {
    since: Option<Instant>,
    has_warned: bool,
}

impl StallTimer {
    pub fn go_on(&mut self, now: Instant, timeout: Duration) {
        if now - *self.since.get_or_insert(now) >= timeout
            && !std::mem::replace(&mut self.has_warned, true)
        {
            logging::warn!(
                "a GPU has finished no copy for {timeout:?}; a copy cannot be stopped, so its \
                 transfer, and whatever releases that or its memory, waits for the GPU"
            );
        }
    }

    pub fn is_short(&self, now: Instant) -> bool {
        self.since.is_none_or(|since| now - since < USUAL)
    }
}
