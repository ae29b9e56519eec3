//! Message buffers, and the mappings that they are cut from.

use std::sync::{Arc, Mutex};

use crate::device::{Device, Pinned, Runtime};
use crate::sync::lock;
use crate::sys::pages::Pages;

pub(crate) struct Arena {
    /// Declared first, so that the pages are unpinned before they are unmapped.
    pins: Mutex<Vec<(Runtime, Option<Pinned>)>>,
    pub mapping: Pages,
}

impl Arena {
    pub fn new(mapping: Pages) -> Arc<Self> {
        Arc::new(Self { pins: Mutex::default(), mapping })
    }

    /// Page-locks it for the device's runtime, the first time that this is asked.
    pub fn pin_for(&self, device: &Device) {
        let mut pins = lock(&self.pins);
        if pins.iter().all(|(runtime, _)| *runtime != device.runtime()) {
            // SAFETY: the mapping outlives the pin, and a copy holds a buffer, which holds us.
            let pin = unsafe { device.pin(self.mapping.address(), self.mapping.len()) };
            let pin = pin.inspect_err(|error| {
                tracing::warn!("staging buffers stay unpinned, which is slower: {error}")
            });
            pins.push((device.runtime(), pin.ok()));
        }
    }
}

/// The sole right to some bytes of an arena.
pub(crate) struct Buffer {
    pub arena: Arc<Arena>,
    /// Its number on its rail.
    pub slot: usize,
    address: usize,
    len: usize,
}

impl Buffer {
    /// # Safety
    ///
    /// The range lies in the arena, and nothing else uses it while the buffer lives.
    pub unsafe fn new(arena: &Arc<Arena>, slot: usize, address: usize, len: usize) -> Self {
        Self { arena: arena.clone(), slot, address, len }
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
