//! A prepared transfer: its plan, its routes, and the outcome of its latest posting.

use std::ops::Range;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};
use std::sync::{Arc, Mutex};
use std::task::Waker;

use super::mapped::MappedStretch;
use super::peer_info::{Mode, PeerInfo, Route, Ways};
use super::region::{LocalRegion, PeerRegion};
use crate::error::{Error, Result};
use crate::plan::{Few, Group, Operation, Pattern, Piece, Planner, Regions, TinyMap};
use crate::rail::Role;
use crate::sys::pages::prefer_huge_pages;
use crate::sys::sync::lock;

const UNPOSTED: u8 = 0;
const RUNNING: u8 = 1;
const DONE: u8 = 2;
const FAILED: u8 = 3;

/// A medium transfer is at most this many slices.
const MEDIUM_SLICES: u64 = 8;

/// Transfers wait only behind those of their own size class.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SizeClass {
    Small,
    Medium,
    Large,
}

/// The pieces of a job between one local and one remote registration, with their mode and route. A
/// job's bytes are those of its legs, laid end to end.
#[derive(Debug)]
pub(crate) struct Leg {
    pub group: Group,
    pub start: u64,
    pub mode: Mode,
    route: Route,
    /// The local GPU, if mapping is tried first.
    mapper: Option<(u8, u32)>,
}

/// Consecutive legs with the same mode and route. A slice never spans two stretches.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stretch {
    pub end: u64,
    pub mode: Mode,
    pub route: Route,
}

/// A prepared transfer with one peer: its plan, and the state of its latest posting. The plan never
/// changes, and the job can be posted any number of times, once at a time.
#[derive(Debug)]
pub(crate) struct Job {
    pub peer_info: Arc<PeerInfo>,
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
    state: AtomicU8,
    ending: Mutex<Ending>,
}

#[derive(Debug, Default)]
struct Ending {
    last_failure: Option<Error>,
    /// The running posting waits for GPU copies, and no deadline will end that wait.
    is_stuck: bool,
    /// The error that the running posting ends in, whatever its real result.
    forced_error: Option<Box<Error>>,
    wakers: Vec<Waker>,
}

impl Job {
    pub const PEER_REMOVED: &str = "its peer was removed";
    pub const REGION_DEREGISTERED: &str = "one of its local regions was deregistered";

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

    pub fn uses(&self, local: &LocalRegion) -> bool {
        self.locals.iter().any(|region| region.id == local.id)
    }

    fn find_mapped_stretches(&mut self) {
        let by_gpu = self.legs.chunk_by(|a, b| a.mapper == b.mapper);
        for legs in by_gpu.filter(|legs| legs[0].mapper.is_some()) {
            let first = self.mapped.last().map_or(0, |before| before.legs.end);
            let last = &legs[legs.len() - 1];
            self.mapped.push(MappedStretch {
                legs: first..first + legs.len(),
                bytes: legs[0].start..last.start + last.group.bytes,
                pieces: legs.iter().map(|leg| leg.group.piece_count()).sum(),
                resident: Mutex::default(),
            });
        }
        self.is_offloaded |= self.mapped_at(self.bytes - 1).is_some();
        self.is_cpu_copy = false;
    }

    /// Marks the job as running. Fails if it already is.
    pub fn begin(&self) -> Result<()> {
        if self.state.swap(RUNNING, AcqRel) == RUNNING { Err(Error::StillRunning) } else { Ok(()) }
    }

    pub fn finish(&self, result: Result<()>) {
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
        wakers.into_iter().for_each(Waker::wake);
    }

    pub fn mark_stuck(&self) {
        lock(&self.ending).is_stuck = true;
    }

    pub fn is_stuck(&self) -> bool {
        lock(&self.ending).is_stuck
    }

    /// Makes the running posting, if there is one, end in `error`.
    pub fn force_error(&self, error: Error) {
        let mut ending = lock(&self.ending);
        ending.forced_error = self.is_running().then(|| error.into());
    }

    /// Has `waker` woken when the job ends. Returns false if the job is not running.
    pub fn wake_at_end(&self, waker: &Waker) -> bool {
        let wakers = &mut lock(&self.ending).wakers;
        let is_running = self.is_running();
        if is_running && !wakers.iter().any(|other| other.will_wake(waker)) {
            wakers.push(waker.clone());
        }
        is_running
    }

    pub fn is_running(&self) -> bool {
        self.state.load(Acquire) == RUNNING
    }

    /// The result of the latest posting, or `None` while that runs.
    pub fn outcome(&self) -> Option<Result<()>> {
        match self.state.load(Acquire) {
            RUNNING => None,
            DONE => Some(Ok(())),
            _ => Some(Err(lock(&self.ending).last_failure.clone().unwrap_or(Error::NotPosted))),
        }
    }

    /// Fails if the job's peer was removed or one of its local regions deregistered.
    pub fn check_is_current(&self) -> Result<()> {
        if self.peer_info.removed.load(Relaxed) {
            Err(Error::Cancelled(Self::PEER_REMOVED))
        } else if self.locals.iter().any(|region| region.in_flight.is_closed()) {
            Err(Error::Cancelled(Self::REGION_DEREGISTERED))
        } else {
            Ok(())
        }
    }
}

/// A local and a remote region that have been added to a [`JobBuilder`].
#[derive(Clone, Copy)]
pub(crate) struct RegionPair {
    regions: Regions,
    pack_below: u64,
}

pub(crate) struct JobBuilder<'a> {
    job: Job,
    planner: Planner<'a>,
    /// The planner's numbers for regions, by the address of their description.
    locals: TinyMap<usize, u32>,
    remotes: TinyMap<usize, u32>,
    ways: TinyMap<Regions, Ways>,
}

impl<'a> JobBuilder<'a> {
    pub fn new(peer_info: &Arc<PeerInfo>, operation: Operation, expected: usize) -> Self {
        let (locals, remotes, legs, stretches, place, workers, ending) = Default::default();
        let job = Job {
            peer_info: peer_info.clone(),
            operation,
            locals,
            remotes,
            legs,
            stretches,
            mapped: Vec::new(),
            bytes: 0,
            pieces: 0,
            size_class: SizeClass::Small,
            is_offloaded: true,
            is_cpu_copy: true,
            place,
            workers,
            is_deferred: AtomicBool::new(false),
            state: AtomicU8::new(UNPOSTED),
            ending,
        };
        let planner = Planner::new(expected);
        // Faulting in small pages takes longer than planning does.
        prefer_huge_pages(planner.room());
        Self {
            job,
            planner,
            locals: TinyMap::default(),
            remotes: TinyMap::default(),
            ways: TinyMap::default(),
        }
    }

    pub fn join(
        &mut self,
        local: &'a Arc<LocalRegion>,
        remote: &'a Arc<PeerRegion>,
    ) -> Result<RegionPair> {
        let Self { job, planner, locals, remotes, ways } = self;
        let regions = Regions {
            local: locals.get_or_insert_with(Arc::as_ptr(local) as usize, || {
                job.locals.push(local.clone());
                planner.add_local(&local.segment_bounds)
            }),
            remote: remotes.get_or_insert_with(Arc::as_ptr(remote) as usize, || {
                job.remotes.push(remote.clone());
                planner.add_remote(&remote.segment_bounds)
            }),
        };
        let found = match ways.get(&regions) {
            Some(found) => found,
            None => {
                let found = job.peer_info.ways(local, remote, job.operation)?;
                ways.get_or_insert_with(regions, || found)
            }
        };
        Ok(RegionPair { regions, pack_below: found.pack_below })
    }

    /// The pieces must lie inside both regions.
    #[inline]
    pub fn extend(&mut self, region_pair: RegionPair, pieces: impl IntoIterator<Item = Piece>) {
        self.planner.extend(region_pair.regions, pieces, region_pair.pack_below);
    }

    /// As `extend`, for each piece of a pattern, with offsets counted from `origin` on the two sides.
    pub fn repeat(&mut self, region_pair: RegionPair, pattern: &'a Pattern, origin: [u64; 2]) {
        self.planner.repeat(region_pair.regions, pattern, origin, region_pair.pack_below);
    }

    /// The sum of the pieces' lengths must not overflow.
    pub fn finish(self) -> Arc<Job> {
        let Self { mut job, planner, ways, .. } = self;
        for group in planner.finish() {
            let Some(ways) = ways.get(&group.segments.regions) else {
                unreachable!("a region pair has its ways")
            };
            let packs = group.small && group.piece_count() >= ways.pack_from_pieces;
            let (mode, route) = if packs { (Mode::Packed, ways.packed) } else { ways.usual };
            let device = job.locals[group.segments.regions.local as usize].device.as_ref();
            let gpu = device.map(|device| (device.runtime() as u8, device.ordinal()));
            let mapper = ways.maps.then(|| gpu.unwrap_or_default());
            job.legs.push(Leg { group, start: 0, mode, route, mapper });
        }
        job.legs.sort_by_key(|leg| (leg.mapper.is_none(), leg.mapper, leg.mode, leg.route));
        for Leg { group, start, mode, route, .. } in &mut job.legs {
            *start = job.bytes;
            job.bytes += group.bytes;
            job.pieces += group.piece_count();
            match job.stretches.last_mut() {
                Some(last) if (last.mode, last.route) == (*mode, *route) => last.end = job.bytes,
                _ => job.stretches.push(Stretch { end: job.bytes, mode: *mode, route: *route }),
            }
        }
        for Stretch { mode, route, .. } in &job.stretches {
            let rail = job.peer_info.rail_on(*route);
            job.is_offloaded &= !mode.uses_messages() && rail.role.offloads(job.operation);
            job.is_cpu_copy &= !mode.uses_messages() && rail.role == Role::Host;
            job.size_class = match job.bytes {
                bytes if bytes <= rail.tuning.small_bytes as u64 => SizeClass::Small,
                bytes if bytes <= MEDIUM_SLICES * rail.tuning.slice_bytes as u64 => {
                    SizeClass::Medium
                }
                _ => SizeClass::Large,
            };
        }
        if job.legs.first().is_some_and(|leg| leg.mapper.is_some()) {
            job.find_mapped_stretches();
        }
        Arc::new(job)
    }
}
