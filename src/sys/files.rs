//! The file operations that the standard library lacks.

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

fn check(status: i32) -> io::Result<()> {
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Takes a lock that the kernel drops when its holder dies.
pub(crate) fn lock(file: &File) -> io::Result<()> {
    // SAFETY: the descriptor is open.
    check(unsafe { libc::flock(file.as_raw_fd(), libc::LOCK_EX) })
}

pub(crate) fn is_locked(file: &File) -> bool {
    // SAFETY: the descriptor is open. A lock that this takes ends when it is closed.
    unsafe { libc::flock(file.as_raw_fd(), libc::LOCK_SH | libc::LOCK_NB) != 0 }
}

/// Reserves the file's pages, so that a full file system is an error now and not a SIGBUS later.
pub(crate) fn allocate(file: &File, len: usize) -> io::Result<()> {
    loop {
        // SAFETY: the descriptor is open.
        match check(unsafe { libc::fallocate(file.as_raw_fd(), 0, 0, len as _) }) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) if error.kind() == io::ErrorKind::Unsupported => {
                return file.set_len(len as u64);
            }
            result => return result,
        }
    }
}

/// Makes a named pipe that only this user can open.
pub(crate) fn make_pipe(path: &Path) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: the path is a C string.
    check(unsafe { libc::mkfifo(path.as_ptr(), 0o600) })
}
