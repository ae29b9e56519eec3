//! Orders host work before or after an application's stream, without blocking a thread.

use std::collections::HashMap;
use std::sync::atomic::Ordering::{AcqRel, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Wake;

use super::driver::{HostCall, NicFlush};
use super::error::{DeviceError, Result};
use super::flush::Flusher;
use super::host::HostAllocation;
use super::{Device, Stream, StreamState};
use crate::sys::fork::PerProcess;

const COUNTERS_IN_A_PAGE: usize = 512;

/// A pinned 64-bit counter that is never freed. It only counts up, so reusing it cannot block a
/// stream that has yet to reach an earlier wait on it.
#[derive(Clone, Copy)]
struct WaitCounter {
    on_host: usize,
    on_device: usize,
    value: u64,
}

fn spare_counters() -> MutexGuard<'static, HashMap<Device, Vec<WaitCounter>>> {
    static SPARE: PerProcess<Mutex<HashMap<Device, Vec<WaitCounter>>>> = PerProcess::new();
    SPARE.get().lock().unwrap_or_else(PoisonError::into_inner)
}

fn take_counter(device: &Device) -> Result<WaitCounter> {
    loop {
        if let Some(counter) = spare_counters().get_mut(device).and_then(Vec::pop) {
            return Ok(counter);
        }
        let page = HostAllocation::new(device, 8 * COUNTERS_IN_A_PAGE)?;
        let host = page.address();
        let base = device.enter(|driver| driver.device_address_of_host(host))?;
        std::mem::forget(page);
        // SAFETY: the page is fresh, and has that many counters.
        unsafe { (host as *mut u64).write_bytes(0, COUNTERS_IN_A_PAGE) };
        let counter = |index| WaitCounter {
            on_host: host + 8 * index,
            on_device: base + 8 * index,
            value: 0,
        };
        spare_counters()
            .entry(device.clone())
            .or_default()
            .extend((0..COUNTERS_IN_A_PAGE).map(counter));
    }
}

/// Blocks a stream until the latch is dropped. Waking the latch drops it. Neither calls the
/// runtime.
pub(crate) struct Latch {
    device: Device,
    counter: WaitCounter,
    /// Set only where the host has to flush a NIC's writes before the stream continues.
    flusher: Option<Arc<Flusher>>,
    is_flushing: AtomicBool,
}

impl Wake for Latch {
    fn wake(self: Arc<Self>) {
        if let Some(flusher) = self.flusher.clone() {
            self.is_flushing.store(true, Relaxed);
            flusher.flush_before_dropping(self);
        }
    }
}

impl Latch {
    pub(super) fn device(&self) -> &Device {
        &self.device
    }

    /// Whether the latch has been woken, and waits for the flusher's call into the runtime.
    pub fn is_flushing(&self) -> bool {
        self.is_flushing.load(Relaxed)
    }

    pub fn open(&self) {
        // SAFETY: the counter is aligned, and is never freed.
        unsafe { AtomicU64::from_ptr(self.counter.on_host as *mut u64) }
            .store(self.counter.value, Release);
    }
}

impl Drop for Latch {
    fn drop(&mut self) {
        self.open();
        spare_counters().entry(self.device.clone()).or_default().push(self.counter);
    }
}

impl Stream {
    pub(crate) fn latch(&self) -> Result<Latch> {
        self.refuse_capture()?;
        let device = self.device().clone();
        let flush = device.enter(|driver| driver.nic_flush(device.ordinal()))?;
        let flusher = (flush == NicFlush::ByHost).then(Flusher::shared).transpose()?;
        let counter = take_counter(&device)?;
        let counter = WaitCounter { value: counter.value + 1, ..counter };
        let latch = Latch { device, counter, flusher, is_flushing: AtomicBool::new(false) };
        // SAFETY: the stream is live, and the counter is never freed.
        self.device().enter(|driver| unsafe {
            driver.wait_value(self.handle(), counter.on_device, counter.value, flush)
        })?;
        Ok(latch)
    }
}

/// Streams that had unfinished work when they were queried.
pub(crate) struct BusyStreams<'a>(Vec<&'a Stream>);

impl<'a> BusyStreams<'a> {
    pub fn among(streams: &'a [Stream]) -> Result<Option<Self>> {
        let mut busy = Vec::new();
        for stream in streams {
            match stream.state()? {
                StreamState::Idle => {}
                StreamState::Busy => busy.push(stream),
                StreamState::Capturing => return Err(Stream::capturing()),
            }
        }
        Ok((!busy.is_empty()).then_some(Self(busy)))
    }

    /// Calls `work` once, when all the streams have finished what is queued now, or one has failed.
    /// `work` may run on the runtime's own thread, so it must be quick, and must not call the
    /// runtime.
    pub fn then(self, work: impl FnOnce(Result<()>) + Send + 'static) {
        let (work, left) = (Mutex::new(Some(work)), AtomicUsize::new(self.0.len()));
        let arrive = Arc::new(move |result: Result<()>| {
            if result.is_err() || left.fetch_sub(1, AcqRel) == 1 {
                let work = work.lock().unwrap_or_else(PoisonError::into_inner).take();
                work.into_iter().zip([result]).for_each(|(work, result)| work(result));
            }
        });
        for stream in self.0 {
            let (report, device) = (arrive.clone(), stream.device().clone());
            let call = HostCall(Box::new(move |has_succeeded| {
                report(has_succeeded.then_some(()).ok_or(DeviceError::StreamFailed { device }))
            }));
            // SAFETY: the stream is live.
            let queued = stream.device().enter(|it| unsafe { it.call_host(stream.handle(), call) });
            if queued.is_err() {
                return arrive(queued);
            }
        }
    }
}
