//! Plans a job: groups its pieces into legs, and gives each a mode and a route.

use std::sync::{Arc, Mutex};

use super::fast_path::FastRoute;
use super::job::Job;
use super::peer::LoadedPeer;
use super::region::{LocalRegion, PeerRegion};
use crate::error::Result;
use crate::plan::{Operation, Pattern, Piece, Planner, Regions, TinyMap};
use crate::rail::Role;
use crate::rail::device::MappedStretch;
use crate::route::{Leg, Mode, SizeClass, Stretch, Ways};
use crate::sys::pages::prefer_huge_pages;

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
    pub fn new(peer: &Arc<LoadedPeer>, operation: Operation, expected: usize) -> Self {
        let job = Job::new(peer.clone(), operation);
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
                let found = job.peer.ways(local, remote, job.operation, remote.unmappable.get())?;
                // A GPU takes any mix of segments in one launch, whereas RMA needs each one's keys.
                if found.maps {
                    planner.allow_spanning(regions);
                }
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
        let groups = planner.finish();
        let ways_of = |regions| {
            ways.get(&regions).unwrap_or_else(|| unreachable!("a region pair has its ways"))
        };
        (job.bytes, job.pieces) = groups
            .iter()
            .fold((0, 0), |(bytes, pieces), it| (bytes + it.bytes, pieces + it.piece_count()));
        if let Some(first) = groups.first() {
            let rail = job.peer.rail_on(ways_of(first.segments.regions).usual.1);
            job.size_class = SizeClass::of(job.bytes, job.pieces, &rail.tuning);
        }
        job.legs.reserve_exact(groups.len());
        for group in groups {
            let ways = ways_of(group.segments.regions);
            let packs = (group.small && group.piece_count() >= ways.pack_from_pieces)
                || (ways.packs_small_transfers && job.size_class == SizeClass::Small);
            let (mode, route) = if packs { (Mode::Packed, ways.packed) } else { ways.usual };
            let device = job.locals[group.segments.regions.local as usize].device.as_ref();
            let gpu = device.map(|device| (device.runtime() as u8, device.ordinal()));
            let mapper = ways.maps.then(|| gpu.unwrap_or_default());
            job.legs.push(Leg { group, start: 0, mode, route, mapper });
        }
        job.legs.sort_by_key(|leg| (leg.mapper.is_none(), leg.mapper, leg.mode, leg.route));
        let mut end = 0;
        for Leg { group, start, mode, route, .. } in &mut job.legs {
            (*start, end) = (end, end + group.bytes);
            match job.stretches.last_mut() {
                Some(last) if (last.mode, last.route) == (*mode, *route) => last.end = end,
                _ => job.stretches.push(Stretch { end, mode: *mode, route: *route }),
            }
        }
        for Stretch { mode, route, .. } in &job.stretches {
            let rail = job.peer.rail_on(*route);
            job.is_offloaded &= !mode.uses_messages() && rail.role.offloads(job.operation);
            job.is_cpu_copy &= !mode.uses_messages() && rail.role == Role::Host;
        }
        if job.legs.first().is_some_and(|leg| leg.mapper.is_some()) {
            job.find_mapped_stretches();
        }
        job.fast_route = FastRoute::of(&job);
        Arc::new(job)
    }
}

impl Job {
    fn find_mapped_stretches(&mut self) {
        let by_gpu = self.legs.chunk_by(|a, b| a.mapper == b.mapper);
        for legs in by_gpu.filter(|legs| legs[0].mapper.is_some()) {
            let first = self.mapped.last().map_or(0, |before| before.legs.end);
            let last = &legs[legs.len() - 1];
            self.mapped.push(MappedStretch {
                legs: first..first + legs.len(),
                bytes: legs[0].start..last.start + last.group.bytes,
                pieces: legs.iter().map(|leg| leg.group.piece_count()).sum(),
                cache: Mutex::default(),
            });
        }
        self.is_offloaded |= self.mapped_at(self.bytes - 1).is_some();
        self.is_cpu_copy = false;
    }
}
