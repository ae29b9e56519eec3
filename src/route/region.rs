//! Registered regions, ours and our peers', as transfers see them.

use std::sync::{Arc, OnceLock};

use super::depot::Depot;
use crate::bits;
use crate::device::{Device, Extent};
use crate::fabric::Access;
use crate::handover::Gate;
use crate::plan::Seams;
use crate::rail::Registration;
use crate::sys::maps::Protection;
use crate::wire::{RegionKind, RegionMetadata};

/// A region that is registered on some rails, as `K`s: for each segment in turn, one for each rail.
#[derive(Debug)]
pub(crate) struct Registered<K> {
    pub id: u64,
    pub address: u64,
    pub kind: RegionKind,
    /// No transfer may write it.
    pub is_read_only: bool,
    pub seams: Seams,
    /// The rails that serve it best.
    pub near: u64,
    pub rails: u64,
    pub keys: Vec<K>,
    /// The rails that have a depot on its GPU.
    pub depot_rails: u64,
    /// Why a peer's region cannot be mapped, once that has been found to last.
    pub unmappable: OnceLock<String>,
}

impl<K: Copy> Registered<K> {
    /// `rail` is one of its rails.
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
        let (start, end) = self.seams.bounds(segment as usize)?;
        Some(Extent { address: (self.address + start) as usize, len: (end - start) as usize })
    }
}

pub(crate) type PeerRegion = Registered<crate::wire::RemoteKey>;

impl From<RegionMetadata> for PeerRegion {
    fn from(metadata: RegionMetadata) -> Self {
        let RegionMetadata { id, address, kind, near, rails, depots, seams, keys, .. } = metadata;
        let (seams, unmappable) = (Seams(seams.into()), OnceLock::new());
        let (is_read_only, depot_rails) = (metadata.is_read_only, depots);
        Self { id, address, kind, is_read_only, seams, near, rails, keys, depot_rails, unmappable }
    }
}

#[derive(Debug)]
pub(crate) struct LocalRegion {
    pub region: Registered<Registration>,
    pub device: Option<Device>,
    pub depots: Vec<Arc<Depot>>,
    /// Unless it is plain, touching it could be fatal, so the kernel does that for us.
    pub protection: Protection,
    /// Counts the copies that workers make for peers. It is shut as deregistration begins.
    pub gate: Gate,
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
        seams: Vec<u64>,
        near: u64,
        device: Option<Device>,
    ) -> Self {
        let (id, seams) = (crate::sys::process::random(), Seams(seams.into()));
        let region = Registered {
            id,
            address: address as u64,
            kind,
            is_read_only: false,
            seams,
            near,
            rails: 0,
            keys: Vec::new(),
            depot_rails: 0,
            unmappable: OnceLock::new(),
        };
        Self {
            region,
            device,
            depots: Vec::new(),
            protection: Protection::PLAIN,
            gate: Gate::default(),
        }
    }

    pub fn with_access(mut self, access: Access) -> Self {
        self.region.is_read_only = access == Access::ReadOnly;
        self
    }

    pub fn with_depots(mut self, depots: Vec<Arc<Depot>>) -> Self {
        self.region.depot_rails = depots.iter().fold(0, |set, depot| set | 1 << depot.rail);
        Self { depots, ..self }
    }

    /// Takes, for each rail in ascending order, one registration for each segment.
    pub fn with_registrations(mut self, by_rail: &[(usize, Vec<Registration>)]) -> Self {
        self.region.rails = by_rail.iter().fold(0, |set, (rail, _)| set | 1 << rail);
        let segments = 0..self.seams.0.len();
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
            depots: self.depot_rails,
            seams: self.seams.0.to_vec(),
            keys,
            is_read_only,
        }
    }
}
