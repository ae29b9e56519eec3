//! Detects that a rail has not been polled for a while, as when its process was suspended.
//!
//! An initiator waits 100 ms for a write that it has cancelled, and then reports it ended. The
//! target must not carry that write out when it resumes.

use std::time::Duration;

use crate::sys::time::Nanos;

/// The engine's own clock skips suspensions, so this reads the cheapest system clock.
pub(super) struct PollGap {
    shortest: Nanos,
    last_poll: Nanos,
}

impl PollGap {
    pub fn of_at_least(shortest: Duration) -> Self {
        Self { shortest: shortest.into(), last_poll: Nanos::coarse() }
    }

    /// Whether at least `shortest` has passed since the last call.
    #[inline]
    pub fn has_ended(&mut self) -> bool {
        let now = Nanos::coarse();
        now - std::mem::replace(&mut self.last_poll, now) >= self.shortest
    }
}
