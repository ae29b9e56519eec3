//! The threads that run the steps. They start when there is work, and end when there has been none.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, RwLock};
use std::task::Poll;
use std::time::Duration;

use super::Steps;
use super::block::Block;
use super::buffers::{Buffer, Buffers};
use super::queue::{Ended, Key, Queue, Step, Task, key};
use crate::device::BusyStreams;
use crate::engine::core::Core;
use crate::engine::transfer::Transfer;
use crate::error::{Error, Result};
use crate::plan::Operation;
use crate::request::{Job, JobBuilder};
use crate::sys::sync::lock;
use crate::sys::threads;

const IDLE_LIMIT: Duration = Duration::from_secs(2);
/// A thread that waits this long for a peer makes room for another, and looks for a cancellation.
const SLOW: Duration = Duration::from_millis(50);

#[derive(Default)]
struct State {
    queue: Queue,
    /// The threads that are not waiting for a slow peer, and those of them that have no task.
    counted: usize,
    idle: usize,
    is_closed: bool,
}

pub(in crate::engine) struct Transposing {
    state: Mutex<State>,
    has_work: Condvar,
    has_ended: Condvar,
    limit: usize,
    /// Held for reading while a thread touches a tensor. A closed engine guards no region any more.
    is_open: RwLock<bool>,
    pub(super) buffers: Buffers,
}

impl Transposing {
    pub fn new(workers: usize) -> Self {
        let (limit, (state, has_work, has_ended)) = (workers.clamp(2, 8), Default::default());
        Self {
            state,
            has_work,
            has_ended,
            limit,
            is_open: true.into(),
            buffers: Buffers::new(limit),
        }
    }

    /// Starts a job that has begun, once the streams have got this far.
    pub fn post(
        core: &Arc<Core>,
        (job, steps): (&Arc<Job>, &Arc<Steps>),
        note: Option<Vec<u8>>,
        streams: Option<BusyStreams>,
    ) {
        job.is_deferred.store(streams.is_some(), Relaxed);
        let mut state = lock(&core.transposing.state);
        let posting = state.queue.add(job.clone(), steps.clone(), note);
        let usable = if state.is_closed { Err(Error::Closed) } else { job.check_is_current() };
        drop(state);
        let Some(streams) = streams.filter(|_| usable.is_ok()) else {
            return release(core, posting, usable);
        };
        let core = Arc::downgrade(core);
        streams.then(move |result| {
            let Some(core) = core.upgrade() else { return };
            match result {
                Ok(()) => release(&core, posting, Ok(())),
                // The failure runs wakers, which the GPU runtime's thread must not.
                Err(error) => {
                    let pool = core.progress.blocking_pool.clone();
                    pool.start(move || release(&core, posting, Err(error.into())));
                }
            }
        });
    }

    /// Returns once the job has ended.
    pub fn cancel(&self, job: &Arc<Job>, reason: &'static str) {
        // Cancelled anew on each turn, since another thread may post it again meanwhile.
        while job.is_running() {
            let ended = lock(&self.state).queue.fail(key(job), Error::Cancelled(reason));
            self.finish(ended);
            let state = lock(&self.state);
            drop(self.has_ended.wait_timeout_while(state, SLOW, |_| job.is_running()));
        }
    }

    /// Returns once no such job moves anything.
    pub fn cancel_all(&self, reason: &'static str, is_meant: impl Fn(&Job) -> bool) {
        let ended = lock(&self.state).queue.fail_all(Error::Cancelled(reason), &is_meant);
        self.finish(ended);
        drop(self.has_ended.wait_while(lock(&self.state), |it| it.queue.has(&is_meant)));
    }

    /// Frees the buffers. It needs the engine's workers.
    pub fn free_buffers(&self) {
        self.buffers.close();
    }

    /// Returns once no thread will touch a tensor again. It waits for no transfer.
    pub fn close(&self) {
        *self.is_open.write().unwrap_or_else(PoisonError::into_inner) = false;
        let mut state = lock(&self.state);
        state.is_closed = true;
        let ended = state.queue.fail_all(Error::Closed, |_| true);
        drop(state);
        self.has_work.notify_all();
        self.finish(ended);
    }

    fn finish(&self, ended: Ended) {
        ended.finish();
        drop(lock(&self.state));
        self.has_ended.notify_all();
    }

    /// `None` if the thread is to end.
    fn next_task(&self) -> Option<(Task, MutexGuard<'_, State>)> {
        let (mut state, mut is_needed) = (lock(&self.state), true);
        while state.counted <= self.limit {
            if let Some(task) = state.queue.next_task(self.limit) {
                return Some((task, state));
            } else if !is_needed || state.is_closed {
                break;
            }
            state.idle += 1;
            let waited = self.has_work.wait_timeout(state, IDLE_LIMIT);
            let waited = waited.unwrap_or_else(PoisonError::into_inner);
            (state, is_needed) = (waited.0, !waited.1.timed_out());
            state.idle -= 1;
        }
        state.counted -= 1;
        // This thread's last task may have held back the next for its peer.
        if state.queue.may_have_work() {
            self.has_work.notify_one();
        }
        None
    }
}

fn release(core: &Arc<Core>, posting: (Key, u64), result: Result<()>) {
    let mut state = lock(&core.transposing.state);
    let ended = state.queue.release(posting, result);
    find_a_thread(core, state);
    core.transposing.finish(ended);
}

/// Wakes the idle threads, or starts one, if there may be work for it.
fn find_a_thread(core: &Arc<Core>, mut state: MutexGuard<State>) {
    let transposing = &core.transposing;
    if !state.queue.may_have_work() {
        return;
    } else if state.idle > 0 || state.counted >= transposing.limit {
        drop(state);
        return transposing.has_work.notify_all();
    }
    state.counted += 1;
    drop(state);
    let own = core.clone();
    if let Err(error) = threads::spawn("transpose", move || work(&own)) {
        let mut state = lock(&transposing.state);
        state.counted -= 1;
        let (is_alone, error) = (state.counted == 0, Error::system("start a thread")(error));
        let ended = state.queue.fail_all(error, |_| is_alone);
        drop(state);
        transposing.finish(ended);
    }
}

fn work(core: &Arc<Core>) {
    let transposing = &core.transposing;
    while let Some((Task { job, steps, step }, state)) = transposing.next_task() {
        find_a_thread(core, state);
        let result = job.check_is_current().and_then(|()| match step {
            Step::Plain => steps.plain.iter().try_for_each(|it| complete(core, &job, it, None)),
            Step::Block(at) => move_block(core, &job, &steps.blocks[at]),
            Step::Notify(note) => {
                let empty = JobBuilder::new(&job.peer, job.operation, 0).finish();
                complete(core, &job, &Transfer::new(core.clone(), empty), Some(note))
            }
        });
        let ended = lock(&transposing.state).queue.end_task(&job, result);
        transposing.finish(ended);
    }
}

fn move_block(core: &Arc<Core>, job: &Arc<Job>, block: &Block) -> Result<()> {
    let Transposing { buffers, is_open, .. } = &*core.transposing;
    let on_its_device = |call: &mut dyn FnMut() -> Result<()>| match block.device() {
        Some(_) => job.calling_gpu(call),
        None => call(),
    };
    let transpose = |buffer: &mut Buffer| {
        on_its_device(&mut || match is_open.read().as_deref() {
            // SAFETY: the buffer's transfer has not begun or has ended, and closing waits for the lock.
            Ok(true) => unsafe { block.transpose(job.operation, buffer) },
            _ => Err(Error::Closed),
        })
    };
    let mut buffer = job.calling_gpu(|| buffers.take(core, block.device()))?;
    let result = block.prepare(job, &buffer).and_then(|transfer| match job.operation {
        Operation::Read => {
            complete(core, job, &transfer, None).and_then(|()| transpose(&mut buffer))
        }
        Operation::Write => {
            transpose(&mut buffer).and_then(|()| complete(core, job, &transfer, None))
        }
    });
    buffers.give_back(buffer);
    result
}

/// Posts a part of `whole`, and returns once that has ended.
fn complete(
    core: &Arc<Core>,
    whole: &Arc<Job>,
    part: &Transfer,
    note: Option<Vec<u8>>,
) -> Result<()> {
    let state = &core.transposing.state;
    part.post_sealed(note, None)?;
    if let Poll::Ready(result) = part.wait_for(SLOW) {
        return result;
    }
    let mut guard = lock(state);
    guard.counted -= 1;
    find_a_thread(core, guard);
    let result = loop {
        // The deadlock watchdog sees only the whole.
        whole.workers.fetch_or(part.job.workers.load(Relaxed), Relaxed);
        if part.job.is_stuck() {
            whole.mark_stuck();
        }
        if lock(state).queue.has_failed(key(whole)) {
            part.cancel();
        }
        if let Poll::Ready(result) = part.wait_for(SLOW) {
            break result;
        }
    };
    lock(state).counted += 1;
    result
}
