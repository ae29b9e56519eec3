//! Keeps file descriptors from leaking into the programs and children that this process starts.
//!
//! libfabric opens its own without `O_CLOEXEC`, and does not say which they are. An orphan that held
//! a dead server's sockets would keep its peers waiting.

use std::collections::{BTreeMap, HashSet};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use rustix::event::{EventfdFlags, eventfd};
use rustix::process::{Resource, getrlimit};

pub(crate) const EXHAUSTED: &str =
    "this process has no descriptor left; close some, or raise `ulimit -n`";

/// A bit for each descriptor that has a [`Claim`]. A forked child may take no lock.
static CLAIMED: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
static WORDS_IN_USE: AtomicUsize = AtomicUsize::new(0);

fn bit_of(descriptor: RawFd) -> Option<(&'static AtomicU64, u64)> {
    Some((CLAIMED.get(descriptor as usize / 64)?, 1 << (descriptor % 64)))
}

super::loaded::at_load!(|| {
    // SAFETY: the handler makes only calls that a forked child may, and is unregistered when our
    // library is unloaded.
    unsafe { libc::pthread_atfork(None, None, Some(close_claimed)) };
});

extern "C" fn close_claimed() {
    for (index, word) in CLAIMED.iter().enumerate().take(WORDS_IN_USE.load(SeqCst)) {
        for bit in crate::sys::bits::members(word.swap(0, SeqCst)) {
            // SAFETY: a child never uses or closes what belongs to an inherited engine.
            unsafe { libc::close((64 * index + bit) as RawFd) };
        }
    }
}

fn close_on_exec(descriptor: RawFd) {
    // SAFETY: the call only sets a flag.
    unsafe { libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC) };
}

/// Closes a descriptor in every child, even one that forks without `exec`. The claim must be
/// dropped before the descriptor is closed.
pub(crate) struct Claim(RawFd);

impl Claim {
    pub fn new(descriptor: RawFd) -> Self {
        close_on_exec(descriptor);
        WORDS_IN_USE.fetch_max(descriptor as usize / 64 + 1, SeqCst);
        bit_of(descriptor).inspect(|(word, bit)| _ = word.fetch_or(*bit, SeqCst));
        Self(descriptor)
    }

    /// Claims the descriptor that passes `test`, which has just been opened.
    pub fn find(test: impl Fn(RawFd) -> bool) -> Option<Self> {
        let is_claimed = |fd| bit_of(fd).is_some_and(|(word, bit)| word.load(SeqCst) & bit != 0);
        let is_it = |&fd: &RawFd| !is_claimed(fd) && test(fd);
        // The descriptor took the lowest free number, so it is below the current lowest free number
        // unless another descriptor has closed since.
        let limit = || getrlimit(Resource::Nofile).current.map_or(0, |limit| limit as RawFd);
        let below = lowest_free().unwrap_or_else(limit);
        (0..below).rev().find(is_it).or_else(|| open_descriptors().find(is_it)).map(Self::new)
    }
}

impl AsRawFd for Claim {
    fn as_raw_fd(&self) -> RawFd {
        self.0
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        bit_of(self.0).inspect(|(word, bit)| _ = word.fetch_and(!bit, SeqCst));
    }
}

fn lowest_free() -> Option<RawFd> {
    eventfd(0, EventfdFlags::CLOEXEC).ok().map(|probe| probe.as_raw_fd())
}

pub(crate) fn are_exhausted() -> bool {
    lowest_free().is_none()
}

pub(crate) fn is_exhaustion(code: i32) -> bool {
    matches!(code, libc::EMFILE | libc::ENFILE)
}

fn open_descriptors() -> impl Iterator<Item = RawFd> {
    let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// A file's device and inode.
pub(crate) type Identity = (u64, u64);

/// The descriptors whose link in `/proc/self/fd` is one of `names`.
pub(crate) fn named(names: &[&str]) -> BTreeMap<RawFd, Identity> {
    let identify = |descriptor| {
        let link = format!("/proc/self/fd/{descriptor}");
        std::fs::read_link(&link)
            .ok()
            .filter(|to| names.iter().any(|name| to.as_os_str() == *name))?;
        rustix::fs::stat(link).ok().map(|status| (descriptor, (status.st_dev, status.st_ino)))
    };
    open_descriptors().filter_map(identify).collect()
}

/// Puts `/dev/null` in the place of a descriptor that its owner will go on using.
pub(crate) fn disable(descriptor: RawFd) {
    if let Ok(null) = std::fs::File::open("/dev/null") {
        // SAFETY: the number stays open, for its owner to close.
        unsafe { libc::dup3(null.as_raw_fd(), descriptor, libc::O_CLOEXEC) };
    }
}

/// The descriptors without `FD_CLOEXEC`, other than files and pipes: libfabric keeps none of those,
/// and another thread may mean to pass them on.
fn inheritable() -> impl Iterator<Item = RawFd> {
    open_descriptors().filter(|&descriptor| {
        // SAFETY: both calls only look the number up, and all zeroes is a valid `stat`.
        unsafe {
            let mut status: libc::stat = std::mem::zeroed();
            libc::fcntl(descriptor, libc::F_GETFD) == 0
                && libc::fstat(descriptor, &mut status) == 0
                && !matches!(status.st_mode & libc::S_IFMT, libc::S_IFREG | libc::S_IFIFO)
        }
    })
}

/// Runs `foreign`, and sets `FD_CLOEXEC` on the descriptors that it opened.
pub(crate) fn with_cloexec<T>(foreign: impl FnOnce() -> T) -> T {
    let before: HashSet<_> = inheritable().collect();
    let result = foreign();
    inheritable().filter(|descriptor| !before.contains(descriptor)).for_each(close_on_exec);
    result
}
