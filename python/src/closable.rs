//! Values that Python closes explicitly, while other threads may be using them.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use pyo3::prelude::*;

use crate::errors::{Result, closed};
use crate::fork::ProcessLocal;
use crate::lock;

struct Shared<T> {
    value: Mutex<Option<Arc<T>>>,
    /// Held while the value is dropped, so that a second thread's `close` waits too.
    closing: Mutex<()>,
}

/// A value that calls share until it is closed.
pub struct Closable<T>(ProcessLocal<Shared<T>>, &'static str);

impl<T: Send + Sync> Closable<T> {
    /// `what` begins the error message for a closed value, as in "the engine has".
    pub fn new(value: T, what: &'static str) -> Self {
        let shared = Shared { value: Some(Arc::new(value)).into(), closing: Mutex::default() };
        Self(ProcessLocal::new(shared), what)
    }

    pub fn get(&self) -> Result<Arc<T>> {
        lock(&self.0.get()?.value).clone().ok_or_else(|| closed(self.1))
    }

    /// Waits for the calls that are using the value, then drops it.
    pub fn close(&self, py: Python) {
        let Ok(Shared { value, closing }) = self.0.get() else { return };
        py.detach(|| {
            let _closing = lock(closing);
            let mut shared = lock(value).take();
            while let Some(value) = shared {
                shared = Arc::try_unwrap(value).err();
                shared.iter().for_each(|_| std::thread::sleep(Duration::from_micros(50)));
            }
        });
    }
}
