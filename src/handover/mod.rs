//! How work passes between threads, with no thread waiting for another.
//!
//! `tests/loom.rs` compiles these files with other primitives, and tries every interleaving.

mod combining_lock;
mod in_flight;
mod wake_flag;

pub(crate) use combining_lock::CombiningLock;
pub(crate) use in_flight::InFlightCount;
pub(crate) use wake_flag::WakeFlag;

mod primitives {
    pub use std::sync::atomic::{AtomicBool, AtomicUsize, fence};
    pub use std::sync::{Mutex, MutexGuard};

    pub use crossbeam::queue::SegQueue as Queue;
}
