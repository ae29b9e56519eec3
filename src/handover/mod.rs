//! How work passes between threads, with no thread waiting for another.
//!
//! `tests/loom.rs` compiles these files with other primitives, and tries every interleaving.

mod desk;
mod doorbell;
mod gate;

pub(crate) use desk::Desk;
pub(crate) use doorbell::Doorbell;
pub(crate) use gate::Gate;

mod primitives {
    pub use std::sync::atomic::{AtomicBool, AtomicUsize, fence};
    pub use std::sync::{Mutex, MutexGuard};

    pub use crossbeam::queue::SegQueue as Queue;
}
