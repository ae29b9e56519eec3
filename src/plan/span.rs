//! A cursor over a group's pieces. It names what one operation carries, and so what to replay.

use super::Piece;

/// Consecutive bytes of one group, counted through its pieces in order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Span {
    pub group: u32,
    /// The first piece, and how much of it comes before the span.
    piece: u32,
    skip: u64,
    pub bytes: u64,
}

impl Span {
    pub fn whole(group: usize, bytes: u64) -> Self {
        Self { group: group as u32, piece: 0, skip: 0, bytes }
    }

    /// Splits off as much as fits `max_pieces` and `budget`, where each piece costs its bytes and
    /// `overhead`. Gives the head, its number of pieces, and the rest.
    #[inline]
    pub fn split(
        self,
        pieces: &[Piece],
        mut budget: u64,
        overhead: u64,
        max_pieces: usize,
    ) -> (Self, usize, Self) {
        let (mut rest, mut count) = (self, 0);
        while rest.bytes > 0 && count < max_pieces && budget > overhead {
            let left = pieces[rest.piece as usize].len - rest.skip;
            let (wanted, room) = (left.min(rest.bytes), budget - overhead);
            // A piece that the next operation can carry whole is not worth cutting.
            if wanted > room && count > 0 && wanted <= self.bytes - rest.bytes {
                break;
            }
            let len = wanted.min(room);
            (rest.piece, rest.skip) =
                if len == left { (rest.piece + 1, 0) } else { (rest.piece, rest.skip + len) };
            rest.bytes -= len;
            budget -= len + overhead;
            count += 1;
        }
        (Self { bytes: self.bytes - rest.bytes, ..self }, count, rest)
    }

    /// The span's pieces, trimmed to it.
    #[inline]
    pub fn pieces(self, pieces: &[Piece]) -> impl Iterator<Item = Piece> + Clone {
        let (mut skip, mut left) = (self.skip, self.bytes);
        pieces[self.piece as usize..].iter().map_while(move |piece| {
            let len = (piece.len - skip).min(left);
            let trimmed = Piece { local: piece.local + skip, remote: piece.remote + skip, len };
            (skip, left) = (0, left - len);
            (len > 0).then_some(trimmed)
        })
    }
}
