//! Hints that bring memory into the cache before it is read.

/// Asks for a cache line to be brought into the L2 cache. Any address will do: nothing is read.
#[inline(always)]
pub(crate) fn prefetch_l2(address: *const impl Sized) {
    request::<false>(address);
}

/// The same for the L1 cache, for a line that is needed within some hundred cycles.
#[inline(always)]
pub(crate) fn prefetch_l1(address: *const impl Sized) {
    request::<true>(address);
}

#[inline(always)]
fn request<const TO_L1: bool>(address: *const impl Sized) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
        match TO_L1 {
            true => _mm_prefetch::<_MM_HINT_T0>(address.cast()),
            false => _mm_prefetch::<_MM_HINT_T1>(address.cast()),
        }
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch changes nothing, and never faults.
    unsafe {
        use std::arch::asm;
        let address = address.addr();
        match TO_L1 {
            true => {
                asm!("prfm pldl1keep, [{}]", in(reg) address, options(nomem, nostack, preserves_flags))
            }
            false => {
                asm!("prfm pldl2keep, [{}]", in(reg) address, options(nomem, nostack, preserves_flags))
            }
        }
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}
