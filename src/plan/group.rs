//! Pieces that travel alike, laid end to end, so that any part of them is named by two offsets.

use std::ops::Range;
use std::sync::Arc;

use super::{Few, Piece, Segments};

/// A piece: the local and the remote offset that the group's first byte would have, were it part of
/// it, and where it ends within the group. A GPU reads these words as they are.
pub(super) type Row = [u64; 3];
const END: usize = 2;
/// Up to this many are quicker to walk through than to search.
const FEW_PIECES: usize = 16;

/// The offsets of its pieces count from the starts of the two segments.
#[derive(Debug)]
pub(crate) struct Group {
    pub segments: Segments,
    pub small: bool,
    pub bytes: u64,
    /// Added to the local and the remote offset of every row, with wrapping.
    pub origin: [u64; 2],
    own_rows: Few<Row>,
    /// In place of those, where many groups are alike but for their segments and origins.
    shared_rows: Option<Arc<[Row]>>,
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
    /// `room` is empty.
    pub(super) fn new(segments: Segments, small: bool, room: Few<Row>) -> Self {
        Self { segments, small, bytes: 0, origin: [0; 2], own_rows: room, shared_rows: None }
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

    /// The same pieces elsewhere, at no cost for each.
    pub(super) fn moved_to(&mut self, segments: Segments, origin: [u64; 2]) -> Self {
        let own_rows = std::mem::take(&mut self.own_rows);
        let shared_rows = Some(self.shared_rows.get_or_insert_with(|| own_rows[..].into()).clone());
        Self { segments, origin, own_rows: Few::new(), shared_rows, ..*self }
    }

    #[inline]
    fn rows(&self) -> &[Row] {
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

    /// Its rows, which leave out the origin.
    pub fn words(&self) -> &[u64] {
        self.rows().as_flattened()
    }

    /// The first row's offsets, and the gaps that follow each piece on the two sides, if those and all
    /// lengths are the same. A gap can wrap.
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
        rows.map(self.trimmer(span)).take_while(|piece| piece.len > 0)
    }

    /// The same after a search for the last one, which makes a long list far quicker to copy.
    #[inline]
    pub fn counted_pieces(&self, span: Span) -> impl ExactSizeIterator<Item = Piece> {
        let rows = &self.rows()[span.row as usize..];
        let whole = rows.partition_point(|row| row[END] < span.end);
        rows[..if span.bytes() > 0 { whole + 1 } else { 0 }].iter().map(self.trimmer(span))
    }

    /// Turns the span's rows, in their order, into pieces.
    #[inline]
    fn trimmer(&self, span: Span) -> impl FnMut(&Row) -> Piece + Clone + use<> {
        let (mut at, origin) = (span.start, self.origin);
        move |&[local, remote, end]| {
            let start = std::mem::replace(&mut at, end.min(span.end));
            let (local, remote) = (local.wrapping_add(start), remote.wrapping_add(start));
            let (local, remote) = (local.wrapping_add(origin[0]), remote.wrapping_add(origin[1]));
            Piece { local, remote, len: at - start }
        }
    }
}
