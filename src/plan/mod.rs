//! Turns descriptors into a plan: plain data that rails execute each time the transfer is posted.
//!
//! Adjacent descriptors are merged, and cut where a region's registrations meet. The pieces are
//! grouped by their local and remote segment, and by whether they are small enough to pack.
//!
//! Pieces that hop between VMM chunks would make nearly a group each. Where the caller allows it, they
//! go into one *spanning* group for their two regions instead.

#![forbid(unsafe_code)]

mod group;
mod pattern;
mod strided;
#[cfg(test)]
mod tests;
mod tiny_map;

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

pub(crate) use group::{Group, Row, Span};
pub use pattern::Pattern;
pub(crate) use strided::{Step, Strided};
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

/// The segment number that stands for all of a region.
pub(crate) const WHOLE_REGION: u32 = u32::MAX;

/// Where each segment of a region ends, as ascending offsets. A segment is one registration.
#[derive(Clone, Debug)]
pub(crate) struct SegmentBounds(pub Arc<[u64]>);

impl SegmentBounds {
    pub fn len(&self) -> u64 {
        self.0.last().copied().unwrap_or(0)
    }

    /// The segment's first and one-past-last offsets.
    pub fn bounds(&self, segment: usize) -> Option<(u64, u64)> {
        let Some(&end) = self.0.get(segment) else {
            return (segment == WHOLE_REGION as usize).then(|| (0, self.len()));
        };
        Some((segment.checked_sub(1).map_or(0, |before| self.0[before]), end))
    }

    /// The segment that holds `offset`, and the offset at which that segment starts.
    pub fn segment_at(&self, offset: u64) -> (u32, u64) {
        let (segment, bounds) = Locator::new(self).locate(offset);
        (segment, bounds.start)
    }
}

/// Finds the segment for an offset. Segments are mostly of one size, so a guess avoids the search.
#[derive(Clone, Copy)]
struct Locator<'a> {
    ends: &'a [u64],
    /// By how much the first segment is shorter than the usual one, with wrapping.
    shortfall: u64,
    /// In units of 2^-64.
    segments_per_byte: u64,
}

impl<'a> Locator<'a> {
    fn new(SegmentBounds(ends): &'a SegmentBounds) -> Self {
        let [first, second, ..] = ends[..] else {
            return Self { ends, shortfall: 0, segments_per_byte: 0 };
        };
        let usual = (second - first).max(2);
        Self { ends, shortfall: usual.wrapping_sub(first), segments_per_byte: u64::MAX / usual + 1 }
    }

    /// The segment that holds `offset`, and its bounds.
    #[inline(always)]
    fn locate(self, offset: u64) -> (u32, Range<u64>) {
        let bounds = |segment: usize| {
            let start = self.ends.get(segment.wrapping_sub(1)).copied().unwrap_or(0);
            start..self.ends.get(segment).copied().unwrap_or(u64::MAX)
        };
        let scaled =
            u128::from(offset.wrapping_add(self.shortfall)) * u128::from(self.segments_per_byte);
        let guess = (scaled >> 64) as usize;
        if guess < self.ends.len() && bounds(guess).contains(&offset) {
            return (guess as u32, bounds(guess));
        }
        let segment = self.ends.partition_point(|&end| end <= offset);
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
/// Pieces count as scattered from this many groups on, if those hold fewer than so many on average.
const SCATTERED_GROUPS: usize = 4;
const SCATTERED_PIECES: usize = 32;

/// The group that took the last piece, and the bounds within which the next piece joins it too.
#[derive(Clone, Default)]
struct CurrentGroup {
    group: usize,
    regions: Regions,
    local: Range<u64>,
    remote: Range<u64>,
    lens: Range<u64>,
    /// The group is a spanning one, and `local` and `remote` are empty.
    spans: bool,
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
    /// The region pairs whose pieces go into spanning groups once `is_scattered` is set.
    may_span: TinyMap<Regions, ()>,
    is_scattered: bool,
    /// A direct-mapped cache of the slots that remote segments have in spanning groups.
    recent_slots: Vec<u32>,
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

    /// Lets the pieces between two regions go into spanning groups, if they prove to be scattered.
    pub fn allow_spanning(&mut self, regions: Regions) {
        let ends = [self.locals[regions.local as usize], self.remotes[regions.remote as usize]];
        if ends.iter().any(|locator| locator.ends.len() > 1) {
            self.may_span.get_or_insert_with(regions, || ());
        }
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
                has_followed =
                    (self.flush() || self.current.spans) && self.current.regions == regions;
                (self.pending, self.pending_small_below) = ((regions, piece), small_below);
            }
            next = match has_followed {
                true if self.current.spans => self.follow_spanning(&mut pieces),
                true => self.follow(&mut pieces),
                false => pieces.next(),
            };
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

    /// As `follow`, for a spanning group, which takes any piece that crosses no segment bound.
    #[inline(never)]
    fn follow_spanning(&mut self, pieces: &mut impl Iterator<Item = Piece>) -> Option<Piece> {
        let CurrentGroup { group, regions, lens, .. } = self.current.clone();
        let (locals, remotes) =
            (self.locals[regions.local as usize], self.remotes[regions.remote as usize]);
        let (mut last, mut other) = (self.pending.1, None);
        let taken = std::iter::from_fn(|| {
            let piece = pieces.next()?;
            let ((_, local), (segment, remote)) =
                (locals.locate(last.local), remotes.locate(last.remote));
            let fits = lens.contains(&last.len)
                && last.local + last.len <= local.end
                && last.remote + last.len <= remote.end;
            if fits && piece.len > 0 && !last.leads_into(piece) {
                return Some((std::mem::replace(&mut last, piece), (segment, remote.start)));
            }
            other = Some(piece);
            None
        });
        self.groups[group].extend_spanning(taken, &mut self.recent_slots, group);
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
            let spans = self.is_scattered && self.may_span.get(&regions).is_some();
            let segments = match spans {
                true => {
                    Segments { regions, local_segment: WHOLE_REGION, remote_segment: WHOLE_REGION }
                }
                false => Segments { regions, local_segment, remote_segment },
            };
            let below = self.pending_small_below;
            let small = len < below;
            let place =
                (segments.local_segment as usize * 67 + segments.remote_segment as usize) % RECENT;
            let is_its = |&group: &usize| {
                self.groups
                    .get(group)
                    .is_some_and(|it| it.segments == segments && it.small == small)
            };
            let guess = self.recent.get(place).map(|&group| group as usize).filter(is_its);
            let group = guess.unwrap_or_else(|| self.find_group(segments, small, place));
            let lens = if small { 1..below } else { below.max(1)..u64::MAX };
            if spans {
                let piece =
                    std::iter::once((Piece { len, ..rest }, (remote_segment, remote.start)));
                self.groups[group].extend_spanning(piece, &mut self.recent_slots, group);
                self.current =
                    CurrentGroup { group, regions, lens, spans, local: 0..0, remote: 0..0 };
            } else {
                let (at, there) = (rest.local - local.start, rest.remote - remote.start);
                self.groups[group].push(Piece { local: at, remote: there, len });
                self.current = CurrentGroup { group, regions, local, remote, lens, spans };
            }
            rest =
                Piece { local: rest.local + len, remote: rest.remote + len, len: rest.len - len };
        }
    }

    #[inline(never)]
    fn find_group(&mut self, segments: Segments, small: bool, place: usize) -> usize {
        let before = self.groups.len();
        let group = self.group_of.get_or_insert_with((segments, small), || {
            self.groups.push(Group::new(segments, small, std::mem::take(&mut self.room)));
            self.groups.len() - 1
        });
        // The count doubles between two checks, so that they cost little in all.
        if group == before && before >= SCATTERED_GROUPS && before.is_power_of_two() {
            self.check_if_scattered();
        }
        if self.groups.len() > 8 {
            self.recent.resize(RECENT, 0);
            self.recent[place] = group as u32;
        }
        group
    }

    fn check_if_scattered(&mut self) {
        let pieces = || self.groups.iter().map(Group::piece_count).sum::<usize>();
        if !self.is_scattered
            && !self.may_span.is_empty()
            && pieces() < SCATTERED_PIECES * self.groups.len()
        {
            (self.is_scattered, self.recent_slots) = (true, vec![0; RECENT]);
            self.room = self.groups[0].take_room();
        }
    }
}
