//! A prepared transfer: its plan, its routes, and the outcome of its latest posting.

use std::ops::Range;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Waker;

use super::fast_path::FastRoute;
use super::peer::LoadedPeer;
use super::region::{LocalRegion, PeerRegion};
use crate::error::{Error, Result};
use crate::plan::{Few, Operation, Span};
use crate::rail::Registration;
use crate::rail::device::MappedStretch;
use crate::route::{Lane, Leg, Mode, SizeClass, Stretch};
use crate::sys::critical;
use crate::sys::sync::lock;
use crate::wire::{NoteTag, RemoteKey};

const UNPOSTED: u8 = 0;
const DONE: u8 = 1;
const FAILED: u8 = 2;
const RUNNING: u8 = 3;
/// Running, and with something in `ending`, so that even a success takes that lock.
const WATCHED: u8 = 4;

/// A prepared transfer with one peer: its plan, and the state of its latest posting. The plan never
/// changes, and the job can be posted any number of times, once at a time.
#[derive(Debug)]
pub(crate) struct Job {
    pub peer: Arc<LoadedPeer>,
    pub operation: Operation,
    pub locals: Few<Arc<LocalRegion>>,
    pub remotes: Few<Arc<PeerRegion>>,
    pub legs: Few<Leg>,
    pub stretches: Few<Stretch>,
    /// These cover the job's first bytes, and replace the stretches there for as long as mapping works.
    pub mapped: Vec<MappedStretch>,
    pub bytes: u64,
    pub pieces: usize,
    pub size_class: SizeClass,
    /// Present if the job is small and all of it travels in one way.
    pub fast_route: Option<FastRoute>,
    /// The thread that posts the operations copies none of the bytes: a NIC or a GPU does.
    pub is_offloaded: bool,
    /// The thread that posts the operations copies all the bytes, and the peer does nothing.
    pub is_cpu_copy: bool,
    /// The key of the job's request in its session, and later the number of its notification.
    pub place: AtomicU64,
    /// The set of workers that the latest posting has given work.
    pub workers: AtomicU64,
    /// The latest posting has yet to begin, since it waits for a GPU stream.
    pub is_deferred: AtomicBool,
    /// The tag of the running posting's notification, or zero.
    pub(super) note_tag: AtomicU64,
    state: AtomicU8,
    ending: Mutex<Ending>,
}

#[derive(Debug, Default)]
struct Ending {
    last_failure: Option<Error>,
    /// The running posting waits for GPU copies, and no deadline will end that wait.
    is_stuck: bool,
    /// The calls into a GPU's runtime that are made for the job outside the workers.
    gpu_calls_begun: u32,
    gpu_calls_ended: u32,
    /// The error that the running posting ends in, whatever its real result.
    forced_error: Option<Box<Error>>,
    wakers: Vec<Waker>,
}

impl Job {
    pub const PEER_REMOVED: &str = "its peer was removed";
    pub const REGION_DEREGISTERED: &str = "one of its local regions was deregistered";

    /// A job with no bytes.
    pub(super) fn new(peer: Arc<LoadedPeer>, operation: Operation) -> Self {
        let (locals, remotes, legs, stretches, place, workers, note_tag, ending) =
            Default::default();
        Self {
            peer,
            operation,
            locals,
            remotes,
            legs,
            stretches,
            mapped: Vec::new(),
            bytes: 0,
            pieces: 0,
            size_class: SizeClass::Small,
            fast_route: None,
            is_offloaded: true,
            is_cpu_copy: true,
            place,
            workers,
            is_deferred: AtomicBool::new(false),
            note_tag,
            state: AtomicU8::new(UNPOSTED),
            ending,
        }
    }

    /// The number of the leg that holds the byte at `offset`.
    #[inline]
    pub fn leg_at(&self, offset: u64) -> usize {
        self.legs.partition_point(|leg| leg.start <= offset) - 1
    }

    #[inline]
    pub fn stretch_at(&self, offset: u64) -> Stretch {
        self.stretches[self.stretches.partition_point(|stretch| stretch.end <= offset)]
    }

    #[inline]
    pub fn mapped_at(&self, offset: u64) -> Option<&MappedStretch> {
        self.mapped.get(self.mapped.partition_point(|stretch| stretch.bytes.end <= offset))
    }

    /// Whether some bytes can be moved only through a mapping.
    pub fn has_to_map(&self) -> bool {
        self.stretches.iter().any(|stretch| stretch.mode == Mode::Mapped)
    }

    /// The first `size` bytes of `rest`, or a few more to avoid splitting a piece or leaving a
    /// short tail.
    pub fn first_slice(&self, rest: Range<u64>, size: u64) -> Range<u64> {
        if rest.end - rest.start <= size + size / 4 {
            return rest;
        }
        let leg = &self.legs[self.leg_at(rest.start + size)];
        rest.start..leg.start + leg.group.cut_near(rest.start + size - leg.start, size / 4)
    }

    pub fn local(&self, leg: &Leg) -> &LocalRegion {
        &self.locals[leg.group.segments.regions.local as usize]
    }

    pub fn remote(&self, leg: &Leg) -> &PeerRegion {
        &self.remotes[leg.group.segments.regions.remote as usize]
    }

    /// The keys for RMA on a span's pieces. In a spanning group they are those of the first piece only.
    #[inline]
    pub fn keys(&self, leg: &Leg, span: Span, lane: &Lane) -> (Registration, RemoteKey) {
        let (local, remote, segments) = (self.local(leg), self.remote(leg), leg.group.segments);
        let first = leg.group.is_spanning().then(|| leg.group.pieces(span).next()).flatten();
        let ((here, _), (there, start)) = match first {
            Some(it) => (
                local.segment_bounds.segment_at(it.local),
                remote.segment_bounds.segment_at(it.remote),
            ),
            None => ((segments.local_segment, 0), (segments.remote_segment, 0)),
        };
        let key = remote.key(there, lane.remote);
        (local.key(here, lane.local), RemoteKey { origin: key.origin.wrapping_sub(start), ..key })
    }

    pub fn uses(&self, local: &LocalRegion) -> bool {
        self.locals.iter().any(|region| region.id == local.id)
    }

    /// Marks the job as running. Fails if it already is.
    #[inline]
    pub fn begin(&self) -> Result<()> {
        let begin = |state| (state < RUNNING).then_some(RUNNING);
        if self.state.fetch_update(AcqRel, Acquire, begin).is_ok() {
            Ok(())
        } else {
            Err(Error::StillRunning)
        }
    }

    #[inline]
    pub fn note_tag(&self) -> Option<NoteTag> {
        NoteTag::from_bits(self.note_tag.load(Relaxed))
    }

    /// Ends the running posting. Wakers and drops wait until the thread holds no lock.
    pub fn finish(self: Arc<Self>, result: Result<()>) {
        self.set_outcome(result);
        if let Some(job) = Arc::into_inner(self) {
            critical::defer(move || drop(job));
        }
    }

    #[inline]
    pub(super) fn set_outcome(&self, result: Result<()>) {
        if let Some(tag) = self.note_tag() {
            self.note_tag.store(0, Relaxed);
            self.peer.state.release_tag(tag);
        }
        if result.is_err() || self.state.compare_exchange(RUNNING, DONE, Release, Relaxed).is_err()
        {
            self.set_watched_outcome(result);
        }
    }

    fn set_watched_outcome(&self, result: Result<()>) {
        let mut ending = lock(&self.ending);
        ending.is_stuck = false;
        let result = ending.forced_error.take().map_or(result, |forced_error| Err(*forced_error));
        let state = if result.is_ok() { DONE } else { FAILED };
        if let Err(error) = result {
            ending.last_failure = Some(error);
        }
        self.state.store(state, Release);
        let wakers = std::mem::take(&mut ending.wakers);
        drop(ending);
        wakers.into_iter().for_each(|waker| critical::defer(move || waker.wake()));
    }

    /// The running posting's ending, if there is one. It does not end while this is held.
    fn watch(&self) -> Option<MutexGuard<'_, Ending>> {
        let ending = lock(&self.ending);
        let watch = |state| (state >= RUNNING).then_some(WATCHED);
        self.state.fetch_update(Acquire, Acquire, watch).is_ok().then_some(ending)
    }

    pub fn mark_stuck(&self) {
        if let Some(mut ending) = self.watch() {
            ending.is_stuck = true;
        }
    }

    pub fn is_stuck(&self) -> bool {
        lock(&self.ending).is_stuck
    }

    /// Runs a call that may wait for a stream, where the deadlock watchdog sees it.
    pub fn calling_gpu<T>(&self, call: impl FnOnce() -> T) -> T {
        let count = |calls: &mut u32| *calls = calls.wrapping_add(1);
        count(&mut lock(&self.ending).gpu_calls_begun);
        let result = call();
        count(&mut lock(&self.ending).gpu_calls_ended);
        result
    }

    /// While there is such a call, a number that changes whenever one returns.
    pub fn open_gpu_call(&self) -> Option<u32> {
        let ending = lock(&self.ending);
        (ending.gpu_calls_begun != ending.gpu_calls_ended).then_some(ending.gpu_calls_ended)
    }

    /// Makes the running posting, if there is one, end in `error`.
    pub fn force_error(&self, error: Error) {
        if let Some(mut ending) = self.watch() {
            ending.forced_error = Some(error.into());
        }
    }

    /// Has `waker` woken when the job ends. Returns false if the job is not running.
    pub fn wake_at_end(&self, waker: &Waker) -> bool {
        // Cloning and dropping a waker run the application's code, so both are done outside the lock.
        let waker = waker.clone();
        let Some(mut ending) = self.watch() else { return false };
        if !ending.wakers.iter().any(|other| other.will_wake(&waker)) {
            ending.wakers.push(waker);
        }
        true
    }

    #[inline]
    pub fn is_running(&self) -> bool {
        self.state.load(Acquire) >= RUNNING
    }

    /// The result of the latest posting, or `None` while that runs.
    #[inline]
    pub fn outcome(&self) -> Option<Result<()>> {
        match self.state.load(Acquire) {
            RUNNING | WATCHED => None,
            DONE => Some(Ok(())),
            _ => Some(Err(lock(&self.ending).last_failure.clone().unwrap_or(Error::NotPosted))),
        }
    }

    /// Fails if the job's peer was removed or one of its local regions deregistered.
    pub fn check_is_current(&self) -> Result<()> {
        if self.peer.is_removed.load(Relaxed) {
            Err(Error::Cancelled(Self::PEER_REMOVED))
        } else if self.locals.iter().any(|region| region.in_flight.is_closed()) {
            Err(Error::Cancelled(Self::REGION_DEREGISTERED))
        } else {
            Ok(())
        }
    }
}
