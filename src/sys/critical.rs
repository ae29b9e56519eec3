//! Keeps code that can block or panic away from the engine's locks.
//!
//! A thread is in a [`Section`] while it runs the control plane or a worker. Wakers and drops that it
//! comes across meanwhile are deferred to the section's end, and its log lines go to another thread.

use std::cell::{Cell, RefCell};
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};

type Work = Box<dyn FnOnce() + Send>;

/// Set in `STATE` while there is deferred work. The bits above it count the nested sections.
const HAS_DEFERRED: u32 = 1;
const SECTION: u32 = 2;

thread_local! {
    static STATE: Cell<u32> = const { Cell::new(0) };
    static DEFERRED: RefCell<Vec<Work>> = const { RefCell::new(Vec::new()) };
}

/// Dropping a thread's outermost section runs the deferred work.
pub(crate) struct Section(PhantomData<*const ()>);

impl Section {
    #[inline]
    pub fn enter() -> Self {
        STATE.with(|state| state.set(state.get() + SECTION));
        Self(PhantomData)
    }

    #[inline]
    pub fn has_deferred(&self) -> bool {
        STATE.get() & HAS_DEFERRED != 0
    }

    /// Ends the section. If work is then due, `runner` is given it to run.
    #[inline]
    pub fn end_with(self, runner: impl FnOnce(Deferred)) {
        std::mem::forget(self);
        exit(runner);
    }
}

impl Drop for Section {
    #[inline]
    fn drop(&mut self) {
        exit(Deferred::run);
    }
}

#[inline]
fn exit(runner: impl FnOnce(Deferred)) {
    if STATE.with(|state| state.replace(state.get() - SECTION)) == SECTION + HAS_DEFERRED {
        runner(take_deferred());
    }
}

#[cold]
fn take_deferred() -> Deferred {
    STATE.set(0);
    Deferred(DEFERRED.take())
}

pub(crate) struct Deferred(Vec<Work>);

impl Deferred {
    #[cold]
    pub fn run(self) {
        self.0.into_iter().for_each(run_caught);
    }
}

/// A waker's panic has been printed by the hook. Unwinding further would skip the engine's own steps.
fn run_caught(work: impl FnOnce()) {
    if let Err(payload) = catch_unwind(AssertUnwindSafe(work)) {
        // Dropping it could panic again.
        std::mem::forget(payload);
    }
}

pub(crate) fn is_inside() -> bool {
    STATE.get() >= SECTION
}

/// Runs `work` once this thread is in no section.
#[cold]
pub(crate) fn defer(work: impl FnOnce() + Send + 'static) {
    // The list is gone while the thread's or the process's destructors run.
    if is_inside() && DEFERRED.try_with(|_| ()).is_ok() {
        DEFERRED.with_borrow_mut(|deferred| deferred.push(Box::new(work)));
        STATE.set(STATE.get() | HAS_DEFERRED);
    } else {
        run_caught(work);
    }
}

#[test]
fn work_waits_for_the_outermost_section_and_survives_a_panic() {
    let (sender, done) = std::sync::mpsc::channel();
    let outer = Section::enter();
    {
        let _inner = Section::enter();
        defer(|| panic!("a waker fails"));
        defer(move || sender.send(is_inside()).unwrap());
    }
    assert!(done.try_recv().is_err());
    drop(outer);
    assert_eq!(done.try_recv(), Ok(false));
}
