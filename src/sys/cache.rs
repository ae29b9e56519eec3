//! Prefetch and store-fence instructions. On CPUs other than x86-64 they do nothing.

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

/// Orders non-temporal stores before all later stores.
pub(super) fn finish_writes() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has this instruction.
    unsafe {
        _mm_sfence()
    };
}
