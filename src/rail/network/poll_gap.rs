//! Detects that a rail has not been polled for a while, as when its process was suspended.
//!
//! An initiator waits 100 ms for a write that it has cancelled, and then reports it ended. The
//! target must not carry that write out when it resumes.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

pub(super) struct PollGap {
    shortest: Duration,
    last_poll: Duration,
}

/// The engine's own clock skips suspensions, so this reads the cheapest system clock.
fn now() -> Duration {
    clock_gettime(ClockId::MonotonicCoarse).try_into().unwrap_or_default()
}

impl PollGap {
    pub fn of_at_least(shortest: Duration) -> Self {
        Self { shortest, last_poll: now() }
    }

    /// Whether at least `shortest` has passed since the last call.
    #[inline]
    pub fn has_ended(&mut self) -> bool {
        let now = now();
        now.saturating_sub(std::mem::replace(&mut self.last_poll, now)) >= self.shortest
    }
}
