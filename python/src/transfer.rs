//! Posting a transfer, and the ways of waiting for it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::task::Poll;
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use slingrail::Error;
use slingrail::tensor::RemoteTensors;

use crate::errors::{Failure, Result};
use crate::events::CompletionWaker;
use crate::fork::ProcessLocal;
use crate::streams::{self, RawStream};

/// How often a wait lets Python handle its signals.
pub const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

pub fn duration(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX)
}

#[pyclass(frozen)]
pub struct Transfer {
    inner: ProcessLocal<slingrail::Transfer>,
    /// The peer's tensors.
    remote: Vec<RemoteTensors>,
    postings: AtomicU64,
    /// The result of the latest posting has been neither returned to a caller nor logged.
    is_unreported: AtomicBool,
}

impl Transfer {
    pub fn new(inner: slingrail::Transfer, remote: Vec<RemoteTensors>) -> Self {
        let (postings, is_unreported) = Default::default();
        Self { inner: ProcessLocal::new(inner), remote, postings, is_unreported }
    }

    /// The first few names, for an error message.
    fn summary(&self) -> String {
        const SHOWN: usize = 8;
        let mut names = self.remote.iter().flat_map(RemoteTensors::names);
        let shown: Vec<_> = names.by_ref().take(SHOWN).map(|it| format!("{it:?}")).collect();
        match names.count() {
            0 => shown.join(", "),
            more => format!("{} and {more} more", shown.join(", ")),
        }
    }

    fn is_done(&self, poll: Poll<slingrail::Result<()>>) -> Result<bool> {
        let Poll::Ready(result) = poll else { return Ok(false) };
        self.is_unreported.store(false, Relaxed);
        result.map(|()| true).map_err(|error| match error {
            Error::Refused { .. } => {
                let cause = "a peer's log says if one has moved";
                let names = self.summary();
                Failure::Ours("RefusedError", format!("{error} (it was for {names}; {cause})"))
            }
            error => error.into(),
        })
    }
}

#[pymethods]
impl Transfer {
    fn post(
        &self,
        py: Python,
        notification: Option<&[u8]>,
        current: Vec<RawStream>,
        given: Option<RawStream>,
    ) -> Result<()> {
        let inner = self.inner.get()?;
        self.report();
        py.detach(|| {
            inner.post_after_all(&streams::to_follow(current, given)?, notification)?;
            self.postings.fetch_add(1, Relaxed);
            self.is_unreported.store(true, Relaxed);
            Ok(())
        })
    }

    fn hold(&self, py: Python, stream: RawStream) -> Result<()> {
        py.detach(|| Ok(self.inner.get()?.hold(&streams::borrow(stream)?)?))
    }

    fn poll(&self, py: Python) -> Result<bool> {
        let inner = self.inner.get()?;
        self.is_done(py.detach(|| inner.poll()))
    }

    /// Returns whether the transfer completed within `seconds`.
    fn wait(&self, py: Python, seconds: f64) -> Result<bool> {
        let (inner, timeout, began) = (self.inner.get()?, duration(seconds), Instant::now());
        loop {
            let left = timeout.saturating_sub(began.elapsed());
            let has_ended =
                self.is_done(py.detach(|| inner.wait_for(left.min(SIGNAL_INTERVAL))))?;
            if has_ended || left <= SIGNAL_INTERVAL {
                return Ok(has_ended);
            }
            py.check_signals()?;
        }
    }

    fn is_running(&self) -> bool {
        self.inner.get().is_ok_and(|inner| inner.wait_for(Duration::ZERO).is_pending())
    }

    /// Returns whether the transfer is running. If so, its completion queues `number` as an event.
    fn watch(&self, number: u64) -> bool {
        let waker = Arc::new(CompletionWaker(number)).into();
        self.inner.get().is_ok_and(|inner| inner.poll_with(&waker).is_pending())
    }

    /// Logs the transfer's failure, unless that has already been reported.
    fn report(&self) {
        let Some(inner) = self.inner.get().ok().filter(|_| self.is_unreported.load(Relaxed)) else {
            return;
        };
        if let Poll::Ready(result) = inner.wait_for(Duration::ZERO)
            && self.is_unreported.swap(false, Relaxed)
            && let Err(error) = result
        {
            tracing::warn!("a transfer that nobody waited for has failed: {error}");
        }
    }

    fn cancel(&self, py: Python) {
        self.report();
        self.is_unreported.store(false, Relaxed);
        if let Ok(inner) = self.inner.get() {
            py.detach(|| inner.cancel());
        }
    }

    fn size(&self) -> Result<usize> {
        Ok(self.inner.get()?.size())
    }
}

/// Waits for the postings that are running to end. Postings that still wait for a GPU stream are
/// abandoned after `timeout` seconds without progress.
#[pyfunction]
pub fn finish(py: Python, transfers: Vec<PyRef<Transfer>>, timeout: f64) -> PyResult<()> {
    let postings: Vec<_> = transfers.iter().map(|it| it.postings.load(Relaxed)).collect();
    let mut left: Vec<_> = transfers.iter().zip(postings).collect();
    let mut last_progress = Instant::now();
    loop {
        let count = left.len();
        left.retain(|(it, posting)| it.is_running() && it.postings.load(Relaxed) == *posting);
        let running = || left.iter().filter_map(|(it, _)| it.inner.get().ok());
        let begun = running().rfind(|it| !it.is_deferred());
        if begun.is_some() || left.len() < count {
            last_progress = Instant::now();
        }
        let is_worth_waiting = |_: &_| last_progress.elapsed() < duration(timeout);
        let Some(next) = begun.or(running().next_back().filter(is_worth_waiting)) else {
            return Ok(());
        };
        let _ = py.detach(|| next.wait_for(SIGNAL_INTERVAL));
        py.check_signals()?;
    }
}
