//! Signals are left to the application's threads. The `sockets` provider starts threads of its own.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;
use std::{fs, thread};

use crate::rig::Kind::{Gpu, Host};
use crate::rig::*;

tests! {
    only_the_applications_threads_are_open_to_signals,
    threads_that_start_amid_signals_take_none,
}

fn bit(signal: i32) -> u64 {
    1 << (signal - 1)
}

/// The signals that a thread blocks, unless it has ended.
fn blocked(thread: &str) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/self/task/{thread}/status")).ok()?;
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
    // One that is ending shows no signals at all.
    field("Threads:").filter(|&count| count != "0")?;
    u64::from_str_radix(field("SigBlk:")?, 16).ok()
}

fn block(signal: i32) {
    // SAFETY: all zeroes is the empty set, and only this thread's mask changes.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sigaddset(&mut set, signal);
        libc::pthread_sigmask(libc::SIG_BLOCK, &set, std::ptr::null_mut());
    }
}

fn only_the_applications_threads_are_open_to_signals() {
    use libc::*;
    block(SIGUSR2);
    let main = std::process::id().to_string();
    let before = blocked(&main);
    let (a, b) = (engine("a", &[]), single_threaded("b"));
    let kind = if std::env::var_os("SIM_ROCM_DIR").is_some() { Gpu(0) } else { Host };
    let pair = Pair::new(&a, &b, (kind, Host), 64 * KIB);
    pair.check_both_ways(&pair.whole());

    let usual = [SIGHUP, SIGINT, SIGQUIT, SIGUSR1, SIGALRM, SIGTERM, SIGCHLD, SIGPROF, SIGRTMIN()];
    let wanted: u64 = usual.map(bit).iter().sum();
    for task in fs::read_dir("/proc/self/task").unwrap().map(Result::unwrap) {
        let id = task.file_name().into_string().unwrap();
        let name = fs::read_to_string(task.path().join("comm")).unwrap_or_default();
        let mask = blocked(&id).filter(|_| id != main).unwrap_or(wanted);
        assert_eq!(mask & wanted, wanted, "thread {name} is open to some");
    }
    drop((pair, a, b));
    assert_eq!(blocked(&main), before);
}

fn threads_that_start_amid_signals_take_none() {
    static TAKEN: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];
    extern "C" fn count(_: i32) {
        let is_other_thread = rustix::thread::gettid() != rustix::process::getpid();
        TAKEN[usize::from(is_other_thread)].fetch_add(1, SeqCst);
    }
    // SAFETY: the handler only counts.
    unsafe { libc::signal(libc::SIGUSR1, count as *const () as usize) };
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            block(libc::SIGUSR1);
            while !is_over.load(SeqCst) {
                // SAFETY: neither call takes a pointer.
                unsafe { libc::kill(libc::getpid(), libc::SIGUSR1) };
                thread::sleep(Duration::from_micros(100));
            }
        });
        let worked = std::panic::catch_unwind(|| {
            eventually("a signal came", || TAKEN[0].load(SeqCst) > 0);
            (0..3).for_each(|_| drop(engine("a", &[])));
        });
        is_over.store(true, SeqCst);
        worked.unwrap();
    });
    assert_eq!(TAKEN[1].load(SeqCst), 0);
}
