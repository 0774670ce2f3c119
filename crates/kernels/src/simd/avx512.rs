//! AVX-512: a block is one of the 32 registers.

use std::arch::asm;
use std::arch::x86_64::*;

use super::{Block, Kernel, Simd};
use crate::LANES;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx512<const VNNI: bool>(());

impl<const VNNI: bool> Avx512<VNNI> {
    pub(super) fn detect() -> Option<Self> {
        let has_base = is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw");
        (has_base && (!VNNI || is_x86_feature_detected!("avx512vnni"))).then_some(Self(()))
    }

    /// Only integer products gain by it, so the other kernels are compiled once.
    pub(super) fn without_vnni(self) -> Avx512<false> {
        Avx512(())
    }
}

#[target_feature(enable = "avx512f,avx512bw")]
#[inline(never)]
fn enter<const VNNI: bool>(simd: Avx512<VNNI>, kernel: impl Kernel) {
    kernel.run(simd);
}

#[target_feature(enable = "avx512f,avx512bw")]
#[inline]
fn accumulate(a: __m512, b: __m512, mut c: __m512) -> __m512 {
    // SAFETY: it touches only these registers.
    unsafe {
        asm!("vfmadd231ps {}, {}, {}", inout(zmm_reg) c, in(zmm_reg) a, in(zmm_reg) b, options(nomem, nostack));
    }
    c
}

#[target_feature(enable = "avx512f,avx512bw")]
#[inline]
fn add_pairs(a: __m512, b: __m512, mut c: __m512) -> __m512 {
    // SAFETY: it touches only these registers.
    unsafe {
        asm!(
            "vpmaddwd {0}, {1}, {2}",
            "vpaddd {3}, {3}, {0}",
            out(zmm_reg) _, in(zmm_reg) a, in(zmm_reg) b, inout(zmm_reg) c,
            options(nomem, nostack),
        );
    }
    c
}

/// # Safety
/// The CPU must have VNNI.
#[target_feature(enable = "avx512f,avx512bw")]
#[inline]
unsafe fn add_pairs_at_once(a: __m512, b: __m512, mut c: __m512) -> __m512 {
    // SAFETY: it touches only these registers.
    unsafe {
        asm!("vpdpwssd {}, {}, {}", inout(zmm_reg) c, in(zmm_reg) a, in(zmm_reg) b, options(nomem, nostack));
    }
    c
}

// Every block below is sound for one reason: `self` proves that the CPU has the features.
#[allow(clippy::undocumented_unsafe_blocks)]
impl<const VNNI: bool> Simd for Avx512<VNNI> {
    type Vector = __m512;

    const TILE_PIXELS: usize = 6;
    const TILE_PANELS: usize = 4;
    const FUSES: bool = true;

    #[inline(always)]
    fn run(self, kernel: impl Kernel) {
        unsafe { enter(self, kernel) }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Vector {
        unsafe { _mm512_set1_ps(value) }
    }

    #[inline(always)]
    fn load(self, from: &Block) -> Self::Vector {
        unsafe { _mm512_loadu_ps(from.as_ptr()) }
    }

    #[inline(always)]
    fn store(self, value: Self::Vector, to: &mut Block) {
        unsafe { _mm512_storeu_ps(to.as_mut_ptr(), value) }
    }

    #[inline(always)]
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        unsafe { _mm512_add_ps(a, b) }
    }

    #[inline(always)]
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        unsafe { _mm512_sub_ps(a, b) }
    }

    #[inline(always)]
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        unsafe { _mm512_mul_ps(a, b) }
    }

    #[inline(always)]
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector {
        unsafe { _mm512_fmadd_ps(a, b, c) }
    }

    #[inline(always)]
    fn if_greater(self, [a, b]: [Self::Vector; 2], [yes, no]: [Self::Vector; 2]) -> Self::Vector {
        unsafe { _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_GT_OQ>(a, b), no, yes) }
    }

    #[inline(always)]
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        unsafe { _mm512_max_ps(a, b) }
    }

    #[inline(always)]
    fn min(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        unsafe { _mm512_min_ps(a, b) }
    }

    #[inline(always)]
    fn add_whole(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        unsafe {
            _mm512_castsi512_ps(_mm512_add_epi32(_mm512_castps_si512(a), _mm512_castps_si512(b)))
        }
    }

    #[inline(always)]
    fn add_pairs(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector {
        unsafe { if VNNI { add_pairs_at_once(a, b, c) } else { add_pairs(a, b, c) } }
    }

    #[inline(always)]
    fn accumulate(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector {
        unsafe { accumulate(a, b, c) }
    }

    #[inline(always)]
    fn store_halves(self, value: Self::Vector, to: &mut [u16; LANES]) {
        unsafe {
            _mm256_storeu_si256(
                to.as_mut_ptr().cast(),
                _mm512_cvtepi32_epi16(_mm512_castps_si512(value)),
            )
        }
    }

    #[inline(always)]
    fn pair_levels(self, rows: [&[u8; LANES]; 2], flip: u8, zeros: &Block) -> Self::Vector {
        unsafe {
            let (flip, zeros) = (_mm_set1_epi8(flip as i8), self.load(zeros));
            let low = _mm_xor_si128(_mm_loadu_si128(rows[0].as_ptr().cast()), flip);
            let high = _mm_xor_si128(_mm_loadu_si128(rows[1].as_ptr().cast()), flip);
            let high = _mm512_slli_epi32::<16>(_mm512_cvtepu8_epi32(high));
            let pairs = _mm512_or_si512(_mm512_cvtepu8_epi32(low), high);
            _mm512_castsi512_ps(_mm512_sub_epi16(pairs, _mm512_castps_si512(zeros)))
        }
    }
}
