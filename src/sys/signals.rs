//! Leaves signals, and their handlers, to the application.

use std::sync::{Mutex, PoisonError};
use std::{mem, ptr};

use libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGINT, SIGSEGV, SIGSYS, SIGTERM, SIGTRAP};

use super::fork;

/// The signals that a thread raises itself. Blocking one would only bypass its handler.
const SYNCHRONOUS: [i32; 6] = [SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP];

/// The mask that this thread gets back when this is dropped.
struct SavedMask(libc::sigset_t);

impl Drop for SavedMask {
    fn drop(&mut self) {
        // SAFETY: the set is initialised, and only this thread's mask changes.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.0, ptr::null_mut()) };
    }
}

/// Runs `work` with asynchronous signals blocked, which every thread that it starts inherits.
pub(crate) fn blocked<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: all zeroes is a valid set, and only this thread's mask changes.
    let _saved = unsafe {
        let (mut set, mut before) = (mem::zeroed(), mem::zeroed());
        libc::sigfillset(&mut set);
        SYNCHRONOUS.into_iter().for_each(|signal| _ = libc::sigdelset(&mut set, signal));
        libc::pthread_sigmask(libc::SIG_BLOCK, &set, &mut before);
        SavedMask(before)
    };
    work()
}

/// Runs `foreign` as [`blocked`] does, and then restores the signal handlers that providers tend to
/// replace. A fork waits for this call.
pub(crate) fn keeping_signal_handlers<T>(foreign: impl FnOnce() -> T) -> T {
    // Overlapping calls could save a provider's handlers as if they were the application's.
    static SERIALISE: Mutex<()> = Mutex::new(());
    let _delay = fork::delay();
    let _guard = SERIALISE.lock().unwrap_or_else(PoisonError::into_inner);
    let saved = [SIGABRT, SIGBUS, SIGILL, SIGINT, SIGSEGV, SIGTERM].map(|s| (s, handler_of(s)));
    blocked(|| {
        let result = foreign();
        for (signal, action) in saved {
            if handler_of(signal).sa_sigaction != action.sa_sigaction {
                // SAFETY: this action was installed for this signal a moment ago.
                unsafe { libc::sigaction(signal, &action, ptr::null_mut()) };
            }
        }
        result
    })
}

fn handler_of(signal: i32) -> libc::sigaction {
    // SAFETY: all zeroes is a valid `sigaction`, and a null action only reads the current one.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action);
        action
    }
}

#[cfg(test)]
pub(crate) fn is_blocked(signal: i32) -> bool {
    // SAFETY: all zeroes is a valid set, and a null one only reads the mask.
    unsafe {
        let mut set = mem::zeroed();
        libc::pthread_sigmask(libc::SIG_BLOCK, ptr::null(), &mut set);
        libc::sigismember(&set, signal) == 1
    }
}
