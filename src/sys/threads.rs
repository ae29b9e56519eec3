//! Starts every thread of the library.
//!
//! A thread inherits its signal mask and its CPU affinity. So the caller's are changed while the
//! thread starts, and the thread has the right ones from its first instruction.

use std::cell::Cell;
use std::io;
use std::thread::{self, Builder, JoinHandle};

use super::fork::SendableDelay;
use super::{affinity, signals};

type Body<'a, T> = Box<dyn FnOnce() -> T + Send + 'a>;

fn start<'a, T, H>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'a,
    launch: impl FnOnce(Builder, Body<'a, T>) -> io::Result<H>,
) -> io::Result<H> {
    // Forks are delayed while a thread starts and ends, since the standard library takes a lock
    // then, and so may a `tracing` subscriber.
    thread_local!(static ENDING: Cell<Option<SendableDelay>> = const { Cell::new(None) });
    affinity::of_process(|| {
        let starting = SendableDelay::new();
        let body = Box::new(|| {
            // The thread-local that is used first is destroyed last.
            ENDING.set(None);
            drop(starting);
            affinity::mark_inheritable();
            let result = work();
            ENDING.set(Some(SendableDelay::new()));
            result
        });
        signals::blocked(|| launch(Builder::new().name(format!("slingrail-{name}")), body))
    })
}

pub(crate) fn spawn(
    name: &str,
    work: impl FnOnce() + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    start(name, work, Builder::spawn)
}

/// Runs `work` on a thread of its own, and waits for it.
pub(crate) fn run<T: Send>(name: &str, work: impl FnOnce() -> T + Send) -> io::Result<T> {
    thread::scope(|scope| {
        let thread = start(name, work, |builder, body| builder.spawn_scoped(scope, body))?;
        Ok(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

#[test]
fn a_thread_blocks_all_but_its_own_faults_and_its_starter_does_not() {
    let blocked = || [libc::SIGTERM, libc::SIGSEGV].map(signals::is_blocked);
    assert_eq!((run("test", blocked).unwrap(), blocked()), ([true, false], [false, false]));
}
