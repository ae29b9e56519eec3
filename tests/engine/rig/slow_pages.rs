//! Memory whose pages come in only when told, as a file's on a busy server would.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, FromRawFd};

use super::Area;

const API: u32 = 0xC018_AA3F;
const REGISTER: u32 = 0xC020_AA00;
const COPY: u32 = 0xC028_AA03;

pub struct SlowPages {
    faults: File,
    address: u64,
    len: u64,
}

impl SlowPages {
    /// Takes away the pages of an area of host memory.
    pub fn new(area: &Area) -> Self {
        let (address, len) = (area.region.address(), area.region.size());
        // SAFETY: no reference points into the area, and the descriptor is new.
        let faults = unsafe {
            assert_eq!(libc::madvise(address as _, len, libc::MADV_DONTNEED), 0);
            let faults = libc::syscall(libc::SYS_userfaultfd, libc::O_CLOEXEC);
            assert!(faults >= 0, "userfaultfd: {}", io::Error::last_os_error());
            File::from_raw_fd(faults as _)
        };
        let slow = Self { faults, address: address as u64, len: len as u64 };
        slow.control(API, &mut [0xAA, 0, 0]);
        slow.control(REGISTER, &mut [slow.address, slow.len, 1, 0]);
        slow
    }

    fn control(&self, request: u32, record: &mut [u64]) {
        // SAFETY: each record is as long as its request says.
        let status =
            unsafe { libc::ioctl(self.faults.as_raw_fd(), request as _, record.as_mut_ptr()) };
        assert_eq!(status, 0, "{}", io::Error::last_os_error());
    }

    pub fn await_fault(&self) {
        (&self.faults).read_exact(&mut [0; 32]).unwrap();
    }

    pub fn page_in(&self, byte: u8) {
        let bytes = vec![byte; self.len as usize];
        self.control(COPY, &mut [self.address, bytes.as_ptr() as u64, self.len, 0, 0]);
    }
}
