//! Closes the engines that are still open when the process exits.
//!
//! Otherwise the threads would run on while libfabric and the GPU runtime are torn down, and
//! files would stay in shared memory.

use std::sync::{Arc, Mutex, Once, Weak};
use std::time::Duration;

use super::crew::Crew;
use crate::sync::lock;
use crate::sys::process;

/// The process ends anyway, so a copy that cannot be stopped is no reason to hang.
const PATIENCE: Duration = Duration::from_secs(10);

static OPEN: Mutex<Vec<Weak<Crew>>> = Mutex::new(Vec::new());

pub(super) fn close_at_exit(crew: &Arc<Crew>) {
    static HANDLER: Once = Once::new();
    HANDLER.call_once(|| process::at_exit(close_all));
    let mut open = lock(&OPEN);
    open.retain(|crew| crew.strong_count() > 0);
    open.push(Arc::downgrade(crew));
}

/// Handlers run in reverse order, and the GPU runtime may have added its own since ours.
pub(super) fn close_before_gpu_runtime() {
    static HANDLER: Once = Once::new();
    HANDLER.call_once(|| process::at_exit(close_all));
}

extern "C" fn close_all() {
    let Ok(mut open) = OPEN.try_lock() else { return };
    for crew in open.drain(..).filter_map(|crew| crew.upgrade()) {
        let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(move || {
            crew.close(Some(PATIENCE))
        }));
    }
}
