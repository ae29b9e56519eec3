//! Keeps a forked child from inheriting a lock that is held.
//!
//! A child has none of its parent's other threads, so their locks would stay held for good. Our own
//! shared state is [`PerProcess`]. The locks of libfabric, the loader and the log are not ours to
//! replace, so a fork waits until no thread is in a [`Delay`].

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64};
use std::time::{Duration, Instant};

/// How long a fork waits. A cold start of libfabric and a GPU runtime can take half of this.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(20);
/// How long a new delay yields to a waiting fork. The wait is bounded, since a delay that has
/// already begun may depend on the new one.
const YIELD_TIMEOUT: Duration = Duration::from_millis(500);
const POLL_INTERVAL: Duration = Duration::from_micros(100);

/// Counts the delays, the forks that wait, and the forks that are under way, in 20 bits each. An
/// atomic is used instead of a lock, so that a child can simply reset it.
static COUNTS: AtomicU64 = AtomicU64::new(0);
const DELAY: u64 = 1;
const WAITING: u64 = 1 << 20;
const FORKING: u64 = 1 << 40;

static GENERATION: AtomicU64 = AtomicU64::new(0);
static WAS_FORCED: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// The delays that this thread is in. Only the outermost is counted.
    static DEPTH: Cell<u32> = const { Cell::new(0) };
    /// Whether this thread's fork goes ahead despite a delay, after its timeout.
    static IS_FORCING: Cell<bool> = const { Cell::new(false) };
}

super::loaded::at_load!(|| {
    // SAFETY: the handlers make only calls that they may, and are unregistered when our library is
    // unloaded.
    unsafe { libc::pthread_atfork(Some(prepare), Some(resume_parent), Some(start_child)) };
});

/// This thread's own share of the delay count, which its fork must not wait for.
fn own_delay() -> u64 {
    u64::from(DEPTH.get() > 0)
}

extern "C" fn prepare() {
    let (began, own) = (Instant::now(), own_delay());
    COUNTS.fetch_add(WAITING, SeqCst);
    let begin = |counts: u64| {
        IS_FORCING.set(counts % WAITING > own);
        (!IS_FORCING.get() || began.elapsed() >= TIMEOUT).then_some(counts - WAITING + FORKING)
    };
    while COUNTS.fetch_update(SeqCst, SeqCst, begin).is_err() {
        std::thread::sleep(POLL_INTERVAL);
    }
    // Another library's handler may call us.
    DEPTH.set(DEPTH.get() + 1);
}

extern "C" fn resume_parent() {
    DEPTH.set(DEPTH.get() - 1);
    COUNTS.fetch_sub(FORKING, SeqCst);
}

extern "C" fn start_child() {
    DEPTH.set(DEPTH.get() - 1);
    COUNTS.store(own_delay(), SeqCst);
    GENERATION.fetch_add(1, SeqCst);
    WAS_FORCED.fetch_or(IS_FORCING.get(), SeqCst);
}

/// Whether this process descends from a fork that timed out on a delay, so a lock may be held.
pub(crate) fn was_forced() -> bool {
    WAS_FORCED.load(Relaxed)
}

/// How many forks lie between the loading of the library and this process.
#[inline]
pub(crate) fn generation() -> u64 {
    GENERATION.load(Relaxed)
}

/// Delays forks until it is dropped, which any thread may do.
pub(super) struct SendableDelay(());

impl SendableDelay {
    pub fn new() -> Self {
        let (is_nested, mut began) = (DEPTH.get() > 0, None);
        let mut enter = |counts: u64| {
            let mut has_yielded =
                || began.get_or_insert_with(Instant::now).elapsed() >= YIELD_TIMEOUT;
            let is_free = counts < WAITING || is_nested || (counts < FORKING && has_yielded());
            is_free.then_some(counts + DELAY)
        };
        while COUNTS.fetch_update(SeqCst, SeqCst, &mut enter).is_err() {
            std::thread::sleep(POLL_INTERVAL);
        }
        Self(())
    }
}

impl Drop for SendableDelay {
    fn drop(&mut self) {
        COUNTS.fetch_sub(DELAY, SeqCst);
    }
}

/// Delays forks until its own thread drops it. Delays are for short calls, and may nest.
#[must_use]
pub(crate) struct Delay(#[expect(dead_code, reason = "it is only dropped")] Option<SendableDelay>);

pub(crate) fn delay() -> Delay {
    let counted = (DEPTH.get() == 0).then(SendableDelay::new);
    DEPTH.set(DEPTH.get() + 1);
    Delay(counted)
}

impl Drop for Delay {
    fn drop(&mut self) {
        DEPTH.set(DEPTH.get().saturating_sub(1));
    }
}

pub(crate) fn delayed<T>(work: impl FnOnce() -> T) -> T {
    let _delay = delay();
    work()
}

/// A static that starts from its default in each process. The parent's value is never dropped.
pub(crate) struct PerProcess<T>(AtomicPtr<(u64, T)>, PhantomData<T>);

impl<T: Default> PerProcess<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()), PhantomData)
    }

    pub fn get(&'static self) -> &'static T {
        loop {
            let known = self.0.load(Acquire);
            // SAFETY: the pointer is null, or a box that is never freed.
            if let Some((_, value)) = unsafe { known.as_ref() }.filter(|it| it.0 == generation()) {
                return value;
            }
            let fresh = Box::into_raw(Box::new((generation(), T::default())));
            if self.0.compare_exchange(known, fresh, AcqRel, Acquire).is_err() {
                // SAFETY: no other thread has seen `fresh`.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use std::sync::{Barrier, Mutex};

    use super::*;

    /// Whether `test` holds in a forked child.
    pub fn holds_in_child(test: impl FnOnce() -> bool) -> bool {
        let mut status = -1;
        // SAFETY: the child ends by itself or by its alarm, and runs no handler of `exit`.
        unsafe {
            match libc::fork() {
                0 => libc::_exit(i32::from(!(libc::alarm(60), test()).1)),
                child => libc::waitpid(child, &mut status, 0) == child && status == 0,
            }
        }
    }

    #[test]
    fn a_child_finds_a_static_unlocked_and_new() {
        static NUMBER: PerProcess<Mutex<u32>> = PerProcess::new();
        let mut held = NUMBER.get().lock().unwrap();
        *held = 7;
        assert!(holds_in_child(|| NUMBER.get().try_lock().is_ok_and(|number| *number == 0)));
    }

    #[test]
    fn a_fork_waits_for_a_delay_even_if_that_needs_a_later_one() {
        let (lock, locked) = (Mutex::new(()), Barrier::new(2));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let (_delay, held) = (delay(), lock.lock());
                locked.wait();
                std::thread::sleep(Duration::from_millis(50));
                scope.spawn(|| delayed(|| delayed(|| ()))).join().unwrap();
                drop(held);
            });
            locked.wait();
            assert!(holds_in_child(|| lock.try_lock().is_ok() && delayed(|| !was_forced())));
        });
    }

    #[test]
    fn a_fork_does_not_wait_for_its_own_thread() {
        assert!(delayed(|| holds_in_child(|| !was_forced())));
    }
}
