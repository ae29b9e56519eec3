//! The file operations that the standard library lacks.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FallocateFlags, FlockOperation, Mode};
use rustix::io::{Errno, retry_on_intr};

/// Takes a lock that the kernel drops when its holder dies.
pub(crate) fn lock(file: &File) -> io::Result<()> {
    Ok(retry_on_intr(|| rustix::fs::flock(file, FlockOperation::LockExclusive))?)
}

/// Whether the file is locked exclusively. If not, this takes a shared lock until the file is
/// closed.
pub(crate) fn is_locked(file: &File) -> bool {
    rustix::fs::flock(file, FlockOperation::NonBlockingLockShared).is_err()
}

/// Reserves the file's pages, so that a full file system is an error now and not a SIGBUS later.
pub(crate) fn allocate(file: &File, len: usize) -> io::Result<()> {
    match retry_on_intr(|| rustix::fs::fallocate(file, FallocateFlags::empty(), 0, len as u64)) {
        Err(Errno::OPNOTSUPP | Errno::NOSYS) => file.set_len(len as u64),
        result => Ok(result?),
    }
}

/// A file of zeroes that has no name.
pub(crate) fn anonymous(len: usize) -> io::Result<File> {
    let file = File::from(rustix::fs::memfd_create("slingrail", rustix::fs::MemfdFlags::CLOEXEC)?);
    allocate(&file, len).map(|()| file)
}

/// Removes a file when it is dropped.
pub(crate) struct Unlink(pub PathBuf);

impl Drop for Unlink {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.0);
    }
}

/// Makes a named pipe that only this user can open.
pub(crate) fn make_pipe(path: &Path) -> io::Result<()> {
    Ok(rustix::fs::mkfifoat(CWD, path, Mode::RUSR | Mode::WUSR)?)
}
