//! Tries every interleaving of the hand-overs between threads, on the product's own files.

#[path = "../src/handover"]
#[allow(dead_code, reason = "the models use a part")]
mod handover {
    pub mod combining_lock;
    pub mod in_flight;
    pub mod wake_flag;

    mod primitives {
        use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

        pub use loom::sync::atomic::{AtomicBool, AtomicUsize, fence};
        pub use loom::sync::{Mutex, MutexGuard};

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
    }
}

use handover::combining_lock::CombiningLock;
use handover::in_flight::InFlightCount;
use handover::wake_flag::WakeFlag;
use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::thread;

fn read_all(combining_lock: &CombiningLock<Vec<u8>, u8>) {
    combining_lock.drain(|read| read.extend(std::iter::from_fn(|| combining_lock.pop())));
}

#[test]
fn events_are_read_although_no_sender_waits_for_the_lock() {
    loom::model(|| {
        let combining_lock = Arc::new(CombiningLock::new(Vec::new()));
        let other = combining_lock.clone();
        let sender = thread::spawn(move || {
            other.push(1);
            read_all(&other);
        });
        combining_lock.push(2);
        read_all(&combining_lock);
        sender.join().unwrap();
        let mut read = combining_lock.lock().clone();
        read.sort_unstable();
        assert_eq!(read, [1, 2]);
    });
}

#[test]
fn an_event_queued_while_the_lock_is_held_is_read_after_the_unlock() {
    loom::model(|| {
        let combining_lock = Arc::new(CombiningLock::new(Vec::new()));
        let other = combining_lock.clone();
        let sender = thread::spawn(move || {
            other.push(1);
            read_all(&other);
        });
        drop(combining_lock.lock());
        read_all(&combining_lock);
        sender.join().unwrap();
        assert_eq!(*combining_lock.lock(), [1]);
    });
}

#[test]
fn a_thread_that_sleeps_on_a_queued_event_is_woken() {
    loom::model(|| {
        let slot = Arc::new((CombiningLock::new(()), WakeFlag::default()));
        let other = slot.clone();
        let sender = thread::spawn(move || {
            other.0.push(1u8);
            other.1.needs_wake()
        });
        slot.1.announce_sleep();
        let sleeps = !slot.0.has_queued();
        let is_woken = sender.join().unwrap();
        assert!(is_woken || !sleeps);
    });
}

#[test]
fn no_copy_touches_a_region_whose_count_is_drained() {
    struct Region(InFlightCount, UnsafeCell<u8>);
    // SAFETY: loom fails the test on any access to the cell that the count does not order.
    unsafe impl Sync for Region {}

    loom::model(|| {
        let region = Arc::new(Region(InFlightCount::default(), UnsafeCell::new(0)));
        let copy = |region: Arc<Region>| {
            thread::spawn(move || {
                if region.0.enter() {
                    region.1.with(|_| ());
                    region.0.exit();
                }
            })
        };
        let copies = [copy(region.clone()), copy(region.clone())];
        region.0.close();
        if region.0.is_drained() {
            region.1.with_mut(|_| ());
        }
        copies.into_iter().for_each(|copy| copy.join().unwrap());
        assert!(region.0.is_drained() && !region.0.enter());
    });
}
