//! The CPU's copies between scattered pieces, each an address and a length, and contiguous bytes.

use std::ptr;

/// Small pieces at random addresses cost a cache miss each, unless those overlap.
const PREFETCH_PIECES: usize = 8;

#[inline]
fn prefetch((address, len): (usize, usize)) {
    #[cfg(target_arch = "x86_64")]
    for line in (address..address + len.min(256)).step_by(64) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: a prefetch is only a hint, and never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(line as *const i8) };
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = (address, len);
}

#[inline]
fn each(
    pieces: impl Iterator<Item = (usize, usize)> + Clone,
    mut copy: impl FnMut(usize, usize, usize),
) {
    let (mut ahead, mut offset) = (pieces.clone().skip(PREFETCH_PIECES), 0);
    for (address, len) in pieces {
        ahead.next().into_iter().for_each(prefetch);
        copy(address, offset, len);
        offset += len;
    }
}

/// # Safety
///
/// The pieces are readable, and `packed` has room for them all and overlaps none.
pub(crate) unsafe fn gather(pieces: impl Iterator<Item = (usize, usize)> + Clone, packed: *mut u8) {
    // SAFETY: the caller's promise.
    each(pieces, |address, offset, len| unsafe {
        ptr::copy_nonoverlapping(address as *const u8, packed.add(offset), len)
    });
}

/// # Safety
///
/// The pieces are writable, and `packed` has bytes for them all and overlaps none.
pub(crate) unsafe fn scatter(
    packed: *const u8,
    pieces: impl Iterator<Item = (usize, usize)> + Clone,
) {
    // SAFETY: the caller's promise.
    each(pieces, |address, offset, len| unsafe {
        ptr::copy_nonoverlapping(packed.add(offset), address as *mut u8, len)
    });
}
