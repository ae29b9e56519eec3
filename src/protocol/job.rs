//! A prepared transfer: its plan, its routes, and the outcome of its latest posting.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU64};
use std::sync::{Arc, Mutex};

use super::contact::{Contact, Mode, Route, Ways};
use super::region::{LocalRegion, PeerRegion};
use crate::bits;
use crate::error::{Error, Result};
use crate::plan::{Few, Group, Operation, Piece, Planner, Regions, TinyMap};
use crate::sync::lock;

const UNPOSTED: u8 = 0;
const RUNNING: u8 = 1;
const DONE: u8 = 2;
const FAILED: u8 = 3;

/// A group of pieces and how it travels.
#[derive(Debug)]
pub(crate) struct Leg {
    pub group: Group,
    pub mode: Mode,
    pub route: Route,
}

#[derive(Debug)]
pub(crate) struct Job {
    pub contact: Arc<Contact>,
    pub operation: Operation,
    pub locals: Few<Arc<LocalRegion>>,
    pub remotes: Few<Arc<PeerRegion>>,
    pub legs: Few<Leg>,
    pub bytes: u64,
    pub pieces: usize,
    /// Whoever posts its operations moves none of its bytes.
    pub is_offloaded: bool,
    /// Finds its run among its peer's, and later its note.
    pub(super) place: AtomicU64,
    state: AtomicU8,
    error: Mutex<Option<Error>>,
}

impl Job {
    pub fn local(&self, leg: &Leg) -> &LocalRegion {
        &self.locals[leg.group.pair.regions.local as usize]
    }

    pub fn remote(&self, leg: &Leg) -> &PeerRegion {
        &self.remotes[leg.group.pair.regions.remote as usize]
    }

    pub fn uses(&self, local: &LocalRegion) -> bool {
        self.locals.iter().any(|region| region.id == local.id)
    }

    pub fn reaches(&self, remote: u64) -> bool {
        self.remotes.iter().any(|region| region.id == remote)
    }

    /// Marks it as running, unless it is.
    pub fn begin(&self) -> Result<()> {
        if self.state.swap(RUNNING, AcqRel) == RUNNING { Err(Error::StillRunning) } else { Ok(()) }
    }

    pub fn finish(&self, result: Result<()>) {
        let state = if result.is_ok() { DONE } else { FAILED };
        if let Err(error) = result {
            *lock(&self.error) = Some(error);
        }
        self.state.store(state, Release);
    }

    pub fn is_running(&self) -> bool {
        self.state.load(Acquire) == RUNNING
    }

    /// `None` while it runs.
    pub fn outcome(&self) -> Option<Result<()>> {
        match self.state.load(Acquire) {
            RUNNING => None,
            DONE => Some(Ok(())),
            _ => Some(Err(lock(&self.error).clone().unwrap_or(Error::NotPosted))),
        }
    }

    /// Why it may not start any more, if so.
    pub(super) fn check_is_current(&self) -> Result<()> {
        if self.contact.removed.load(Relaxed) {
            Err(Error::Cancelled(PEER_REMOVED))
        } else if self.locals.iter().any(|region| region.withdrawn.load(Relaxed)) {
            Err(Error::Cancelled(REGION_DEREGISTERED))
        } else {
            Ok(())
        }
    }
}

pub(super) const PEER_REMOVED: &str = "its peer was removed";
pub(super) const REGION_DEREGISTERED: &str = "one of its local regions was deregistered";

/// Two regions that a builder has been told of.
#[derive(Clone, Copy)]
pub(crate) struct Joint {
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
    pub fn new(contact: &Arc<Contact>, operation: Operation, expected: usize) -> Self {
        let (locals, remotes, legs, place, error) = Default::default();
        let (contact, state) = (contact.clone(), AtomicU8::new(UNPOSTED));
        let job = Job {
            contact,
            operation,
            locals,
            remotes,
            legs,
            bytes: 0,
            pieces: 0,
            is_offloaded: true,
            place,
            state,
            error,
        };
        Self {
            job,
            planner: Planner::new(expected),
            locals: TinyMap::default(),
            remotes: TinyMap::default(),
            ways: TinyMap::default(),
        }
    }

    pub fn join(
        &mut self,
        local: &'a Arc<LocalRegion>,
        remote: &'a Arc<PeerRegion>,
    ) -> Result<Joint> {
        let Self { job, planner, locals, remotes, ways } = self;
        let regions = Regions {
            local: locals.get_or_insert_with(Arc::as_ptr(local) as usize, || {
                job.locals.push(local.clone());
                planner.add_local(&local.seams)
            }),
            remote: remotes.get_or_insert_with(Arc::as_ptr(remote) as usize, || {
                job.remotes.push(remote.clone());
                planner.add_remote(&remote.seams)
            }),
        };
        let found = match ways.get(&regions) {
            Some(found) => found,
            None => {
                let found = job.contact.ways(local, remote)?;
                ways.get_or_insert_with(regions, || found)
            }
        };
        Ok(Joint { regions, pack_below: found.pack_below })
    }

    /// The piece lies inside both regions.
    #[inline]
    pub fn push(&mut self, joint: Joint, piece: Piece) {
        self.planner.push(joint.regions, piece, joint.pack_below);
    }

    pub fn finish(self) -> Arc<Job> {
        let Self { mut job, planner, ways, .. } = self;
        for group in planner.finish() {
            let Some(ways) = ways.get(&group.pair.regions) else {
                unreachable!("a joint has its ways")
            };
            let packs = group.small && group.pieces.len() >= ways.pack_from_pieces;
            let (mode, route) = if packs { (Mode::Packed, ways.packed) } else { ways.usual };
            (job.bytes, job.pieces) =
                (job.bytes.saturating_add(group.bytes), job.pieces + group.pieces.len());
            job.is_offloaded &= matches!(mode, Mode::Direct { .. })
                && bits::members(route.allowed)
                    .all(|lane| job.contact.lanes[lane].role.offloads(job.operation));
            job.legs.push(Leg { group, mode, route });
        }
        Arc::new(job)
    }
}
