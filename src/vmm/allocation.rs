//! Layer 1: physical memory.

use super::support::Support;
use crate::device::{Device, DeviceError, Result, warn_if_failed};

/// Physical GPU memory without an address. [`Reservation::map`](super::Reservation::map) gives it one.
///
/// A mapping holds an `Arc` of the allocation, which is released once it is neither held nor
/// mapped.
#[derive(Debug)]
pub struct Allocation {
    device: Device,
    handle: u64,
    size: usize,
}

impl Allocation {
    /// Allocates `size` bytes, rounded up to the device's granularity, of unspecified content.
    pub fn new(device: &Device, size: usize) -> Result<Self, DeviceError> {
        Self::with(&*Support::probe(device)?, size)
    }

    pub(super) fn with(support: &Support, size: usize) -> Result<Self> {
        let (device, size) = (support.device.clone(), support.whole_granules(size)?);
        let handle = device.enter(|driver| driver.create_physical(device.ordinal(), size))?;
        Ok(Self { device, handle, size })
    }

    /// The device that holds the memory.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The size in bytes, after rounding.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The `hipMemGenericAllocationHandle_t` or `CUmemGenericAllocationHandle`, which stays ours.
    pub fn as_raw(&self) -> u64 {
        self.handle
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and is released once.
        let result = self.device.enter(|driver| unsafe { driver.release_physical(self.handle) });
        warn_if_failed("release physical GPU memory", result);
    }
}
