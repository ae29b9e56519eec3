//! An ordinary allocation of GPU memory.

use super::error::{DeviceError, warn_if_failed};
use super::{Device, Stream};
use crate::device::Memory;

/// GPU memory from `hipMalloc` or `cuMemAlloc`, freed on drop.
///
/// ```no_run
/// # fn main() -> Result<(), slingrail::DeviceError> {
/// use slingrail::{Device, DeviceBuffer, Runtime};
///
/// let buffer = DeviceBuffer::new(&Device::new(Runtime::Hip, 0)?, 1 << 20)?;
/// buffer.write(64, b"weights")?;
/// let mut bytes = [0; 7];
/// buffer.read(64, &mut bytes)?;
/// assert_eq!(&bytes, b"weights");
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct DeviceBuffer {
    address: usize,
    size: usize,
    stream: Stream,
}

impl DeviceBuffer {
    /// Allocates `size` bytes of unspecified content. An empty buffer has address 0.
    pub fn new(device: &Device, size: usize) -> Result<Self, DeviceError> {
        Self::on(Stream::shared(device)?, size)
    }

    /// A buffer that both NICs and our own kernels use. An AMD GPU does not cache it.
    pub(crate) fn for_nic(device: &Device, size: usize) -> Result<Self, DeviceError> {
        let stream = Stream::shared(device)?;
        Ok(Self { address: device.enter(|driver| driver.allocate_for_nic(size))?, size, stream })
    }

    pub(super) fn on(stream: Stream, size: usize) -> Result<Self, DeviceError> {
        let address = match size {
            0 => 0,
            _ => stream.device().enter(|driver| driver.allocate(size))?,
        };
        Ok(Self { address, size, stream })
    }

    /// The device that holds the buffer.
    pub fn device(&self) -> &Device {
        self.stream.device()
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

// SAFETY: the range is fixed until the drop, and is only ever copied.
unsafe impl Memory for DeviceBuffer {
    fn address(&self) -> usize {
        self.address
    }

    fn size(&self) -> usize {
        self.size
    }
}

impl Drop for DeviceBuffer {
    fn drop(&mut self) {
        if self.size > 0 {
            // SAFETY: the allocation is ours, and the runtime waits for work that uses it.
            let result = self.device().enter(|driver| unsafe { driver.free(self.address) });
            warn_if_failed("free GPU memory", result);
        }
    }
}
