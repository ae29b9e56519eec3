//! The few things that we ask of the host process and the kernel's scheduler.

use std::ffi::{CStr, OsStr};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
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
