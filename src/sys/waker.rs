//! An eventfd that ends another thread's sleep.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec};
use rustix::thread::sched_getcpu;
use smallvec::SmallVec;

/// Long enough for the waking thread to return from `wake`.
const HEAD_START: Duration = Duration::from_micros(50);

/// What ended a sleep.
pub(crate) enum WokenBy {
    Descriptor,
    Waker,
    Limit,
}

pub(crate) struct Waker {
    event: OwnedFd,
    /// The CPU that the last wake-up came from.
    cpu: AtomicUsize,
}

impl Waker {
    pub fn new() -> io::Result<Self> {
        let event = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self { event, cpu: AtomicUsize::new(usize::MAX) })
    }

    pub fn wake(&self) {
        self.cpu.store(sched_getcpu(), Relaxed);
        // The only failure is a counter so full that the sleeper wakes anyway.
        let _ = rustix::io::write(&self.event, &1u64.to_ne_bytes());
    }

    /// The eventfd, for a thread that polls it among other descriptors. It stays readable until
    /// `reset`.
    pub fn descriptor(&self) -> RawFd {
        self.event.as_raw_fd()
    }

    pub fn reset(&self) {
        let _ = rustix::io::read(&self.event, &mut [0; 8]);
    }

    /// Sleeps until woken, until one of `others` is readable, or for `limit`.
    pub fn sleep(&self, others: &[RawFd], limit: Duration) -> WokenBy {
        // SAFETY: the descriptors are only polled, and a closed one merely ends the sleep.
        let others = others.iter().map(|&fd| unsafe { BorrowedFd::borrow_raw(fd) });
        let watch = |fd| PollFd::from_borrowed_fd(fd, PollFlags::IN);
        let mut watched: SmallVec<[_; 8]> =
            [self.event.as_fd()].into_iter().chain(others).map(watch).collect();
        let _ = rustix::event::poll(&mut watched, Timespec::try_from(limit).ok().as_ref());
        if !watched[0].revents().is_empty() {
            self.reset();
            // With no CPU idle, the kernel runs this thread on the waking thread's CPU, and
            // preempts that thread for milliseconds. A yield is too often ignored.
            if sched_getcpu() == self.cpu.load(Relaxed) {
                std::thread::sleep(HEAD_START);
            }
        }
        match watched.iter().rposition(|watched| !watched.revents().is_empty()) {
            Some(0) => WokenBy::Waker,
            Some(_) => WokenBy::Descriptor,
            None => WokenBy::Limit,
        }
    }
}
