//! Engines and peers.

use std::collections::HashMap;

use pyo3::prelude::*;
use slingrail::{Counters, Settings};

use crate::closable::Closable;
use crate::errors::Result;
use crate::streams::{self, RawStream};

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

    /// The setting `timeout`, in seconds.
    fn timeout(&self) -> Result<f64> {
        Ok(self.0.get()?.settings().timeout.as_secs_f64())
    }

    fn flush(&self, py: Python) {
        py.detach(|| self.0.get().iter().for_each(|engine| engine.flush()));
    }

    fn is_flushed(&self, py: Python) -> bool {
        py.detach(|| self.0.get().ok().is_none_or(|engine| engine.is_flushed()))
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

    fn notify(
        &self,
        py: Python,
        message: &[u8],
        current: Vec<RawStream>,
        given: Option<RawStream>,
    ) -> Result<()> {
        py.detach(|| {
            Ok(self.0.get()?.notify_after(&streams::to_follow(current, given)?, message)?)
        })
    }

    fn counters(&self, py: Python) -> Result<HashMap<&'static str, u64>> {
        py.detach(|| Ok(named(self.0.get()?.counters())))
    }

    fn close(&self, py: Python) {
        self.0.close(py);
    }
}
