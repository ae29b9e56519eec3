//! Counts the copies in a region, so that its owner can wait for them without asking each worker.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::primitives::AtomicUsize;

const SHUT: usize = 1 << (usize::BITS - 1);

#[derive(Debug, Default)]
pub(crate) struct InFlightCount(AtomicUsize);

impl InFlightCount {
    /// Says whether it was open. If so, `leave` has to follow.
    #[must_use]
    pub fn enter(&self) -> bool {
        self.0
            .fetch_update(Relaxed, Relaxed, |inside| (inside < SHUT).then_some(inside + 1))
            .is_ok()
    }

    pub fn leave(&self) {
        self.0.fetch_sub(1, Release);
    }

    pub fn close(&self) {
        self.0.fetch_or(SHUT, Relaxed);
    }

    pub fn is_closed(&self) -> bool {
        self.0.load(Relaxed) >= SHUT
    }

    /// Whether it is shut, and all who were inside have left.
    pub fn is_drained(&self) -> bool {
        self.0.load(Acquire) == SHUT
    }
}
