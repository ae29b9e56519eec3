//! VMM memory for PyTorch: the functions of a pluggable allocator, and ranges that grow in place.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::panic::catch_unwind;
use std::sync::Mutex;

use pyo3::prelude::*;
use slingrail::vmm::{Allocation, Allocator, Buffer, Mapping, Reservation, Stream};
use slingrail::{Device, DeviceError, Memory, Runtime};

use crate::errors::Result;
use crate::lock;

/// A GPU as `(is_hip, ordinal)`.
pub type Gpu = (bool, u32);

pub fn device(gpu @ (is_hip, ordinal): Gpu) -> std::result::Result<Device, DeviceError> {
    static KNOWN: Mutex<BTreeMap<Gpu, Device>> = Mutex::new(BTreeMap::new());
    if let Some(device) = lock(&KNOWN).get(&gpu) {
        return Ok(device.clone());
    }
    let device = Device::new(if is_hip { Runtime::Hip } else { Runtime::Cuda }, ordinal)?;
    Ok(lock(&KNOWN).entry(gpu).or_insert(device).clone())
}

/// The buffers that are allocated to PyTorch, by address.
static ALLOCATED: Mutex<BTreeMap<usize, Buffer>> = Mutex::new(BTreeMap::new());

extern "C" fn allocate<const IS_HIP: bool>(size: usize, ordinal: c_int, _: *mut c_void) -> usize {
    let attempt = || {
        let buffer = Allocator::new(&device((IS_HIP, ordinal as u32))?)?.allocate(size)?;
        let address = buffer.address();
        lock(&ALLOCATED).insert(address, buffer);
        Ok(address)
    };
    let warn = |error: &DeviceError| tracing::warn!("the memory pool cannot allocate: {error}");
    // PyTorch raises its own error for a null pointer.
    catch_unwind(|| attempt().inspect_err(warn).unwrap_or(0)).unwrap_or(0)
}

extern "C" fn free(address: usize, _: usize, _: c_int, stream: usize) {
    let _ = catch_unwind(|| {
        let Some(buffer) = lock(&ALLOCATED).remove(&address) else { return };
        // SAFETY: PyTorch passes the stream on which the memory was used, and never destroys one.
        let stream = unsafe { Stream::from_raw(buffer.device(), stream as *mut _) };
        // Unlike the runtime's own free, unmapping does not wait for kernels.
        if let Err(error) = stream.synchronize() {
            tracing::warn!("the memory pool keeps a buffer that may be in use: {error}");
            std::mem::forget(buffer);
        }
    });
}

/// The addresses of the two functions that PyTorch calls.
#[pyfunction]
pub fn allocator_functions(is_hip: bool) -> (usize, usize) {
    let allocate = if is_hip { allocate::<true> } else { allocate::<false> };
    (allocate as usize, free as *const () as usize)
}

/// A reserved address range, with memory mapped at its start.
#[pyclass(frozen)]
pub struct Arena(Mutex<Mapping>);

#[pymethods]
impl Arena {
    #[new]
    fn new(py: Python, gpu: Gpu, limit: usize) -> Result<Self> {
        py.detach(|| Ok(Self(Reservation::new(&device(gpu)?, limit)?.map(0, &[])?.into())))
    }

    /// Makes at least `size` bytes usable, and gives their address.
    fn grow(&self, py: Python, size: usize) -> Result<usize> {
        py.detach(|| {
            let mut mapping = lock(&self.0);
            if let Some(lacking @ 1..) = size.checked_sub(mapping.size()) {
                // Each chunk costs a memory registration on every NIC, so avoid small chunks.
                let ample = mapping.size() / 16;
                let mut extend = |len| {
                    Allocation::new(mapping.device(), len).and_then(|it| mapping.extend(it.into()))
                };
                if ample <= lacking || extend(ample).is_err() {
                    extend(lacking)?;
                }
            }
            Ok(mapping.address())
        })
    }
}
