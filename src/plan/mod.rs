//! Turns descriptors into a plan: plain data that rails drain, as often as it is posted.
//!
//! Neighbours are merged, pieces are cut at the seams between registrations, and what is left is
//! grouped by the segments of registrations that it joins and by whether it is small enough to pack.

#![forbid(unsafe_code)]

mod group;
#[cfg(test)]
mod tests;
mod tiny_map;

use std::ops::Range;
use std::sync::Arc;

pub(crate) use group::{Group, Span};
pub(crate) use tiny_map::TinyMap;

/// A list that allocates nothing for its first item, which is the only one in most transfers.
pub(crate) type Few<T> = smallvec::SmallVec<[T; 1]>;

/// The direction of a transfer, as its initiator sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operation {
    /// From the peer's memory to ours.
    Read,
    /// From our memory to the peer's.
    Write,
}

/// Where each segment of a region ends, as ascending offsets. A segment is one registration.
#[derive(Clone, Debug)]
pub(crate) struct Seams(pub Arc<[u64]>);

impl Seams {
    pub fn len(&self) -> u64 {
        self.0.last().copied().unwrap_or(0)
    }

    /// The segment's first and one-past-last offsets.
    pub fn bounds(&self, segment: usize) -> Option<(u64, u64)> {
        let end = *self.0.get(segment)?;
        Some((segment.checked_sub(1).map_or(0, |before| self.0[before]), end))
    }

    /// The segment that holds `offset`, and its bounds.
    fn locate(&self, offset: u64) -> (u32, Range<u64>) {
        let segment = self.0.partition_point(|&end| end <= offset);
        let (start, end) = self.bounds(segment).unwrap_or((offset, u64::MAX));
        (segment as u32, start..end)
    }
}

/// Bytes to move, by their offsets on the two sides.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Piece {
    pub local: u64,
    pub remote: u64,
    pub len: u64,
}

/// A local and a remote region, as numbered by the planner.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Regions {
    pub local: u32,
    pub remote: u32,
}

/// A local and a remote segment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Segments {
    pub regions: Regions,
    pub local_segment: u32,
    pub remote_segment: u32,
}

/// The group that took the last piece, and what the next must be like to follow it there.
#[derive(Default)]
struct Track {
    group: usize,
    regions: Regions,
    local: Range<u64>,
    remote: Range<u64>,
    lens: Range<u64>,
}

impl Track {
    #[inline]
    fn takes(&self, regions: Regions, Piece { local, remote, len }: Piece) -> bool {
        self.regions == regions
            && self.lens.contains(&len)
            && (self.local.start <= local && local + len <= self.local.end)
            && (self.remote.start <= remote && remote + len <= self.remote.end)
    }
}

#[derive(Default)]
pub(crate) struct Planner<'a> {
    locals: Few<&'a Seams>,
    remotes: Few<&'a Seams>,
    /// The last descriptor, held back in case the next continues it.
    pending: (Regions, Piece),
    pending_small_below: u64,
    track: Track,
    /// By their segments, and whether their pieces are small.
    group_of: TinyMap<(Segments, bool), usize>,
    groups: Few<Group>,
    /// Descriptors that may still come, which saves the first group from growing step by step.
    expected: usize,
}

impl<'a> Planner<'a> {
    pub fn new(expected: usize) -> Self {
        Self { expected, ..Self::default() }
    }

    pub fn add_local(&mut self, seams: &'a Seams) -> u32 {
        self.locals.push(seams);
        self.locals.len() as u32 - 1
    }

    pub fn add_remote(&mut self, seams: &'a Seams) -> u32 {
        self.remotes.push(seams);
        self.remotes.len() as u32 - 1
    }

    /// Adds a descriptor that lies inside its regions. `small_below` depends on them alone.
    #[inline]
    pub fn push(&mut self, regions: Regions, piece: Piece, small_below: u64) {
        let (last_regions, last) = &mut self.pending;
        if *last_regions == regions
            && last.len > 0
            && last.local + last.len == piece.local
            && last.remote + last.len == piece.remote
        {
            last.len += piece.len;
        } else if piece.len > 0 {
            self.flush();
            self.pending = (regions, piece);
            self.pending_small_below = small_below;
        }
    }

    pub fn finish(mut self) -> Few<Group> {
        self.flush();
        self.groups
    }

    #[inline(always)]
    fn flush(&mut self) {
        let (regions, piece) = self.pending;
        if self.track.takes(regions, piece) { self.append(piece) } else { self.cut() }
    }

    /// Adds a piece that the track takes.
    #[inline(always)]
    fn append(&mut self, Piece { local, remote, len }: Piece) {
        let (track, group) = (&self.track, &mut self.groups[self.track.group]);
        let (local, remote) = (local - track.local.start, remote - track.remote.start);
        group.push(Piece { local, remote, len });
    }

    /// Cuts the pending piece at the seams, and finds a track for each part.
    #[inline(never)]
    fn cut(&mut self) {
        let (regions, mut rest) = self.pending;
        while rest.len > 0 {
            let (local_segment, local) = self.locals[regions.local as usize].locate(rest.local);
            let (remote_segment, remote) =
                self.remotes[regions.remote as usize].locate(rest.remote);
            let len = rest.len.min(local.end - rest.local).min(remote.end - rest.remote);
            let (segments, below) =
                (Segments { regions, local_segment, remote_segment }, self.pending_small_below);
            let small = len < below;
            let group = self.group_of.get_or_insert_with((segments, small), || {
                self.groups.push(Group::new(segments, small, std::mem::take(&mut self.expected)));
                self.groups.len() - 1
            });
            let lens = if small { 1..below } else { below.max(1)..u64::MAX };
            self.track = Track { group, regions, local, remote, lens };
            self.append(Piece { len, ..rest });
            rest =
                Piece { local: rest.local + len, remote: rest.remote + len, len: rest.len - len };
        }
    }
}
