//! Host memory that can be registered without `unsafe`.

use std::ptr;

use crate::error::{Error, Result};
use crate::memory::Memory;
use crate::sys::mapping::Mapping;

/// Zeroed, page-aligned host memory.
///
/// Its bytes are copied in and out, never borrowed, since a peer can change them at any time.
#[derive(Debug)]
pub struct HostBuffer(Mapping);

impl HostBuffer {
    /// Allocates `size` bytes, in huge pages where the system gives them.
    pub fn new(size: usize) -> Result<Self> {
        Ok(Self(
            Mapping::anonymous(size)
                .map_err(Error::system("allocate a host buffer"))?
                .prefer_huge_pages(),
        ))
    }

    fn at(&self, offset: usize, len: usize) -> Result<*mut u8> {
        if offset.saturating_add(len) > self.size() {
            return Err(Error::InvalidArgument(format!(
                "{len} bytes at offset {offset} lie outside a buffer of {}",
                self.size()
            )));
        }
        Ok((self.address() + offset) as *mut u8)
    }

    /// Copies `bytes` in at `offset`.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let to = self.at(offset, bytes.len())?;
        // SAFETY: the range is mapped, and no reference into it exists.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), to, bytes.len()) };
        Ok(())
    }

    /// Fills `bytes` from `offset` on.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let from = self.at(offset, bytes.len())?;
        // SAFETY: the range is mapped, and any values are valid bytes.
        unsafe { ptr::copy_nonoverlapping(from, bytes.as_mut_ptr(), bytes.len()) };
        Ok(())
    }
}

// SAFETY: the mapping lives as long as the value, and no method lends it out.
unsafe impl Memory for HostBuffer {
    fn address(&self) -> usize {
        self.0.address()
    }

    fn size(&self) -> usize {
        self.0.len()
    }
}
