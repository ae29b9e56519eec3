//! Message buffers, and the mappings that they are cut from.

use std::sync::{Arc, Mutex};

use crate::device::{Device, Pinned, Runtime};
use crate::sys::blocking::{BlockingCall, BlockingPool};
use crate::sys::logging;
use crate::sys::pages::Pages;
use crate::sys::sync::lock;

/// The fields drop in this order, so that the pages are unpinned before they are unmapped.
struct Pins {
    held: Mutex<Vec<Pinned>>,
    pages: Arc<Pages>,
}

/// The pins requested so far, and the pool on which they are released.
struct Pinning {
    pins: Arc<Pins>,
    asked: Vec<(Runtime, BlockingCall)>,
    blocking_pool: BlockingPool,
}

pub(crate) struct Arena {
    pinning: Mutex<Option<Pinning>>,
    pub pages: Arc<Pages>,
}

impl Arena {
    pub fn new(pages: Pages) -> Arc<Self> {
        Arc::new(Self { pinning: Mutex::default(), pages: Arc::new(pages) })
    }

    /// Whether pinning for `device` has finished, successfully or not. Only pinned memory can be
    /// copied without blocking. The first call starts the pinning on the blocking pool.
    pub fn is_ready_for(&self, device: &Device, blocking_pool: &BlockingPool) -> bool {
        let mut pinning = lock(&self.pinning);
        let Pinning { pins, asked, .. } = pinning.get_or_insert_with(|| Pinning {
            pins: Arc::new(Pins { held: Mutex::default(), pages: self.pages.clone() }),
            asked: Vec::new(),
            blocking_pool: blocking_pool.clone(),
        });
        if let Some((_, call)) = asked.iter().find(|(runtime, _)| *runtime == device.runtime()) {
            return call.is_done();
        }
        let (pins, device) = (pins.clone(), device.clone());
        asked.push((device.runtime(), blocking_pool.start(move || pins.add(&device))));
        false
    }
}

impl Pins {
    fn add(&self, device: &Device) {
        // SAFETY: the pages outlive the pin, and a copy holds a buffer, which holds the arena.
        match unsafe { device.pin(self.pages.address(), self.pages.len()) } {
            Ok(pin) => lock(&self.held).push(pin),
            Err(error) => logging::warn!("staging buffers stay unpinned, which is slower: {error}"),
        }
    }
}

impl Drop for Arena {
    /// Unpinning waits for every stream of the device, the model's included.
    fn drop(&mut self) {
        if let Some(Pinning { pins, blocking_pool, .. }) = lock(&self.pinning).take() {
            blocking_pool.start(move || drop(pins));
        }
    }
}

/// Exclusive access to a range of an arena.
pub(crate) struct MessageBuffer {
    pub arena: Arc<Arena>,
    /// The buffer's index in its rail's pool or mailbox.
    pub slot: usize,
    /// The message should not overtake earlier ones on its link that have this flag.
    pub keeps_order: bool,
    address: usize,
    len: usize,
}

impl MessageBuffer {
    /// # Safety
    ///
    /// The range lies in the arena, and nothing else uses it while the buffer lives.
    pub unsafe fn new(arena: &Arc<Arena>, slot: usize, address: usize, len: usize) -> Self {
        Self { arena: arena.clone(), slot, keeps_order: false, address, len }
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the promise made to `new`.
        unsafe { std::slice::from_raw_parts(self.address as *const u8, self.len) }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: the promise made to `new`.
        unsafe { std::slice::from_raw_parts_mut(self.address as *mut u8, self.len) }
    }
}
