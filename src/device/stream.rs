//! Streams: a GPU's ordered queues of work.

use std::ffi::c_void;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use super::Device;
use super::driver::CopyKind;
use super::error::{DeviceError, Result, warn_if_failed};
use crate::device::Memory;
use crate::sys::fork::PerProcess;

/// A HIP or CUDA stream. Clones are the same stream.
#[derive(Clone, Debug)]
pub struct Stream(Arc<RawStream>);

/// What a stream is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StreamState {
    /// The stream has finished all its queued work.
    Idle,
    /// The stream has unfinished work.
    Busy,
    /// Work queued on the stream is recorded into a graph, and not run.
    Capturing,
}

#[derive(Debug)]
struct RawStream {
    device: Device,
    raw: usize,
    owned: bool,
}

impl Stream {
    /// A new stream that does not synchronise with the default stream.
    pub fn new(device: &Device) -> Result<Self, DeviceError> {
        Self::create(device, false)
    }

    /// A high-priority stream for our own copies, which must not queue behind the model's work.
    pub(crate) fn urgent(device: &Device) -> Result<Self> {
        Self::create(device, true)
    }

    /// One of the few high-priority streams that all the copiers of a device share. CUDA has eight
    /// hardware queues, and with more active streams it queues one behind a stream that waits for
    /// us.
    pub(crate) fn for_copier(device: &Device) -> Result<Self> {
        const STREAMS: usize = 3;
        type Pool = Vec<(Device, Weak<RawStream>)>;
        static POOL: PerProcess<Mutex<Pool>> = PerProcess::new();
        let pool = || POOL.get().lock().unwrap_or_else(PoisonError::into_inner);
        let least_used = {
            let mut pool = pool();
            pool.retain(|(_, stream)| stream.strong_count() > 0);
            let of_device =
                pool.iter().filter(|(owner, _)| owner == device).map(|(_, stream)| stream);
            let is_full = of_device.clone().count() >= STREAMS;
            of_device.filter(|_| is_full).min_by_key(|it| it.strong_count()).and_then(Weak::upgrade)
        };
        if let Some(stream) = least_used {
            return Ok(Self(stream));
        }
        // The lock is not held here, so that a stuck GPU blocks no other.
        let stream = Self::urgent(device)?;
        pool().push((device.clone(), Arc::downgrade(&stream.0)));
        Ok(stream)
    }

    fn create(device: &Device, is_urgent: bool) -> Result<Self> {
        let raw = device.enter(|driver| driver.create_stream(is_urgent))?;
        Ok(Self(Arc::new(RawStream { device: device.clone(), raw, owned: true })))
    }

    /// Borrows the application's `hipStream_t` or `CUstream`.
    ///
    /// # Safety
    ///
    /// `raw` must be a stream of `device` (on CUDA, of its primary context), other than the
    /// per-thread default one. It must outlive the result and everything made from it.
    pub unsafe fn from_raw(device: &Device, raw: *mut c_void) -> Self {
        Self(Arc::new(RawStream { device: device.clone(), raw: raw as usize, owned: false }))
    }

    /// The stream that all buffers of a device share for their `read` and `write`.
    pub(crate) fn shared(device: &Device) -> Result<Self> {
        static SHARED: PerProcess<Mutex<Vec<Weak<RawStream>>>> = PerProcess::new();
        let mut shared = SHARED.get().lock().unwrap_or_else(PoisonError::into_inner);
        shared.retain(|stream| stream.strong_count() > 0);
        let mut live = shared.iter().filter_map(Weak::upgrade);
        if let Some(handle) = live.find(|handle| handle.device == *device) {
            return Ok(Self(handle));
        }
        let stream = Self::urgent(device)?;
        shared.push(Arc::downgrade(&stream.0));
        Ok(stream)
    }

    /// The `hipStream_t` or `CUstream`, on which the application may launch its own work.
    pub fn as_raw(&self) -> *mut c_void {
        self.0.raw as _
    }

    pub(super) fn handle(&self) -> usize {
        self.0.raw
    }

    /// The device on which its work runs.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Waits for everything queued so far, however long that takes.
    pub fn synchronize(&self) -> Result<(), DeviceError> {
        // SAFETY: the stream is live.
        self.device().enter(|driver| unsafe { driver.synchronize(self.handle()) })
    }

    /// Queries the stream, without waiting or breaking a graph capture. Fails if its work has
    /// failed.
    pub fn state(&self) -> Result<StreamState, DeviceError> {
        // SAFETY: the stream is live.
        self.device().enter(|driver| unsafe {
            // Querying a stream would invalidate its capture.
            if driver.is_capturing(self.handle())? {
                return Ok(StreamState::Capturing);
            }
            Ok(if driver.is_idle(self.handle())? { StreamState::Idle } else { StreamState::Busy })
        })
    }

    /// Whether work queued now would be recorded into a graph and not run.
    pub(crate) fn is_capturing(&self) -> Result<bool> {
        // SAFETY: the stream is live.
        self.device().enter(|driver| unsafe { driver.is_capturing(self.handle()) })
    }

    /// Queues a copy of `len` bytes of GPU memory. Either range may span several allocations or
    /// reservations; the copy is split there, as the runtimes require.
    ///
    /// # Safety
    ///
    /// The ranges must not overlap, and must stay mapped until the stream has passed the copy, even
    /// if an error is returned. This stream's device must have access to both.
    pub unsafe fn copy(&self, to: usize, from: usize, len: usize) -> Result<(), DeviceError> {
        if len == 0 {
            return Ok(());
        }
        let mut cuts = self.segment_bounds(to, len)?;
        cuts.extend(self.segment_bounds(from, len)?);
        cuts.sort_unstable();
        cuts.dedup();
        let starts = std::iter::once(&0).chain(&cuts);
        let parts = starts.zip(&cuts).map(|(start, end)| (to + start, from + start, end - start));
        // SAFETY: the caller's promise, and no part crosses a chunk boundary.
        unsafe { self.copy_unsplit(parts) }
    }

    /// Queues copies, each given as destination, source and length.
    ///
    /// # Safety
    ///
    /// As for `copy`, and each range must lie in one chunk.
    pub(crate) unsafe fn copy_unsplit(
        &self,
        mut copies: impl Iterator<Item = (usize, usize, usize)> + Send,
    ) -> Result<()> {
        // SAFETY: the caller's promise, and the stream is live.
        self.device().enter(|driver| unsafe {
            driver.fence(self.handle())?;
            copies.try_for_each(|(to, from, len)| {
                driver.copy(self.handle(), CopyKind::WithinDevice, to, from, len)
            })
        })
    }

    /// The offsets at which a range's chunks end, the last being `len`.
    fn segment_bounds(&self, address: usize, len: usize) -> Result<Vec<usize>> {
        let owner = Device::of(address)?.filter(|owner| owner.runtime() == self.device().runtime());
        let chunks = owner.as_ref().unwrap_or(self.device()).chunks(address, len)?;
        Ok(chunks.iter().map(|chunk| len.min(chunk.base + chunk.len - address)).collect())
    }

    /// Copies `bytes` into `memory`, which lies in one allocation or reservation, and waits.
    pub(crate) fn write(&self, memory: &dyn Memory, offset: usize, bytes: &[u8]) -> Result<()> {
        let to = address_within(memory, offset, bytes.len())?;
        // SAFETY: both ranges are borrowed for the whole call.
        unsafe { self.copy_now(CopyKind::ToDevice, to, bytes.as_ptr() as usize, bytes.len()) }
    }

    /// Fills `bytes` from `memory`, which lies in one allocation or reservation.
    pub(crate) fn read(&self, memory: &dyn Memory, offset: usize, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the memory is borrowed for the whole call.
        unsafe { self.read_raw(address_within(memory, offset, bytes.len())?, bytes) }
    }

    /// # Safety
    ///
    /// `bytes.len()` bytes at `from` lie in one allocation or reservation, which outlives the call.
    pub(crate) unsafe fn read_raw(&self, from: usize, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.copy_now(CopyKind::ToHost, bytes.as_mut_ptr() as usize, from, bytes.len()) }
    }

    /// # Safety
    ///
    /// Both ranges must be valid during the call.
    unsafe fn copy_now(
        &self,
        direction: CopyKind,
        to: usize,
        from: usize,
        len: usize,
    ) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        // SAFETY: the caller's promise; the copy has ended when this returns.
        self.device().enter(|driver| unsafe {
            if driver.is_capturing(self.handle())? {
                return Err(Self::capturing());
            }
            driver.fence(self.handle())?;
            driver.copy(self.handle(), direction, to, from, len)?;
            driver.synchronize(self.handle())
        })
    }

    pub(crate) fn refuse_capture(&self) -> Result<()> {
        if self.is_capturing()? { Err(Self::capturing()) } else { Ok(()) }
    }

    pub(crate) fn capturing() -> DeviceError {
        DeviceError::invalid("the stream is being captured into a graph; end the capture first")
    }
}

fn address_within(memory: &dyn Memory, offset: usize, len: usize) -> Result<usize> {
    let size = memory.size();
    if offset > size || len > size - offset {
        return Err(DeviceError::invalid(format!(
            "{len} bytes at offset {offset} do not fit in a buffer of {size} bytes"
        )));
    }
    Ok(memory.address() + offset)
}

impl Drop for RawStream {
    fn drop(&mut self) {
        if self.owned {
            // SAFETY: the stream is ours; the runtime lets its queued work finish.
            let result = self.device.enter(|driver| unsafe { driver.destroy_stream(self.raw) });
            warn_if_failed("destroy a stream", result);
        }
    }
}
