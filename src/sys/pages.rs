//! Memory mappings that unmap themselves, and the size of their pages.

use std::fs::File;
use std::io;
use std::ops::Range;

use memmap2::{MmapOptions, MmapRaw};
use rustix::mm::{Advice, madvise};

/// Asks for huge pages, which are far cheaper to fault in, to pin and to translate.
#[inline]
pub(crate) fn prefer_huge_pages(Range { start, end }: Range<usize>) {
    const HUGE_PAGE: usize = 2 << 20;
    let (start, end) = (start.next_multiple_of(HUGE_PAGE), end - end % HUGE_PAGE);
    if start < end {
        // SAFETY: this advice changes no byte, wherever it points. A refusal changes nothing.
        let _ = unsafe { madvise(start as _, end - start, Advice::LinuxHugepage) };
    }
}

/// Readable and writable pages. Only their address is exposed, since others may change their bytes.
#[derive(Debug)]
pub(crate) struct Pages(MmapRaw);

impl Pages {
    /// Zeroed pages that take no memory until they are touched.
    pub fn anonymous(len: usize) -> io::Result<Self> {
        if len == 0 {
            return Err(rustix::io::Errno::INVAL.into());
        }
        Ok(Self(MmapOptions::new().len(len).map_anon()?.into()))
    }

    pub fn shared(file: &File, len: usize) -> io::Result<Self> {
        MmapOptions::new().len(len).map_raw(file).map(Self)
    }

    pub fn prefer_huge_pages(self) -> Self {
        prefer_huge_pages(self.address()..self.address() + self.len());
        self
    }

    pub fn address(&self) -> usize {
        self.0.as_mut_ptr() as usize
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }
}
