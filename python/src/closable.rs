//! Values that Python closes at a moment of its choosing.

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
    /// `what` is its name in an error, with its verb.
    pub fn new(value: T, what: &'static str) -> Self {
        let shared = Shared { value: Some(Arc::new(value)).into(), closing: Mutex::default() };
        Self(ProcessLocal::new(shared), what)
    }

    pub fn get(&self) -> Result<Arc<T>> {
        lock(&self.0.get()?.value).clone().ok_or_else(|| closed(self.1))
    }

    /// Returns once it has been dropped, which waits for the calls that use it.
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
