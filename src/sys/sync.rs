//! Locks that never panic.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Ignores poisoning, since a library must not turn one panic in the application's process into
/// many.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
