//! Registered regions, with the state that transfers change.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use super::bounce_pool::BouncePool;
use super::in_flight::InFlightCount;
use crate::device::Device;
use crate::fabric::Access;
use crate::plan::{Operation, SegmentBounds};
use crate::rail::Registration;
use crate::route::Registered;
use crate::sys::bits;
use crate::sys::maps::Protection;
use crate::wire::{RegionKind, RegionMetadata, RemoteKey};

#[derive(Debug)]
pub(crate) struct PeerRegion {
    region: Registered<RemoteKey>,
    /// Why the region cannot be mapped, once the reason is known to be permanent.
    pub unmappable: OnceLock<String>,
    /// For reads and for writes, the last generation of the peer's routes that had a lease for them.
    leased_in: [AtomicU64; 2],
}

impl PeerRegion {
    pub fn publish_lease(&self, operation: Operation, generation: u64) {
        self.leased_in[operation as usize].store(generation, Relaxed);
    }

    #[inline]
    pub fn has_lease(&self, operation: Operation, generation: u64) -> bool {
        self.leased_in[operation as usize].load(Relaxed) == generation
    }
}

impl From<RegionMetadata> for PeerRegion {
    fn from(metadata: RegionMetadata) -> Self {
        Self { region: metadata.into(), unmappable: OnceLock::new(), leased_in: Default::default() }
    }
}

impl std::ops::Deref for PeerRegion {
    type Target = Registered<RemoteKey>;

    fn deref(&self) -> &Self::Target {
        &self.region
    }
}

#[derive(Debug)]
pub(crate) struct LocalRegion {
    pub region: Registered<Registration>,
    pub device: Option<Device>,
    pub bounce_pools: Vec<Arc<BouncePool>>,
    /// Unless this is `PLAIN`, touching a page could raise a signal, so the kernel makes the copies.
    pub protection: Protection,
    /// Counts the copies that workers make for peers, and the requests on the fast path. The count
    /// is closed as deregistration begins.
    pub in_flight: InFlightCount,
}

impl std::ops::Deref for LocalRegion {
    type Target = Registered<Registration>;

    fn deref(&self) -> &Self::Target {
        &self.region
    }
}

impl LocalRegion {
    pub fn new(
        address: usize,
        kind: RegionKind,
        segment_bounds: Vec<u64>,
        near: u64,
        device: Option<Device>,
    ) -> Self {
        let (id, segment_bounds) =
            (crate::sys::process::random(), SegmentBounds(segment_bounds.into()));
        let region = Registered {
            id,
            address: address as u64,
            kind,
            is_read_only: false,
            segment_bounds,
            near,
            rails: 0,
            keys: Vec::new(),
            bounce_rails: 0,
        };
        Self {
            region,
            device,
            bounce_pools: Vec::new(),
            protection: Protection::PLAIN,
            in_flight: InFlightCount::default(),
        }
    }

    pub fn with_access(mut self, access: Access) -> Self {
        self.region.is_read_only = access == Access::ReadOnly;
        self
    }

    pub fn with_bounce_pools(mut self, bounce_pools: Vec<Arc<BouncePool>>) -> Self {
        self.region.bounce_rails =
            bounce_pools.iter().fold(0, |set, bounce_pool| set | 1 << bounce_pool.rail);
        Self { bounce_pools, ..self }
    }

    /// Takes, for each rail in ascending order, one registration for each segment.
    pub fn with_registrations(mut self, by_rail: &[(usize, Vec<Registration>)]) -> Self {
        self.region.rails = by_rail.iter().fold(0, |set, (rail, _)| set | 1 << rail);
        let segments = 0..self.segment_bounds.0.len();
        self.region.keys =
            segments.flat_map(|segment| by_rail.iter().map(move |(_, all)| all[segment])).collect();
        self
    }

    /// Each registration's rail and handle.
    pub fn registrations(&self) -> impl Iterator<Item = (usize, usize)> {
        bits::members(self.rails)
            .cycle()
            .zip(self.keys.iter().map(|registration| registration.handle))
    }

    pub fn metadata(&self, instance: u64) -> RegionMetadata {
        let Registered { id, address, kind, is_read_only, near, rails, .. } = self.region;
        let keys = self.keys.iter().map(|registration| registration.key).collect();
        RegionMetadata {
            instance,
            id,
            address,
            kind,
            near,
            rails,
            bounce_pools: self.bounce_rails,
            segment_bounds: self.segment_bounds.0.to_vec(),
            keys,
            is_read_only,
        }
    }
}
