//! Host memory that can be registered without `unsafe`.

use crate::device::Memory;
use crate::error::{Error, Result};
use crate::sys::pages::Pages;
use crate::sys::racy;

/// Zeroed, page-aligned host memory.
///
/// Its bytes are copied in and out, never borrowed, since a peer can change them at any time.
/// Copies that overlap in place and time, from any thread or peer, may mix their bytes.
#[derive(Debug)]
pub struct HostBuffer(Pages);

impl HostBuffer {
    /// Allocates `size` bytes, in huge pages where the system gives them.
    pub fn new(size: usize) -> Result<Self> {
        Ok(Self(
            Pages::anonymous(size)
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
        unsafe { racy::copy(bytes.as_ptr(), to, bytes.len()) };
        Ok(())
    }

    /// Fills `bytes` from `offset` on.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let from = self.at(offset, bytes.len())?;
        // SAFETY: the range is mapped, and any values are valid bytes.
        unsafe { racy::copy(from, bytes.as_mut_ptr(), bytes.len()) };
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_that_race_see_only_bytes_that_one_of_them_wrote() {
        let buffer = HostBuffer::new(10_000).unwrap();
        std::thread::scope(|scope| {
            for byte in [0x0f, 0xf0] {
                let buffer = &buffer;
                scope.spawn(move || {
                    let mut seen = [0; 9_001];
                    for _ in 0..200 {
                        buffer.write(7, &[byte; 9_001]).unwrap();
                        buffer.read(7, &mut seen).unwrap();
                        assert!(seen.iter().all(|byte| [0x0f, 0xf0].contains(byte)));
                    }
                });
            }
        });
    }
}
