//! Time as deadlines count it.

use std::time::{Duration, Instant};

use crate::sys::time::Nanos;

/// The clock for deadlines. A long gap between ticks counts only in part, so that a suspended or
/// busy application does not time out its peers.
#[derive(Clone, Copy)]
pub(crate) struct Clock {
    pub now: Instant,
    /// How long a transfer may go without progress.
    pub timeout: Duration,
    /// The real time of the last tick.
    pub real: Nanos,
    longest_step: Duration,
    /// The real time up to which `now` has been advanced.
    counted: Nanos,
}

impl Clock {
    /// Well below a rail's shortest deadline.
    const RESOLUTION: Nanos = Nanos::from_micros(50);

    pub fn new(now: Instant, real: Nanos, timeout: Duration) -> Self {
        let longest_step = (timeout / 10).max(Duration::from_millis(20));
        Self { now, timeout, real, longest_step, counted: real }
    }

    #[inline(never)]
    pub fn tick(&mut self, real: Nanos) {
        self.real = self.real.max(real);
        self.now += Duration::from(self.real - self.counted).min(self.longest_step);
        self.counted = self.real;
    }

    /// As `tick`, but `now` advances only in steps, which is cheaper.
    #[inline]
    pub fn tick_roughly(&mut self, real: Nanos) {
        match real - self.counted >= Self::RESOLUTION {
            true => self.tick(real),
            false => self.real = real,
        }
    }
}
