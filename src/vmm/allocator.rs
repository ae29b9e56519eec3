//! Layer 3: allocate, reserve, map and grant in one step.

use std::sync::Arc;

use super::support::Support;
use super::{Allocation, Mapping, Reservation};
use crate::device::{Access, Device, DeviceError, Memory, Result, Stream};

/// Makes VMM buffers on one device. Cheap to clone.
#[derive(Clone, Debug)]
pub struct Allocator {
    pub(super) support: Arc<Support>,
    stream: Stream,
}

/// One allocation, mapped in a reservation of its own. It is freed on drop, without waiting for
/// kernels; a [`Pool`](super::Pool) does wait.
#[derive(Debug)]
pub struct Buffer {
    /// `None` in an empty buffer.
    mapping: Option<Mapping>,
    size: usize,
    stream: Stream,
}

impl Allocator {
    /// Finds the device's granularity, and the peers that can reach it.
    ///
    /// # Errors
    ///
    /// [`DeviceError::NoVmm`] if the device has no virtual memory management.
    pub fn new(device: &Device) -> Result<Self, DeviceError> {
        Ok(Self { support: Support::probe(device)?, stream: Stream::shared(device)? })
    }

    /// The device on which buffers are allocated.
    pub fn device(&self) -> &Device {
        &self.support.device
    }

    /// The unit in which physical memory and addresses are taken, in bytes.
    pub fn granularity(&self) -> usize {
        self.support.granularity
    }

    /// Allocates `size` bytes of unspecified content, which the device and each peer that can reach
    /// it may read and write. An empty buffer takes no memory, and has address 0.
    pub fn allocate(&self, size: usize) -> Result<Buffer, DeviceError> {
        let mapping = (size > 0).then(|| self.map(size)).transpose()?;
        Ok(Buffer { mapping, size, stream: self.stream.clone() })
    }

    pub(super) fn map(&self, size: usize) -> Result<Mapping> {
        let allocation = Arc::new(Allocation::with(&self.support, size)?);
        Reservation::with(self.support.clone(), size)?.map(0, &[allocation])
    }
}

impl Buffer {
    /// The device that holds the buffer.
    pub fn device(&self) -> &Device {
        self.stream.device()
    }

    /// The buffer's physical memory, which can be mapped elsewhere too. An empty buffer has none.
    pub fn allocation(&self) -> Option<&Arc<Allocation>> {
        self.mapping.as_ref()?.first_slice()
    }

    /// Asks the runtime what `device` may do with the buffer.
    pub fn access(&self, device: &Device) -> Result<Access, DeviceError> {
        self.mapping.as_ref().map_or(Ok(Access::None), |mapping| mapping.access(device))
    }

    /// Copies `bytes` in at `offset`. Waits for that copy, but not for the application's streams.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<(), DeviceError> {
        self.stream.write(self, offset, bytes)
    }

    /// Fills `bytes` from `offset`. Waits for that copy, but not for the application's streams.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<(), DeviceError> {
        self.stream.read(self, offset, bytes)
    }
}

// SAFETY: the range lies in a mapping that never changes.
unsafe impl Memory for Buffer {
    fn address(&self) -> usize {
        self.mapping.as_ref().map_or(0, Mapping::address)
    }

    fn size(&self) -> usize {
        self.size
    }
}
