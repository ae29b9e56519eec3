//! Closes the engines that are still open when the process exits.
//!
//! Otherwise a progress thread would run on while libfabric and the GPU runtime are torn down, and
//! files would stay in shared memory.

use std::sync::{Arc, Mutex, Once, Weak};

use super::driver::Driver;
use crate::sync::lock;
use crate::sys::process;

static OPEN: Mutex<Vec<Weak<Driver>>> = Mutex::new(Vec::new());

pub(super) fn close_at_exit(driver: &Arc<Driver>) {
    static HANDLER: Once = Once::new();
    HANDLER.call_once(|| process::at_exit(close_all));
    let mut open = lock(&OPEN);
    open.retain(|driver| driver.strong_count() > 0);
    open.push(Arc::downgrade(driver));
}

/// Handlers run in reverse order, and the GPU runtime may have added its own since ours.
pub(super) fn close_before_gpu_runtime() {
    static HANDLER: Once = Once::new();
    HANDLER.call_once(|| process::at_exit(close_all));
}

extern "C" fn close_all() {
    let Ok(mut open) = OPEN.try_lock() else { return };
    for driver in open.drain(..).filter_map(|driver| driver.upgrade()) {
        let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(move || driver.close()));
    }
}
