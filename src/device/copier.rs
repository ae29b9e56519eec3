//! Asynchronous copies between scattered device memory and contiguous host memory.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use super::driver::{CopyKind, Driver};
use super::error::{Result, warn_if_failed};
use super::kernel::{Extent, Kernel};
use super::{Device, Stream, Ticket, Timeline};

/// The kernel costs three calls into the runtime, so it gains nothing on this many pieces.
const FEW_PIECES: usize = 4;
/// A copy of this size takes as long as the call that queues it.
const LARGE_PIECE: usize = 128 << 10;

/// Gathers and scatters on a stream of its own. A call carries at most 1 MiB in 16,384 pieces.
#[derive(Debug)]
pub(crate) struct Copier {
    device: Device,
    kernel: Option<Kernel>,
    /// Where another thread leaves the kernel.
    loaded: Arc<Mutex<Option<Kernel>>>,
    timeline: Timeline,
}

impl Copier {
    /// The first one on a device compiles the kernel, which can take a second.
    pub fn new(device: &Device) -> Result<Self> {
        let mut copier = Self::without_kernel(device)?;
        copier.kernel = Kernel::load(copier.timeline.stream())?;
        Ok(copier)
    }

    /// Makes a copy call for each piece.
    pub fn without_kernel(device: &Device) -> Result<Self> {
        Ok(Self {
            device: device.clone(),
            kernel: None,
            loaded: Arc::default(),
            timeline: Timeline::new(Stream::urgent(device)?)?,
        })
    }

    /// Starts to copy `pieces` to consecutive bytes at `host`. After an error nothing still moves.
    ///
    /// Host memory that is not pinned works, but the runtime then waits for the copy.
    ///
    /// # Safety
    ///
    /// Each piece must lie in one chunk of this device, and `host` must have room for them all.
    /// Both must stay valid, and the host bytes be left alone, until the ticket is done.
    pub unsafe fn gather(&mut self, pieces: &[Extent], host: *mut u8) -> Result<Ticket> {
        // SAFETY: the caller's promise.
        unsafe { self.start(CopyKind::ToHost, host as usize, pieces) }
    }

    /// Starts to copy consecutive bytes at `host` to `pieces`. After an error nothing still moves.
    ///
    /// # Safety
    ///
    /// As for `gather`.
    pub unsafe fn scatter(&mut self, host: *const u8, pieces: &[Extent]) -> Result<Ticket> {
        // SAFETY: the caller's promise.
        unsafe { self.start(CopyKind::ToDevice, host as usize, pieces) }
    }

    pub fn wants_kernel(pieces: &[Extent]) -> bool {
        let total: usize = pieces.iter().map(|piece| piece.len).sum();
        pieces.len() > FEW_PIECES && (1..pieces.len() * LARGE_PIECE).contains(&total)
    }

    /// Work for another thread, after which the copier uses the kernel.
    pub fn kernel_loader(&self) -> impl FnOnce() + Send + use<> {
        let (stream, loaded) = (self.timeline.stream().clone(), self.loaded.clone());
        move || match Kernel::load(&stream) {
            Ok(kernel) => *loaded.lock().unwrap_or_else(PoisonError::into_inner) = kernel,
            Err(error) => {
                tracing::warn!("small pieces of GPU memory are copied one by one: {error}")
            }
        }
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Whether another copy can start without an allocation, which may block.
    pub fn has_room(&self) -> bool {
        self.kernel.as_ref().is_none_or(|kernel| kernel.has_free_table(&self.timeline))
    }

    /// Never blocks, and is normally one load from memory.
    pub fn is_done(&mut self, ticket: Ticket) -> Result<bool> {
        self.timeline.poll(ticket)
    }

    /// Waits for every copy started so far.
    pub fn wait(&mut self, timeout: Duration) -> Result<()> {
        self.timeline.wait(self.timeline.latest(), timeout)
    }

    /// # Safety
    ///
    /// As for `gather`.
    unsafe fn start(
        &mut self,
        direction: CopyKind,
        host: usize,
        pieces: &[Extent],
    ) -> Result<Ticket> {
        let total: usize = pieces.iter().map(|piece| piece.len).sum();
        let many_and_small = Self::wants_kernel(pieces);
        let Self { device, kernel, loaded, timeline } = self;
        if many_and_small && kernel.is_none() {
            *kernel = loaded.lock().unwrap_or_else(PoisonError::into_inner).take();
        }
        // SAFETY: the caller's promise, and the stream is waited for after an error.
        device.enter(|driver| unsafe {
            let result = match kernel.as_mut().filter(|_| many_and_small) {
                Some(kernel) => kernel.run(driver, timeline, direction, host, pieces, total),
                None => copy_each(driver, timeline, direction, host, pieces),
            };
            if result.is_err() {
                // If this fails too, the device has stopped, and so have its copies.
                let stopped = driver.synchronize(timeline.stream().handle());
                warn_if_failed("finish the copies before a failed one", stopped);
            }
            result
        })
    }
}

/// # Safety
///
/// As for `Copier::gather`.
unsafe fn copy_each(
    driver: &dyn Driver,
    timeline: &mut Timeline,
    direction: CopyKind,
    mut host: usize,
    pieces: &[Extent],
) -> Result<Ticket> {
    for piece in pieces.iter().filter(|piece| piece.len > 0) {
        let (to, from) = match direction {
            CopyKind::ToHost => (host, piece.address),
            _ => (piece.address, host),
        };
        // SAFETY: the caller's promise.
        unsafe { driver.copy(timeline.stream().handle(), direction, to, from, piece.len) }?;
        host += piece.len;
    }
    timeline.mark_with(driver)
}

impl Drop for Copier {
    fn drop(&mut self) {
        if let Err(error) = self.wait(Timeline::PATIENCE) {
            tracing::warn!("leaking a copier's buffers, which may still be in use: {error}");
            std::mem::forget(self.kernel.take());
        }
    }
}
