//! Keeps a forked child away from its parent's objects, whose locks other threads may have held.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use pyo3::prelude::*;

use crate::errors::{Failure, Result};
use crate::events;

/// How many forks lie between the process that loaded the module and this one.
static FORKS: AtomicU32 = AtomicU32::new(0);

/// Python calls this hook in each forked child.
#[pyfunction]
pub fn after_fork() {
    FORKS.fetch_add(1, Relaxed);
    events::forget();
}

/// A value that only the process that made it uses and drops.
pub struct ProcessLocal<T> {
    value: Option<T>,
    forks: u32,
}

impl<T> ProcessLocal<T> {
    pub fn new(value: T) -> Self {
        Self { value: Some(value), forks: FORKS.load(Relaxed) }
    }

    pub fn get(&self) -> Result<&T> {
        self.value.as_ref().filter(|_| self.forks == FORKS.load(Relaxed)).ok_or_else(|| {
            let reason =
                "it belongs to the process from which this one was forked; open an engine here";
            Failure::Ours("ClosedError", reason.into())
        })
    }
}

impl<T> Drop for ProcessLocal<T> {
    fn drop(&mut self) {
        if self.forks != FORKS.load(Relaxed) {
            std::mem::forget(self.value.take());
        }
    }
}
