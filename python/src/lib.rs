//! `slingrail._native`, which only the package `slingrail` calls and documents.
//!
//! Every call that can block releases the GIL, and no thread of an engine ever takes it.

mod closable;
mod engine;
mod errors;
mod events;
mod foreign;
mod fork;
mod memory;
mod streams;
mod tensors;
mod transfer;
mod weights;

use std::sync::{Mutex, MutexGuard, PoisonError};

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use super::{
        engine::{Engine, Peer},
        events::{open_events, take_events, take_lines},
        foreign::{DLPack, buffer_address},
        fork::after_fork,
        memory::{Arena, allocator_functions},
        streams::{new_stream, synchronize},
        tensors::{Remote, Tensors, engine_of, prepare},
        transfer::{Transfer, finish},
        weights::{Publisher, Subscriber},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
