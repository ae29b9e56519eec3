//! The CPU's instructions for memory that is not in its caches. Off x86-64, plain ones stand in.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

pub(super) const LINE: usize = 64;

#[inline(always)]
pub(super) fn prefetch(address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch is only a hint, and never faults.
    unsafe {
        _mm_prefetch::<_MM_HINT_T0>(address as *const i8)
    };
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Copies one line straight to memory.
///
/// # Safety
///
/// `from` is readable, `line` is writable and aligned, and [`finish_writes`] follows before anyone
/// is told of the bytes.
#[inline(always)]
pub(super) unsafe fn write_past(from: *const u8, line: *mut u8) {
    #[cfg(target_arch = "x86_64")]
    for part in (0..LINE).step_by(size_of::<__m128i>()) {
        // SAFETY: the caller's promise. Unlike the intrinsic, the instruction lets this thread write
        // the line again before the fence, as it does if two pieces overlap.
        unsafe {
            std::arch::asm!(
                "movntdq [{to}], {bytes}",
                to = in(reg) line.add(part),
                bytes = in(xmm_reg) _mm_loadu_si128(from.add(part).cast()),
                options(nostack, preserves_flags),
            )
        };
    }
    #[cfg(not(target_arch = "x86_64"))]
    // SAFETY: the caller's promise.
    unsafe {
        std::ptr::copy_nonoverlapping(from, line, LINE)
    };
}

/// Orders the lines written past the caches before all later stores.
pub(super) fn finish_writes() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has this instruction.
    unsafe {
        _mm_sfence()
    };
}
