//! The few things that we ask of the host process and the kernel's scheduler.

use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;
use std::{mem, ptr};

/// Runs `foreign` and then puts back the handlers of the signals that providers like to take.
pub(crate) fn keeping_signal_handlers<T>(foreign: impl FnOnce() -> T) -> T {
    use libc::{SIGABRT, SIGBUS, SIGILL, SIGINT, SIGSEGV, SIGTERM};
    // Overlapping calls would save each other's intruders as the application's handlers.
    static ALONE: Mutex<()> = Mutex::new(());
    let _alone = ALONE.lock().unwrap_or_else(PoisonError::into_inner);
    let handler_of = |signal| {
        // SAFETY: all zeroes is a valid `sigaction`, and a null action only reads the current one.
        unsafe {
            let mut action: libc::sigaction = mem::zeroed();
            libc::sigaction(signal, ptr::null(), &mut action);
            action
        }
    };
    let saved = [SIGABRT, SIGBUS, SIGILL, SIGINT, SIGSEGV, SIGTERM].map(|s| (s, handler_of(s)));
    let result = foreign();
    for (signal, action) in saved {
        if handler_of(signal).sa_sigaction != action.sa_sigaction {
            // SAFETY: this action was installed for this signal a moment ago.
            unsafe { libc::sigaction(signal, &action, ptr::null_mut()) };
        }
    }
    result
}

/// Leaves asynchronous signals to the application's own threads.
pub(crate) fn block_signals() {
    // SAFETY: the set is initialised by `sigfillset`, and only this thread's mask changes.
    unsafe {
        let mut set: libc::sigset_t = mem::zeroed();
        libc::sigfillset(&mut set);
        for fault in [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGPROF] {
            libc::sigdelset(&mut set, fault);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, &set, ptr::null_mut());
    }
}

pub(crate) fn at_exit(handler: extern "C" fn()) {
    // SAFETY: glibc runs the handler no later than when our library is unloaded.
    unsafe { libc::atexit(handler) };
}

/// Narrows this thread's affinity to `cpus`, unless that would leave it fewer than two.
pub(crate) fn prefer_cpus(cpus: &[usize]) {
    let size = size_of::<libc::cpu_set_t>();
    // SAFETY: both sets are plain bitmaps of the size passed, and indexes are checked against it.
    unsafe {
        let (mut given, mut chosen): (libc::cpu_set_t, libc::cpu_set_t) = mem::zeroed();
        if libc::sched_getaffinity(0, size, &mut given) != 0 {
            return;
        }
        for &cpu in cpus {
            if cpu < size * 8 && libc::CPU_ISSET(cpu, &given) {
                libc::CPU_SET(cpu, &mut chosen);
            }
        }
        // On a single CPU the thread could not dodge an application thread that spins there.
        if libc::CPU_COUNT(&chosen) > 1 {
            libc::sched_setaffinity(0, size, &chosen);
        }
    }
}

/// The NUMA node that the memory at `address` was bound to, if to exactly one.
pub(crate) fn bound_numa_node(address: usize) -> Option<u32> {
    const MPOL_F_ADDR: usize = 2;
    let (mut policy, mut nodes) = (0i32, [0u64; 16]);
    // SAFETY: the kernel writes one int and at most the 1,024 bits that `nodes` holds.
    let status = unsafe {
        libc::syscall(
            libc::SYS_get_mempolicy,
            &mut policy,
            &mut nodes,
            1024usize,
            address,
            MPOL_F_ADDR,
        )
    };
    let mut members = (0..1024).filter(|node| nodes[*node as usize / 64] >> (node % 64) & 1 == 1);
    members.next().filter(|_| status == 0 && members.next().is_none())
}

/// Whether every page of the range is mapped.
pub(crate) fn is_mapped(address: usize, len: usize) -> bool {
    // SAFETY: an asynchronous `msync` only looks the range up.
    unsafe {
        let slack = address % libc::sysconf(libc::_SC_PAGESIZE) as usize;
        libc::msync((address - slack) as *mut _, len + slack, libc::MS_ASYNC) == 0
            || io::Error::last_os_error().raw_os_error() != Some(libc::ENOMEM)
    }
}

/// An event descriptor that ends another thread's sleep.
pub(crate) struct Waker(File);

impl Waker {
    pub fn new() -> io::Result<Self> {
        // SAFETY: the call takes no pointers, and a descriptor that it returns is ours alone.
        match unsafe { libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK) } {
            -1 => Err(io::Error::last_os_error()),
            // SAFETY: as above.
            fd => Ok(Self(unsafe { File::from_raw_fd(fd) })),
        }
    }

    pub fn wake(&self) {
        // The only failure is a counter so full that the sleeper wakes anyway.
        let _ = (&self.0).write(&1u64.to_ne_bytes());
    }

    /// Sleeps until woken, until one of `others` is readable, or for `limit`. Says whether it ended early.
    pub fn sleep(&self, others: &[RawFd], limit: Duration) -> bool {
        let watch = |&fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
        let mut watched: Vec<_> = [self.0.as_raw_fd()].iter().chain(others).map(watch).collect();
        let limit =
            libc::timespec { tv_sec: limit.as_secs() as _, tv_nsec: limit.subsec_nanos().into() };
        // SAFETY: the pointers are to live values, and the count is the vector's own.
        let ready =
            unsafe { libc::ppoll(watched.as_mut_ptr(), watched.len() as _, &limit, ptr::null()) };
        if watched[0].revents != 0 {
            let _ = (&self.0).read(&mut [0; 8]);
        }
        ready > 0
    }
}

/// A number that a stranger cannot guess, never zero.
pub(crate) fn random() -> u64 {
    // The kernel's generator is missing only in odd sandboxes; distinct values still matter there.
    getrandom::u64().unwrap_or_else(|_| fastrand::u64(..)).max(1)
}

/// The file that this code was loaded from, under the name that it was loaded by.
pub(crate) fn own_library() -> Option<PathBuf> {
    // SAFETY: all zeroes is a valid `Dl_info`, and the name that it gets lives as long as our code.
    unsafe {
        let mut info: libc::Dl_info = mem::zeroed();
        let found =
            libc::dladdr(own_library as *const _, &mut info) != 0 && !info.dli_fname.is_null();
        found.then(|| OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()).into())
    }
}

/// The files that the process has mapped.
pub(crate) fn loaded_libraries() -> Vec<PathBuf> {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    maps.lines().filter_map(|line| Some(line[line.find('/')?..].into())).collect()
}
