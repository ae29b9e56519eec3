//! Tries every interleaving of the hand-overs between threads, on the product's own files.

#[path = "../src/handover"]
#[allow(dead_code, reason = "the models use a part")]
mod handover {
    pub mod desk;
    pub mod doorbell;
    pub mod gate;

    mod primitives {
        use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

        pub use loom::sync::atomic::{AtomicBool, AtomicUsize, fence};
        pub use loom::sync::{Mutex, MutexGuard};

        /// For one reader at a time, with no more ordering than any queue has to give.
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

use handover::desk::Desk;
use handover::doorbell::Doorbell;
use handover::gate::Gate;
use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::thread;

fn read_all(desk: &Desk<Vec<u8>, u8>) {
    desk.attend(|read| read.extend(std::iter::from_fn(|| desk.next_mail())));
}

#[test]
fn mail_is_read_although_no_sender_waits_for_the_desk() {
    loom::model(|| {
        let desk = Arc::new(Desk::new(Vec::new()));
        let other = desk.clone();
        let sender = thread::spawn(move || {
            other.leave(1);
            read_all(&other);
        });
        desk.leave(2);
        read_all(&desk);
        sender.join().unwrap();
        let mut read = desk.sit().clone();
        read.sort_unstable();
        assert_eq!(read, [1, 2]);
    });
}

#[test]
fn mail_that_is_left_while_another_sits_is_read_as_that_one_gets_up() {
    loom::model(|| {
        let desk = Arc::new(Desk::new(Vec::new()));
        let other = desk.clone();
        let sender = thread::spawn(move || {
            other.leave(1);
            read_all(&other);
        });
        drop(desk.sit());
        read_all(&desk);
        sender.join().unwrap();
        assert_eq!(*desk.sit(), [1]);
    });
}

#[test]
fn a_thread_that_sleeps_on_mail_is_woken() {
    loom::model(|| {
        let seat = Arc::new((Desk::new(()), Doorbell::default()));
        let other = seat.clone();
        let sender = thread::spawn(move || {
            other.0.leave(1u8);
            other.1.ring()
        });
        seat.1.lie_down();
        let sleeps = !seat.0.has_mail();
        let is_woken = sender.join().unwrap();
        assert!(is_woken || !sleeps);
    });
}

#[test]
fn no_copy_touches_a_region_whose_gate_is_deserted() {
    struct Region(Gate, UnsafeCell<u8>);
    // SAFETY: loom fails the test on any access to the cell that the gate does not order.
    unsafe impl Sync for Region {}

    loom::model(|| {
        let region = Arc::new(Region(Gate::default(), UnsafeCell::new(0)));
        let copy = |region: Arc<Region>| {
            thread::spawn(move || {
                if region.0.enter() {
                    region.1.with(|_| ());
                    region.0.leave();
                }
            })
        };
        let copies = [copy(region.clone()), copy(region.clone())];
        region.0.shut();
        if region.0.is_deserted() {
            region.1.with_mut(|_| ());
        }
        copies.into_iter().for_each(|copy| copy.join().unwrap());
        assert!(region.0.is_deserted() && !region.0.enter());
    });
}
