//! The memory of simulated processes, which is all in this one.

use std::cell::Cell;

use crate::sys::pages::Pages;

/// Hands out ranges that are never freed, so that a late access shows but does no harm.
pub(super) struct Heap {
    mapping: Pages,
    used: Cell<usize>,
}

impl Heap {
    pub fn new() -> Self {
        Self { mapping: Pages::anonymous(16 << 20).unwrap(), used: Cell::new(0) }
    }

    pub fn allocate(&self, len: usize) -> usize {
        self.mapping.address() + self.used.replace(self.used.get() + len)
    }

    fn pointer(&self, address: usize, len: usize) -> *mut u8 {
        let start = self.mapping.address();
        assert!(start <= address && address + len <= start + self.mapping.len(), "a wild access");
        address as *mut u8
    }

    /// Takes each piece as an address and a length.
    pub fn load(&self, pieces: &[(usize, usize)]) -> Vec<u8> {
        let mut bytes = Vec::new();
        for &(address, len) in pieces {
            // SAFETY: the range is in our mapping, which only this thread uses.
            bytes.extend(unsafe { std::slice::from_raw_parts(self.pointer(address, len), len) });
        }
        bytes
    }

    pub fn store(&self, pieces: &[(usize, usize)], mut bytes: &[u8]) {
        for &(address, len) in pieces {
            let piece = bytes.split_off(..len).unwrap();
            // SAFETY: as in `load`, and no reference into the mapping is ever handed out.
            unsafe { self.pointer(address, len).copy_from_nonoverlapping(piece.as_ptr(), len) };
        }
    }
}
