//! The frameworks' GPU streams.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pyo3::prelude::*;
use slingrail::vmm::{Stream, StreamState};

use crate::errors::Result;
use crate::memory::{Gpu, device};

/// A GPU, and the handle of one of its streams.
pub type RawStream = (Gpu, usize);

pub fn borrow((gpu, handle): RawStream) -> Result<Stream> {
    // SAFETY: the caller holds the stream's Python object, and nothing keeps it past the call.
    Ok(unsafe { Stream::from_raw(&device(gpu)?, handle as *mut _) })
}

/// The current streams that have work left, and the one that the user has given, which replaces its
/// GPU's current stream.
pub fn to_follow(current: Vec<RawStream>, given: Option<RawStream>) -> Result<Vec<Stream>> {
    static HAS_WARNED: AtomicBool = AtomicBool::new(false);
    let mut streams = Vec::from_iter(given.map(borrow).transpose()?);
    for raw in current.into_iter().filter(|(gpu, _)| given.is_none_or(|(its, _)| its != *gpu)) {
        let stream = borrow(raw)?;
        match stream.state()? {
            StreamState::Busy => streams.push(stream),
            StreamState::Capturing if !HAS_WARNED.swap(true, Relaxed) => tracing::warn!(
                "a call during a graph capture takes effect at once, and is no part of the graph"
            ),
            StreamState::Idle | StreamState::Capturing => {}
        }
    }
    Ok(streams)
}

/// Waits for the streams that `to_follow` returns.
#[pyfunction]
pub fn synchronize(py: Python, current: Vec<RawStream>, given: Option<RawStream>) -> Result<()> {
    py.detach(|| {
        for stream in to_follow(current, given)? {
            if stream.state()? == StreamState::Busy {
                stream.synchronize()?;
            }
        }
        Ok(())
    })
}

/// Creates a stream that is never destroyed, and returns its handle.
#[pyfunction]
pub fn new_stream(py: Python, gpu: Gpu) -> Result<usize> {
    py.detach(|| Ok(Box::leak(Box::new(Stream::new(&device(gpu)?)?)).as_raw() as usize))
}
