//! Whether the process behind a mailbox is still there.
//!
//! The owner holds a lock on the mailbox's file. If the file has been removed, the check uses the
//! mailbox's id, which holds the pid and part of the PID namespace's id.

use std::fs::{self, OpenOptions};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};

use crate::sys::fork::PerProcess;
use crate::sys::{files, process};

pub(super) const DIRECTORY: &str = "/dev/shm";
const PREFIX: &str = "slingrail-";
const PID_BITS: u32 = 22;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Presence {
    There,
    /// The mailbox's file is gone, but its process may still run.
    Missing,
    Ended,
}

pub(super) fn new_id() -> u64 {
    static NEXT: PerProcess<OnceLock<AtomicU64>> = PerProcess::new();
    let next = NEXT.get().get_or_init(|| process::random().into());
    let namespace = u64::from(process::namespace("pid") as u16);
    (next.fetch_add(1, Relaxed) << 16 | namespace) << PID_BITS | u64::from(std::process::id())
}

pub(super) fn shares_pids(id: u64) -> bool {
    (id >> PID_BITS) as u16 == process::namespace("pid") as u16
}

/// The name of a file that belongs to the mailbox `id`, and is swept with it.
pub(super) fn file_name(id: u64, suffix: &str) -> String {
    format!("{PREFIX}{id:016x}{suffix}")
}

pub(super) fn path(id: u64, suffix: &str) -> PathBuf {
    Path::new(DIRECTORY).join(file_name(id, suffix))
}

pub(super) fn options() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.read(true).write(true).mode(0o600).custom_flags(libc::O_NONBLOCK | libc::O_NOFOLLOW);
    options
}

pub(super) fn of(id: u64) -> Presence {
    let pid = Pid::from_raw((id % (1 << PID_BITS)) as i32);
    let has_exited =
        || shares_pids(id) && pid.is_none_or(|pid| test_kill_process(pid) == Err(Errno::SRCH));
    match options().open(path(id, "")) {
        // An empty file is being created, and is about to be locked.
        Ok(file) if files::is_locked(&file) || file.metadata().is_ok_and(|it| it.len() == 0) => {
            Presence::There
        }
        Err(error) if error.kind() != io::ErrorKind::NotFound => Presence::There,
        Err(_) if !has_exited() => Presence::Missing,
        _ => Presence::Ended,
    }
}

/// Whether the owner of the mailbox `id` may still act.
pub(super) fn is_alive(id: u64) -> bool {
    of(id) != Presence::Ended
}

/// Removes the files that killed processes left.
pub(super) fn sweep() {
    for entry in fs::read_dir(DIRECTORY).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let id = name
            .to_str()
            .and_then(|name| u64::from_str_radix(name.strip_prefix(PREFIX)?.get(..16)?, 16).ok());
        if id.is_some_and(|id| of(id) != Presence::There) {
            let _ = fs::remove_file(entry.path());
        }
    }
}
