//! Runs cross-process copies, with the help of a second thread when they are large.
//!
//! One core cannot fill the memory bus. The caller never waits for the helper to wake: it takes
//! batches from the same queue, and waits only for one that the helper has begun.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use crossbeam::channel::{Receiver, Sender, unbounded};

use crate::plan::Operation;
use crate::sys::process;

/// How long the helper looks for the next batch before it sleeps.
const SPIN: Duration = Duration::from_micros(200);

/// One system call's worth of pieces.
#[derive(Clone, Copy)]
pub(super) struct Batch {
    pub operation: Operation,
    pub pid: libc::pid_t,
    /// The addresses of two lists of `count` iovecs.
    pub local: usize,
    pub remote: usize,
    pub count: usize,
}

impl Batch {
    /// Gives the bytes copied.
    ///
    /// # Safety
    ///
    /// The lists are readable, and the local pieces are memory that the copy may use.
    unsafe fn run(self) -> usize {
        let call = match self.operation {
            Operation::Read => libc::process_vm_readv,
            Operation::Write => libc::process_vm_writev,
        };
        let count = self.count as _;
        // SAFETY: the caller's promise. The kernel reads both lists once, as the call begins.
        unsafe { call(self.pid, self.local as _, count, self.remote as _, count, 0) }.max(0)
            as usize
    }
}

#[derive(Default)]
struct Tally {
    unfinished: AtomicUsize,
    bytes: AtomicUsize,
}

impl Tally {
    /// # Safety
    ///
    /// As for [`Batch::run`].
    unsafe fn run(&self, batch: Batch) {
        // SAFETY: the caller's promise.
        self.bytes.fetch_add(unsafe { batch.run() }, Relaxed);
        self.unfinished.fetch_sub(1, Release);
    }
}

pub(super) struct Crew {
    /// The helper ends when this is dropped.
    sender: Sender<Batch>,
    receiver: Receiver<Batch>,
    tally: Arc<Tally>,
    /// The helper is started when it is first of use.
    may_start_helper: bool,
}

impl Crew {
    pub fn new() -> Self {
        let (sender, receiver) = unbounded();
        Self { sender, receiver, tally: Arc::default(), may_start_helper: true }
    }

    /// Gives the bytes copied, once every batch has ended.
    ///
    /// # Safety
    ///
    /// As for [`Batch::run`].
    pub unsafe fn run(&mut self, batches: &[Batch]) -> usize {
        if let [batch] = batches {
            // SAFETY: the caller's promise.
            return unsafe { batch.run() };
        }
        if std::mem::take(&mut self.may_start_helper) {
            self.start_helper();
        }
        self.tally.unfinished.store(batches.len(), Relaxed);
        batches.iter().for_each(|&batch| _ = self.sender.send(batch));
        // SAFETY: the caller's promise.
        self.receiver.try_iter().for_each(|batch| unsafe { self.tally.run(batch) });
        while self.tally.unfinished.load(Acquire) > 0 {
            std::thread::yield_now();
        }
        self.tally.bytes.swap(0, Relaxed)
    }

    fn start_helper(&self) {
        let (receiver, tally) = (self.receiver.clone(), self.tally.clone());
        let help = move || {
            process::block_signals();
            while let Some(batch) = next(&receiver) {
                // SAFETY: whoever queued it vouched for it, and waits until it has ended.
                unsafe { tally.run(batch) };
            }
        };
        if std::thread::available_parallelism().is_ok_and(|cpus| cpus.get() > 1) {
            // Without a helper the caller does it all.
            let _ = std::thread::Builder::new().name("slingrail-copy".into()).spawn(help);
        }
    }
}

fn next(receiver: &Receiver<Batch>) -> Option<Batch> {
    let deadline = Instant::now() + SPIN;
    while Instant::now() < deadline {
        match receiver.try_recv() {
            Ok(batch) => return Some(batch),
            Err(_) => std::thread::yield_now(),
        }
    }
    receiver.recv().ok()
}
