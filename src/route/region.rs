//! A registered region's segments and keys, whether it is ours or a peer's.

use crate::device::Extent;
use crate::plan::SegmentBounds;
use crate::sys::bits;
use crate::wire::{RegionKind, RegionMetadata, RemoteKey};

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
}

impl<K: Copy> Registered<K> {
    /// `rail` must be in `self.rails`.
    #[inline]
    pub fn key(&self, segment: u32, rail: usize) -> K {
        // Counting bits takes a dozen instructions on the CPUs that a portable build allows for.
        match (segment, self.rails & (self.rails.wrapping_add(1))) {
            (0, 0) => self.keys[rail],
            _ => {
                self.keys[segment as usize * self.rails.count_ones() as usize
                    + bits::rank(self.rails, rail)]
            }
        }
    }

    pub fn is_gpu(&self) -> bool {
        matches!(self.kind, RegionKind::Gpu { .. })
    }

    pub fn may_stage(&self) -> bool {
        !matches!(self.kind, RegionKind::Gpu { may_stage: false, .. })
    }

    pub fn may_map(&self) -> bool {
        matches!(self.kind, RegionKind::Gpu { may_map: true, .. })
    }

    /// The address and length of a segment.
    #[inline]
    pub fn segment(&self, segment: u32) -> Option<Extent> {
        let (start, end) = self.segment_bounds.bounds(segment as usize)?;
        Some(Extent { address: (self.address + start) as usize, len: (end - start) as usize })
    }
}

impl From<RegionMetadata> for Registered<RemoteKey> {
    fn from(metadata: RegionMetadata) -> Self {
        let RegionMetadata { id, address, kind, is_read_only, near, rails, keys, .. } = metadata;
        let (segment_bounds, bounce_rails) =
            (SegmentBounds(metadata.segment_bounds.into()), metadata.bounce_pools);
        Self { id, address, kind, is_read_only, segment_bounds, near, rails, keys, bounce_rails }
    }
}
