//! Posting a transfer, and the ways of waiting for it.

use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use slingrail::vmm::Stream;

use crate::errors::Result;
use crate::events::Ending;
use crate::memory::{Gpu, device};

/// How often a wait lets Python handle its signals.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

/// A GPU, and the handle of one of its streams.
type RawStream = (Gpu, usize);

fn borrow((gpu, handle): RawStream) -> Result<Stream> {
    // SAFETY: the caller holds the stream's Python object, and nothing keeps it past the call.
    Ok(unsafe { Stream::from_raw(&device(gpu)?, handle as *mut _) })
}

fn is_done(poll: Poll<slingrail::Result<()>>) -> Result<bool> {
    Ok(poll?.is_ready())
}

#[pyclass(frozen)]
pub struct Transfer(pub slingrail::Transfer);

#[pymethods]
impl Transfer {
    fn post(
        &self,
        py: Python,
        notification: Option<&[u8]>,
        after: Option<RawStream>,
    ) -> Result<()> {
        py.detach(|| match after {
            Some(stream) => Ok(self.0.post_after(&borrow(stream)?, notification)?),
            None => Ok(self.0.post(notification)?),
        })
    }

    fn hold(&self, py: Python, stream: RawStream) -> Result<()> {
        py.detach(|| Ok(self.0.hold(&borrow(stream)?)?))
    }

    fn poll(&self, py: Python) -> Result<bool> {
        is_done(py.detach(|| self.0.poll()))
    }

    fn is_running(&self) -> bool {
        self.0.wait_for(Duration::ZERO).is_pending()
    }

    /// Says whether it ended in time.
    fn wait(&self, py: Python, seconds: f64) -> Result<bool> {
        let patience = Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX);
        let began = Instant::now();
        loop {
            let left = patience.saturating_sub(began.elapsed());
            let has_ended = is_done(py.detach(|| self.0.wait_for(left.min(SIGNAL_INTERVAL))))?;
            if has_ended || left <= SIGNAL_INTERVAL {
                return Ok(has_ended);
            }
            py.check_signals()?;
        }
    }

    /// Says whether it is done. If not, `number` is among the events once it has ended.
    fn watch(&self, number: u64) -> Result<bool> {
        is_done(self.0.poll_with(&Arc::new(Ending(number)).into()))
    }

    fn cancel(&self, py: Python) {
        py.detach(|| self.0.cancel());
    }

    fn size(&self) -> usize {
        self.0.size()
    }
}
