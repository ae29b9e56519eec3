//! Locks that never panic.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Ignores poison, since a guest in another's process must not turn one panic into many.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
