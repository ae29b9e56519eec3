//! Page-locked host memory, which a GPU copies to and from without the CPU.

use super::Device;
use super::error::{Result, warn_if_failed};

/// Keeps host memory page-locked, without owning it.
#[derive(Debug)]
pub(crate) struct Pinned {
    device: Device,
    address: usize,
}

impl Device {
    /// Page-locks a range for every device of this runtime.
    ///
    /// # Safety
    ///
    /// The range must stay mapped while the result lives, and no copy may use it past then.
    pub(crate) unsafe fn pin(&self, address: usize, len: usize) -> Result<Pinned> {
        // SAFETY: the caller's promise.
        self.enter(|driver| unsafe { driver.pin(address, len) })?;
        Ok(Pinned { device: self.clone(), address })
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: the caller of `pin` promised that no copy is still under way.
        let result = self.device.enter(|driver| unsafe { driver.unpin(self.address) });
        warn_if_failed("unpin host memory", result);
    }
}

/// Page-locked, coherent memory from the runtime. Its owner waits for the GPU before dropping it.
#[derive(Debug)]
pub(super) struct HostAllocation {
    device: Device,
    address: usize,
}

impl HostAllocation {
    pub fn new(device: &Device, size: usize) -> Result<Self> {
        let address = device.enter(|driver| driver.allocate_host(size))?;
        Ok(Self { device: device.clone(), address })
    }

    /// Aligned for any scalar.
    pub fn address(&self) -> usize {
        self.address
    }
}

impl Drop for HostAllocation {
    fn drop(&mut self) {
        // SAFETY: the memory is ours, and its owner has waited for the GPU.
        let result = self.device.enter(|driver| unsafe { driver.free_host(self.address) });
        warn_if_failed("free pinned host memory", result);
    }
}
