//! Asynchronous copies between scattered device memory and contiguous bytes.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use super::driver::{CopyKind, Driver};
use super::error::{Result, warn_if_failed};
use super::kernel::{Extent, Kernel, Packing};
use super::{Device, Stream, Ticket, Timeline};
use crate::sys::logging;

/// Up to this many pieces, the kernel is no faster than one copy call each.
const FEW_PIECES: usize = 4;
/// A copy of this size takes as long as the call that queues it.
const LARGE_PIECE: usize = 128 << 10;
/// From this mean piece size, a batch for the copy engines keeps up with a network. Unlike a kernel
/// that stalls on host memory, a batch takes no compute from the model.
const BATCHED_PIECE: usize = 16 << 10;

/// Where the packed bytes lie.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Packed {
    Host(usize),
    Device(usize),
}

/// Gathers and scatters on a high-priority stream. A call carries at most 2 MiB in 16,384 pieces.
#[derive(Debug)]
pub(crate) struct Copier {
    device: Device,
    kernel: Option<Kernel>,
    /// The kernel, once `kernel_loader` has loaded it on another thread.
    loaded: Arc<Mutex<Option<Kernel>>>,
    timeline: Timeline,
}

impl Copier {
    /// The first copier on a device compiles the kernel, which can take a second.
    pub fn new(device: &Device) -> Result<Self> {
        let mut copier = Self::without_kernel(device)?;
        copier.kernel = Kernel::load(device)?;
        Ok(copier)
    }

    /// A copier that makes one copy call for each piece.
    pub fn without_kernel(device: &Device) -> Result<Self> {
        Ok(Self {
            device: device.clone(),
            kernel: None,
            loaded: Arc::default(),
            timeline: Timeline::new(Stream::for_copier(device)?)?,
        })
    }

    pub fn wants_kernel(pieces: &[Extent]) -> bool {
        total_if_small(pieces).is_some()
    }

    /// A closure that loads the kernel, to run on another thread. The copier then uses the kernel.
    pub fn kernel_loader(&self) -> impl FnOnce() + Send + use<> {
        let (device, loaded) = (self.device.clone(), self.loaded.clone());
        move || match Kernel::load(&device) {
            Ok(kernel) => *loaded.lock().unwrap_or_else(PoisonError::into_inner) = kernel,
            Err(error) => {
                logging::warn!("small pieces of GPU memory are copied one by one: {error}")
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

    /// Polls a ticket. The call never blocks, and is normally one load from memory.
    pub fn is_done(&mut self, ticket: Ticket) -> Result<bool> {
        self.timeline.poll(ticket)
    }

    /// Waits for every copy started so far.
    pub fn wait(&mut self, timeout: Duration) -> Result<()> {
        self.timeline.wait(self.timeline.latest(), timeout)
    }

    /// Starts a copy between `pieces` and contiguous bytes. After an error no copy is in flight.
    ///
    /// Unpinned host memory works, but is copied piece by piece, and the runtime's calls then
    /// block.
    ///
    /// # Safety
    ///
    /// Each piece must lie in one chunk of this device, and `packed` must have room for them all.
    /// Both must stay valid, and the packed bytes be left alone, until the ticket is done.
    pub unsafe fn start(
        &mut self,
        packing: Packing,
        packed: Packed,
        pieces: &[Extent],
    ) -> Result<Ticket> {
        let total = total_if_small(pieces);
        let Self { device, kernel, loaded, timeline } = self;
        if total.is_some() && kernel.is_none() {
            *kernel = loaded.lock().unwrap_or_else(PoisonError::into_inner).take();
        }
        // SAFETY: the caller's promise, and the stream is waited for after an error.
        device.enter(|driver| unsafe {
            driver.fence(timeline.stream().handle())?;
            let within_reach = || match packed {
                Packed::Host(address) => driver.device_address_of_host(address).ok(),
                Packed::Device(address) => Some(address),
            };
            let kernel = kernel.as_mut().zip(total).and_then(|it| Some((it, within_reach()?)));
            let result = match kernel {
                Some(((_, total), at))
                    if matches!(packed, Packed::Host(_))
                        && total >= pieces.len() * BATCHED_PIECE
                        && driver.has_batches() =>
                {
                    let stream = timeline.stream().handle();
                    let queued = driver.copy_batch(stream, &mut copies(packing, at, pieces));
                    queued.and_then(|()| timeline.mark_with(driver))
                }
                Some(((kernel, total), at)) => {
                    kernel.run(driver, timeline, packing, at, pieces, total)
                }
                None => copy_each(driver, timeline, packing, packed, pieces),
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

/// The total length of the pieces, if they are many and small enough for the kernel.
fn total_if_small(pieces: &[Extent]) -> Option<usize> {
    let total = (pieces.len() > FEW_PIECES).then(|| pieces.iter().map(|piece| piece.len).sum());
    total.filter(|total| (1..pieces.len() * LARGE_PIECE).contains(total))
}

/// The destination, source and length of each piece that has bytes.
fn copies(
    packing: Packing,
    mut packed: usize,
    pieces: &[Extent],
) -> impl Iterator<Item = (usize, usize, usize)> {
    pieces.iter().filter(|piece| piece.len > 0).map(move |&Extent { address, len }| {
        packed += len;
        match packing {
            Packing::Gather => (packed - len, address, len),
            Packing::Scatter => (address, packed - len, len),
        }
    })
}

/// # Safety
///
/// As for `Copier::start`.
unsafe fn copy_each(
    driver: &dyn Driver,
    timeline: &mut Timeline,
    packing: Packing,
    packed: Packed,
    pieces: &[Extent],
) -> Result<Ticket> {
    let (at, direction) = match (packed, packing) {
        (Packed::Host(at), Packing::Gather) => (at, CopyKind::ToHost),
        (Packed::Host(at), Packing::Scatter) => (at, CopyKind::ToDevice),
        (Packed::Device(at), _) => (at, CopyKind::WithinDevice),
    };
    for (to, from, len) in copies(packing, at, pieces) {
        // SAFETY: the caller's promise.
        unsafe { driver.copy(timeline.stream().handle(), direction, to, from, len) }?;
    }
    timeline.mark_with(driver)
}

impl Drop for Copier {
    fn drop(&mut self) {
        if let Err(error) = self.wait(Timeline::TIME_LIMIT) {
            logging::warn!("leaking a copier's buffers, which may still be in use: {error}");
            std::mem::forget(self.kernel.take());
        }
    }
}
