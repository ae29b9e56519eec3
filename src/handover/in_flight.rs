//! Counts the copies in a region, so that its owner can wait for them without asking each worker.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::primitives::AtomicUsize;

const CLOSED: usize = 1 << (usize::BITS - 1);

#[derive(Debug, Default)]
pub(crate) struct InFlightCount(AtomicUsize);

impl InFlightCount {
    /// Counts one more copy, unless the count is closed. After `true`, `exit` has to follow.
    #[must_use]
    pub fn enter(&self) -> bool {
        self.0.fetch_update(Relaxed, Relaxed, |count| (count < CLOSED).then_some(count + 1)).is_ok()
    }

    pub fn exit(&self) {
        self.0.fetch_sub(1, Release);
    }

    pub fn close(&self) {
        self.0.fetch_or(CLOSED, Relaxed);
    }

    pub fn is_closed(&self) -> bool {
        self.0.load(Relaxed) >= CLOSED
    }

    /// Whether the count is closed, and every copy has ended.
    pub fn is_drained(&self) -> bool {
        self.0.load(Acquire) == CLOSED
    }
}
