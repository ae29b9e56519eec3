//! Lets a thread sleep until it has work, so that giving work to one that is awake costs no system call.

use std::io;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use super::primitives::{AtomicBool, Waker, WokenBy, fence};

pub(crate) struct WakeFlag {
    is_asleep: AtomicBool,
    waker: Waker,
}

impl WakeFlag {
    pub fn new() -> io::Result<Self> {
        Ok(Self { is_asleep: AtomicBool::new(false), waker: Waker::new()? })
    }

    /// The thread calls this before its last check for work, and then `sleep`.
    pub fn announce_sleep(&self) {
        // A store would do, but loom lets a concurrent swap overwrite one that it has not read.
        self.is_asleep.swap(true, Relaxed);
        fence(SeqCst);
    }

    /// Sleeps until `wake`, until one of `descriptors` is readable, or for `limit`. A limit of zero
    /// only withdraws the announcement.
    pub fn sleep(&self, descriptors: &[RawFd], limit: Duration) -> WokenBy {
        let woken =
            if limit.is_zero() { WokenBy::Waker } else { self.waker.sleep(descriptors, limit) };
        self.is_asleep.swap(false, Relaxed);
        woken
    }

    /// Follows the queuing of work.
    #[inline]
    pub fn wake(&self) {
        fence(SeqCst);
        if self.is_asleep.load(Relaxed) && self.is_asleep.swap(false, Relaxed) {
            self.waker.wake();
        }
    }

    /// A sleep that only `interrupt` ends early.
    pub fn nap(&self, length: Duration) {
        self.waker.sleep(&[], length);
    }

    /// Ends the thread's current or next sleep or nap.
    pub fn interrupt(&self) {
        self.waker.wake();
    }
}
