//! Orders the host's work with an application's stream, and holds no thread for it.

use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed, Ordering::Release};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Wake;

use super::driver::NicFlush;
use super::error::Result;
use super::flush::Flusher;
use super::host::HostAllocation;
use super::{Device, Stream};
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

    /// Has the runtime's own thread do `work` once the stream has got this far. That must be quick,
    /// and must not call the runtime.
    pub(crate) fn call<F: FnOnce() + Send + 'static>(&self, work: F) -> Result<()> {
        unsafe extern "C" fn run<F: FnOnce()>(work: *mut c_void) {
            // SAFETY: it is the box made below, and the runtime calls this once.
            let work = unsafe { Box::from_raw(work.cast::<F>()) };
            let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        }
        self.refuse_capture()?;
        // After an error it is not known whether the call was queued, so the box stays.
        let work = Box::into_raw(Box::new(work)) as usize;
        // SAFETY: the stream is live, and `run` takes that box.
        self.device().enter(|driver| unsafe { driver.call_host(self.handle(), run::<F>, work) })
    }
}
