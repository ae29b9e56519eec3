//! The monotonic clock as one word, for paths on which the arithmetic of an `Instant` would show.

use std::ops::{Add, Sub};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// A time or a length of time, in nanoseconds. A difference is never less than zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Nanos(pub u64);

impl Nanos {
    #[inline]
    pub fn now() -> Self {
        Self::read(ClockId::Monotonic)
    }

    /// Cheaper to read, and behind by up to a few milliseconds.
    #[inline]
    pub fn coarse() -> Self {
        Self::read(ClockId::MonotonicCoarse)
    }

    #[inline]
    fn read(clock: ClockId) -> Self {
        let time = clock_gettime(clock);
        Self(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
    }

    pub const fn from_micros(micros: u64) -> Self {
        Self(micros * 1000)
    }
}

impl From<Duration> for Nanos {
    #[inline]
    fn from(length: Duration) -> Self {
        Self(
            length
                .as_secs()
                .saturating_mul(1_000_000_000)
                .saturating_add(length.subsec_nanos().into()),
        )
    }
}

impl From<Nanos> for Duration {
    #[inline]
    fn from(length: Nanos) -> Self {
        Self::from_nanos(length.0)
    }
}

impl Add for Nanos {
    type Output = Self;

    #[inline]
    fn add(self, length: Self) -> Self {
        Self(self.0.saturating_add(length.0))
    }
}

impl Sub for Nanos {
    type Output = Self;

    #[inline]
    fn sub(self, earlier: Self) -> Self {
        Self(self.0.saturating_sub(earlier.0))
    }
}

/// What the scheduler has counted for a thread.
#[derive(Clone, Copy)]
pub(crate) struct ThreadUsage {
    cpu_time: Duration,
    voluntary_switches: libc::c_long,
}

impl ThreadUsage {
    /// The calling thread's. This takes two system calls.
    pub fn now() -> Self {
        // SAFETY: all zeros are a valid `rusage`, and the call writes only to that.
        let usage = unsafe {
            let mut usage = std::mem::zeroed();
            libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
            usage
        };
        let cpu_time = clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default();
        Self { cpu_time, voluntary_switches: usage.ru_nvcsw }
    }

    /// The CPU time since then, if the thread has wanted its CPU throughout: it has neither blocked
    /// nor been suspended.
    pub fn runnable_since(self) -> Option<Duration> {
        let now = Self::now();
        (now.voluntary_switches == self.voluntary_switches)
            .then(|| now.cpu_time.saturating_sub(self.cpu_time))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_that_has_slept_was_not_waiting_for_its_cpu() {
        // A page fault can block it too.
        assert!((0..100).any(|_| ThreadUsage::now().runnable_since().is_some()));
        let before = ThreadUsage::now();
        std::thread::sleep(Duration::from_millis(20));
        assert_eq!(before.runnable_since(), None);
    }
}
