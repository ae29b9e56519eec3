//! Time as deadlines count it.

use std::time::{Duration, Instant};

/// The clock for deadlines. A long gap between ticks counts only in part, so that a suspended or
/// busy application does not time out its peers.
#[derive(Clone, Copy)]
pub(crate) struct Clock {
    pub now: Instant,
    /// How long a transfer may go without progress.
    pub timeout: Duration,
    longest_step: Duration,
    last_tick: Instant,
}

impl Clock {
    pub fn new(now: Instant, timeout: Duration) -> Self {
        let longest_step = (timeout / 10).max(Duration::from_millis(20));
        Self { now, timeout, longest_step, last_tick: now }
    }

    /// The real time of the last tick.
    #[inline]
    pub fn real(&self) -> Instant {
        self.last_tick
    }

    #[inline]
    pub fn tick(&mut self, real: Instant) {
        if real > self.last_tick {
            self.now += (real - self.last_tick).min(self.longest_step);
            self.last_tick = real;
        }
    }
}
