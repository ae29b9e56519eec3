//! Orders the host's work with an application's stream, and holds no thread for it.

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

const WORDS_IN_A_PAGE: usize = 512;

/// A pinned word that is never freed. It only counts up, so a stream that has yet to reach an earlier
/// wait on it is not held by a later one.
#[derive(Clone, Copy)]
struct Word {
    on_host: usize,
    on_device: usize,
    value: u64,
}

fn spare_words() -> MutexGuard<'static, HashMap<Device, Vec<Word>>> {
    static SPARE: PerProcess<Mutex<HashMap<Device, Vec<Word>>>> = PerProcess::new();
    SPARE.get().lock().unwrap_or_else(PoisonError::into_inner)
}

fn take_word(device: &Device) -> Result<Word> {
    loop {
        if let Some(word) = spare_words().get_mut(device).and_then(Vec::pop) {
            return Ok(word);
        }
        let page = HostAllocation::new(device, 8 * WORDS_IN_A_PAGE)?;
        let host = page.address();
        let base = device.enter(|driver| driver.device_address_of_host(host))?;
        std::mem::forget(page);
        // SAFETY: the page is fresh, and has that many words.
        unsafe { (host as *mut u64).write_bytes(0, WORDS_IN_A_PAGE) };
        let word =
            |index| Word { on_host: host + 8 * index, on_device: base + 8 * index, value: 0 };
        spare_words().entry(device.clone()).or_default().extend((0..WORDS_IN_A_PAGE).map(word));
    }
}

/// Holds a stream until it is dropped, as it is when it is woken. That makes no call into the runtime.
pub(crate) struct Latch {
    device: Device,
    word: Word,
    /// Only where the host has to flush a NIC's writes before the stream goes on.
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

    /// Whether it has been woken, and waits for a call into the runtime.
    pub fn is_flushing(&self) -> bool {
        self.is_flushing.load(Relaxed)
    }

    pub fn open(&self) {
        // SAFETY: the word is aligned, and is never freed.
        unsafe { AtomicU64::from_ptr(self.word.on_host as *mut u64) }
            .store(self.word.value, Release);
    }
}

impl Drop for Latch {
    fn drop(&mut self) {
        self.open();
        spare_words().entry(self.device.clone()).or_default().push(self.word);
    }
}

impl Stream {
    pub(crate) fn latch(&self) -> Result<Latch> {
        self.refuse_capture()?;
        let device = self.device().clone();
        let flush = device.enter(|driver| driver.nic_flush(device.ordinal()))?;
        let flusher = (flush == NicFlush::ByHost).then(Flusher::shared).transpose()?;
        let word = take_word(&device)?;
        let word = Word { value: word.value + 1, ..word };
        let latch = Latch { device, word, flusher, is_flushing: AtomicBool::new(false) };
        // SAFETY: the stream is live, and the word is never freed.
        self.device().enter(|driver| unsafe {
            driver.wait_value(self.handle(), word.on_device, word.value, flush)
        })?;
        Ok(latch)
    }
}

/// Streams that had work left when they were looked at.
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

    /// Calls `work` once, when all have done what is queued on them now, or one has failed. That may be
    /// on the runtime's own thread, so it must be quick, and must not call the runtime.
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
