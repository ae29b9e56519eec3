//! Engines and peers.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::task::{Poll, Waker};
use std::time::Instant;

use pyo3::prelude::*;
use slingrail::{Counters, Notification, Settings};

use crate::closable::Closable;
use crate::errors::Result;
use crate::events::CompletionWaker;
use crate::streams::{self, RawStream};
use crate::transfer::{SIGNAL_INTERVAL, duration};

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

/// Each notification's sender and message.
type Pairs = Vec<(String, Vec<u8>)>;

fn pairs(notifications: Vec<Notification>) -> Pairs {
    notifications.into_iter().map(|it| (it.sender, it.message)).collect()
}

/// The waker is that of all who await its notifications.
#[pyclass(frozen)]
pub struct Engine(pub Closable<slingrail::Engine>, OnceLock<Waker>);

#[pymethods]
impl Engine {
    #[new]
    fn new(py: Python, name: &str, given: Vec<(String, String)>) -> Result<Self> {
        let mut settings = Settings::default();
        given.iter().try_for_each(|(name, value)| settings.set(name, value))?;
        let engine = py.detach(|| slingrail::Engine::new(name, settings))?;
        Ok(Self(Closable::new(engine, "the engine has"), OnceLock::new()))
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

    /// Waits for up to `seconds` if there are none.
    fn notifications(&self, py: Python, seconds: f64) -> Result<Pairs> {
        if seconds <= 0.0 {
            return py.detach(|| Ok(pairs(self.0.get()?.notifications())));
        }
        let (timeout, began) = (duration(seconds), Instant::now());
        loop {
            let left = timeout.saturating_sub(began.elapsed());
            let arrived = py.detach(|| {
                Result::Ok(self.0.get()?.wait_for_notifications(left.min(SIGNAL_INTERVAL))?)
            })?;
            if !arrived.is_empty() || left <= SIGNAL_INTERVAL {
                return Ok(pairs(arrived));
            }
            py.check_signals()?;
        }
    }

    /// If there are none, `number` is among the events once there are. It is the same at each call.
    fn watch_notifications(&self, py: Python, number: u64) -> Result<Pairs> {
        let waker = self.1.get_or_init(|| Arc::new(CompletionWaker(number)).into());
        py.detach(|| match self.0.get()?.poll_notifications(waker) {
            Poll::Ready(arrived) => Ok(pairs(arrived?)),
            Poll::Pending => Ok(Vec::new()),
        })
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
