//! Loom's stand-ins for what the hand-over takes from the standard library and the kernel.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use loom::sync::Condvar;
pub use loom::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, fence};
pub use loom::sync::{Mutex, MutexGuard};

pub fn sleep(_: Duration) {
    loom::thread::yield_now();
}

pub enum WokenBy {
    Descriptor,
    Waker,
}

/// An event descriptor whose sleeps never time out, so that a lost wake-up is a deadlock.
pub struct Waker(Mutex<bool>, Condvar);

impl Waker {
    pub fn new() -> std::io::Result<Self> {
        Ok(Self(Mutex::new(false), Condvar::new()))
    }

    pub fn wake(&self) {
        *self.0.lock().unwrap() = true;
        self.1.notify_one();
    }

    pub fn sleep(&self, _: &[RawFd], _: Duration) -> WokenBy {
        let mut is_set = self.0.lock().unwrap();
        while !std::mem::take(&mut *is_set) {
            is_set = self.1.wait(is_set).unwrap();
        }
        WokenBy::Waker
    }
}

/// A queue for one reader at a time, with no more ordering than any queue has to give.
pub struct Queue<T> {
    items: std::sync::Mutex<std::collections::VecDeque<T>>,
    pushed: AtomicUsize,
    popped: AtomicUsize,
}

impl<T> Queue<T> {
    pub fn new() -> Self {
        let (items, pushed, popped) = Default::default();
        Self { items, pushed, popped }
    }

    pub fn push(&self, item: T) {
        self.items.lock().unwrap().push_back(item);
        self.pushed.fetch_add(1, Release);
    }

    pub fn is_empty(&self) -> bool {
        self.popped.load(Relaxed) >= self.pushed.load(Acquire)
    }

    pub fn pop(&self) -> Option<T> {
        self.popped.fetch_add(1, Relaxed);
        self.items.lock().unwrap().pop_front()
    }
}
