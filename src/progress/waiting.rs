//! Blocking waits. A caller works for the engine while that gets somewhere, and then sleeps until it is woken.

use std::sync::Arc;
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::ProgressEngine;
use crate::control::Control;
use crate::request::Job;
use crate::sys::time::Nanos;

/// How long a caller polls in vain before it sleeps. Waking it takes about a tenth of this.
const CALLER_SPIN: Duration = Duration::from_micros(500);
const LONGEST_PAUSE: Duration = Duration::from_millis(1);

struct Unparker(Thread);

impl Wake for Unparker {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// The same for all waits of a thread, so that those which time out leave only one behind.
fn thread_waker() -> Waker {
    fn new() -> Waker {
        Arc::new(Unparker(thread::current())).into()
    }
    thread_local!(static WAKER: Waker = new());
    WAKER.try_with(Waker::clone).unwrap_or_else(|_| new())
}

impl ProgressEngine {
    /// Waits for up to `time_limit` until `is_over`. `register` has a waker woken when that may have
    /// changed, and returns false if it has already.
    #[inline]
    fn wait(
        &self,
        awaits: Option<&Arc<Job>>,
        time_limit: Duration,
        is_over: impl Fn() -> bool,
        register: impl Fn(&Waker) -> bool,
    ) {
        if is_over() || time_limit.is_zero() {
            return;
        }
        let mut now = Nanos::now();
        let (deadline, mut last_active) = (now + time_limit.into(), now);
        loop {
            let is_active = self.take_turns(awaits, true, &mut now) == Some(true);
            if is_over() || now >= deadline {
                return;
            } else if is_active {
                last_active = now;
            } else if now - last_active < CALLER_SPIN.into() {
                // A worker may be waiting for this core.
                thread::yield_now();
            } else {
                return self.sleep(awaits, deadline, &is_over, &register);
            }
        }
    }

    #[cold]
    fn sleep(
        &self,
        awaits: Option<&Arc<Job>>,
        deadline: Nanos,
        is_over: &dyn Fn() -> bool,
        register: &dyn Fn(&Waker) -> bool,
    ) {
        self.stop_polling(awaits);
        let waker = thread_waker();
        while !is_over() && Nanos::now() < deadline {
            if register(&waker) {
                thread::park_timeout((deadline - Nanos::now()).into());
            }
        }
    }

    #[inline]
    pub fn wait_for_job(&self, job: &Arc<Job>, time_limit: Duration) {
        self.wait(Some(job), time_limit, || !job.is_running(), |waker| job.wake_at_end(waker));
    }

    /// Waits until a notification has arrived, or the engine has closed.
    pub fn wait_for_notification(&self, time_limit: Duration) {
        self.wait(
            None,
            time_limit,
            || self.inbox.is_ready(),
            |waker| self.inbox.wake_on_arrival(waker),
        );
    }

    /// Waits until `is_over`, or until the engine has closed. This is for the rare calls that take
    /// something away, and it makes no copy, so it ends by the control plane's deadlines.
    pub fn wait_for_control(&self, mut is_over: impl FnMut(&mut Control) -> bool) {
        let mut began = None;
        while let Ok(false) = self.with_control(&mut is_over) {
            let waited = began.get_or_insert_with(Instant::now).elapsed();
            self.stop_polling(None);
            match waited < CALLER_SPIN {
                true => thread::yield_now(),
                false => thread::sleep((waited / 16).min(LONGEST_PAUSE)),
            }
        }
    }

    /// Waits for the standalone notifications, for up to the timeout without progress.
    pub fn flush(&self) {
        let (mut least, mut since) = (usize::MAX, Instant::now());
        self.wait_for_control(|control| {
            let left = control.unconfirmed_bytes();
            if left < least {
                (least, since) = (left, Instant::now());
            }
            left == 0 || since.elapsed() >= control.timeout()
        });
    }
}
