//! Engines and peers, which Python closes at a moment of its choosing.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use slingrail::{Counters, Settings};

use crate::errors::{Result, closed};
use crate::lock;

/// A value that calls share until it is closed. The last of them drops it, without the GIL.
pub struct Closable<T>(Mutex<Option<Arc<T>>>, &'static str);

impl<T: Send + Sync> Closable<T> {
    /// `what` is its name in an error, with its verb.
    pub fn new(value: T, what: &'static str) -> Self {
        Self(Mutex::new(Some(Arc::new(value))), what)
    }

    pub fn get(&self) -> Result<Arc<T>> {
        lock(&self.0).clone().ok_or_else(|| closed(self.1))
    }

    /// Returns once it has been dropped. Calls hold it only briefly.
    pub fn close(&self, py: Python) {
        py.detach(|| {
            let mut shared = lock(&self.0).take();
            while let Some(value) = shared {
                shared = Arc::try_unwrap(value).err().inspect(|_| std::thread::yield_now());
            }
        });
    }
}

fn named(counters: Counters) -> HashMap<&'static str, u64> {
    HashMap::from([
        ("bytes", counters.bytes),
        ("operations", counters.operations),
        ("retries", counters.retries),
        ("failovers", counters.failovers),
        ("staged_bytes", counters.staged_bytes),
        ("packed_bytes", counters.packed_bytes),
        ("mapped_bytes", counters.mapped_bytes),
    ])
}

#[pyclass(frozen)]
pub struct Engine(pub Closable<slingrail::Engine>);

#[pymethods]
impl Engine {
    #[new]
    fn new(py: Python, name: &str, given: Vec<(String, String)>) -> Result<Self> {
        let mut settings = Settings::default();
        given.iter().try_for_each(|(name, value)| settings.set(name, value))?;
        let engine = py.detach(|| slingrail::Engine::new(name, settings))?;
        Ok(Self(Closable::new(engine, "the engine has")))
    }

    fn metadata(&self) -> Result<Vec<u8>> {
        Ok(self.0.get()?.metadata())
    }

    fn connect(&self, py: Python, metadata: &[u8]) -> Result<Peer> {
        let peer = py.detach(|| Result::Ok(self.0.get()?.add_peer(metadata)?))?;
        Ok(Peer(Closable::new(peer, "the peer has")))
    }

    fn notifications(&self, py: Python) -> Result<Vec<(String, Vec<u8>)>> {
        let arrived = py.detach(|| Result::Ok(self.0.get()?.notifications()))?;
        Ok(arrived.into_iter().map(|it| (it.sender, it.message)).collect())
    }

    fn rails(&self, py: Python) -> Result<Vec<(String, HashMap<&'static str, u64>)>> {
        let rails = py.detach(|| Result::Ok(self.0.get()?.rails()))?;
        Ok(rails.into_iter().map(|rail| (rail.name, named(rail.counters))).collect())
    }

    fn close(&self, py: Python) {
        self.0.close(py);
    }
}

#[pyclass(frozen)]
pub struct Peer(pub Closable<slingrail::Peer>);

#[pymethods]
impl Peer {
    fn name(&self) -> Result<String> {
        Ok(self.0.get()?.name().into())
    }

    fn notify(&self, py: Python, message: &[u8]) -> Result<()> {
        py.detach(|| Ok(self.0.get()?.notify(message)?))
    }

    fn counters(&self, py: Python) -> Result<HashMap<&'static str, u64>> {
        py.detach(|| Ok(named(self.0.get()?.counters())))
    }

    fn close(&self, py: Python) {
        self.0.close(py);
    }
}
