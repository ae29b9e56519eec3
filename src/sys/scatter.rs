//! The CPU's copies between scattered pieces, each an address and a length, and contiguous bytes.
//!
//! Pieces are rarely in a cache, and the CPU's own prefetching starts afresh with each. A `memcpy`
//! for each piece therefore spends half of its time waiting.

use super::cache::{self, LINE};
use super::racy::{copy_short as copy, stream_line};

/// Enough prefetched cache lines to keep the memory busy, and few enough to fit the L1 cache.
const LINES_AHEAD: usize = 96;
/// Pieces of this mean size have enough whole cache lines to gain from non-temporal stores.
const STREAM_PIECE_BYTES: usize = 1 << 10;
/// A smaller total is better left in the cache, for its next reader.
const STREAM_TOTAL_BYTES: usize = 64 << 10;

pub(crate) trait Pieces: ExactSizeIterator<Item = (usize, usize)> + Clone {}

impl<T: ExactSizeIterator<Item = (usize, usize)> + Clone> Pieces for T {}

/// Prefetches the pieces, one cache line at each step.
struct Prefetcher<P> {
    pieces: P,
    next: usize,
    end: usize,
}

impl<P: Pieces> Prefetcher<P> {
    #[inline(always)]
    fn step(&mut self) {
        if self.next >= self.end {
            let Some((address, len)) = self.pieces.next() else { return };
            (self.next, self.end) = (address, address + len);
            // An unaligned piece ends in a line that the steps miss.
            cache::prefetch(self.end.wrapping_sub(1));
        }
        cache::prefetch(self.next);
        self.next += LINE;
    }
}

/// Calls `run` with the address, the packed offset and the length of each line's worth of bytes.
#[inline(always)]
fn by_lines(pieces: impl Pieces, run: impl Fn(usize, usize, usize)) {
    let (mut prefetcher, mut offset) = (Prefetcher { pieces: pieces.clone(), next: 0, end: 0 }, 0);
    (0..LINES_AHEAD).for_each(|_| prefetcher.step());
    for (address, len) in pieces {
        let whole = len - len % LINE;
        for done in (0..whole).step_by(LINE) {
            prefetcher.step();
            run(address + done, offset + done, LINE);
        }
        if whole < len {
            prefetcher.step();
            run(address + whole, offset + whole, len - whole);
        }
        offset += len;
    }
}

/// # Safety
///
/// The pieces are readable, are as long as `packed` together, and do not overlap it.
pub(crate) unsafe fn gather(pieces: impl Pieces, packed: &mut [u8]) {
    let packed = packed.as_mut_ptr();
    // SAFETY: the caller's promise.
    by_lines(pieces, |address, offset, len| unsafe {
        copy(address as *const u8, packed.add(offset), len)
    });
}

/// # Safety
///
/// The pieces are writable, are as long as `packed` together, and do not overlap it.
pub(crate) unsafe fn scatter(packed: &[u8], pieces: impl Pieces) {
    if packed.len() >= STREAM_TOTAL_BYTES.max(pieces.len() * STREAM_PIECE_BYTES) {
        // SAFETY: the caller's promise.
        return unsafe { stream(packed.as_ptr(), pieces) };
    }
    // SAFETY: the caller's promise.
    by_lines(pieces, |address, offset, len| unsafe {
        copy(packed.as_ptr().add(offset), address as *mut u8, len)
    });
}

/// Scatters without first reading the lines that are overwritten whole.
///
/// # Safety
///
/// As for [`scatter`].
unsafe fn stream(mut packed: *const u8, pieces: impl Pieces) {
    let mut ahead = pieces.clone().skip(2);
    for (address, len) in pieces {
        if let Some((address, len)) = ahead.next() {
            let ends = [address, address + len];
            ends.into_iter().filter(|end| end % LINE != 0).for_each(cache::prefetch);
        }
        let head = (address.wrapping_neg() % LINE).min(len);
        let tail = len - (len - head) % LINE;
        let piece = address as *mut u8;
        // SAFETY: the caller's promise, and the whole lines lie between `head` and `tail`.
        unsafe {
            copy(packed, piece, head);
            for done in (head..tail).step_by(LINE) {
                stream_line(packed.add(done), piece.add(done));
            }
            copy(packed.add(tail), piece.add(tail), len - tail);
            packed = packed.add(len);
        }
    }
    cache::finish_writes();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_length_and_alignment_moves_its_own_bytes_and_no_others() {
        let mut rng = fastrand::Rng::with_seed(1);
        // The last two are streamed, with pieces below one line among the large ones.
        for (count, longest) in [(0, 1), (3, 5), (400, 70), (900, 300), (80, 5000), (3, 200_000)] {
            let lengths = (0..count).map(|_| rng.usize(..longest)).chain([0, 1, 63, 64, 65]);
            let mut end = 0;
            let mut ranges: Vec<_> = (lengths.collect::<Vec<_>>().into_iter())
                .map(|len| {
                    end += rng.usize(..LINE) + len;
                    end - len..end
                })
                .collect();
            rng.shuffle(&mut ranges);
            let mut memory: Vec<u8> = (0..end + LINE).map(|_| rng.u8(..)).collect();
            let mut expected = memory.clone();
            let base = memory.as_mut_ptr() as usize;
            let pieces = ranges.iter().map(|range| (base + range.start, range.len()));

            let wanted: Vec<u8> =
                ranges.iter().flat_map(|range| expected[range.clone()].to_vec()).collect();
            let mut packed = vec![0; wanted.len()];
            // SAFETY: the pieces lie in `memory`, and `packed` has their length.
            unsafe { gather(pieces.clone(), &mut packed) };
            assert!(packed == wanted, "gathering {count} pieces");

            packed.iter_mut().for_each(|byte| *byte = !*byte);
            ranges.iter().cloned().flatten().for_each(|index| expected[index] ^= 0xff);
            // SAFETY: as above.
            unsafe { scatter(&packed, pieces) };
            assert!(memory == expected, "scattering {count} pieces");
        }
    }
}
