//! Threads as the kernel sees them, ours and other processes'.

use std::cell::Cell;
use std::fs;
use std::io::ErrorKind;

use super::fork;

pub(crate) fn current() -> u32 {
    // The id is cached with the fork generation, since the forking thread has another id in the
    // child.
    thread_local!(static ID: Cell<(u64, u32)> = const { Cell::new((u64::MAX, 0)) });
    if ID.get().0 != fork::generation() {
        ID.set((fork::generation(), rustix::thread::gettid().as_raw_nonzero().get() as u32));
    }
    ID.get().1
}

/// Whether the thread is known to be stopped, frozen or gone, and so inside no system call.
pub(crate) fn is_halted(thread: u32) -> bool {
    let own = fs::read_link("/proc/self");
    // The `/proc` of another PID namespace would describe another thread.
    if !own.is_ok_and(|own| own.as_os_str() == std::process::id().to_string().as_str()) {
        return false;
    }
    let read = |file| fs::read(format!("/proc/{thread}/{file}"));
    match read("stat") {
        // The state follows the name, which is in brackets and may hold anything.
        Ok(stat) => match stat.rsplit(|&byte| byte == b')').next() {
            Some([b' ', b'T' | b't' | b'Z' | b'X', ..]) => true,
            _ => read("wchan").is_ok_and(|place| place.starts_with(b"do_freezer_trap")),
        },
        Err(error) => error.kind() == ErrorKind::NotFound,
    }
}

#[cfg(test)]
mod tests {
    use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

    use super::*;

    #[test]
    fn the_thread_that_forks_has_another_id_in_the_child() {
        current();
        assert!(fork::tests::holds_in_child(|| current() == std::process::id()));
    }

    #[test]
    fn a_thread_is_halted_when_stopped_or_gone_and_not_when_asleep() {
        let mut child = std::process::Command::new("sleep").arg("60").spawn().unwrap();
        let (id, pid) = (child.id(), Pid::from_child(&child));
        let was_halted = is_halted(id);
        kill_process(pid, Signal::STOP).unwrap();
        waitpid(Some(pid), WaitOptions::UNTRACED).unwrap();
        let is_stopped = is_halted(id);
        child.kill().unwrap();
        child.wait().unwrap();
        assert!(!was_halted && is_stopped && is_halted(id) && !is_halted(current()));
    }
}
