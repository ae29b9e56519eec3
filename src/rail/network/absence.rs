//! Notices that a rail has not been read for a while, as when its process was suspended.
//!
//! An initiator waits 100 ms for a write that it has cancelled, and then reports it ended. The
//! target must not carry that write out when it comes back.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

pub(super) struct Absence {
    shortest: Duration,
    last_look: Duration,
}

/// The engine's own clock leaves a suspension out. This one is the cheapest to read.
fn now() -> Duration {
    clock_gettime(ClockId::MonotonicCoarse).try_into().unwrap_or_default()
}

impl Absence {
    pub fn of_at_least(shortest: Duration) -> Self {
        Self { shortest, last_look: now() }
    }

    /// Whether one lies between the last call and this one.
    #[inline]
    pub fn has_ended(&mut self) -> bool {
        let now = now();
        now.saturating_sub(std::mem::replace(&mut self.last_look, now)) >= self.shortest
    }
}
