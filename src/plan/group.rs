//! A group concatenates the pieces between two segments, so that two offsets name any part of it.

use std::ops::Range;
use std::sync::Arc;

use super::{Few, Piece, RECENT, Segments};

/// One piece: its local and remote offsets, each minus the piece's start within the group, and its
/// end within the group. GPU kernels read this layout directly.
pub(crate) type Row = [u64; 3];
const END: usize = 2;
/// Up to this many pieces, a linear scan beats a binary search.
const FEW_PIECES: usize = 16;

/// Pieces between one pair of segments. Their offsets count from the segments' starts.
///
/// Both segments of a spanning group are [`WHOLE_REGION`](super::WHOLE_REGION). Each of its pieces
/// still lies in one true segment on each side.
#[derive(Debug)]
pub(crate) struct Group {
    pub segments: Segments,
    pub small: bool,
    pub bytes: u64,
    /// Added to the local and the remote offset of every row, with wrapping.
    pub origin: [u64; 2],
    own_rows: Few<Row>,
    /// Replaces `own_rows` where many groups differ only in their segments and origins.
    shared_rows: Option<Arc<[Row]>>,
    spread: Option<Box<Spread>>,
}

/// A segment's number, and the offset at which the segment starts, as a group's pieces count them.
pub(crate) type SegmentStart = (u32, u64);

/// The remote segments of a spanning group.
#[derive(Debug, Default)]
struct Spread {
    /// The segments that hold pieces. One can be listed again.
    segments: Vec<SegmentStart>,
    /// For each piece, its index in `segments`.
    slots: Vec<u32>,
}

/// Consecutive bytes of one group.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Span {
    /// The piece that holds `start`.
    row: u32,
    pub start: u64,
    pub end: u64,
}

impl Span {
    #[inline]
    pub fn bytes(self) -> u64 {
        self.end - self.start
    }
}

#[inline(always)]
fn next_row(bytes: &mut u64, Piece { local, remote, len }: Piece) -> Row {
    let start = std::mem::replace(bytes, *bytes + len);
    [local.wrapping_sub(start), remote.wrapping_sub(start), *bytes]
}

impl Group {
    /// `room` is an empty list with spare capacity.
    pub(super) fn new(segments: Segments, small: bool, room: Few<Row>) -> Self {
        Self {
            segments,
            small,
            bytes: 0,
            origin: [0; 2],
            own_rows: room,
            shared_rows: None,
            spread: None,
        }
    }

    #[inline(always)]
    pub(super) fn push(&mut self, piece: Piece) {
        self.own_rows.push(next_row(&mut self.bytes, piece));
    }

    #[inline(always)]
    pub(super) fn extend(&mut self, pieces: impl Iterator<Item = Piece>) {
        let (mut rows, mut bytes) = (std::mem::take(&mut self.own_rows).into_vec(), self.bytes);
        for piece in pieces {
            rows.push(next_row(&mut bytes, piece));
        }
        (self.own_rows, self.bytes) = (rows.into(), bytes);
    }

    /// Adds pieces, each with its remote segment. `recent` has `RECENT` guesses of slots, which all
    /// groups share, and `number` tells this group from the others.
    #[inline(always)]
    pub(super) fn extend_spanning(
        &mut self,
        pieces: impl Iterator<Item = (Piece, SegmentStart)>,
        recent: &mut [u32],
        number: usize,
    ) {
        let (mut spread, recent) = (self.spread.take().unwrap_or_default(), &mut recent[..RECENT]);
        let Spread { segments, slots } = &mut *spread;
        slots.reserve(self.own_rows.capacity() - slots.len());
        self.extend(pieces.map(|(piece, segment)| {
            let slot = &mut recent[(segment.0 as usize + number * 67) % RECENT];
            if segments.get(*slot as usize).is_none_or(|known| known.0 != segment.0) {
                *slot = segments.len() as u32;
                segments.push(segment);
            }
            slots.push(*slot);
            piece
        }));
        self.spread = Some(spread);
    }

    /// Gives up the spare capacity, as an empty list.
    pub(super) fn take_room(&mut self) -> Few<Row> {
        let rows = Few::from_slice(&self.own_rows);
        let mut room = std::mem::replace(&mut self.own_rows, rows);
        room.clear();
        room
    }

    #[inline]
    pub fn is_spanning(&self) -> bool {
        self.spread.is_some()
    }

    /// The true remote segments that hold the pieces.
    pub fn remote_segments(&self) -> impl Iterator<Item = SegmentStart> {
        let only = (!self.is_spanning()).then_some((self.segments.remote_segment, 0));
        only.into_iter().chain(self.spread.iter().flat_map(|it| it.segments.iter().copied()))
    }

    /// For each piece of a spanning group, its index in `remote_segments`. Empty for other groups.
    pub fn slots(&self) -> &[u32] {
        self.spread.as_ref().map_or(&[], |spread| &spread.slots)
    }

    /// As `pieces`, each with its index in `remote_segments`.
    pub fn pieces_with_slots(&self, span: Span) -> impl Iterator<Item = (Piece, usize)> {
        let slot = |row| self.slots().get(row).map_or(0, |&slot: &u32| slot as usize);
        self.pieces(span).zip((span.row as usize..).map(slot))
    }

    /// A group that shares this one's rows, with other segments and another origin.
    pub(super) fn moved_to(&mut self, segments: Segments, origin: [u64; 2]) -> Self {
        let own_rows = std::mem::take(&mut self.own_rows);
        let shared_rows = Some(self.shared_rows.get_or_insert_with(|| own_rows[..].into()).clone());
        Self { segments, origin, own_rows: Few::new(), shared_rows, spread: None, ..*self }
    }

    /// The rows, without `origin` added.
    #[inline]
    pub fn rows(&self) -> &[Row] {
        self.shared_rows.as_deref().unwrap_or(&self.own_rows)
    }

    pub fn piece_count(&self) -> usize {
        self.rows().len()
    }

    /// One piece, at the start of both sides.
    pub fn single(len: u64) -> Self {
        let mut group = Self::new(Segments::default(), false, Few::new());
        group.push(Piece { len, ..Piece::default() });
        group
    }

    /// If all pieces have one length and are evenly spaced: the first row's offsets, and the local
    /// and remote gap after each piece. A gap can wrap.
    pub fn strides(&self) -> Option<[[u64; 2]; 2]> {
        let &[local, remote, len] = self.rows().first()?;
        let step = |[before, after]: [Row; 2]| {
            [0, 1, END].map(|word| after[word].wrapping_sub(before[word]))
        };
        let mut steps = self.rows().windows(2).map(|pair| step([pair[0], pair[1]]));
        let first = steps.next().unwrap_or([0, 0, len]);
        (first[END] == len && steps.all(|step| step == first))
            .then_some([[local, remote], [first[0], first[1]]])
    }

    /// The range lies within the group's bytes.
    #[inline]
    pub fn span(&self, Range { start, end }: Range<u64>) -> Span {
        Span { row: self.rows().partition_point(|row| row[END] <= start) as u32, start, end }
    }

    /// `offset`, or the end of the piece that it would cut, if that is at most `slack` further on.
    pub fn cut_near(&self, offset: u64, slack: u64) -> u64 {
        let next = self.rows().get(self.rows().partition_point(|row| row[END] < offset));
        next.map(|row| row[END]).filter(|end| end - offset <= slack).unwrap_or(offset)
    }

    /// Splits off as much as fits `max_pieces` and `budget`, where each piece costs its bytes and
    /// `overhead`. Gives the head, its number of pieces, and the rest.
    #[inline]
    pub fn split(
        &self,
        span: Span,
        mut budget: u64,
        overhead: u64,
        max_pieces: usize,
    ) -> (Span, usize, Span) {
        let (rows, mut rest, mut count) = (self.rows(), span, 0);
        if rows.len() == 1
            && span.bytes() > 0
            && span.bytes() + overhead <= budget
            && max_pieces > 0
        {
            return (
                span,
                1,
                Span { row: u32::from(span.end == self.bytes), start: span.end, ..span },
            );
        }
        if max_pieces > FEW_PIECES {
            count = self.whole_pieces_within(span, budget, overhead, max_pieces);
            if let Some(last) = count.checked_sub(1) {
                (rest.start, rest.row) =
                    (rows[span.row as usize + last][END], span.row + count as u32);
                budget -= rest.start - span.start + count as u64 * overhead;
            }
        }
        while rest.start < rest.end && count < max_pieces && budget > overhead {
            let end = rows[rest.row as usize][END];
            let (wanted, room) = (end.min(rest.end) - rest.start, budget - overhead);
            // A piece that the next operation can carry whole is not worth cutting.
            if wanted > room && count > 0 && wanted <= rest.start - span.start {
                break;
            }
            let len = wanted.min(room);
            rest.start += len;
            rest.row += u32::from(rest.start == end);
            budget -= len + overhead;
            count += 1;
        }
        (Span { end: rest.start, ..span }, count, rest)
    }

    /// How many of the span's pieces end within it and within the limits of `split`.
    fn whole_pieces_within(
        &self,
        span: Span,
        budget: u64,
        overhead: u64,
        max_pieces: usize,
    ) -> usize {
        let rows = &self.rows()[span.row as usize..];
        let (mut low, mut high) = (0, rows.len().min(max_pieces));
        while low < high {
            let count = (low + high).div_ceil(2);
            let end = rows[count - 1][END];
            let fits = end <= span.end && end - span.start + count as u64 * overhead <= budget;
            (low, high) = if fits { (count, high) } else { (low, count - 1) };
        }
        low
    }

    /// The span's pieces, trimmed to it.
    #[inline]
    pub fn pieces(&self, span: Span) -> impl Iterator<Item = Piece> + Clone {
        let rows = self.rows()[span.row as usize..].iter();
        rows.map(self.row_to_piece(span)).take_while(|piece| piece.len > 0)
    }

    /// Like `pieces`, but searches for the last piece first. A known length makes copying far faster.
    #[inline]
    pub fn counted_pieces(&self, span: Span) -> impl ExactSizeIterator<Item = Piece> {
        let rows = &self.rows()[span.row as usize..];
        let whole = rows.partition_point(|row| row[END] < span.end);
        rows[..if span.bytes() > 0 { whole + 1 } else { 0 }].iter().map(self.row_to_piece(span))
    }

    /// Turns the span's rows, in their order, into pieces.
    #[inline]
    fn row_to_piece(&self, span: Span) -> impl FnMut(&Row) -> Piece + Clone + use<> {
        let (mut at, origin) = (span.start, self.origin);
        move |&[local, remote, end]| {
            let start = std::mem::replace(&mut at, end.min(span.end));
            let (local, remote) = (local.wrapping_add(start), remote.wrapping_add(start));
            let (local, remote) = (local.wrapping_add(origin[0]), remote.wrapping_add(origin[1]));
            Piece { local, remote, len: at - start }
        }
    }
}
