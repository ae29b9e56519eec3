//! Turns descriptors into a plan: plain data that rails execute each time the transfer is posted.
//!
//! Adjacent descriptors are merged, and cut where a region's registrations meet. The pieces are
//! grouped by their local and remote segment, and by whether they are small enough to pack.

#![forbid(unsafe_code)]

mod group;
mod pattern;
#[cfg(test)]
mod tests;
mod tiny_map;

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use group::Row;
pub(crate) use group::{Group, Span};
pub use pattern::Pattern;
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
pub(crate) struct SegmentBounds(pub Arc<[u64]>);

impl SegmentBounds {
    pub fn len(&self) -> u64 {
        self.0.last().copied().unwrap_or(0)
    }

    /// The segment's first and one-past-last offsets.
    pub fn bounds(&self, segment: usize) -> Option<(u64, u64)> {
        let end = *self.0.get(segment)?;
        Some((segment.checked_sub(1).map_or(0, |before| self.0[before]), end))
    }
}

/// Finds the segment for an offset. Segments are mostly of one size, so a guess avoids the search.
#[derive(Clone, Copy)]
struct Locator<'a> {
    ends: &'a [u64],
    segments_per_byte: f64,
}

impl<'a> Locator<'a> {
    fn new(SegmentBounds(ends): &'a SegmentBounds) -> Self {
        let usual = ends.get(1).map_or(f64::INFINITY, |second| (second - ends[0]) as f64);
        Self { ends, segments_per_byte: usual.recip() }
    }

    /// The segment that holds `offset`, and its bounds.
    #[inline(always)]
    fn locate(self, offset: u64) -> (u32, Range<u64>) {
        let bounds = |segment: usize| {
            let start = self.ends.get(segment.wrapping_sub(1)).copied().unwrap_or(0);
            start..self.ends.get(segment).copied().unwrap_or(u64::MAX)
        };
        let past_first = offset as i64 - self.ends.first().map_or(0, |&end| end as i64);
        let guess = (past_first as f64 * self.segments_per_byte + 1.0) as u32 as usize;
        let segment = match guess < self.ends.len() && bounds(guess).contains(&offset) {
            true => guess,
            false => self.ends.partition_point(|&end| end <= offset),
        };
        (segment as u32, bounds(segment))
    }
}

/// Bytes to move, by their offsets on the two sides.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Piece {
    pub local: u64,
    pub remote: u64,
    pub len: u64,
}

impl Piece {
    #[inline(always)]
    fn leads_into(self, next: Self) -> bool {
        self.local + self.len == next.local && self.remote + self.len == next.remote
    }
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

const RECENT: usize = 4096;

/// The group that took the last piece, and the bounds within which the next piece joins it too.
#[derive(Clone, Default)]
struct CurrentGroup {
    group: usize,
    regions: Regions,
    local: Range<u64>,
    remote: Range<u64>,
    lens: Range<u64>,
}

impl CurrentGroup {
    /// The piece relative to the group's segments, if it fits. The caller checks the regions.
    #[inline(always)]
    fn take(&self, Piece { local, remote, len }: Piece) -> Option<Piece> {
        let follows = self.lens.contains(&len)
            && (self.local.start <= local && local + len <= self.local.end)
            && (self.remote.start <= remote && remote + len <= self.remote.end);
        follows.then(|| Piece {
            local: local - self.local.start,
            remote: remote - self.remote.start,
            len,
        })
    }
}

#[derive(Default)]
pub(crate) struct Planner<'a> {
    locals: Few<Locator<'a>>,
    remotes: Few<Locator<'a>>,
    /// The last descriptor, held back in case the next continues it.
    pending: (Regions, Piece),
    pending_small_below: u64,
    current: CurrentGroup,
    /// Group indexes, by segment pair and by whether the pieces are small.
    group_of: TinyMap<(Segments, bool), usize>,
    /// A direct-mapped cache of `group_of`, for pieces that hop between many VMM segments.
    recent: Vec<u32>,
    groups: Few<Group>,
    /// Planned patterns, by the pattern's address and the size below which pieces are small.
    patterns: FxHashMap<(usize, u64), Few<Group>>,
    repeated: Vec<Group>,
    /// Rows preallocated for the expected descriptors, so that the first group need not grow.
    room: Few<Row>,
}

impl<'a> Planner<'a> {
    pub fn new(expected: usize) -> Self {
        Self { room: Few::with_capacity(expected), ..Self::default() }
    }

    /// The address range of the preallocated rows.
    pub fn room(&self) -> Range<usize> {
        let start = self.room.as_ptr() as usize;
        start..start + self.room.capacity() * size_of::<Row>()
    }

    pub fn add_local(&mut self, segment_bounds: &'a SegmentBounds) -> u32 {
        self.locals.push(Locator::new(segment_bounds));
        self.locals.len() as u32 - 1
    }

    pub fn add_remote(&mut self, segment_bounds: &'a SegmentBounds) -> u32 {
        self.remotes.push(Locator::new(segment_bounds));
        self.remotes.len() as u32 - 1
    }

    /// Adds descriptors that lie inside their regions. `small_below` must depend only on `regions`.
    #[inline]
    pub fn extend(
        &mut self,
        regions: Regions,
        pieces: impl IntoIterator<Item = Piece>,
        small_below: u64,
    ) {
        let mut pieces = pieces.into_iter();
        let mut next = pieces.next();
        while let Some(piece) = next {
            let (last_regions, last) = &mut self.pending;
            let mut has_followed = false;
            if *last_regions == regions && last.len > 0 && last.leads_into(piece) {
                last.len += piece.len;
            } else if piece.len > 0 {
                has_followed = self.flush() && self.current.regions == regions;
                (self.pending, self.pending_small_below) = ((regions, piece), small_below);
            }
            next = if has_followed { self.follow(&mut pieces) } else { pieces.next() };
        }
    }

    /// The fast path: adds pieces while they fit the current group unchanged, in a loop whose state
    /// fits in registers. Gives the first piece that needs the general path.
    #[inline(never)]
    fn follow(&mut self, pieces: &mut impl Iterator<Item = Piece>) -> Option<Piece> {
        let (current, mut last, mut other) = (self.current.clone(), self.pending.1, None);
        self.groups[current.group].extend(std::iter::from_fn(|| {
            let piece = pieces.next()?;
            let taken = current.take(last).filter(|_| piece.len > 0 && !last.leads_into(piece));
            if taken.is_some() {
                last = piece
            } else {
                other = Some(piece)
            }
            taken
        }));
        self.pending.1 = last;
        other
    }

    /// Adds a pattern whose pieces, counted from `origin` on the two sides, lie inside their regions.
    pub fn repeat(
        &mut self,
        regions: Regions,
        pattern: &'a Pattern,
        origin: [u64; 2],
        small_below: u64,
    ) {
        let locators = [self.locals[regions.local as usize], self.remotes[regions.remote as usize]];
        let within_one_segment = |side: usize| {
            let (segment, bounds) =
                locators[side].locate(origin[side].saturating_add(pattern.starts[side]));
            let origin_there = origin[side].wrapping_sub(bounds.start);
            (origin[side] + pattern.ends[side] <= bounds.end).then_some((segment, origin_there))
        };
        let (Some((local_segment, local)), Some((remote_segment, remote))) =
            (within_one_segment(0), within_one_segment(1))
        else {
            let place = |&Piece { local, remote, len }| Piece {
                local: origin[0] + local,
                remote: origin[1] + remote,
                len,
            };
            return self.extend(regions, pattern.pieces.iter().map(place), small_below);
        };
        let key = (std::ptr::from_ref(pattern) as usize, small_below);
        let planned = self.patterns.entry(key).or_insert_with(|| pattern.plan(small_below));
        let segments = Segments { regions, local_segment, remote_segment };
        self.repeated
            .extend(planned.iter_mut().map(|group| group.moved_to(segments, [local, remote])));
    }

    pub fn finish(mut self) -> Few<Group> {
        self.flush();
        self.groups.extend(self.repeated);
        self.groups
    }

    /// Adds the pending piece. Returns whether it fitted the current group.
    #[inline(always)]
    fn flush(&mut self) -> bool {
        let (regions, piece) = self.pending;
        let taken = self.current.take(piece).filter(|_| self.current.regions == regions);
        match taken {
            Some(taken) => self.groups[self.current.group].push(taken),
            None => self.cut(regions, piece),
        }
        taken.is_some()
    }

    /// Cuts a piece at the segment bounds, and adds each part to its group.
    #[inline(always)]
    fn cut(&mut self, regions: Regions, mut rest: Piece) {
        while rest.len > 0 {
            let (local_segment, local) = self.locals[regions.local as usize].locate(rest.local);
            let (remote_segment, remote) =
                self.remotes[regions.remote as usize].locate(rest.remote);
            let len = rest.len.min(local.end - rest.local).min(remote.end - rest.remote);
            let (segments, below) =
                (Segments { regions, local_segment, remote_segment }, self.pending_small_below);
            let small = len < below;
            let place = (local_segment as usize * 67 + remote_segment as usize) % RECENT;
            let is_its = |&group: &usize| {
                self.groups
                    .get(group)
                    .is_some_and(|it| it.segments == segments && it.small == small)
            };
            let guess = self.recent.get(place).map(|&group| group as usize).filter(is_its);
            let group = guess.unwrap_or_else(|| self.find_group(segments, small, place));
            let (at, there) = (rest.local - local.start, rest.remote - remote.start);
            self.groups[group].push(Piece { local: at, remote: there, len });
            let lens = if small { 1..below } else { below.max(1)..u64::MAX };
            self.current = CurrentGroup { group, regions, local, remote, lens };
            rest =
                Piece { local: rest.local + len, remote: rest.remote + len, len: rest.len - len };
        }
    }

    #[inline(never)]
    fn find_group(&mut self, segments: Segments, small: bool, place: usize) -> usize {
        let group = self.group_of.get_or_insert_with((segments, small), || {
            self.groups.push(Group::new(segments, small, std::mem::take(&mut self.room)));
            self.groups.len() - 1
        });
        if self.groups.len() > 8 {
            self.recent.resize(RECENT, 0);
            self.recent[place] = group as u32;
        }
        group
    }
}
