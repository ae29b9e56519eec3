//! Taking ownership of a VMM handle's descriptor.

use std::ffi::c_int;
use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd};

use crate::device::{DeviceError, Result};

/// Exports a file descriptor that the caller owns.
///
/// Most releases of ROCr make a new one for each export. 7.14.0 gives out its own, and later ones do
/// for some handles. So this exports twice: only a descriptor that ROCr keeps has the same number again.
///
/// # Safety
///
/// `export` gives an open descriptor of one handle, which stays alive during the call.
pub(super) unsafe fn owned(mut export: impl FnMut() -> Result<c_int>) -> Result<OwnedFd> {
    let mut export = || match export()? {
        fd @ 0.. => Ok(fd),
        _ => Err(DeviceError::invalid("ROCr exported no descriptor; check `ulimit -n`")),
    };
    let first = export()?;
    // SAFETY: the caller's promise. A descriptor that differs from the other, or that could not be
    // had again, was made for us.
    unsafe {
        match export() {
            Ok(second) if second == first => BorrowedFd::borrow_raw(first)
                .try_clone_to_owned()
                .map_err(|_| DeviceError::OutOfMemory { call: "dup" }),
            second => {
                let first = OwnedFd::from_raw_fd(first);
                second.map(|second| drop(OwnedFd::from_raw_fd(second))).map(|()| first)
            }
        }
    }
}
