//! Registered regions, ours and our peers', as transfers see them.

use std::sync::{Arc, OnceLock};

use super::bounce_pool::BouncePool;
use crate::device::{Device, Extent};
use crate::fabric::Access;
use crate::handover::InFlightCount;
use crate::plan::SegmentBounds;
use crate::rail::Registration;
use crate::sys::bits;
use crate::sys::maps::Protection;
use crate::wire::{RegionKind, RegionMetadata};

/// A region that is registered on some rails. `keys` has, for each segment in turn, a `K` for each
/// rail.
#[derive(Debug)]
pub(crate) struct Registered<K> {
    pub id: u64,
    pub address: u64,
    pub kind: RegionKind,
    /// No transfer may write the region.
    pub is_read_only: bool,
    pub segment_bounds: SegmentBounds,
    /// The set of rails nearest to the memory.
    pub near: u64,
    pub rails: u64,
    pub keys: Vec<K>,
    /// The set of rails that have a bounce pool on the region's GPU.
    pub bounce_rails: u64,
    /// Why a peer's region cannot be mapped, once the reason is known to be permanent.
    pub unmappable: OnceLock<String>,
}

impl<K: Copy> Registered<K> {
    /// `rail` must be in `self.rails`.
    #[inline]
    pub fn key(&self, segment: u32, rail: usize) -> K {
        self.keys
            [segment as usize * self.rails.count_ones() as usize + bits::rank(self.rails, rail)]
    }

    pub fn is_gpu(&self) -> bool {
        matches!(self.kind, RegionKind::Gpu { .. })
    }

    pub fn may_stage(&self) -> bool {
        !matches!(self.kind, RegionKind::Gpu { may_stage: false, .. })
    }

    pub fn may_map(&self) -> bool {
        matches!(self.kind, RegionKind::Gpu { may_map: true, .. })
            && self.unmappable.get().is_none()
    }

    /// The address and length of a segment.
    #[inline]
    pub fn segment(&self, segment: u32) -> Option<Extent> {
        let (start, end) = self.segment_bounds.bounds(segment as usize)?;
        Some(Extent { address: (self.address + start) as usize, len: (end - start) as usize })
    }
}

pub(crate) type PeerRegion = Registered<crate::wire::RemoteKey>;

impl From<RegionMetadata> for PeerRegion {
    fn from(metadata: RegionMetadata) -> Self {
        let RegionMetadata {
            id,
            address,
            kind,
            near,
            rails,
            bounce_pools,
            segment_bounds,
            keys,
            ..
        } = metadata;
        let (segment_bounds, unmappable) = (SegmentBounds(segment_bounds.into()), OnceLock::new());
        let (is_read_only, bounce_rails) = (metadata.is_read_only, bounce_pools);
        Self {
            id,
            address,
            kind,
            is_read_only,
            segment_bounds,
            near,
            rails,
            keys,
            bounce_rails,
            unmappable,
        }
    }
}

#[derive(Debug)]
pub(crate) struct LocalRegion {
    pub region: Registered<Registration>,
    pub device: Option<Device>,
    pub bounce_pools: Vec<Arc<BouncePool>>,
    /// Unless this is `PLAIN`, touching a page could raise a signal, so the kernel makes the copies.
    pub protection: Protection,
    /// Counts the copies that workers make for peers. The count is closed as deregistration begins.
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
            unmappable: OnceLock::new(),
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
