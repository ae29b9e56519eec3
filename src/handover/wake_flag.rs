//! Tells a sender whether a thread has to be woken, so that one that is awake costs no system call.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::primitives::{AtomicBool, fence};

#[derive(Default)]
pub(crate) struct WakeFlag {
    is_asleep: AtomicBool,
}

impl WakeFlag {
    /// The thread calls this before its last check for work, and then sleeps.
    pub fn announce_sleep(&self) {
        self.is_asleep.store(true, Relaxed);
        fence(SeqCst);
    }

    pub fn announce_awake(&self) {
        self.is_asleep.store(false, Relaxed);
    }

    /// Whether a caller that has just queued work has to wake the thread.
    #[must_use]
    pub fn needs_wake(&self) -> bool {
        fence(SeqCst);
        self.is_asleep.load(Relaxed) && self.is_asleep.swap(false, Relaxed)
    }
}
