//! Lends a worker to a caller that polls without pause.
//!
//! The caller then does the work itself while the worker's thread stays away, which spares a core and
//! every hand-over. Threads race on the two times freely: a lost update costs a nap, and nothing else.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// Polls that are closer than this, in nanoseconds, come from a caller that does nothing else.
const POLL_GAP: u64 = 50_000;
/// How long the thread leaves the worker to a caller that is in a turn.
const LONGEST_TURN: u64 = 2_000_000;

/// A time, in nanoseconds since the engine was opened.
#[derive(Clone, Copy)]
pub(super) struct Stamp(u64);

impl Stamp {
    #[inline]
    pub fn new(born: Instant, now: Instant) -> Self {
        Self(now.saturating_duration_since(born).as_nanos() as u64)
    }

    #[inline]
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

#[derive(Default)]
#[repr(align(128))]
pub(super) struct Loan {
    last_poll: AtomicU64,
    until: AtomicU64,
}

impl Loan {
    /// Records a poll. Returns whether its caller gets a turn, after which it calls `renew`.
    #[inline]
    pub fn request(&self, now: Stamp, is_waiting: bool) -> bool {
        let is_granted =
            is_waiting || now.0.saturating_sub(self.last_poll.load(Relaxed)) < POLL_GAP;
        self.last_poll.store(now.0, Relaxed);
        if is_granted {
            self.until.store(now.0 + LONGEST_TURN, Relaxed);
        }
        is_granted
    }

    #[inline]
    pub fn renew(&self, now: Stamp) {
        self.last_poll.store(now.0, Relaxed);
        self.until.store(now.0 + POLL_GAP, Relaxed);
    }

    /// Ends the loan. Returns whether the thread may be napping on its account.
    pub fn end(&self, now: Stamp) -> bool {
        now.0 < self.until.swap(0, Relaxed).saturating_add(LONGEST_TURN)
    }

    pub fn is_running(&self, now: Stamp) -> bool {
        now.0 < self.until.load(Relaxed)
    }
}
