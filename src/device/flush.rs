//! A thread that flushes a NIC's writes to a GPU, for a waiting stream that cannot flush them
//! itself.
//!
//! The engine releases such a stream, and must not block in the runtime to do so.

use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use super::driver::no_thread;
use super::error::{Result, warn_if_failed};
use super::order::Latch;
use crate::sys::fork::PerProcess;
use crate::sys::threads;

/// A handle to the flushing thread, which ends when the last handle is dropped.
pub(super) struct Flusher(Sender<Arc<Latch>>);

impl Flusher {
    pub fn shared() -> Result<Arc<Self>> {
        static SHARED: PerProcess<Mutex<Weak<Flusher>>> = PerProcess::new();
        let mut shared = SHARED.get().lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(flusher) = shared.upgrade() {
            return Ok(flusher);
        }
        let (sender, latches) = mpsc::channel::<Arc<Latch>>();
        let serve = move || {
            for latch in latches {
                let flushed = latch.device().enter(|driver| driver.flush_nic_writes());
                warn_if_failed("flush a NIC's writes to GPU memory", flushed);
            }
        };
        threads::spawn("flush", serve).map_err(no_thread)?;
        let flusher = Arc::new(Self(sender));
        *shared = Arc::downgrade(&flusher);
        Ok(flusher)
    }

    /// Holds the latch, and so its stream, until the NICs' writes so far are visible on its device.
    pub fn flush_before_dropping(&self, latch: Arc<Latch>) {
        let _ = self.0.send(latch);
    }
}
