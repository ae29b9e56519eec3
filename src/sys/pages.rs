//! Memory mappings that unmap themselves.

use std::fs::File;
use std::io;

use memmap2::{Advice, MmapOptions, MmapRaw};

/// Readable and writable pages. It hands out only their address, since others may change them.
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

    /// Asks for huge pages, which are far cheaper to pin and to translate.
    pub fn prefer_huge_pages(self) -> Self {
        // A refusal changes nothing.
        let _ = self.0.advise(Advice::HugePage);
        self
    }

    pub fn address(&self) -> usize {
        self.0.as_mut_ptr() as usize
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }
}
