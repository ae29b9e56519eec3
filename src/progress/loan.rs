//! Lends a worker to a caller that polls without pause.
//!
//! The caller then does the work itself while the worker's thread stays away, which spares a core and
//! every hand-over. Threads race on the two times freely: a lost update costs a nap, and nothing else.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::sys::time::Nanos;

/// Polls that are closer than this come from a caller that does nothing else.
const POLL_GAP: Nanos = Nanos::from_micros(50);
/// How long the thread leaves the worker to a caller that is in a turn.
const LONGEST_TURN: Nanos = Nanos::from_micros(2000);

#[derive(Default)]
#[repr(align(128))]
pub(super) struct Loan {
    last_poll: AtomicU64,
    until: AtomicU64,
}

impl Loan {
    /// Records a poll. Returns whether its caller gets a turn, after which it calls `renew`.
    #[inline]
    pub fn request(&self, now: Nanos, is_waiting: bool) -> bool {
        let is_granted = is_waiting || now - Nanos(self.last_poll.load(Relaxed)) < POLL_GAP;
        self.last_poll.store(now.0, Relaxed);
        if is_granted {
            self.until.store(now.0 + LONGEST_TURN.0, Relaxed);
        }
        is_granted
    }

    #[inline]
    pub fn renew(&self, now: Nanos) {
        self.last_poll.store(now.0, Relaxed);
        self.until.store(now.0 + POLL_GAP.0, Relaxed);
    }

    /// Ends the loan. Returns whether the thread may be napping on its account.
    pub fn end(&self, now: Nanos) -> bool {
        now < Nanos(self.until.swap(0, Relaxed)) + LONGEST_TURN
    }

    pub fn is_running(&self, now: Nanos) -> bool {
        now.0 < self.until.load(Relaxed)
    }
}
