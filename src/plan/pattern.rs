//! Pieces that recur in many pairs of regions.

use super::{Few, Group, Piece, Planner, Regions, SegmentBounds};

/// Pieces with the same offsets in many pairs of regions, like a request's pages in every layer of a KV
/// cache. [`Peer::prepare_repeated`](crate::Peer::prepare_repeated) plans them once for all the pairs.
///
/// It is collected from `(local offset, remote offset, length)`.
#[derive(Clone, Debug, Default)]
pub struct Pattern {
    pub(crate) pieces: Vec<Piece>,
    /// The lowest offset and the highest end (saturating) on each side, ignoring empty pieces.
    pub(crate) starts: [u64; 2],
    pub(crate) ends: [u64; 2],
    pub(crate) bytes: u64,
}

impl FromIterator<(usize, usize, usize)> for Pattern {
    fn from_iter<I: IntoIterator<Item = (usize, usize, usize)>>(pieces: I) -> Self {
        let (mut starts, mut ends, mut bytes) = ([u64::MAX; 2], [0; 2], 0u64);
        let piece = |(local, remote, len): (usize, usize, usize)| {
            let piece = Piece { local: local as u64, remote: remote as u64, len: len as u64 };
            for (side, offset) in [piece.local, piece.remote].into_iter().enumerate() {
                starts[side] = starts[side].min(offset);
                ends[side] = ends[side].max(offset.saturating_add(piece.len));
            }
            bytes = bytes.saturating_add(piece.len);
            piece
        };
        let pieces = pieces.into_iter().filter(|&(.., len)| len > 0).map(piece).collect();
        Self { pieces, starts, ends, bytes }
    }
}

impl Pattern {
    /// The pattern's groups, planned as if each region were a single segment.
    pub(super) fn plan(&self, small_below: u64) -> Few<Group> {
        let (segment_bounds, mut planner) =
            (SegmentBounds([u64::MAX].into()), Planner::new(self.pieces.len()));
        let regions = Regions {
            local: planner.add_local(&segment_bounds),
            remote: planner.add_remote(&segment_bounds),
        };
        planner.extend(regions, self.pieces.iter().copied(), small_below);
        planner.finish()
    }
}
