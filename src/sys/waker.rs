//! An event descriptor that ends another thread's sleep.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::ptr;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::time::Duration;

/// Enough for a waker to return from its call.
const HEAD_START: Duration = Duration::from_micros(50);

/// What ended a sleep.
pub(crate) enum WokenBy {
    Descriptor,
    Waker,
    Limit,
}

pub(crate) struct Waker {
    event: File,
    /// Where the last wake-up came from.
    cpu: AtomicI32,
}

fn current_cpu() -> i32 {
    // SAFETY: the call takes no arguments.
    unsafe { libc::sched_getcpu() }
}

impl Waker {
    pub fn new() -> io::Result<Self> {
        // SAFETY: the call takes no pointers, and a descriptor that it returns is ours alone.
        let event = match unsafe { libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK) } {
            -1 => return Err(io::Error::last_os_error()),
            // SAFETY: as above.
            fd => unsafe { File::from_raw_fd(fd) },
        };
        Ok(Self { event, cpu: AtomicI32::new(-1) })
    }

    pub fn wake(&self) {
        self.cpu.store(current_cpu(), Relaxed);
        // The only failure is a counter so full that the sleeper wakes anyway.
        let _ = (&self.event).write(&1u64.to_ne_bytes());
    }

    /// Sleeps until woken, until one of `others` is readable, or for `limit`.
    pub fn sleep(&self, others: &[RawFd], limit: Duration) -> WokenBy {
        let watch = |&fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
        let mut watched: Vec<_> =
            [self.event.as_raw_fd()].iter().chain(others).map(watch).collect();
        let limit =
            libc::timespec { tv_sec: limit.as_secs() as _, tv_nsec: limit.subsec_nanos().into() };
        // SAFETY: the pointers are to live values, and the count is the vector's own.
        unsafe { libc::ppoll(watched.as_mut_ptr(), watched.len() as _, &limit, ptr::null()) };
        if watched[0].revents != 0 {
            let _ = (&self.event).read(&mut [0; 8]);
            // With no CPU idle, the kernel gives us the waker's, and keeps the waker waiting for
            // milliseconds. A yield is too often ignored.
            if current_cpu() == self.cpu.load(Relaxed) {
                std::thread::sleep(HEAD_START);
            }
        }
        match watched.iter().rposition(|watched| watched.revents != 0) {
            Some(0) => WokenBy::Waker,
            Some(_) => WokenBy::Descriptor,
            None => WokenBy::Limit,
        }
    }
}
