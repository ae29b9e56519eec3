//! Memory mappings that unmap themselves.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::ptr;

/// Readable and writable pages. It hands out only their address, since others may change them.
#[derive(Debug)]
pub(crate) struct Mapping {
    address: usize,
    len: usize,
}

impl Mapping {
    /// Zeroed pages that take no memory until they are touched.
    pub fn anonymous(len: usize) -> io::Result<Self> {
        Self::new(len, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1)
    }

    pub fn shared(file: &File, len: usize) -> io::Result<Self> {
        Self::new(len, libc::MAP_SHARED, file.as_raw_fd())
    }

    fn new(len: usize, flags: i32, fd: i32) -> io::Result<Self> {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the kernel picks the address, so no existing memory is replaced.
        match unsafe { libc::mmap(ptr::null_mut(), len, access, flags, fd, 0) } {
            libc::MAP_FAILED => Err(io::Error::last_os_error()),
            address => Ok(Self { address: address as usize, len }),
        }
    }

    /// Asks for huge pages, which are far cheaper to pin and to translate.
    pub fn prefer_huge_pages(self) -> Self {
        // SAFETY: advice about our own range; a refusal changes nothing.
        unsafe { libc::madvise(self.address as *mut _, self.len, libc::MADV_HUGEPAGE) };
        self
    }

    pub fn address(&self) -> usize {
        self.address
    }

    pub fn len(&self) -> usize {
        self.len
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that `mmap` returned, and whoever uses its address holds us.
        unsafe { libc::munmap(self.address as *mut _, self.len) };
    }
}
