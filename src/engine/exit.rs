//! Closes the engines that are still open when the process exits.
//!
//! Otherwise the threads would run on while libfabric and the GPU runtime are torn down, and
//! files would stay in shared memory.

use std::sync::{Arc, Mutex, Once, Weak};
use std::time::Duration;

use crate::progress::ProgressEngine;
use crate::sys::fork::{self, PerProcess};
use crate::sys::process;
use crate::sys::sync::lock;

/// The process ends anyway, so a copy that cannot be stopped is no reason to hang.
const TIME_LIMIT: Duration = Duration::from_secs(10);

/// The open engines, each with its pid, in case a child was made without running the fork handlers.
type Open = Vec<(u32, Weak<ProgressEngine>)>;

static OPEN: PerProcess<Mutex<Open>> = PerProcess::new();

pub(super) fn close_at_exit(progress: &Arc<ProgressEngine>) {
    static HANDLER: Once = Once::new();
    fork::delayed(|| HANDLER.call_once(|| process::at_exit(close_all)));
    let mut open = lock(OPEN.get());
    open.retain(|(_, progress)| progress.strong_count() > 0);
    open.push((std::process::id(), Arc::downgrade(progress)));
}

/// Handlers run in reverse order, and the GPU runtime may have added its own since ours.
pub(super) fn close_before_gpu_runtime() {
    static HANDLER: Once = Once::new();
    fork::delayed(|| HANDLER.call_once(|| process::at_exit(close_all)));
}

extern "C" fn close_all() {
    let Ok(mut open) = OPEN.get().try_lock() else { return };
    open.retain(|(owner, _)| *owner == std::process::id());
    for progress in open.drain(..).filter_map(|(_, progress)| progress.upgrade()) {
        let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(move || {
            progress.close(Some(TIME_LIMIT))
        }));
    }
}
