//! Counts the users of something, so that its owner can wait for them without asking each worker.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::primitives::AtomicUsize;

const CLOSED: usize = 1 << (usize::BITS - 1);

#[derive(Debug, Default)]
pub(crate) struct InFlightCount(AtomicUsize);

impl InFlightCount {
    /// Counts one more user, unless the count is closed. After `true`, `exit` has to follow.
    #[must_use]
    #[inline]
    pub fn enter(&self) -> bool {
        self.enter_behind().is_some()
    }

    /// As `enter`, and returns how many users there were before.
    #[inline]
    pub fn enter_behind(&self) -> Option<usize> {
        self.0.fetch_update(Acquire, Relaxed, |count| (count < CLOSED).then_some(count + 1)).ok()
    }

    #[inline]
    pub fn exit(&self) {
        self.0.fetch_sub(1, Release);
    }

    pub fn close(&self) {
        self.0.fetch_or(CLOSED, Relaxed);
    }

    /// Opens a closed count once it has drained. Returns whether the count is open.
    pub fn reopen(&self) -> bool {
        !self.is_closed() || self.0.compare_exchange(CLOSED, 0, AcqRel, Relaxed).is_ok()
    }

    pub fn count(&self) -> usize {
        self.0.load(Acquire) & !CLOSED
    }

    pub fn is_closed(&self) -> bool {
        self.0.load(Relaxed) >= CLOSED
    }

    /// Whether the count is closed, and every user has exited.
    pub fn is_drained(&self) -> bool {
        self.0.load(Acquire) == CLOSED
    }
}
