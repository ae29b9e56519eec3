//! Engines and peers.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock};
use std::task::{Poll, Waker};
use std::time::Instant;

use pyo3::prelude::*;
use pyo3::types::PyList;
use slingrail::{Counters, Notification, Settings};

use crate::closable::Closable;
use crate::errors::Result;
use crate::events::CompletionWaker;
use crate::lock;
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

#[derive(Default)]
struct Collecting {
    /// That of all who await the notifications.
    waker: OnceLock<Waker>,
    /// Notifications whose caller was interrupted. The lock is taken only with the GIL held.
    put_back: Mutex<Pairs>,
}

#[pyclass(frozen)]
pub struct Engine(pub Closable<slingrail::Engine>, Collecting);

impl Engine {
    fn take(
        &self,
        py: Python,
        taken: &Bound<PyList>,
        collect: impl FnOnce(&slingrail::Engine) -> slingrail::Result<Vec<Notification>> + Send,
    ) -> Result<()> {
        let mut pairs = std::mem::take(&mut *lock(&self.1.put_back));
        if pairs.is_empty() {
            let arrived = py.detach(|| Result::Ok(collect(&*self.0.get()?)?))?;
            pairs.extend(arrived.into_iter().map(|it| (it.sender, it.message)));
        }
        Ok(pairs.into_iter().try_for_each(|pair| taken.append(pair))?)
    }
}

#[pymethods]
impl Engine {
    #[new]
    fn new(py: Python, name: &str, given: Vec<(String, String)>) -> Result<Self> {
        let mut settings = Settings::default();
        given.iter().try_for_each(|(name, value)| settings.set(name, value))?;
        let engine = py.detach(|| slingrail::Engine::new(name, settings))?;
        Ok(Self(Closable::new(engine, "the engine has"), Collecting::default()))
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

    /// Waits for up to `seconds` if there are none. They are added to `taken` and not returned, since
    /// a signal handler's exception would drop a result.
    fn notifications(&self, py: Python, seconds: f64, taken: &Bound<PyList>) -> Result<()> {
        if seconds <= 0.0 {
            return self.take(py, taken, |engine| Ok(engine.notifications()));
        }
        let (timeout, began) = (duration(seconds), Instant::now());
        loop {
            let left = timeout.saturating_sub(began.elapsed());
            self.take(py, taken, |engine| {
                engine.wait_for_notifications(left.min(SIGNAL_INTERVAL))
            })?;
            if !taken.is_empty() || left <= SIGNAL_INTERVAL {
                return Ok(());
            }
            py.check_signals()?;
        }
    }

    /// If there are none, `number` is among the events once there are. It is the same at each call.
    fn watch_notifications(&self, py: Python, number: u64, taken: &Bound<PyList>) -> Result<()> {
        let waker = self.1.waker.get_or_init(|| Arc::new(CompletionWaker(number)).into());
        self.take(py, taken, |engine| match engine.poll_notifications(waker) {
            Poll::Ready(arrived) => arrived,
            Poll::Pending => Ok(Vec::new()),
        })
    }

    /// The next call takes these first.
    fn put_back(&self, taken: Pairs) {
        lock(&self.1.put_back).splice(..0, taken);
        self.1.waker.get().into_iter().for_each(Waker::wake_by_ref);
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
